"""Utilities that are independent of multi-task learning."""
