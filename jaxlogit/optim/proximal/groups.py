"""The group lasso's penalty, which holds whole groups of weights at 0."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit import penalties
from jaxlogit.optim.proximal.penalty import Face, Penalty
from jaxlogit.tracing import clip, namespace, while_loop

_HARMLESS = 1e-4  # of its strength: a group with such a pull gains about the square of that, however flat the loss
_MOST_ITERATIONS = 30  # for the norm of a group in the proximal map, which takes one if its curvatures are equal


class GroupPenalty(NamedTuple):
    """A GroupPenalty is Σ ‖l1 · w‖₂ over the groups, plus Σ l2 · w² / 2. It has the methods of `Penalty`.

    Each field is a vector like w. A weight whose `l1` is 0 belongs to no group, and only such a weight has bounds.
    """

    l1: Any
    l2: Any
    lower: Any
    upper: Any
    groups: Any  # numbers under the length of w

    def times(self, alpha: Any) -> "GroupPenalty":
        return self._replace(l1=alpha * self.l1, l2=alpha * self.l2)

    def of(self, select: Callable[[Array], Array]) -> "GroupPenalty":
        *rest, groups = map(select, self)
        return GroupPenalty(*rest, penalties.renumbered(groups))  # type: ignore[call-arg]

    def sums(self, values: Array) -> Array:
        """Return for each weight the total of the values in its group."""
        return penalties.group_sums(values, self.groups)

    def norms(self, w: Array) -> Array:
        """Return for each weight its group's ‖l1 · w‖, or 1 if that is 0."""
        squares = self.sums((self.l1 * w) ** 2)
        return namespace(squares).where(squares > 0, squares, 1) ** 0.5

    def in_use(self, w: Array) -> Array:
        return (w != 0) | ((self.l1 > 0) & (self.sums(abs(self.l1 * w)) > 0))

    def value(self, w: Array) -> Array:
        return ((self.l1 * w) ** 2 / self.norms(w) + self.l2 * penalties.l2(w)).sum()

    def changes(self, w: Array, new: Array) -> Array:
        both = sum(self.sums((self.l1 * point) ** 2) ** 0.5 for point in (w, new))
        return (self.l1**2 / namespace(both).where(both > 0, both, 1) + self.l2 / 2) * (new - w) * (new + w)

    def curvature(self, w: Array) -> Array:
        """Return the diagonal that takes w to the gradient. The Hessian is that less `radial` squared in each group."""
        return self.l2 + self.in_use(w) * self.l1**2 / self.norms(w)

    def radial(self, w: Array) -> Array:
        return self.l1**2 * w / self.norms(w) ** 1.5

    def prox(self, w: Array, grad: Array, curvature: Any) -> Array:
        """Find each group's norm by Newton's method, from below, as for a trust region (Moré and Sorensen, 1983)."""
        pull, stiffness, xp = curvature * w - grad, curvature + self.l2, namespace(w, grad)
        square = xp.where(self.l1 > 0, self.l1**2, 1)

        def refine(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            divisor = stiffness * last[0] + square
            total = self.sums(shares := (self.l1 * pull / divisor) ** 2)
            slope = self.sums(shares * stiffness / divisor)
            step = xp.where(total > 1, total * (total**0.5 - 1) / xp.where(slope > 0, slope, 1), 0)
            return last[0] + step, (step > 1e-4 * last[0]).any(), last[2] + 1  # the next would be its square

        first: Any = xp.zeros_like(pull), np.True_, np.int32(0)
        norm = while_loop(lambda last: last[1] & (last[2] < _MOST_ITERATIONS), refine, first)[0]
        return clip(xp.where(self.l1 > 0, pull * norm / (stiffness * norm + square), pull / stiffness), *self[2:4])

    def steepest(self, w: Array, grad: Array) -> Array:
        xp, smooth = namespace(w, grad), grad + self.curvature(w) * w
        excess = 1 - 1 / xp.maximum(self._dual_norms(grad), 1)
        return xp.where(self.in_use(w) | (self.l1 == 0), smooth, excess * grad) * (self.lower < self.upper)

    def entry_alphas(self, w: Array, grad: Array) -> Array:
        is_in = (self.in_use(w) | (self.l1 == 0)) & (self.lower < self.upper)
        return namespace(grad).where(is_in, np.inf, self._dual_norms(grad) * (self.l1 > 0))

    def most_gain(self, steepest: Array) -> Array:
        counts = (self._dual_norms(steepest) > _HARMLESS) & (self.l1 > 0)
        return namespace(steepest).where(counts & (steepest != 0), steepest**2 / (2 * self.l2), 0).sum()

    def face(self, w: Array, steepest: Array) -> Face:
        return Face(
            self.lower, self.upper, (self.in_use(w) | (self.l1 == 0) | (steepest != 0)) & (self.lower < self.upper)
        )

    def stays_at_zero(self, grad: Array) -> Array:
        """Mark the weights whose group that gradient would not move from 0."""
        return (self._dual_norms(grad) <= 1) & (self.l1 > 0)

    def reach(self, w: Array, step: Array) -> Array:
        """Return for each weight the share of the step at which its group passes closest to 0, or infinity."""
        inward, xp = -self.sums(self.l1**2 * w * step), namespace(w, step)
        return xp.where((inward > 0) & (self.l1 > 0), self.norms(w) ** 2 / xp.where(inward > 0, inward, 1), np.inf)

    def _dual_norms(self, grad: Array) -> Array:
        xp = namespace(grad, self.l1)
        return self.sums(xp.where(self.l1 > 0, grad / xp.where(self.l1 > 0, self.l1, 1), 0) ** 2) ** 0.5


AnyPenalty = Penalty | GroupPenalty
