"""Choosing between the two default solvers, and checking their verdict."""

from dataclasses import replace

import numpy as np

from jaxlogit.diagnostics.separation import confirm_separation
from jaxlogit.fitting.default import fit_default
from jaxlogit.fitting.proximal import fit_proximal
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import exact_cost
from jaxlogit.preparation.placement import DesignCache, is_small
from jaxlogit.preparation.reduction import Narrowing
from jaxlogit.row_loss import LOGISTIC
from jaxlogit.status import Status

START_TOLERANCE, _START_STEPS = 1e-5, 200
_MOST_FLOAT64_WEIGHT = 1e6  # a weight on a standardised column that leaves a float64 score with ten digits


def fit_any(data: Data, init: Params | None, tol: float | None, max_steps: int, history: bool = False) -> Answer:
    """Fit with the default solver for the data's penalty. Call it with 64-bit types enabled."""
    if narrowing := Narrowing.find(data):
        answer = fit_any(data.of(narrowing.columns), narrowing.narrow(init), tol, max_steps, history)
        return narrowing.widen(Answer.stack(answer)).at(0, data.X.shape[1])._replace(history=answer.history)
    with DesignCache(data) as cache:
        answer = fit_cached(data, cache, init, tol, max_steps, history)
        is_coarse = cache.dtype is np.float32 and data.tolerance < 1e-6
    # In many rows the rounding of the scores averages out of the cost, but not for a dummy whose weight has run away.
    may_cancel = (is_small(data) or answer.status is Status.SEPARATED) and not data.X.spread
    cancels = may_cancel and bool(np.any(np.abs(answer.params.coef.T) > _MOST_FLOAT64_WEIGHT * cache.scaling.scale))
    return answer._replace(cost=exact_cost(data, answer.params, cancels)) if is_coarse or cancels else answer


def fit_cached(
    data: Data, cache: DesignCache, init: Params | None, tol: float | None, max_steps: int, history: bool = False
) -> Answer:
    """Fit with the default solver, on a copy of X that other fits share.

    The cost may have the rounding of float32 products.
    """
    init = logistic_start(data, cache) if init is None and max_steps else init
    answer = (fit_default if data.penalty.is_smooth else fit_proximal)(data, cache, init, tol, max_steps, history)
    if np.isinf(answer.params.coef).any():
        column = data.X.name(np.argwhere(np.isinf(answer.params.coef))[0, 0])
        raise ValueError(
            f"The values in X's column {column!r} are so small that its coefficient overflows. Rescale it."
        )
    return answer


def logistic_start(data: Data, cache: DesignCache) -> Params | None:
    """Fit the cross-entropy roughly if the loss may not be convex, so that its own fit finds the minimum near that."""
    if not data.loss.may_be_concave:
        return None
    return fit_cached(replace(data, loss=LOGISTIC, link=None), cache, None, START_TOLERANCE, _START_STEPS).params


def checked(data: Data, answer: Answer, tol: float | None, max_steps: int) -> Answer:
    """Put a verdict of separation to the exact check, which needs the cost at its infimum.

    What passed for separation may be a distant optimum, whose cost has been reached but perhaps not its scores.
    """
    if answer.status is not Status.SEPARATED or (tol or 0) > data.tolerance:
        return answer
    if (answer := confirm_separation(data, answer)).status is not Status.CONVERGED:
        return answer
    left, has_history = max_steps - answer.steps, answer.history is not None
    further = fit_any(replace(data, has_optimum=True), answer.params, tol, left, has_history)
    if further.status in (Status.SEPARATED, Status.STALLED):
        return answer  # float64 can tell no more
    return answer.continued(further)._replace(aliased=answer.aliased)
