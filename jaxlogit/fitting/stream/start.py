"""What a stream's sample can tell: where to start, and perhaps the curvature."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.null_model import null_model
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.fitting.stream.passes import Stream
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.optim import Penalty
from jaxlogit.solver.piecemeal import Wanted
from jaxlogit.status import Status

_ROWS_PER_TERM = 20  # with fewer, a step on the sample's Hessian leaves over a twentieth of the excess cost
_LEAST_SHARE = 0.15  # of any direction's curvature, in each half of the sample


class Start(NamedTuple):
    theta: np.ndarray
    hessian: np.ndarray | None  # the sample's, if that stands for the whole stream's
    may_be_aliased: bool


def find_start(stream: Stream, scaling: Scaling, penalty: Penalty, init: Params | None, use_newton: bool) -> Start:
    """If the sample has a finite optimum and no aliased column, so has the whole."""
    sample, n = stream.sample, stream.sample.X.shape[0]
    pilot = fit_any(sample, None, None, default.MAX_STEPS)
    theta, hessian = scaling.to_theta(pilot.params), None
    if pilot.status is Status.CONVERGED and not pilot.has_aliased and use_newton and n >= _ROWS_PER_TERM * theta.size:
        hessian = _steady_hessian(stream, scaling, theta, penalty)
    if hessian is None:
        theta = scaling.to_theta(_cautious_fit(stream, scaling)) if n >= theta.size else null_model(sample)[0]
    if init is not None:

        def cost(theta: np.ndarray) -> Any:
            misfit = stream.sample_sums(np.arange(n), scaling, theta, Wanted()).value
            return misfit + np.sum(penalty.l1 * np.abs(theta.ravel()) + penalty.l2 * theta.ravel() ** 2 / 2)

        # The pilot has fitted the sample's noise too, by about half a row's weight for each term.
        leeway = 3 * theta.size * sample.weights().mean() / scaling.unit
        theta = given if cost(given := scaling.to_theta(init)) <= cost(theta) + leeway else theta
    return Start(np.clip(theta.ravel(), penalty.lower, penalty.upper).reshape(theta.shape), hessian, pilot.has_aliased)


def _steady_hessian(stream: Stream, scaling: Scaling, theta: np.ndarray, penalty: Penalty) -> np.ndarray | None:
    """None if some direction rests on a few rows, which shows in that the two halves of the sample disagree."""
    halves = np.array_split(np.random.default_rng(0).permutation(stream.sample.X.shape[0]), 2)
    first, second = (stream.sample_sums(rows, scaling, theta, Wanted(hessian=True)).curvature for rows in halves)
    moving, shift = penalty.lower < penalty.upper, np.zeros(())
    if theta.ndim == 2:  # a shift across classes has no curvature in either half
        by_term = np.diagonal(first).reshape(theta.shape).mean(axis=1)
        shift = np.kron(np.diag(by_term), np.ones((theta.shape[1],) * 2))
    own, total = (
        (matrix + shift * share)[np.ix_(moving, moving)] for matrix, share in ((first, 0.5), (first + second, 1))
    )
    root, pivot = inverse_factor(total)
    if not pivot > 1e-9:
        return None
    shares = np.linalg.eigvalsh(root.T @ own @ root)
    return first + second if np.all(np.abs(shares - 0.5) < 0.5 - _LEAST_SHARE) else None


def _cautious_fit(stream: Stream, scaling: Scaling) -> Params:
    """With a ridge worth a fraction of a sampled row, so that a column with few rows in the sample stays near 0."""
    sample, (_, _, _, lower, _) = stream.sample, stream.sample.penalty
    factors = sample.penalty.ridge + 0.25 * sample.weights().mean() / scaling.scale**2
    endless = np.full_like(lower, np.inf)
    penalty = sample.penalty._replace(alpha=1.0, l1_ratio=0.0, factors=factors, lower=-endless, upper=endless)
    return fit_any(replace(sample, penalty=penalty), None, 1e-6, default.MAX_STEPS).params
