"""An estimate polished to rounding, with the inverse of its information."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.diagnostics.cone import Cone, can_find_cone, find_cone
from jaxlogit.estimation.reference import Likelihood
from jaxlogit.estimation.terms import WELL_CONDITIONED
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.optim.backtracking import BacktrackingState, NewtonStep, is_near, newton_steps
from jaxlogit.status import ConvergenceError

_MOST_STEPS = 8  # from a fit, Newton's method needs more only in trouble
_ROUNDING = 1e-12  # of the cost
_SETTLED = 1e-7  # the most that a last step may change a score, and so the information


class Optimum(NamedTuple):
    """An Optimum holds the estimate `phi`, and a factor of the inverse of its information.

    Under separation it is that of the limiting model, in which `cone` holds the directions that no longer count.
    """

    likelihood: Likelihood
    phi: np.ndarray
    logs: np.ndarray
    root: np.ndarray  # root rootᵀ is the inverse of the information
    cone: Cone | None
    pins: np.ndarray | None  # what stands in for the information along the cone
    null: np.ndarray | None = None  # the directions that aliasing leaves free, in the caller's terms: (1 + p, aliased)
    centre: np.ndarray | None = None  # of the columns of an ordinal model, whose thresholds come before them,
    origin: np.ndarray | None = None  # and the estimates at a phi of 0

    @property
    def expects(self) -> bool:
        """A likelihood with a link of its own has errors from the expected information, as in R's `glm`."""
        return self.likelihood.data.link is not None and self.likelihood.data.loss.is_likelihood

    def uncentred(self, table: Any) -> Any:
        """Move the thresholds' rows from the centred columns to the caller's."""
        if self.centre is None or not self.centre.any():
            return table
        first = len(table) - len(self.centre)
        return np.concatenate([table[:1], table[1:first] + self.centre @ table[first:], table[first:]])

    def contrasts(self) -> Any:
        """Return the matrix that takes flattened phi to the caller's intercept and weights, for each class in turn."""
        rows, m = self.likelihood.terms.to_raw, len(self.phi)
        if m == 1:
            return self.uncentred(rows)
        from scipy.sparse import block_diag

        return np.kron(np.eye(m), rows) if isinstance(rows, np.ndarray) else block_diag([rows] * m, "csr")


def settle(likelihood: Likelihood, params: Params, is_separated: bool, firth: bool) -> Optimum:
    """Refine a fit's parameters to an `Optimum`. Firth's estimate is taken as it is."""
    if not is_separated and (found := _polish(likelihood, likelihood.to_phi(params), None, firth, WELL_CONDITIONED)):
        return found
    likelihood = likelihood.well_conditioned()
    phi = likelihood.to_phi(params)
    is_checked = not firth and can_find_cone(likelihood.data)
    if (cone := find_cone(likelihood, phi, likelihood.logs(phi)) if is_checked else None) is not None:
        likelihood = likelihood.ruling_out(cone.impossible)
    if found := _polish(likelihood, phi, cone, firth, 0):
        return found
    raise ConvergenceError("The information matrix is singular to within rounding. Drop nearly collinear columns.")


def _polish(
    likelihood: Likelihood, phi: np.ndarray, cone: Cone | None, firth: bool, least_pivot: float
) -> Optimum | None:
    """Refine `phi` by Newton steps, or return None if that fails.

    A step that is short in every score proves that an optimum exists.
    """
    matrix, axes = likelihood.terms.matrix, None
    if cone is not None:
        axes = np.linalg.qr(cone.span)[0]
        phi = phi - (axes @ (phi.ravel() @ axes)).reshape(phi.shape)

    def white_gradient(phi: np.ndarray, root: np.ndarray) -> np.ndarray:
        return (likelihood.residuals(phi) @ matrix).ravel() @ root

    def evaluate(phi: np.ndarray, _: BacktrackingState) -> NewtonStep:
        logs = likelihood.logs(phi)
        information = likelihood.information(phi, logs)
        pins = None if axes is None else (np.diagonal(information).mean() or 1) * axes @ axes.T
        root, pivot = inverse_factor(information if pins is None else information + pins)
        here, value = Optimum(likelihood, phi, logs, root, cone, pins), np.float64(likelihood.cost(phi, logs))
        if firth or not pivot > least_pivot:
            move = np.float64(0 if pivot > least_pivot else np.nan)
            return NewtonStep(0 * phi, move, value, 0, (here, move))
        step = -(root @ (white := white_gradient(phi, root))).reshape(phi.shape)
        # A class that is all but ruled out has a score of no consequence, which outliers can leave far from settled.
        move = np.max(np.abs(matrix @ step.T).max(axis=1), where=np.sum(logs > -50, axis=0) > 1, initial=0)
        move = np.float64(likelihood.data.peers.max(move))
        if _SETTLED < move**2 < 0.01:  # a step leaves about its square, which the same information can mend
            step -= (root @ white_gradient(phi + step, root)).reshape(phi.shape)
        return NewtonStep(step, white @ white / 2, value, _ROUNDING * value, (here, move))

    def is_settled(best: BacktrackingState, before: BacktrackingState) -> Any:
        return is_near(best.kept[1], before.kept[1], _SETTLED, 1e3 * _SETTLED)

    with np.errstate(invalid="ignore"):
        end = newton_steps(evaluate, phi, is_settled, _MOST_STEPS, (None, np.inf)).run().best
    found, move = end.kept
    if not move <= 1e3 * _SETTLED:
        return None
    if found.expects:
        information = likelihood.information(found.phi, found.logs, expected=True)
        found = found._replace(root=inverse_factor(information if found.pins is None else information + found.pins)[0])
    return found._replace(phi=end.params + end.step)
