"""Fitting to more rows than memory holds."""
