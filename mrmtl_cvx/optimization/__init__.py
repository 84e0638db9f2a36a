"""Whole fits and single steps: the only package in which solvers and certificates meet."""
