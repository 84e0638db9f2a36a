"""Benchmarks of speed, memory and accuracy. Run each module with `python -m benchmarks.NAME`."""
