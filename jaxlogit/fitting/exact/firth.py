"""Firth's (1993) bias-reduced fit, which is finite even where the classes are separated."""

import numpy as np

from jaxlogit.fitting.aliasing import find_aliasing
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.exact.likelihood import Likelihood, read_likelihood, require_model_size
from jaxlogit.fitting.journey import null_model
from jaxlogit.fitting.result import Answer
from jaxlogit.fitting.scaling import robust_scaling
from jaxlogit.model import Params
from jaxlogit.solver.likelihood.firth import minimize_firth
from jaxlogit.status import Status

JOB = "Firth's fit"


def fit_firth(data: Data, tol: float | None, max_steps: int) -> Answer:
    """Call it with 64-bit types enabled."""
    if not data.penalty.is_unpenalised.all() or data.penalty.is_bounded.any():
        raise ValueError("firth=True is a penalty of its own, and cannot be combined with alpha or bounds.")
    require_model_size(data.n_counted_rows, data.theta_shape[0], len(data.labels.classes) - 1, JOB)
    data.X.require_finite()
    aliasing = find_aliasing(data, robust_scaling(data))
    aliased = np.zeros(0, np.intp) if aliasing is None else aliasing.aliased - 1
    likelihood = read_likelihood(data, kept := np.delete(np.arange(data.X.shape[1]), aliased))
    likelihood = likelihood._replace(terms=likelihood.terms.orthogonalized(likelihood.data.weights(), always=True))
    null = null_model(data)[0]
    start = likelihood.to_phi(Params(null[1:], null[0]))
    phi, value, steps, status = solve_firth(likelihood, start, np.eye(start.size), tol, max_steps)
    # In the caller's units the information differs by a constant factor.
    to_raw = likelihood.terms.to_raw[np.concatenate([np.zeros(int(data.fit_intercept), np.intp), 1 + kept])]
    cost = value + len(phi) * float(np.linalg.slogdet(to_raw)[1])
    return Answer(likelihood.to_params(phi), cost, steps, status, None, aliased)


def solve_firth(
    likelihood: Likelihood, start: np.ndarray, free: np.ndarray, tol: float | None, max_steps: int
) -> tuple[np.ndarray, float, int, Status]:
    """Along the columns of `free`. Call it with 64-bit types enabled."""
    inputs = likelihood.model(JOB), start.ravel(), free, np.float64(1e-8 if tol is None else tol), np.int32(max_steps)
    phi, value, steps, status = map(np.asarray, compiled(minimize_firth, likelihood.data)(*inputs))
    return phi.reshape(start.shape), float(value), int(steps), Status(int(status))
