"""`jl.bootstrap`."""

import math
import warnings
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from jaxlogit.diagnostics.separation import unsigned_terms
from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting.refits import Refitter, Variants
from jaxlogit.inputs.arrays import read_count, read_seed
from jaxlogit.inputs.data import Data, by_outcome, observation_weights
from jaxlogit.inputs.reading import read_row_ids
from jaxlogit.inputs.recoding import Recoding
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer, stacked
from jaxlogit.selection.grid import MOST_WEIGHTS
from jaxlogit.selection.leave_one_out import NoApproximation, require_single_rows
from jaxlogit.stats.bootstrap_result import Bootstrap, read_interval
from jaxlogit.stats.identification import limits, signed_limits
from jaxlogit.stats.influence import moves_without
from jaxlogit.stats.intervals import read_level
from jaxlogit.stats.resamples import Scheme
from jaxlogit.stats.study import Rotated, Study, read_clusters, read_study
from jaxlogit.status import Status

Draw = Callable[[int], np.ndarray]  # the weights of that many resamples


def bootstrap(
    X: Any,
    y: Any,
    *,
    n_resamples: int = 2000,
    seed: Any = 0,
    cluster: Any = None,
    interval: str = "percentile",
    level: float = 0.95,
    weight_kind: str | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Bootstrap:
    """Refit to resamples of the rows, drawn with replacement. `options` are those of `jl.fit`'s default solver.

    Args:
        cluster: (n,) labels. Whole clusters are then drawn.
        interval: "percentile", or "bca", which corrects for bias and skew.
        level: The intervals' coverage.
        weight_kind: Required with `sample_weight`. Under "frequency" and "trials" the counted observations are drawn;
            under "sampling", rows with their weights.
        chunk_size: The most resamples that a thread holds at once. It does not change the result.
        progress: Whether to show a bar. By default only long jobs do, on a terminal or in a notebook.

    Resamples that have no finite optimum give a warning, and are counted in the result.

    >>> X = np.linspace(-2, 2, 80)[:, None]
    >>> boot = jl.bootstrap(X, X[:, 0] + 2 * np.sin(100 * X[:, 0]) > 0, n_resamples=200)
    >>> boot.coef.shape, boot.n_separated, bool(boot.lower[1] > 0)
    ((200, 1), 0, True)
    """
    study = read_study("jl.bootstrap", X, y, weight_kind, options, progress)
    total, interval, level = read_count(n_resamples, "n_resamples", 2), read_interval(interval), read_level(level)
    if (size := total * math.prod(study.data.theta_shape)) > MOST_WEIGHTS:
        raise ValueError(f"{total:,} resamples make {size:,} weights, and the limit is {MOST_WEIGHTS:,}. Use fewer.")
    clusters = None if cluster is None else read_row_ids(cluster, "cluster", X, study.data)
    recoding, is_recoded = study.data.recoding, study.data.origins is not None
    clusters = recoding.strata if recoding and clusters is None else clusters
    if is_recoded and study.weight_kind == "trials":
        raise ValueError("With ordinal=True or strata, give a row for each outcome, and weight_kind='frequency'.")
    data, origins = by_outcome(
        study.data.observed if is_recoded else study.data, study.weight_kind if clusters is None else None
    )
    clusters = None if clusters is None else read_clusters(clusters, origins, study.data)
    are_counts = study.weight_kind in ("frequency", "trials")
    counts_strata = are_counts and cluster is None and clusters is not None
    scheme = Scheme(copy(data.weight), clusters, are_counts, len(origins), read_seed(seed), counts_strata)
    (answer, fit), data = study.fit(), study.data if is_recoded else data
    rotated = study.rotated(data, answer)
    try:
        acceleration = _acceleration(study, data, rotated, scheme)
    except NoApproximation as error:
        if interval == "bca":
            raise ValueError(f"BCa rests on each row's influence. {error} Or use interval='percentile'.") from None
        acceleration = None
    with progress_bar(progress, total, "jl.bootstrap") as count:
        draw = _of_recoded_rows(scheme.drawer(), data, origins) if is_recoded else scheme.drawer()
        params, status = _refit(study, data, answer, rotated, draw, total, chunk_size, count)
    estimate = stacked(answer.params)
    if fit.status == Status.SEPARATED:
        estimate, unsigned = stacked(limits(data, answer._replace(aliased=None))), unsigned_terms(study.data, answer)
        estimate[unsigned] = params.intercept[:, unsigned[0]] = params.coef[:, unsigned[1:]] = np.nan
    if recoding:
        aliased = np.setdiff1d(np.arange(data.X.shape[1]), answer.unaliased(np.arange(data.X.shape[1])))
        params.coef[:, aliased] = 0  # as in the fits, or the thresholds would be unknown too
        params, (coef, intercept) = _decoded(recoding, params), _decoded(recoding, Params(estimate[1:], estimate[0]))
        params.coef[:, aliased[aliased >= recoding.n_thresholds] - recoding.n_thresholds] = np.nan
        estimate = np.concatenate([intercept if recoding.n_thresholds else intercept[None], coef])
    n_clusters = None if clusters is None else scheme.n_units
    result = Bootstrap(fit, estimate, *params, status, interval, level, acceleration, scheme, origins, n_clusters)
    for category, message in result.troubles():
        warnings.warn(message, category, stacklevel=2)
    return result


def _of_recoded_rows(draw: Draw, data: Data, drawn_rows: np.ndarray) -> Draw:
    """Turn the weights that are drawn for the caller's rows into those of an ordinal or conditional model's."""
    assert data.origins is not None
    at, factor = np.searchsorted(drawn_rows, data.origins), data.weights() / data.observed.weights()[data.origins]
    return lambda count: draw(count)[:, at] * factor


def _limits(data: Data, answer: Answer) -> Params:
    """Give a resample's estimates, which are unknown if it lacks a level of an ordinal outcome."""
    params = signed_limits(data, answer)
    if data.recoding and data.recoding.n_thresholds:
        levels = np.bincount(data.observed.labels.likeliest()[data.origins], data.weights())
        return params if levels.all() else Params(np.nan * params.coef, params.intercept)
    return params


def _decoded(recoding: Recoding, params: Params) -> Params:
    """Give the caller's parameters, with any thresholds in the place of the intercept."""
    with np.errstate(invalid="ignore"):
        params, thresholds = recoding.decode(params)
    return params if thresholds is None else Params(params.coef, thresholds)


def _refit(
    study: Study, data: Data, answer: Answer, rotated: Rotated, draw: Draw, total: int, chunk_size: Any, count: Any
) -> tuple[Params, np.ndarray]:
    kept = answer.unaliased(np.arange(data.X.shape[1]))
    if answer.has_aliased:
        rotated = study.rotated(data.of(kept), None)
    start = rotated.answer.params if answer.status is Status.CONVERGED else None
    refitter = Refitter(rotated.data, start, study.tol, study.max_steps, chunk_size)
    refits = refitter.run(lambda size: Variants(weight=draw(size)), total, count, _limits)
    coef, intercept = rotated.turn_back(refits.params)
    if answer.has_aliased:
        coef, found = np.full((total, *answer.params.coef.shape), np.nan), coef
        coef[:, kept] = found
    return Params(coef, intercept), refits.status


def _acceleration(study: Study, data: Data, rotated: Rotated, scheme: Scheme) -> np.ndarray:
    """Return BCa's acceleration: a sixth of the skewness of the sum of the drawn units' influences."""
    require_single_rows(data)
    by_cluster = None if scheme.clusters is None else np.zeros((scheme.n_units, *data.theta_shape))
    omitted = observation_weights(data, study.weight_kind if by_cluster is None else None)
    powers, repeats = np.zeros((3, *data.theta_shape)), data.weights() / omitted

    def add(moves: np.ndarray, repeats: np.ndarray) -> None:
        powers[:] += [np.einsum("n,n...->...", repeats, power) for power in (moves, moves**2, moves**2 * moves)]

    for block, moves in moves_without(rotated, omitted, linear=True):
        theta = -np.concatenate([moves.intercept[:, None], moves.coef], axis=1)
        if by_cluster is None or scheme.clusters is None:
            add(theta, repeats[block.rows])
        else:
            np.add.at(by_cluster, scheme.clusters[block.rows], theta)
    if by_cluster is not None:
        add(by_cluster, np.ones(len(by_cluster)))
    first, second, third = powers
    mean = first / scheme.n_units  # not 0 under a penalty
    spread, skew = second - mean * first, third - 3 * mean * second + 2 * mean**2 * first
    return skew / (6 * np.where(spread > 0, spread, np.inf) ** 1.5)
