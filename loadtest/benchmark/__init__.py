"""The benchmark: `python -m loadtest.benchmark --help`."""
