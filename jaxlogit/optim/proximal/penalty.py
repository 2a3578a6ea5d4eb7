"""The part of a cost that has kinks, and so is handled by its proximal map and not by its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit import penalties
from jaxlogit.tracing import clip, namespace

_HARMLESS = 0.01  # of its L1 strength: what is left to each weight of such a pull, if a hundred share it


class Penalty(NamedTuple):
    """A Penalty is Σ l1 · |w| + l2 · w² / 2, with lower ≤ w ≤ upper.

    Each field is one number, or an array shaped like w.

    >>> penalty = jl.optim.Penalty(l1=1.0, upper=1.5)
    >>> penalty.prox(jnp.zeros(3), grad=jnp.array([0.5, 3.0, -3.0]), curvature=1.0).tolist()
    [0.0, -2.0, 1.5]
    """

    l1: Any = 0.0
    l2: Any = 0.0
    lower: Any = -float("inf")
    upper: Any = float("inf")

    def times(self, alpha: Any) -> "Penalty":
        """Return the penalty with both strengths multiplied by `alpha`."""
        return self._replace(l1=alpha * self.l1, l2=alpha * self.l2)

    def of(self, select: Callable[[Array], Array]) -> "Penalty":
        """Return the penalty on the weights that `select` takes from an array."""
        return Penalty(*map(select, self))

    def in_use(self, w: Array) -> Array:
        return w != 0

    def curvature(self, w: Array) -> Array:
        """Return the diagonal of the penalty's Hessian, away from its kinks."""
        return self.l2

    def entry_alphas(self, w: Array, grad: Array) -> Array:
        """Find the multiple of the penalty under which each weight would leave 0."""
        xp = namespace(grad)
        pull = xp.maximum(xp.where(self.upper > 0, -grad, 0), xp.where(self.lower < 0, grad, 0))
        return xp.where(pull > 0, pull / self.l1, 0)

    def value(self, w: Array) -> Array:
        """Return the penalty at w, as a scalar. It takes no note of the bounds."""
        return (self.l1 * penalties.l1(w) + self.l2 * penalties.l2(w)).sum()

    def changes(self, w: Array, new: Array) -> Array:
        """Return what moving each weight adds to `value`, without the rounding of a difference of two sums."""
        return self.l1 * (abs(new) - abs(w)) + self.l2 * (new - w) * (new + w) / 2

    def prox(self, w: Array, grad: Array, curvature: Any) -> Array:
        """Find where each weight minimises the penalty plus a parabola with that gradient and curvature at w."""
        pull = curvature * w - grad
        return clip((pull - clip(pull, -self.l1, self.l1)) / (curvature + self.l2), self.lower, self.upper)

    def steepest(self, w: Array, grad: Array) -> Array:
        """Return the shortest subgradient of the whole cost, given its smooth part's gradient: the KKT residual."""
        smooth, xp = grad + self.l2 * w, namespace(w, grad, *self)
        above, below = smooth + xp.where(w >= 0, self.l1, -self.l1), smooth + xp.where(w > 0, self.l1, -self.l1)
        return xp.where((above < 0) & (w < self.upper), above, xp.where((below > 0) & (w > self.lower), below, 0))

    def most_gain(self, steepest: Array) -> Array:
        """Bound what the penalised weights could still gain from that KKT residual, even if the smooth cost were flat.

        Along a flat direction the L1 terms pull with about their whole strength, or not at all.
        """
        counts = (abs(steepest) > _HARMLESS * self.l1) & (self.l1 + self.l2 > 0)
        return namespace(steepest).where(counts, steepest**2 / (2 * self.l2), 0).sum()

    def face(self, w: Array, steepest: Array) -> "Face":
        """Return the box around w, on the downhill side of any kink that it sits on, in which the penalty is smooth."""
        xp = namespace(w, steepest, *self)
        side, has_l1 = xp.where(w != 0, w, -steepest), self.l1 > 0
        lower = xp.where(has_l1 & (side >= 0), xp.maximum(self.lower, 0), self.lower)
        upper = xp.where(has_l1 & (side <= 0), xp.minimum(self.upper, 0), self.upper)
        return Face(lower, upper, (steepest != 0) | ((lower < w) & (w < upper)))


class Face(NamedTuple):
    lower: Array
    upper: Array
    free: Array  # the weights that can move


class PenalisedState(NamedTuple):
    """A PenalisedState shows a proximal transformation's penalties, so that a loop can judge the whole cost."""

    penalties: Any
    inner: optax.OptState


def penalties_in(state: optax.OptState) -> Any:
    """Return the penalties that an optimizer's state holds, or None if it has none."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, PenalisedState))
    return next((leaf.penalties for leaf in leaves if isinstance(leaf, PenalisedState)), None)


class Composite(NamedTuple):
    """A Composite is a smooth cost plus `penalties`: a `Penalty` for each array of parameters, or None."""

    smooth: Callable[[Any], Array]
    penalties: Any

    def total(self, params: Any, smooth_value: Array) -> Array:
        if self.penalties is None:
            return smooth_value
        values = jax.tree.leaves(self._map(Penalty.value, params))
        return sum((value.astype(smooth_value.dtype) for value in values), smooth_value)

    def is_valid(self, params: Any) -> Array:
        def check(penalty: Penalty, _: Array) -> Array:
            l1, l2, lower, upper = map(jnp.asarray, penalty)
            return jnp.all((l1 >= 0) & (l2 >= 0) & (l1 + l2 < jnp.inf)) & jnp.all(lower <= upper)

        return jnp.all(jnp.array([] if self.penalties is None else jax.tree.leaves(self._map(check, params)), bool))

    def residual(self, params: Any, grad: Any) -> Any:
        """Give the shortest subgradient of the total, from the smooth cost's gradient."""
        return grad if self.penalties is None else self._map(Penalty.steepest, params, grad)

    def clipped(self, params: Any) -> Any:
        if self.penalties is None:
            return params
        return self._map(lambda penalty, w: jnp.clip(w, penalty.lower, penalty.upper).astype(w.dtype), params)

    def on_face(self, point: Any, residual: Any) -> "FaceCost":
        """Return the cost in which the weights that rest on a kink or a bound at that point are held still."""
        if self.penalties is None:
            return FaceCost(self.smooth, lambda params: params)

        def held(penalty: Penalty, w: Array, at: Array, steepest: Array) -> Array:
            rest = jnp.where(at == penalty.lower, penalty.lower, jnp.where(at == penalty.upper, penalty.upper, at))
            return jnp.where(penalty.face(at, steepest).free, w, rest).astype(w.dtype)

        def project(params: Any) -> Any:
            return self._map(held, params, point, residual)

        return FaceCost(lambda params: self.total(moved := project(params), self.smooth(moved)), project)

    def _map(self, function: Callable[..., Array], params: Any, *others: Any) -> Any:
        return jax.tree.map(lambda w, penalty, *rest: function(penalty, w, *rest), params, self.penalties, *others)


class FaceCost(NamedTuple):
    cost: Callable[[Any], Array]  # the total, which is smooth there
    project: Callable[[Any], Any]
