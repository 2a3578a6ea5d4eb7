"""X as callers hold it, read a few rows at a time so that no full copy is made on the way."""

from jaxlogit.inputs.features.device import DeviceFeatures
from jaxlogit.inputs.features.reading import read_features
from jaxlogit.inputs.features.table import Features, SparseFeatures, listing

__all__ = ["DeviceFeatures", "Features", "SparseFeatures", "listing", "read_features"]
