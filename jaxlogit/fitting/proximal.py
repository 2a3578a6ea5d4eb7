"""Fits and paths with L1 or bounds, in the caller's units."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.proximal_driver import ProximalDriver
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.optim.loop import trimmed
from jaxlogit.preparation.answers import Answer, PathSegment
from jaxlogit.preparation.placement import DesignCache, float32_suffices, is_small
from jaxlogit.solver.proximal import plan
from jaxlogit.solver.traced.nonsmooth import is_unbounded
from jaxlogit.status import Status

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
    (segment,) = driver.follow(np.array([share * data.penalty.alpha]))
    return segment.answer(0, data.X.shape[1]).params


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
    data = driver.data
    for segment in driver.follow(alphas):
        separating = diagnosis.separating
        if separating is None and (data.penalty.is_unpenalised & data.penalty.is_bounded).any():
            # A column that is bounded only on the side that it has moved away from can separate the classes too.
            coef = segment.answer(-1, data.X.shape[1]).params.coef
            separating = diagnose(data, is_unbounded(coef, data.penalty.lower, data.penalty.upper)).separating
        if separating is not None:
            stopped = Status.CONVERGED, Status.STALLED, Status.ROUNDED
            segment = segment._replace(status=[Status.SEPARATED if s in stopped else s for s in segment.status])
        yield segment._replace(aliased=diagnosis.aliased, separating=separating)
