"""Models that the solver fits as another problem: a prior mean, ordinal outcomes and the conditional logit.

| The caller's model | What the solver sees |
|---|---|
| A prior mean | The weights less that mean, whose scores join the offset |
| Ordinal outcomes | Up to three rows for each observation, and a column for each threshold |
| Strata | The strata that inform, with columns centred in each, and a loss that couples their rows |
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from jaxlogit import losses
from jaxlogit.design import Buffer
from jaxlogit.inputs.arrays import read_floats, require_memory, to_numpy
from jaxlogit.inputs.data import Data, by_outcome
from jaxlogit.inputs.features import Features, SparseFeatures, listing
from jaxlogit.inputs.features.table import sparse_features
from jaxlogit.inputs.labels import Labels
from jaxlogit.model import Params
from jaxlogit.row_loss import RowLoss
from jaxlogit.tracing import clip, namespace

MOST_SUBSET_TERMS = 2**26  # rows times the events to choose among them, in all strata together


@dataclass(frozen=True)
class Recoding:
    """A Recoding relates the solver's rows and weights to the caller's."""

    observed: Data  # as the caller gave them
    shift: Buffer  # what the solver's weights leave out; any thresholds come first
    origins: np.ndarray | None = None  # the caller's row for each of the solver's, if they differ
    units: np.ndarray | None = None  # the observation or stratum of each of the solver's rows
    has_score: np.ndarray | None = None  # whether x·w is part of the row's score
    table: Callable[[Any], Any] | None = None  # gives the solver's X from a traced one
    centre: np.ndarray | None = None  # of the columns, which only an ordinal model has
    strata: np.ndarray | None = None  # of each of the caller's rows, from 0
    uninformative: tuple[Hashable, ...] | None = None  # the labels of the strata that were left out

    @property
    def n_thresholds(self) -> int:
        return len(self.shift) - self.observed.X.shape[1]

    def decode(self, params: Params) -> tuple[Params, Buffer | None]:
        """Give the caller's parameters and any thresholds. Several may be stacked along a first axis."""
        coef, thresholds, penalty = (
            params.coef + self.shift[(None,) * (params.coef.ndim - self.shift.ndim)],
            None,
            self.observed.penalty,
        )
        if self.centre is not None:
            first, moves = self.n_thresholds, params.coef[..., self.n_thresholds :]
            at = np.flatnonzero(self.centre)  # a move may be infinite
            shares = moves[..., at] * self.centre[at][(None,) * (moves.ndim - 1)]
            thresholds = coef[..., :first] + shares.sum(-1, keepdims=True)
            coef = coef[..., first:]
        if isinstance(coef, np.ndarray) and penalty.is_bounded.any() and self.shift.ndim == 1:
            coef = clip(coef, penalty.lower, penalty.upper)  # adding the prior mean back has rounded them
        return Params(coef, params.intercept), thresholds

    def encode(self, params: Params, thresholds: Buffer | None) -> Params:
        """Give the solver's parameters. Without thresholds, those of the null model stand in."""
        first, xp = self.n_thresholds, namespace(*params, thresholds)
        moves = params.coef - self.shift[first:]
        if self.centre is None:
            return Params(moves, params.intercept)
        own = xp.zeros(first) if thresholds is None else thresholds - self.shift[:first] - (moves * self.centre).sum()
        return Params(xp.concatenate([own, moves]), 0 * params.intercept)


def with_prior(data: Data, prior: np.ndarray | None) -> Data:
    """Restate the fit in the weights less their prior mean. Even with none, the other recodings start from this."""
    if prior is None:
        return replace(data, recoding=Recoding(data, np.zeros(data.X.shape[1])))
    penalty, offset = data.penalty, data.offset
    if prior.ndim == 1:
        penalty = penalty._replace(lower=penalty.lower - prior, upper=penalty.upper - prior)
    elif penalty.is_bounded.any():
        raise ValueError("With more than two classes, prior_mean cannot be combined with bounds.")
    if prior.any():
        if data.peers.max(not np.isfinite(scores := data.X.product(prior)).all()):
            data.refuse_overflow()
        offset = scores if offset is None else scores + offset
    return replace(data, penalty=penalty, offset=offset, recoding=Recoding(data, prior))


