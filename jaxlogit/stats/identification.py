"""Which terms of a fit have no one finite value."""

import numpy as np

from jaxlogit.diagnostics.aliasing import find_aliasing
from jaxlogit.diagnostics.separation import unsigned_terms
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer, stacked
from jaxlogit.preparation.evaluation import class_logs, host_scores
from jaxlogit.preparation.scaling import robust_scaling
from jaxlogit.status import Status


def limits(data: Data, answer: Answer) -> Params:
    """Give the parameters, with ±infinity for those that run away and NaN for those that the data do not determine."""
    theta = stacked(answer.params)
    if answer.status is Status.SEPARATED:
        running = _undetermined(data, data.weights() * _is_uncertain(data, answer))
        running[1:] &= ~data.penalty.is_bounded
        running[[] if answer.separating is None else 1 + answer.separating] = True
        theta[running] = np.copysign(np.inf, theta[running])
        if not data.labels.totals.all():  # the intercept alone rules out a class with no rows, whatever its weights
            theta[1:][data.penalty.is_unpenalised] = np.nan
    elif answer.status is not Status.CONVERGED:
        theta[:] = np.nan
    if answer.has_aliased:
        theta[_undetermined(data, data.weights())] = np.nan
    return Params(theta[1:], theta[0])


def signed_limits(data: Data, answer: Answer) -> Params:
    """Give `limits`, with NaN also for a term that could run away in either direction."""
    theta = stacked(limits(data, answer))
    if np.isinf(theta).sum() > 1:  # one term alone can go only the way that it went
        theta[unsigned_terms(data, answer)] = np.nan
    return Params(theta[1:], theta[0])


def _is_uncertain(data: Data, answer: Answer) -> np.ndarray:
    """Mark the rows whose probabilities have not been driven to 0. Only they pin anything down."""
    scores = host_scores(data, answer.params)
    least = class_logs(data, scores.reshape(len(scores), -1).T).min(axis=0)
    return least > np.log(1e-6 + data.tolerance * answer.cost / data.mean_weight)


def _undetermined(data: Data, weight: np.ndarray) -> np.ndarray:
    """Mark the terms, (1 + p,), in some unpenalised combination that is 0 in all rows with that weight."""
    free = np.concatenate([[data.fit_intercept], data.penalty.is_unpenalised])
    null = null_directions(data.reweighted(weight)) if weight.any() else None
    return free if null is None else free & null.any(axis=1)


def null_directions(data: Data) -> np.ndarray | None:
    """Give for each aliased column the theta that changes no score and has −1 for it: (1 + p, aliased)."""
    scaling = robust_scaling(data)
    if (aliasing := find_aliasing(data, scaling)) is None:
        return None
    null = aliasing.null(data.theta_shape[0])
    null[np.abs(null) < 1e-7 * np.abs(null).max(axis=0, initial=0)] = 0
    null[1:] *= scaling.scale[:, None]
    shifts = np.concatenate([[1], -scaling.centre])[:, None] * null
    null[0] = np.where(np.abs(shifts.sum(axis=0)) > 1e-9 * np.abs(shifts).sum(axis=0), shifts.sum(axis=0), 0)
    return null / scaling.scale[aliasing.aliased - 1]
