"""Firth's (1993) bias-reduced fit, which is finite even where the classes are separated."""

import numpy as np

from jaxlogit.fitting.aliasing import find_aliasing
from jaxlogit.fitting.answers import Answer
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.exact.likelihood import Likelihood, read_likelihood, require_model_size
from jaxlogit.fitting.journey import null_model
from jaxlogit.fitting.precision import in_float64
from jaxlogit.fitting.scaling import robust_scaling
from jaxlogit.fitting.turns import Turns, in_turns
from jaxlogit.model import Params
from jaxlogit.solver.likelihood.scoring import Scored, score, scoring_job
from jaxlogit.status import Status

JOB = "Firth's fit"
_BRIEF_STEP = 5e6  # nanoseconds: a fit of such steps is over before anyone would interrupt it
_score_in_turns = in_turns(scoring_job)


def fit_firth(data: Data, tol: float | None, max_steps: int, reference: int = 0) -> tuple[Answer, Likelihood]:
    """The fit, and the likelihood of the columns that are not aliased."""
    if not data.penalty.is_unpenalised.all() or data.penalty.is_bounded.any():
        raise ValueError("firth=True is a penalty of its own, and cannot be combined with alpha or bounds.")
    data.peers.refuse(JOB)
    require_model_size(data.n_counted_rows, data.theta_shape[0], len(data.labels.classes) - 1, JOB)
    data.X.require_finite()
    plain, aliased = read_likelihood(data, kept := np.arange(data.X.shape[1]), reference), kept[:0]
    if not (is_sound := plain.terms.is_well_conditioned(plain.data.weights())):
        aliasing = find_aliasing(data, robust_scaling(data))
        aliased = aliased if aliasing is None else aliasing.aliased - 1
        plain = read_likelihood(data, kept := np.delete(kept, aliased), reference)
    likelihood = plain if is_sound else plain.well_conditioned()
    found = maximize(likelihood, None, max_steps, firth=True)
    # In the caller's units the information differs by a constant factor.
    rows = np.concatenate([np.zeros(int(data.fit_intercept), np.intp), 1 + kept])
    cost = float(found.value) + len(found.phi) * float(
        np.linalg.slogdet(likelihood.terms.to_raw[rows] @ np.eye(len(rows)))[1]
    )
    return Answer(
        likelihood.to_params(found.phi), cost, int(found.steps), status_of(found, tol, max_steps), None, aliased
    ), plain


def maximize(likelihood: Likelihood, free: np.ndarray | None, max_steps: int, firth: bool) -> Scored:
    """From the null model, or from 0 along the columns of `free`."""
    null = null_model(likelihood.data)[0] * (free is None)
    start, model = likelihood.to_phi(Params(null[1:], null[0])), likelihood.model(JOB)
    inputs, step_time = (model, start.ravel(), free, np.int32(max_steps)), 0.1 * len(model.y) * start.size**2
    with in_float64():
        if step_time < _BRIEF_STEP:
            found = compiled(score, likelihood.data, "firth")(*inputs, firth)
        else:
            found = _score_in_turns(likelihood.data, Turns(step_time), *inputs, firth=firth)
    phi, *rest = map(np.asarray, found)
    return Scored(phi.reshape(start.shape), *rest)


def status_of(found: Scored, tol: float | None, max_steps: int) -> Status:
    if found.gain <= (tol or 1e-8) / 100:
        return Status.CONVERGED
    return Status.MAX_STEPS if found.steps >= max_steps else Status.STALLED
