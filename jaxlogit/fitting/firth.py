"""Firth's (1993) bias-reduced fit, which is finite even where the classes are separated."""

import numpy as np

from jaxlogit.diagnostics.aliasing import find_aliasing
from jaxlogit.estimation.reference import Likelihood, read_likelihood, require_model_size
from jaxlogit.estimation.search import JOB, Search
from jaxlogit.inputs.data import Data
from jaxlogit.optim.backtracking import NewtonRun
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.scaling import robust_scaling
from jaxlogit.status import Status


def fit_firth(data: Data, tol: float | None, max_steps: int, reference: int = 0) -> tuple[Answer, Likelihood]:
    """Fit with Firth's penalty. Return the answer, and the likelihood of the columns that are not aliased."""
    if not data.penalty.is_unpenalised.all() or data.penalty.is_bounded.any():
        raise ValueError("firth=True is a penalty of its own, and cannot be combined with alpha or bounds.")
    if not data.loss.is_logistic or data.recoding:
        raise ValueError("firth=True is for the logistic model, and takes no loss, ordinal, strata or prior_mean.")
    data.peers.refuse(JOB)
    require_model_size(data.n_counted_rows, data.theta_shape[0], len(data.labels.classes) - 1, JOB)
    data.X.require_finite()
    plain, aliased = read_likelihood(data, kept := np.arange(data.X.shape[1]), reference), kept[:0]
    if not (is_sound := plain.terms.is_well_conditioned(plain.data.weights())):
        aliasing = find_aliasing(data, robust_scaling(data))
        aliased = aliased if aliasing is None else aliasing.aliased - 1
        plain = read_likelihood(data, kept := np.delete(kept, aliased), reference)
    likelihood = plain if is_sound else plain.well_conditioned()
    found = Search(likelihood, max_steps).optima()[0]
    phi = found.params.reshape(len(likelihood.others), -1)
    # In the caller's units the information differs by a constant factor.
    rows = np.concatenate([np.zeros(int(data.fit_intercept), np.intp), 1 + kept])
    cost = float(found.cost) + len(phi) * float(np.linalg.slogdet(likelihood.terms.to_raw[rows] @ np.eye(len(rows)))[1])
    return Answer(
        likelihood.to_params(phi), cost, int(found.steps), status_of(found, tol, max_steps), None, aliased
    ), plain


def status_of(found: NewtonRun, tol: float | None, max_steps: int) -> Status:
    if found.gain <= (tol or 1e-8) / 100:
        return Status.CONVERGED
    return Status.MAX_STEPS if found.steps >= max_steps else Status.STALLED
