"""Speed ratios and statistical studies. Run one with ``python -m benchmarks.NAME``."""
