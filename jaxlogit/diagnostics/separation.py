"""Checking a solver's verdict of separation, and naming the columns that are involved."""

from contextlib import suppress

import numpy as np

from jaxlogit.diagnostics.aliasing import Aliasing
from jaxlogit.diagnostics.cone import MOST_SUSPECT, Cone, TooLarge, can_find_cone, find_cone, suspect_below
from jaxlogit.estimation.reference import MOST_COEFFICIENTS, MOST_MODEL_ENTRIES, Likelihood, read_likelihood
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import class_logs, host_scores
from jaxlogit.solver.problem import centred
from jaxlogit.solver.solution import PERFECT_FIT, Solution
from jaxlogit.status import Status


def confirm_separation(data: Data, answer: Answer) -> Answer:
    """Check a verdict of separation exactly, and name just the columns that diverge.

    Where the check does not apply, or is too large, the verdict stands.
    """
    if not _can_check(data):
        return answer
    try:
        likelihood, cone = _cone(data, answer)
    except TooLarge:
        return answer._replace(unconfirmed=True)
    free = data.penalty.is_unpenalised
    if cone is None:  # the cost is at its limit, so that is an optimum, unless it is all penalty too weak to be felt
        is_perfect = answer.cost <= 2 * PERFECT_FIT * data.mean_weight
        is_optimum = free.all() or (data.penalty.is_smooth and not is_perfect)
        return answer._replace(status=Status.CONVERGED, separating=None) if is_optimum else answer
    prominent = np.zeros(0, np.intp) if answer.separating is None else answer.separating
    if len(answer.unaliased(prominent)) < len(prominent):
        return answer  # an aliased column can stand for many others, and the solver has named the fewest
    by_class = np.split(cone.span, len(likelihood.others))
    moves = np.hstack([cone._replace(span=part).moves(likelihood.terms.to_raw) for part in by_class])
    involved = np.flatnonzero(moves[1:].any(axis=1))
    named = np.concatenate([prominent[np.isin(prominent, involved)], np.setdiff1d(involved, prominent)])
    return answer._replace(separating=named)


def unsigned_terms(data: Data, answer: Answer) -> np.ndarray:
    """Mark the entries of theta that could tend to either infinity, as far as the exact check can tell."""
    from scipy.sparse import csr_array, kron

    with suppress(TooLarge):
        likelihood, cone = _cone(data, answer) if _can_check(data) else (None, None)
        if likelihood and cone:
            K = len(data.labels.classes)
            by_class = (np.eye(K) - 1 / K)[:, likelihood.others] if K > 2 else np.ones((1, 1))
            limits = cone.limits(kron(by_class, csr_array(likelihood.terms.to_raw), "csr"))
            return np.isnan(limits).reshape(data.theta_shape[::-1]).T
    return np.zeros(data.theta_shape, bool)


def _can_check(data: Data) -> bool:
    free = data.penalty.is_unpenalised
    return bool(
        can_find_cone(data) and free.any() and not (free & data.penalty.is_bounded).any() and data.labels.totals.all()
    )


def _cone(data: Data, answer: Answer) -> tuple[Likelihood, Cone | None]:
    """Find the separating directions of the unpenalised columns, if there are any."""
    columns = answer.unaliased(np.flatnonzero(data.penalty.is_unpenalised))
    entries = data.X.matrix.nnz if isinstance(data.X, SparseFeatures) else data.n_rows * len(columns)
    if (len(columns) + 1) * (len(data.labels.classes) - 1) > MOST_COEFFICIENTS or entries > MOST_MODEL_ENTRIES:
        raise TooLarge
    likelihood = read_likelihood(data, columns).well_conditioned()
    scores = host_scores(data, answer.params)
    logs = class_logs(data, scores[data.weights() > 0].reshape(-1, scores.size // data.X.shape[0]).T)
    cone = find_cone(likelihood, likelihood.to_phi(answer.params), logs)
    if cone is None and suspect_below(likelihood, logs) > MOST_SUSPECT:
        raise TooLarge
    return likelihood, cone


def runaway_columns(solution: Solution, aliasing: Aliasing | None) -> np.ndarray:
    """Return the columns whose coefficients the cost no longer holds in place, the most prominent first."""
    perfect = solution.is_perfect
    directions = np.array([centred(direction) for direction in ([solution.theta] if perfect else solution.probes)])
    directions = np.moveaxis(directions.reshape(*directions.shape[:2], -1), 1, 0)
    if aliasing is not None and not perfect:
        directions = aliasing.sparsest(directions)
    size = np.mean(directions**2, axis=1).max(axis=1)
    named = (
        size > 0
        if perfect
        else (size * min(solution.probed_distance, 1e-8 * solution.value) > 0.05) | (size > 1e-2 * size.max())
    )
    order = np.argsort(-size[1:], kind="stable")
    return order[named[1:][order]]
