"""A Wolfe line search that compiles quickly, and still works where rounding hides the change in cost."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxlogit.tracing import namespace, select, while_loop

ARMIJO = 0.1  # the usual 1e-4 would let a step run thousands of times too far where the cost levels out
_FLATTENED = 0.9  # a step is long enough once the slope is down to this fraction
ROUNDING = 1e-5  # a relative change in cost that float32 products can account for
MOST_TRIALS = 40  # halving that often shortens a step to 1e-12
_MOST_REFINEMENTS = 8  # trials that lower the cost but are too short


@dataclass(frozen=True)
class WithGradient:
    """A WithGradient is a cost compiled with its gradient, so that Python can call both without tracing them again."""

    value_and_grad: Callable[[Any], tuple[Array, Any]]

    def __call__(self, params: Any) -> Array:
        return self.value_and_grad(params)[0]


def value_and_grad(cost: Callable[[Any], Array]) -> Callable[[Any], tuple[Array, Any]]:
    return cost.value_and_grad if isinstance(cost, WithGradient) else jax.value_and_grad(cost)


def accepted(function: Callable[..., Any], n_positional: int, /, **arguments: Any) -> dict[str, Any]:
    """Return those keyword arguments that the function takes, after that many by position."""
    names = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())
    return {name: value for name, value in arguments.items() if takes_all or name in list(names)[n_positional:]}


def with_extra(value_fn: Callable[..., Array], extra: dict[str, Any]) -> Callable[[Any], Array]:
    """Give the cost those extra arguments of an update that it takes, such as a batch, as Optax's searches do."""
    extra = {name: value for name, value in extra.items() if name != "grad"}
    return partial(value_fn, **accepted(value_fn, 1, **extra)) if extra else value_fn


def apply_updates(params: Any, updates: Any) -> Any:
    """Do as `optax.apply_updates` does, but leave a NumPy array on the host."""
    return params + updates if isinstance(params, np.ndarray) else optax.apply_updates(params, updates)


class SearchState(NamedTuple):
    """A SearchState holds the cost and gradient after the step, so that a loop need not compute them again."""

    inner: optax.OptState
    step_size: Array
    value: Array
    grad: Any


class _Search(NamedTuple):
    """A _Search brackets the step with `low` and `high`. Each holds a step size, and the cost and its slope there."""

    trials_left: Any
    size: Array  # to try next
    low: Array
    high: Any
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
        leaves = jax.tree.leaves(params)
        xp = namespace(*leaves)
        zero = xp.zeros((), jax.dtypes.canonicalize_dtype(xp.result_type(*leaves)))[()]
        return SearchState(direction.init(params), zero, zero + np.inf, jax.tree.map(xp.zeros_like, params))

    def update(
        updates: Any, state: SearchState, params: Any, *, value: Array, value_fn: Callable[[Any], Array], **extra: Any
    ) -> tuple[Any, SearchState]:
        uphill, inner = direction.update(updates, state.inner, params, value=value, value_fn=value_fn, **extra)
        cost = with_extra(value_fn, extra)

        def step(size: Array) -> Any:
            return jax.tree.map(lambda leaf: (-size * leaf).astype(leaf.dtype, copy=False), uphill)

        def point(size: Array | float, value: Array, grad: Any) -> Array:
            pairs = zip(jax.tree.leaves(grad), jax.tree.leaves(uphill), strict=True)
            slope = -sum((left * right).sum() for left, right in pairs)
            return namespace(value, slope).array([size, value, slope], state.value.dtype)

        def attempt(search: _Search) -> _Search:
            new_value, grad = value_and_grad(cost)(apply_updates(params, step(search.size)))
            return _narrow(search, start, point(search.size, new_value, grad), grad)

        start = point(0.0, value, updates)
        trials, far = (
            select(start[2] <= 0, np.int32(MOST_TRIALS), np.int32(0)),
            namespace(start).full_like(start, np.inf),
        )
        with np.errstate(all="ignore"):
            last = while_loop(
                lambda at: at.trials_left > 0, attempt, _Search(trials, start[0] + 1, start, far, updates)
            )
        size, value = last.low[0], last.low[1]
        # A direction that is not finite has had no trial.
        stay = jax.tree.map(lambda leaf: namespace(leaf).zeros_like(leaf), uphill)
        return select(size > 0, step(size), stay), SearchState(inner, size, value, last.grad)

    return optax.GradientTransformationExtraArgs(init, update)


def _narrow(search: _Search, start: Array, trial: Array, grad: Any) -> _Search:
    size, value, slope = trial
    shortfall = value - start[1] - ARMIJO * size * start[2]
    level = (shortfall <= ROUNDING * abs(start[1])) & (slope <= (2 * ARMIJO - 1) * start[2])
    lower = ((shortfall < 0) | level) & (abs(slope) < np.inf)
    low, high, grad = select(lower, (trial, search.high, grad), (search.low, trial, search.grad))
    trials_left = search.trials_left - select(lower, np.int32(MOST_TRIALS // _MOST_REFINEMENTS), np.int32(1))
    trials_left = select(lower & (slope >= _FLATTENED * start[2]), np.int32(0), trials_left)
    return _Search(trials_left, select(high[0] == np.inf, 8 * size, _between(low, high, lower)), low, high, grad)


def _between(low: Array, high: Array, undershot: Array) -> Array:
    """Guess the minimum. Near it a cross-entropy is a parabola, but from afar it is two straight lines and a kink."""
    width, rise, bend = high - low
    parabola, kink = -low[2] / bend, (high[2] - rise / width) / bend
    # A parabola's tangents cross half way, and rounding can make them cross anywhere.
    is_kink = (kink > 0) & (kink < 1) & (undershot | (abs(kink - 0.5) > 0.1))
    fraction = select(is_kink, kink, select(undershot | (parabola > 0.9), 0.5, parabola))
    return low[0] + width * select(fraction > 1e-6, fraction, select(fraction > 0, 1e-6, 0.01))
