"""A backtracking line search that still works where rounding hides the change in cost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_ARMIJO = 1e-4
_ROUNDING = 1e-5  # a relative change in cost that float32 products can account for
_MOST_TRIALS = 40


class SearchState(NamedTuple):
    """The cost and gradient are those after the step, so that a loop need not compute them again."""

    inner: optax.OptState
    step_size: Array
    value: Array
    grad: Any


def with_line_search(direction: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Step against the output of `direction`: in full if that lowers the cost, else by less, and never uphill.

    A step t is taken if it meets Armijo's condition. Where the cost is level to within rounding, the slope decides,
    as in the approximate Wolfe test of Hager and Zhang. `update` needs `value=` and `value_fn=`.

    >>> descent = jl.optim.with_line_search(optax.identity())
    >>> round(float(jl.minimize(lambda w: 50 * (w - 3) ** 2 + 1, 0.0, descent).params), 3)
    3.0
    """
    direction = optax.with_extra_args_support(direction)

    def init(params: Any) -> SearchState:
        zero = jnp.zeros((), optax.tree.dtype(params, "highest"))
        return SearchState(direction.init(params), zero, zero + jnp.inf, optax.tree.zeros_like(params))

    def update(
        updates: Any, state: SearchState, params: Any, *, value: Array, value_fn: Callable[[Any], Array], **extra: Any
    ) -> tuple[Any, SearchState]:
        uphill, inner = direction.update(updates, state.inner, params, value=value, value_fn=value_fn, **extra)
        value = jnp.asarray(value, state.value.dtype)
        slope = -optax.tree.vdot(updates, uphill)

        def step(size: Array) -> Any:
            return jax.tree.map(lambda leaf: (-size * leaf).astype(leaf.dtype), uphill)

        def attempt(trial: _Trial) -> _Trial:
            size = trial.next_size
            new_value, new_grad = jax.value_and_grad(value_fn)(optax.apply_updates(params, step(size)))
            new_value = new_value.astype(value.dtype)
            rise, new_slope = new_value - value, -optax.tree.vdot(new_grad, uphill)
            level = rise <= _ROUNDING * jnp.abs(value)
            good = (rise < _ARMIJO * size * slope) | (level & (new_slope <= -0.8 * slope))
            shorter = size * _shrinkage(rise, size * slope, size * new_slope)
            return _Trial(trial.count + 1, good & jnp.isfinite(new_slope), size, shorter, new_value, new_grad)

        one = jnp.ones_like(value)
        last = jax.lax.while_loop(
            lambda trial: ~trial.accepted & (trial.count < _MOST_TRIALS) & (slope < 0),
            attempt,
            _Trial(jnp.int32(0), jnp.bool_(False), one, one, value, updates),
        )
        taken = step(last.size), last.size, last.value, last.grad
        stayed = optax.tree.zeros_like(updates), 0 * one, value, updates
        updates, *outcome = optax.tree.where(last.accepted, taken, stayed)
        return updates, SearchState(inner, *outcome)

    return optax.GradientTransformationExtraArgs(init, update)


class _Trial(NamedTuple):
    count: Array
    accepted: Array
    size: Array
    next_size: Array
    value: Array
    grad: Any


def _shrinkage(rise: Array, slope: Array, end_slope: Array) -> Array:
    """Where in a rejected step the minimum lies, as a fraction of that step."""
    parabola = -slope / (2 * (rise - slope))
    # Far out a cross-entropy is a straight line, and a parabola would only halve a step that is a million times too long.
    tangents_cross = (end_slope - rise) / (end_slope - slope)
    fraction = jnp.where(end_slope > 0, jnp.minimum(parabola, tangents_cross), parabola)
    return jnp.where(fraction > 1e-3, jnp.minimum(fraction, 0.5), 1e-3)
