"""X as callers hold it, read a few rows at a time so that no full copy is made on the way."""

from jaxlogit.fitting.features.device import DeviceFeatures
from jaxlogit.fitting.features.reading import read_features
from jaxlogit.fitting.features.sparse import SparseFeatures
from jaxlogit.fitting.features.table import Features, listing

__all__ = ["DeviceFeatures", "Features", "SparseFeatures", "listing", "read_features"]
