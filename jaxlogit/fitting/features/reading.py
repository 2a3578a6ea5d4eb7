"""Checking the type and shape of X, whatever holds it."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxlogit.fitting.arrays import as_numbers, is_numeric, on_device, to_numpy
from jaxlogit.fitting.features.device import DeviceFeatures
from jaxlogit.fitting.features.sparse import read_sparse
from jaxlogit.fitting.features.table import Features, listing

_FRAME_CHUNK_ENTRIES = 2**21  # slicing a dataframe has a high fixed cost


def read_features(X: Any, columns: tuple[Hashable, ...] | None = None) -> Features:
    """Check the type and shape of X. If X is a dataframe, `columns` picks from it by name."""
    if isinstance(X, Features):
        return X
    if hasattr(type(X), "collect"):
        raise ValueError("X is a lazy frame. Pass X.collect().")
    if hasattr(X, "columns") and hasattr(X, "dtypes"):
        return _from_frame(X, columns)
    if hasattr(X, "tocsr"):
        return read_sparse(X)
    X, traced = on_device(X), isinstance(X, jax.core.Tracer)
    if isinstance(X, jax.Array) and not traced and X.is_fully_replicated:
        X = X.addressable_data(0)
    accelerated = isinstance(X, jax.Array) and not traced and _stays_in_place(X)
    array = X if accelerated or traced else to_numpy(X, "X")
    if array.ndim != 2:
        hint = " Use np.reshape(X, (-1, 1)) for one column, or (1, -1) for one row." if array.ndim == 1 else ""
        raise ValueError(f"X has shape {array.shape}; expected (rows, columns).{hint}")
    if traced:
        if not is_numeric(array.dtype):
            raise ValueError(f"X must hold real numbers, but has the dtype {array.dtype}.")
        return Features.unread(array.shape, array.dtype)
    if accelerated and is_numeric(array.dtype):
        return DeviceFeatures.of(X)
    array = as_numbers(np.asarray(array), "X")
    return Features(array.shape, array.dtype, array.__getitem__)


def _stays_in_place(X: Any) -> bool:
    """One CPU's array is the host's too, and a copy that is padded shares compiled code."""
    return len(X.sharding.device_set) > 1 or X.device.platform != "cpu"


def _from_frame(frame: Any, columns: tuple[Hashable, ...] | None) -> Features:
    """pandas and Polars, neither of which is imported."""
    is_pandas = hasattr(frame, "iloc")
    if columns is not None and tuple(frame.columns) != columns:
        frame = _select(frame, columns)
    names, dtypes = tuple(frame.columns), list(frame.dtypes)
    if dtypes and all(getattr(dtype, "fill_value", None) == 0 for dtype in set(dtypes)):  # pandas' sparse columns
        return read_sparse(frame.sparse.to_coo(), names)
    kinds = {dtype: _number_type(dtype) for dtype in set(dtypes)}
    for position in [i for i, dtype in enumerate(dtypes) if kinds[dtype] is None]:
        if dtypes[position] != np.dtype(object) or not is_pandas:
            raise ValueError(
                f"X's column {names[position]!r} holds {dtypes[position]}, not numbers. "
                "Drop it, or encode it as numbers, for example with pandas.get_dummies or Polars' to_dummies."
            )
        as_numbers(to_numpy(frame.iloc[:, position], "X"), f"X's column {names[position]!r}")
    dtype = np.result_type(np.bool_, *(np.float64 if kind is None else kind for kind in kinds.values()))
    plain = all(isinstance(kind, np.dtype) and kind.kind != "O" for kind in kinds)

    to_cast = {name: float for name, kind in zip(names, dtypes, strict=True) if not is_pandas and not kind.is_float()}

    def convert(part: Any) -> np.ndarray:
        if not is_pandas:
            return (part.cast(to_cast) if to_cast else part).to_numpy().astype(dtype, copy=False)
        return part.to_numpy(dtype) if plain else part.to_numpy(dtype, na_value=np.nan)

    if len(frame) * len(names) <= _FRAME_CHUNK_ENTRIES:
        return Features(frame.shape, dtype, convert(frame).__getitem__, names)
    indexer = frame.iloc if is_pandas else frame
    return Features(frame.shape, dtype, lambda rows: convert(indexer[rows]), names, _FRAME_CHUNK_ENTRIES)


def _number_type(dtype: Any) -> np.dtype | None:
    """The NumPy type that holds a dataframe column, missing values included; None if it holds no numbers."""
    if isinstance(dtype, np.dtype):
        return dtype if is_numeric(dtype) else None
    is_polars = hasattr(dtype, "is_numeric")
    numeric = (dtype.is_numeric() or str(dtype) == "Boolean") if is_polars else dtype.kind in "biuf"
    return np.dtype(np.float32 if str(dtype) == "Float32" else np.float64) if numeric else None


def _select(frame: Any, columns: tuple[Hashable, ...]) -> Any:
    present = set(frame.columns)
    if missing := [name for name in columns if name not in present]:
        raise ValueError(f"X lacks columns that the fit used: {listing(missing)}. It has {listing(frame.columns)}.")
    selected = frame[list(columns)]
    if selected.shape[1] != len(columns):
        raise ValueError(f"X's columns cannot be matched by name, as some names repeat. Pass {listing(columns)}.")
    return selected
