"""A Wolfe line search that compiles quickly, and still works where rounding hides the change in cost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

ARMIJO = 0.1  # the usual 1e-4 would let a step run thousands of times too far where the cost levels out
_FLATTENED = 0.9  # a step is long enough once the slope is down to this fraction
ROUNDING = 1e-5  # a relative change in cost that float32 products can account for
MOST_TRIALS = 40  # halving that often shortens a step to 1e-12
_MOST_REFINEMENTS = 8  # trials that lower the cost but are too short


class SearchState(NamedTuple):
    """The cost and gradient are those after the step, so that a loop need not compute them again."""

    inner: optax.OptState
    step_size: Array
    value: Array
    grad: Any


class _Search(NamedTuple):
    """`low` and `high` bracket the step. Each holds a step size, and the cost and its slope there."""

    trials_left: Array
    size: Array  # to try next
    low: Array
    high: Array
    grad: Any  # at `low`


def with_line_search(direction: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Step against the output of `direction`: in full if that meets Wolfe's conditions, and never uphill.

    Where the cost is level to within rounding the slope alone decides, as in Hager and Zhang's approximate test.
    `update` needs `value=` and `value_fn=`.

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

        def step(size: Array) -> Any:
            return jax.tree.map(lambda leaf: jnp.where(size > 0, -size * leaf, 0).astype(leaf.dtype), uphill)

        def point(size: Array | float, value: Array, grad: Any) -> Array:
            slope = -sum(jax.tree.leaves(jax.tree.map(lambda left, right: jnp.sum(left * right), grad, uphill)))
            return jnp.array([size, value, slope], state.value.dtype)

        def attempt(search: _Search) -> _Search:
            new_value, grad = jax.value_and_grad(value_fn)(optax.apply_updates(params, step(search.size)))
            return _narrow(search, start, point(search.size, new_value, grad), grad)

        start = point(0.0, value, updates)
        trials = jnp.where(start[2] <= 0, jnp.int32(MOST_TRIALS), 0)
        first = _Search(trials, jnp.ones_like(state.value), start, jnp.full_like(start, jnp.inf), updates)
        last = jax.lax.while_loop(lambda search: search.trials_left > 0, attempt, first)
        return step(last.low[0]), SearchState(inner, last.low[0], last.low[1], last.grad)

    return optax.GradientTransformationExtraArgs(init, update)


def _narrow(search: _Search, start: Array, trial: Array, grad: Any) -> _Search:
    size, value, slope = trial
    shortfall = value - start[1] - ARMIJO * size * start[2]
    level = (shortfall <= ROUNDING * jnp.abs(start[1])) & (slope <= (2 * ARMIJO - 1) * start[2])
    lower = ((shortfall < 0) | level) & jnp.isfinite(slope)
    low, high = jnp.where(lower, trial, search.low), jnp.where(lower, search.high, trial)
    trials_left = search.trials_left - jnp.where(lower, jnp.int32(MOST_TRIALS // _MOST_REFINEMENTS), 1)
    trials_left = jnp.where(lower & (slope >= _FLATTENED * start[2]), 0, trials_left)
    next_size = jnp.where(jnp.isinf(high[0]), 8 * size, _between(low, high, undershot=lower))
    return _Search(trials_left, next_size, low, high, optax.tree.where(lower, grad, search.grad))


def _between(low: Array, high: Array, undershot: Array) -> Array:
    """The likely minimum. Near it a cross-entropy is a parabola, but from afar it is two straight lines and a kink."""
    width, rise, bend = high - low
    parabola, kink = -low[2] / bend, (high[2] - rise / width) / bend
    # A parabola's tangents cross half way, and rounding can make them cross anywhere.
    is_kink = (kink > 0) & (kink < 1) & (undershot | (jnp.abs(kink - 0.5) > 0.1))
    fraction = jnp.where(is_kink, kink, jnp.where(undershot | (parabola > 0.9), 0.5, parabola))
    return low[0] + width * jnp.where(fraction > 0, jnp.maximum(fraction, 1e-6), 0.01)
