"""Keeping results. Files and pickles hold the same versioned fields, and never say where a class lives."""

from jaxlogit.storage import results, version_0
from jaxlogit.storage.files import load, save
from jaxlogit.storage.schemas import restore

# Every pickle names this function, so the name is part of the format.
restore.__module__ = __name__

__all__ = ["load", "restore", "results", "save", "version_0"]
