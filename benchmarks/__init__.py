"""Measurements of speed and size. Each runs as `python -m benchmarks.NAME`."""