def read_coef(given: Any, name: str, X: Features, score_shape: tuple[int, ...]) -> np.ndarray:
    """Read weights for X's columns, from an array or an earlier fit. Named columns are matched by name."""
    if hasattr(given, "iloc"):
        names, coef = tuple(given.index), given
    else:
        names, coef = getattr(given, "feature_names", None) or (), getattr(given, "coef", given)
    position = {column: at for at, column in enumerate(names)}
    lacking = [column for column in X.names or () if column not in position]
    if X.names and names != X.names and not lacking:
        coef = to_numpy(coef, name)[[position[column] for column in X.names]]
    elif X.names and 0 < len(lacking) < len(X.names) and name == "prior_mean":  # any start will do
        raise ValueError(f"{name} is matched to X's columns by name, and has no value for {listing(lacking)}.")
    return read_floats(coef, name, (X.shape[1], *score_shape), axis="position").copy()


def read_prior(given: Any, X: Features, classes: np.ndarray, score_shape: tuple[int, ...]) -> np.ndarray:
    """Read `prior_mean`. An earlier fit to the same classes in another order is turned to theirs."""
    coef, theirs = read_coef(given, "prior_mean", X, score_shape), getattr(given, "fit", given)
    theirs, ours = np.asarray(getattr(theirs, "classes", classes)).tolist(), classes.tolist()
    if theirs == ours or set(theirs) != set(ours):
        return coef
    if score_shape:
        return coef[:, [theirs.index(label) for label in ours]]
    if theirs != ours[::-1]:
        raise ValueError(f"prior_mean has the levels in the order {listing(theirs)}, but y has {listing(ours)}.")
    return -coef


def threshold_names(classes: np.ndarray) -> tuple[str, ...]:
    return tuple(f"{low}|{high}" for low, high in pairwise(classes.tolist()))


