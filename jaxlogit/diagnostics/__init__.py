"""Naming the columns that are aliased, or that separate the classes."""
