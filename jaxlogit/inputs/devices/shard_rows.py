"""`jl.shard_rows`."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogit.design import aligned_zeros
from jaxlogit.extras import require
from jaxlogit.inputs.arrays import to_numpy
from jaxlogit.inputs.devices.spread import Peers, Spread
from jaxlogit.inputs.features import SparseFeatures, read_features
from jaxlogit.inputs.frames import declared_levels, read_frame
from jaxlogit.inputs.reading import read_weight, require_same_row_order
from jaxlogit.tracing import in_float64


def shard_rows(X: Any, y: Any, *others: Any, sample_weight: Any = None, mesh: Mesh | None = None) -> tuple[Any, ...]:
    """Spread this process's rows over its devices, and return `(X, y, *others, weight)` to pass on to a fit.

    Rows of weight 0 fill each process up to the same count. With several processes all must call it, each with its own
    rows. Numbers become sharded JAX arrays of the same dtype; other labels, and a dataframe of y, stay on the host.

    Args:
        X: (n, p), dense. A dataframe's column names are lost, so its columns then go by position.
        y: (n,) or (n, K).
        others: More arrays with n rows, such as an offset.
        sample_weight: (n,) weights. By default, 1 for each row.
        mesh: The rows are cut over all its axes. By default it has all the devices of all processes.

    >>> X, y, weight = jl.shard_rows([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1])
    >>> jl.fit(X, y, sample_weight=weight).converged
    True
    """
    mesh = Mesh(np.array(jax.devices()), ("rows",)) if mesh is None else mesh
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    peers, n_devices = Peers(not sharding.is_fully_addressable), len(sharding.addressable_devices)
    with peers.together():
        require_same_row_order(X, y=y, sample_weight=sample_weight)
        if isinstance(features := read_features(X), SparseFeatures):
            raise ValueError("A sparse X cannot be sharded. Fit it on one device, or with jl.fit_stream.")
        n, columns = features.shape[0], [to_numpy(column, "y") for column in (y, *others)]
        weight = read_weight(1.0 if sample_weight is None else sample_weight, n)
        if wrong := [column.shape for column in columns if column.shape[:1] != (n,)]:
            raise ValueError(f"X has {n} rows, but y or a later array has shape {wrong[0]}.")
    firsts = [features.rows(slice(0, 1)), *(column[:1] for column in columns)]
    parts = [part for part in peers.gather((-(-n // n_devices), features.names, firsts)) if part[0]]
    if not parts:
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    if len({(names, *(row.shape for row in rows)) for _, names, rows in parts}) > 1:
        raise ValueError("The processes' arrays differ in their columns. Give each the same ones, in the same order.")
    each = max(count for count, *_ in parts)
    spread = Spread(sharding, each * mesh.size)

    def filled(read: Any, examples: list[np.ndarray]) -> Any:
        """Read and pad an array, and shard it if numeric. Padding repeats a real row, which is sure to be valid."""
        is_number = all(example.dtype.kind in "biufV" for example in examples)
        shape = (each * n_devices, *examples[0].shape[1:])
        own = aligned_zeros(shape, np.result_type(*examples)) if is_number else np.empty(shape, object)
        own[n:] = examples[0]
        for rows in features.chunks():
            own[rows] = read(rows)
        return spread.place(own) if is_number else own

    with in_float64():
        readers = features.rows, *(column.__getitem__ for column in columns)
        arrays = [filled(read, [rows[at] for *_, rows in parts]) for at, read in enumerate(readers)]
        arrays.append(filled(np.asarray(weight).__getitem__, [np.zeros(1)]))
    if (order := declared_levels(y)) is not None:  # which decides the event
        arrays[1] = require("pandas", "A categorical y").Categorical(np.asarray(spread.own(arrays[1])), order)
    elif (frame := read_frame(y, "y")) and len(frame.names) > 1:  # whose names are the classes
        arrays[1] = frame.refilled(np.asarray(spread.own(arrays[1])).T)
    return tuple(arrays)
