"""Checking the type and shape of X, whatever holds it."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlogit.inputs.arrays import as_numbers, is_numeric, on_device, reads_as_number, to_numpy
from jaxlogit.inputs.features.device import DeviceFeatures
from jaxlogit.inputs.features.table import Features, listing, read_sparse
from jaxlogit.inputs.frames import Frame, Kind, read_frame

_FRAME_CHUNK_ENTRIES = 2**21  # slicing a dataframe has a high fixed cost


def read_features(X: Any, columns: tuple[Hashable, ...] | None = None) -> Features:
    """Check the type and shape of X. If X is a dataframe, `columns` picks from it by name."""
    if isinstance(X, Features):
        return X
    if frame := read_frame(X):
        return _from_frame(frame if columns in (None, frame.names) else _select(frame, columns or ()))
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
    """Tell whether X is used where it lies, because it is sharded or on an accelerator.

    One CPU's array is in host memory already, and a padded copy of it shares compiled code.
    """
    return len(X.sharding.device_set) > 1 or X.device.platform != "cpu"


def _from_frame(frame: Frame) -> Features:
    if frame.is_sparse:
        return read_sparse(frame.native.sparse.to_coo(), frame.names)
    for position in [at for at, kind in enumerate(frame.kinds) if kind is not Kind.NUMBER and kind is not Kind.FLAG]:
        _refuse(frame, position)
    if math.prod(frame.shape) <= _FRAME_CHUNK_ENTRIES:
        return Features(frame.shape, frame.number_type, frame.to_numbers(slice(None)).__getitem__, frame.names)
    return Features(frame.shape, frame.number_type, frame.to_numbers, frame.names, _FRAME_CHUNK_ENTRIES)


def _refuse(frame: Frame, position: int) -> NoReturn:
    kind, values = frame.kinds[position], frame.column(position).drop_nulls().to_list()
    example = next((value for value in values if not reads_as_number(value)), values[0] if values else None)
    remedy = (
        "use a number from it, such as the year"
        if kind is Kind.TIME
        else "convert it to numbers, or to dummies with pandas.get_dummies or Polars' to_dummies"
    )
    raise ValueError(
        f"X's column {frame.names[position]!r} holds {kind.value}, such as {example!r}, and not numbers. "
        f"Drop it, or {remedy}."
    )


def _select(frame: Frame, columns: tuple[Hashable, ...]) -> Frame:
    counts, position = Counter(frame.names), {name: at for at, name in enumerate(frame.names)}
    if missing := [name for name in columns if name not in counts]:
        raise ValueError(f"X lacks columns that the fit used: {listing(missing)}. It has {listing(frame.names)}.")
    if any(counts[name] > 1 for name in columns):
        raise ValueError(f"X's columns cannot be matched by name, as some names repeat. Pass {listing(columns)}.")
    return frame.take([position[name] for name in columns])
