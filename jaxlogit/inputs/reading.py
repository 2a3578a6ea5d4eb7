"""Checking the arguments of a fit. Every way in comes through here."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogit.inputs.arrays import MOST_PARAMETERS, read_flag, read_floats, require_few_rows, require_memory
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.devices.spread import ALONE, Peers
from jaxlogit.inputs.features import Features, SparseFeatures, read_features
from jaxlogit.inputs.labels import (
    NO_WEIGHT,
    Census,
    Labels,
    declared_order,
    read_distinct,
    read_labels,
    require_ordered,
)
from jaxlogit.inputs.loss import read_loss
from jaxlogit.inputs.penalty import read_regularization, require_l1_for_groups
from jaxlogit.inputs.recoding import as_ordinal, read_coef, read_prior, with_prior, within_strata
from jaxlogit.losses import Loss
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
    loss: Any = None,
    ordinal: Any = False,
    strata: Any = None,
    penalty_groups: Any = None,
    prior_mean: Any = None,
    standardize: Any = False,
) -> Data:
    """Check everything but the values in X, which are checked as they are copied."""
    require_unforked()
    features = read_features(X)
    n, p = features.shape
    if n == 0:
        raise ValueError("X has no rows. A fit needs rows of at least two classes.")
    require_few_rows(n)
    fit_intercept = read_flag(fit_intercept, "fit_intercept")
    _require_one_model(loss, ordinal := read_flag(ordinal, "ordinal"), strata, fit_intercept, y)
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
    penalty = read_regularization(features, alpha, l1_ratio, penalty_factor, bounds, penalty_groups)
    require_l1_for_groups(penalty)
    score_shape = () if ordinal else labels.score_shape
    with peers.together():
        offset = None if offset is None else read_floats(offset, "offset", (n, *score_shape))
    device = features.spread and features.spread.everywhere
    if device is None and isinstance(X, jax.Array) and not is_traced(X):
        device = X.addressable_data(0).sharding
    data = with_loss(Data(features, labels, weight, offset, penalty, fit_intercept, device, peers), loss)
    if read_flag(standardize, "standardize") and features.is_read:
        data = data.standardized()
    if prior_mean is None and not ordinal and strata is None:
        return data
    prior = None if prior_mean is None else read_prior(prior_mean, features, labels.classes, score_shape)
    data = with_prior(data, prior)
    if ordinal:
        require_ordered(y, labels, is_given=classes is not None or n_classes is not None)
        return as_ordinal(data)
    return data if strata is None else within_strata(data, *read_row_labels(strata, "strata", X, n)[::-1])


DATA_OPTIONS = tuple(read_data.__kwdefaults__ or ())


def data_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Pick out those of a public function's arguments that are for `read_data`."""
    return {name: arguments[name] for name in DATA_OPTIONS if name in arguments}


def with_loss(data: Data, loss: Any) -> Data:
    if loss is None:
        return data
    return replace(data, loss=read_loss(loss, data.labels), link=loss if isinstance(loss, Loss) else None)


def _require_one_model(loss: Any, ordinal: bool, strata: Any, fit_intercept: bool, y: Any) -> None:
    chosen = {"loss": loss is not None, "ordinal=True": ordinal, "strata": strata is not None}
    if len(given := [name for name, is_given in chosen.items() if is_given]) > 1:
        raise ValueError(f"{' and '.join(given)} each choose the likelihood. Give one of them.")
    if ordinal and not fit_intercept:
        raise ValueError("An ordinal model's thresholds are its intercepts, and cannot be left out.")
    if given and loss is None and is_traced((y, strata)):
        raise ValueError(f"With {given[0]}, the labels lay out the rows, and cannot be traced. Weights and X can be.")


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
    coef = read_coef(init, "init.coef", data.observed.X, data.labels.score_shape)
    params = Params(coef, data.fit_intercept * read_floats(init.intercept, "init.intercept", data.labels.score_shape))
    if data.recoding is None:
        return params
    if (thresholds := getattr(init, "thresholds", None)) is not None and data.recoding.n_thresholds:
        thresholds = read_floats(thresholds, "init.thresholds", (data.recoding.n_thresholds,), axis="position")
    return data.recoding.encode(params, thresholds)


def read_row_ids(ids: Any, name: str, X: Any, data: Data) -> np.ndarray:
    """Read a label for each of the caller's rows, such as its group, and return its rank among the distinct labels."""
    return read_row_labels(ids, name, X, data.observed.X.shape[0])[1]


def read_row_labels(ids: Any, name: str, X: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(ids, str):
        raise ValueError(f"{name} must hold a label for each row. Pass the column {ids!r} itself, not its name.")
    require_same_row_order(X, **{name: ids})
    return read_distinct(ids, name, n_rows)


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
