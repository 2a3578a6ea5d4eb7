"""Fits and paths with L1 or bounds, in the caller's units."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.fitting import default
from jaxlogit.fitting.proximal_driver import Optima, ProximalDriver
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.regularization import Regularization
from jaxlogit.model import Params
from jaxlogit.optim.loop import trimmed
from jaxlogit.preparation.answers import Answer, PathSegment
from jaxlogit.preparation.placement import DesignCache, float32_suffices, is_small
from jaxlogit.preparation.scaling import Scaling
from jaxlogit.solver.proximal import plan
from jaxlogit.solver.traced.nonsmooth import is_unbounded
from jaxlogit.status import Status
from jaxlogit.tracing import namespace

_HEAD_STEPS = 25  # on an eighth of the rows, they take as long as three on all
_MOST_POLISHED_PATH = 2**15  # entries of X times classes, up to which a path's extra steps cost next to nothing


def fit_proximal(
    data: Data, cache: DesignCache, init: Params | None, tol: float | None, max_steps: int, history: bool
) -> Answer:
    diagnosis = diagnose(data)
    if init is None and max_steps and float32_suffices(data, tol):
        init = _head_start(data, cache)
    driver = ProximalDriver(diagnosis.without_aliased(data), cache, init, tol, max_steps, polish=is_small(data))
    if history:
        driver.record_history()
    (segment,) = segments(driver, np.array([data.penalty.alpha]), diagnosis)
    answer = segment.answer(0, data.X.shape[1])
    record = trimmed(jax.device_get(driver.position.history), answer.steps)
    return answer._replace(history=jax.tree.map(lambda series: cache.scaling.unit * series, record))


def _head_start(data: Data, cache: DesignCache) -> Params | None:
    """A rough fit to the first rows of a tall table, which saves the first and most wasteful steps on them all.

    None where those rows could be separated, or have other shares of the classes, as in a sorted table.
    """
    totals, rows = data.labels.totals, plan.head_rows(cache.shape, data.n_rows, data.labels.totals)
    if rows is None or data.can_separate or data.X.spread:
        return None
    head = data.labels._replace(targets=data.labels.targets[:rows]).reweighted(data.weights()[:rows]).totals
    share = head.sum() / totals.sum()
    if np.any(head <= share * totals / 2):
        return None
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    driver = ProximalDriver(data, cache, None, cache.shape.size / rows, _HEAD_STEPS, polish=False, head=rows)
    while not (optima := driver.advance(np.array([share * data.penalty.alpha]))).status:
        pass
    return in_callers_units(optima, data, cache.scaling).answer(0, data.X.shape[1]).params


def follow_path(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[PathSegment]:
    """For descending alphas, either all positive or all 0. Each `next` needs 64-bit types enabled."""
    data = data.at(alphas[0])
    diagnosis, polish = diagnose(data), data.n_rows * np.prod(data.theta_shape) <= _MOST_POLISHED_PATH
    driver = ProximalDriver(diagnosis.without_aliased(data), cache, init, tol, max_steps, bool(polish))
    yield from segments(driver, alphas, diagnosis)


class _Diagnosis(NamedTuple):
    """Only unpenalised columns can be aliased or can separate the classes, so a smooth fit to them alone tells."""

    aliased: np.ndarray
    separating: np.ndarray | None

    def without_aliased(self, data: Data) -> Data:
        if not len(self.aliased):
            return data
        lower, upper = data.penalty.lower.copy(), data.penalty.upper.copy()
        lower[self.aliased] = upper[self.aliased] = 0
        return replace(data, penalty=data.penalty._replace(lower=lower, upper=upper))


def fit_columns(data: Data, columns: np.ndarray) -> Answer:
    """Fit those columns alone, with no bounds. The columns that the answer names are numbered as in `data`."""
    part = data.of(columns)
    part = replace(part, penalty=part.penalty.without_bounds())
    found = default.fit_default(part, DesignCache(part), None, None, default.MAX_STEPS, history=False)
    aliased, separating = (None if named is None else columns[named] for named in (found.aliased, found.separating))
    return found._replace(aliased=aliased, separating=separating)


def diagnose(
    data: Data, unbounded: np.ndarray | None = None, fit_columns: Callable[[Data, np.ndarray], Answer] = fit_columns
) -> _Diagnosis:
    unbounded = ~data.penalty.is_bounded if unbounded is None else unbounded
    columns = np.flatnonzero(data.penalty.is_unpenalised & unbounded)
    if not len(columns):
        return _Diagnosis(columns, columns if data.fit_intercept and not data.labels.totals.all() else None)
    found = fit_columns(data, columns)
    return _Diagnosis(columns[:0] if found.aliased is None else found.aliased, found.separating)


def segments(
    driver: ProximalDriver, alphas: np.ndarray, diagnosis: _Diagnosis, diagnose: Callable[..., _Diagnosis] = diagnose
) -> Iterator[PathSegment]:
    data, done = driver.data, 0
    while done < len(alphas):
        optima = driver.advance(alphas[done:])
        if not optima.status:
            continue
        done += len(optima.status)
        segment, separating = in_callers_units(optima, data, driver.cache.scaling), diagnosis.separating
        if separating is None and (data.penalty.is_unpenalised & data.penalty.is_bounded).any():
            # A column that is bounded only on the side that it has moved away from can separate the classes too.
            coef = segment.answer(-1, data.X.shape[1]).params.coef
            separating = diagnose(data, is_unbounded(coef, data.penalty.lower, data.penalty.upper)).separating
        if separating is not None:
            stopped = Status.CONVERGED, Status.STALLED, Status.ROUNDED
            segment = segment._replace(status=[Status.SEPARATED if s in stopped else s for s in segment.status])
        yield segment._replace(aliased=diagnosis.aliased, separating=separating)


def in_callers_units(optima: Optima, data: Data, scaling: Scaling) -> PathSegment:
    n_points, n_scores = len(optima.status), int(np.prod(data.labels.score_shape))
    if optima.terms is None:
        columns, theta = np.arange(data.X.shape[1]), optima.values.reshape(n_points, -1, n_scores)
        theta = theta[:, : 1 + len(columns)]
    else:
        used = (optima.values != 0) | (optima.terms < n_scores)
        rows, position = np.unique(optima.terms[used] // n_scores, return_inverse=True)
        columns, theta = rows[1:] - 1, np.zeros((n_points, len(rows), n_scores))
        theta[np.nonzero(used)[0], position, optima.terms[used] % n_scores] = optima.values[used]
    penalty, scaling = data.penalty.of(columns), scaling.of(columns)
    coef = theta[:, 1:] * scaling.scale[:, None]
    intercept = theta[:, 0] - scaling.shift(coef.transpose(1, 2, 0))
    endings = zip(optima.status, scaling.blurs(coef, data.tolerance), strict=True)
    status = [Status.ROUNDED if blurred and ending is Status.CONVERGED else ending for ending, blurred in endings]
    if n_scores > 1:
        coef, intercept = centred_coef(coef, penalty), intercept - intercept.mean(axis=1, keepdims=True)
    coef = np.clip(coef, penalty.lower[:, None], penalty.upper[:, None]) + 0.0  # adding 0 turns -0.0 into 0.0
    if n_scores == 1:
        coef, intercept = coef[..., 0], intercept[..., 0]
    return PathSegment(columns, coef, intercept, scaling.unit * optima.cost, optima.steps, status)


def centred_coef(coef: Buffer, penalty: Regularization) -> Buffer:
    """Remove what shift across classes, the last axis, the penalty and the bounds leave free."""
    xp, by_mean = namespace(coef), penalty.is_unpenalised | (penalty.l1_ratio == 0)
    # A median of a whole path takes a sort, so the host works it out only for the lasso.
    median = xp.median(coef, axis=-1) if xp is not np or penalty.l1_ratio == 1 else 0
    shift = xp.where(by_mean, coef.mean(axis=-1), xp.where(penalty.l1_ratio == 1, median, 0))
    least, most = coef.max(axis=-1) - penalty.upper, coef.min(axis=-1) - penalty.lower
    return coef - xp.where(shift < least, least, xp.where(shift > most, most, shift))[..., None]
