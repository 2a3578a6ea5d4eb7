"""A smooth cost plus a penalty, over a pytree of parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.optim.proximal.penalty import Penalty


class PenalisedState(NamedTuple):
    """A proximal transformation shows its penalties in its state, so that a loop can judge the whole cost."""

    penalties: Any
    inner: optax.OptState


def penalties_in(state: optax.OptState) -> Any:
    """Give None if the optimizer has no penalty."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, PenalisedState))
    return next((leaf.penalties for leaf in leaves if isinstance(leaf, PenalisedState)), None)


class Composite(NamedTuple):
    """`penalties` has a `Penalty` for each array of parameters, or is None."""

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
        """Hold still the weights that rest on a kink or a bound at that point."""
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