def as_ordinal(data: Data) -> Data:
    """Stack the rows of a logistic regression that has the likelihood of proportional odds, as in `losses.ordinal`."""
    assert data.recoding is not None
    classes, totals, X = data.labels.classes, data.labels.totals, data.X
    live, rows = by_outcome(data, "trials")
    level, top = live.labels.targets.astype(np.intp), len(classes) - 1
    unit, kind = np.nonzero(np.column_stack([level < top, level > 0, (level > 0) & (level < top)]))
    origins, has_score, level = rows[unit], kind < 2, level[unit]
    # The rows' scores are x·w − tₖ, then x·w − tₖ₋₁, and then tₖ − tₖ₋₁.
    falling, rising = np.where(kind == 0, level, level - 1), np.flatnonzero(kind == 2)
    null = np.log(np.cumsum(totals)[:-1] / np.cumsum(totals[::-1])[-2::-1])  # the start, which keeps them in order
    offset, mean = -null[falling], 0.0
    offset[rising] += null[level[rising]]
    if data.offset is not None:
        mean = np.average(data.offset, weights=data.weights())
        offset += has_score * (data.offset[origins] - mean)

    centre = np.zeros(X.shape[1])
    if X.is_read and not isinstance(X, SparseFeatures):  # no intercept is there to take up the columns' means
        centre = np.nan_to_num(np.sort(X.rows(rows[:: max(len(rows) // 32, 1)]), axis=0), posinf=0, neginf=0)
        centre = centre[len(centre) // 2].astype(np.float64)

    def stacked(part: Any, values: Any) -> Any:
        xp, at = namespace(values), np.arange(top)
        by_threshold = 1.0 * (~has_score[part, None] & (at == level[part, None])) - (at == falling[part, None])
        return xp.concatenate([by_threshold, (values - centre[None]) * has_score[part, None].astype(float)], axis=1)

    names = *threshold_names(classes), *(X.names or range(X.shape[1]))
    if isinstance(X, SparseFeatures):
        from scipy.sparse import csr_array, diags_array, hstack

        X.require_finite()
        places = np.r_[np.arange(len(unit)), rising], np.r_[falling, level[rising]]
        by_threshold = csr_array((np.repeat([-1.0, 1.0], [len(unit), len(rising)]), places), (len(unit), top))
        scored = diags_array(1.0 * has_score) @ X.by_row[origins]
        table = sparse_features(hstack([by_threshold, scored], "csr", _float_type(X)), names)
    else:
        shape = len(unit), top + X.shape[1]
        table = _Recoded(shape, _float_type(X), lambda part: stacked(part, X.rows(origins[part])), names, source=X)
    weight = None if live.weight is None else live.weight[unit]
    labels = Labels(np.array([0, 1, losses.GAP])[kind], np.arange(2), None)
    recoding = replace(
        data.recoding,
        shift=np.concatenate([null + mean, data.recoding.shift]),
        origins=origins,
        units=origins,
        has_score=has_score,
        table=lambda X: stacked(slice(None), X[origins]).astype(_float_type(data.X)),
        centre=centre,
    )
    return replace(
        _on_rows(data, table, labels, weight, offset, recoding),
        penalty=data.penalty.after_free_columns(top),
        loss=RowLoss(losses.ordinal_parts),
    )


def within_strata(data: Data, strata: np.ndarray, names: np.ndarray) -> Data:
    """Keep the strata that have both outcomes, and centre the columns in each, which changes no probability."""
    assert data.recoding is not None
    y, weight, X = data.labels.targets, data.weights(), data.X
    if data.labels.score_shape or y.dtype.kind == "f":
        raise ValueError("With strata, y must have two classes: 1 for a case or a chosen alternative, and else 0.")
    sizes, events = (np.bincount(strata, (weight > 0) * own, len(names)) for own in (1, y))
    informs = (events > 0) & (events < sizes)
    if not informs.any():
        raise ValueError("No stratum has both an event and a non-event, so the conditional likelihood is flat.")
    origins = np.flatnonzero(informs[strata] & (weight > 0))
    origins = origins[np.argsort(strata[origins], kind="stable")]
    _, starts, unit = np.unique(strata[origins], return_index=True, return_inverse=True)
    firsts = origins[starts][unit]
    if (differs := weight[origins] != weight[firsts]).any():
        raise ValueError(
            f"sample_weight differs within the stratum {listing(names[strata[origins[differs]][:1]])}. A weight counts "
            "a whole stratum, so it must be the same in all its rows, or 0 to drop one."
        )
    if (work := int(np.sum(sizes * np.minimum(events, sizes - events)))) > MOST_SUBSET_TERMS:
        raise ValueError(
            f"The exact likelihood of these strata has {work:,} terms, and the limit is {MOST_SUBSET_TERMS:,}. "
            "For strata that large, a dummy for each does as well."
        )
    table = Features.unread((len(origins), X.shape[1]), _float_type(X))
    if X.is_read:
        require_memory(24 * len(origins) * X.shape[1], "The conditional logit's dense copy of X", "Use fewer columns.")
        X.require_finite()
        values = X.rows(origins).astype(np.float64)
        values -= values[starts][unit]  # so that a column that is constant within strata is exactly 0
        values -= (np.add.reduceat(values, starts) / np.bincount(unit)[:, None])[unit]
        table = Features(values.shape, table.dtype, values.__getitem__, X.names)
    recoding = replace(
        data.recoding,
        origins=origins,
        units=unit,
        has_score=np.ones(len(origins), bool),
        table=lambda X: X[origins] - X[firsts],
        strata=strata,
        uninformative=tuple(names[~informs & (sizes > 0)].tolist()),
    )
    kept, offset = (None if column is None else column[origins] for column in (data.weight, data.offset))
    loss = RowLoss(losses.conditional_parts, (losses.strata_tables(y[origins], unit),), False, couples_rows=True)
    return replace(_on_rows(data, table, data.labels._replace(targets=y[origins]), kept, offset, recoding), loss=loss)


def _on_rows(data: Data, X: Features, labels: Labels, weight: Any, offset: Any, recoding: Recoding) -> Data:
    data.require_one_device("An ordinal or conditional fit")
    labels = labels.reweighted(np.ones(X.shape[0]) if weight is None else weight)
    return replace(data, X=X, labels=labels, weight=weight, offset=offset, fit_intercept=False, recoding=recoding)


def _float_type(X: Features) -> np.dtype:
    return np.dtype(np.float32 if X.dtype.kind in "fV" and X.dtype.itemsize <= 4 else np.float64)


@dataclass(frozen=True, kw_only=True)
class _Recoded(Features):
    """A _Recoded table leaves it to the caller's own to say where a bad value lies."""

    source: Features

    def require_finite(self) -> None:
        self.source.require_finite()
