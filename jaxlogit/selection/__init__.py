"""Fits along a list of alphas, and cross-validation over them."""
