"""The race against scikit-learn, statsmodels and PyTorch: `python -m experiments.benchmark --help`."""
