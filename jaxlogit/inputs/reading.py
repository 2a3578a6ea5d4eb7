"""Checking the arguments of a fit. Every way in comes through here."""

import math
from typing import Any

import jax
import numpy as np

from jaxlogit.inputs.arrays import MOST_PARAMETERS, read_flag, read_floats, require_few_rows, require_memory
from jaxlogit.inputs.data import Data, read_regularization
from jaxlogit.inputs.devices.spread import ALONE, Peers
from jaxlogit.inputs.features import Features, SparseFeatures, read_features
from jaxlogit.inputs.labels import NO_WEIGHT, Census, Labels, declared_order, read_ids, read_labels
from jaxlogit.model import Params
from jaxlogit.threads import require_unforked
from jaxlogit.tracing import is_traced


def read_data(
    X: Any,
    y: Any,
    *,
    alpha: Any = 0.0,
    l1_ratio: Any = 0.0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: Any = True,
    penalty_factor: Any = None,
    bounds: Any = None,
    classes: Any = None,
    n_classes: Any = None,
) -> Data:
    """Check everything but the values in X, which are checked as they are copied."""
    require_unforked()
    features = read_features(X)
    n, p = features.shape
    if n == 0:
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    require_few_rows(n)
    fit_intercept = read_flag(fit_intercept, "fit_intercept")
    require_same_row_order(X, y=y, sample_weight=sample_weight, offset=offset)
    peers = features.spread.peers if features.spread else ALONE
    if features.spread:
        y, sample_weight, offset = map(features.spread.own, (y, sample_weight, offset))
    with peers.together():
        weight = read_weight(sample_weight, n)
        if weight is not None and not weight.any() and not peers.are_several:
            raise ValueError(NO_WEIGHT)
        labels = read_labels(y, n, weight, classes, n_classes, is_part=peers.are_several)
    if peers.are_several:
        labels = _among_peers(labels, declared_order(y, labels, classes is not None or n_classes is not None), peers)
    require_few_parameters(p, labels)
    _require_room_for_copy(features, is_traced(X))
    penalty = read_regularization(features, alpha, l1_ratio, penalty_factor, bounds)
    with peers.together():
        offset = None if offset is None else read_floats(offset, "offset", (n, *labels.score_shape))
    device = features.spread and features.spread.everywhere
    if device is None and isinstance(X, jax.Array) and not is_traced(X):
        device = X.addressable_data(0).sharding
    return Data(features, labels, weight, offset, penalty, fit_intercept, device, peers)


def _require_room_for_copy(X: Features, is_traced: bool) -> None:
    """Refuse an X whose copy would not fit in memory.

    A view, such as a broadcast or a mapped file, can be far larger than the memory.
    """
    n, p = X.shape
    if not (is_traced or X.spread or isinstance(X, SparseFeatures)):
        purpose = f"A fit's copy of {n:,} x {p:,} values"
        require_memory(n * p * min(X.dtype.itemsize, 4), purpose, "Use jl.fit_stream, or a sparse X.")


def read_weight(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    return None if sample_weight is None else read_floats(sample_weight, "sample_weight", (n_rows,), non_negative=True)


def require_few_parameters(n_columns: int, labels: Labels) -> None:
    if (size := (n_columns + 1) * math.prod(labels.score_shape)) > MOST_PARAMETERS:
        raise ValueError(
            f"{n_columns:,} columns and {len(labels.classes):,} classes make {size:,} parameters, "
            f"and the limit is {MOST_PARAMETERS:,}. Use fewer columns or classes."
        )


def _among_peers(own: Labels, order: list[Any] | None, peers: Peers) -> Labels:
    census = Census()
    for part in peers.gather((own._replace(targets=own.targets[:0]), order, len(own.targets))):
        census.add(*part)
    labels = census.labels()
    return labels._replace(targets=census.targets(own, labels.classes))


def read_init(init: Any, data: Data) -> Params:
    """Read a starting point from `Params`, or anything else with a coef and an intercept, such as an earlier fit."""
    if not (hasattr(init, "coef") and hasattr(init, "intercept")):
        raise ValueError(f"init must be jl.Params or an earlier fit, but is a {type(init).__name__}.")
    coef = read_floats(init.coef, "init.coef", (data.X.shape[1], *data.labels.score_shape))
    names = getattr(init, "feature_names", None)
    if names and data.X.names and names != data.X.names and set(names) == set(data.X.names):
        position = {name: at for at, name in enumerate(names)}
        coef = coef[[position[name] for name in data.X.names]]
    return Params(coef, data.fit_intercept * read_floats(init.intercept, "init.intercept", data.labels.score_shape))


def read_row_ids(ids: Any, name: str, X: Any, data: Data) -> np.ndarray:
    """Read a label for each row, such as its group, and return its rank among the distinct labels."""
    if isinstance(ids, str):
        raise ValueError(f"{name} must hold a label for each row. Pass the column {ids!r} itself, not its name.")
    require_same_row_order(X, **{name: ids})
    return read_ids(ids, name, data.X.shape[0])


def require_same_row_order(X: Any, **others: Any) -> None:
    """Refuse a pandas argument whose index holds X's labels in another order, since rows are paired by position."""
    for name, other in others.items():
        if hasattr(X, "iloc") and hasattr(other, "iloc") and _is_reordering(X.index, other.index):
            raise ValueError(
                f"X and {name} have the same index in different orders. Pass {name}.loc[X.index] to pair rows "
                f"by index, or {name}.to_numpy() to pair them by position."
            )


def _is_reordering(index: Any, other: Any) -> bool:
    return len(index) == len(other) and not index.equals(other) and bool(index.isin(other).all())
