"""An estimate polished to rounding, with the inverse of its information."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.diagnostics.cone import Cone, find_cone
from jaxlogit.estimation.reference import Likelihood
from jaxlogit.estimation.terms import WELL_CONDITIONED
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.status import ConvergenceError

_MOST_STEPS = 8  # from a fit, Newton's method needs more only in trouble
_SETTLED = 1e-7  # the most that a last step may change a score, and so the information


class Optimum(NamedTuple):
    """Under separation, that of the limiting model, in which `cone` holds the directions that no longer count."""

    likelihood: Likelihood
    phi: np.ndarray
    logs: np.ndarray
    root: np.ndarray  # root rootᵀ is the inverse of the information
    cone: Cone | None
    pins: np.ndarray | None  # what stands in for the information along the cone
    null: np.ndarray | None = None  # the directions that aliasing leaves free, in the caller's terms: (1 + p, aliased)

    def contrasts(self) -> Any:
        """What takes flattened phi to the caller's intercept and weights, for each class in turn."""
        rows, m = self.likelihood.terms.to_raw, len(self.phi)
        if m == 1:
            return rows
        from scipy.sparse import block_diag

        return np.kron(np.eye(m), rows) if isinstance(rows, np.ndarray) else block_diag([rows] * m, "csr")


def settle(likelihood: Likelihood, params: Params, is_separated: bool, firth: bool) -> Optimum:
    """From a fit. Firth's is taken as it is."""
    if not is_separated and (found := _polish(likelihood, likelihood.to_phi(params), None, firth, WELL_CONDITIONED)):
        return found
    likelihood = likelihood.well_conditioned()
    phi = likelihood.to_phi(params)
    if (cone := None if firth else find_cone(likelihood, phi, likelihood.logs(phi))) is not None:
        likelihood = likelihood.ruling_out(cone.impossible)
    if found := _polish(likelihood, phi, cone, firth, 0):
        return found
    raise ConvergenceError("The information matrix is singular to within rounding. Drop nearly collinear columns.")


def _polish(
    likelihood: Likelihood, phi: np.ndarray, cone: Cone | None, firth: bool, least_pivot: float
) -> Optimum | None:
    """By Newton's steps. That one is short in every score proves that an optimum exists."""
    matrix, axes, last = likelihood.terms.matrix, None, np.inf
    if cone is not None:
        axes = np.linalg.qr(cone.span)[0]
        phi = phi - (axes @ (phi.ravel() @ axes)).reshape(phi.shape)

    def newton_step(phi: np.ndarray, root: np.ndarray) -> np.ndarray:
        return (root @ ((likelihood.residuals(phi) @ matrix).ravel() @ root)).reshape(phi.shape)

    for _ in range(_MOST_STEPS):
        logs = likelihood.logs(phi)
        information = likelihood.information(logs)
        pins = None if axes is None else (np.diagonal(information).mean() or 1) * axes @ axes.T
        root, pivot = inverse_factor(information if pins is None else information + pins)
        if not pivot > least_pivot:
            return None
        if firth:
            return Optimum(likelihood, phi, logs, root, cone, pins)
        step = newton_step(phi, root)
        # A class that is all but ruled out has a score of no consequence, which outliers can leave far from settled.
        move = np.max(np.abs(matrix @ step.T).max(axis=1), where=np.sum(logs > -50, axis=0) > 1, initial=0)
        phi, move = phi - step, likelihood.data.peers.max(move)
        if move <= _SETTLED or last / 2 < move <= 1e3 * _SETTLED:
            return Optimum(likelihood, phi, logs, root, cone, pins)
        if _SETTLED < move**2 < 0.01:  # a step leaves about its square, which the same information can mend
            phi = phi - newton_step(phi, root)
        last = move
    return None
