"""The race against other libraries: `python -m experiments.benchmark --help`."""
