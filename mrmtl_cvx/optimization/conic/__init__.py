"""Numerical methods for cone programs, which supply points to the conic certificate on both backends."""
