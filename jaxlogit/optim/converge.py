"""Running an arbitrary optimizer on an arbitrary cost until the optimum, and judging how that ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.optim.decrement import decrement
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.status import Status, first_that_holds

_POLISH = 1e-6  # within the tolerance, go on for this much of it or for as many steps again: coefficients lag the cost


class Outcome(NamedTuple):
    params: Any
    value: Array
    steps: Array
    status: Array
    history: History | None


class _Watch(NamedTuple):
    going: Array
    best_params: Any
    best_value: Array
    next_check: Array
    deadline: Array
    converged: Array


def converge(
    loop: Loop,
    params: Any,
    tol: ArrayLike,
    max_steps: ArrayLike,
    history_length: int,
    smooth_model: Callable[[Iterate], tuple[Callable[[Any], Array], Any]] | None = None,
) -> Outcome:
    """Step until the Newton decrement is under `tol` times the cost. Returns the best iterate after the start.

    For a cost with kinks, `smooth_model` gives the function and the gradient that the decrement is taken from.
    """
    start = loop.start(params, history_length)
    rounding = 16 * jnp.finfo(start.value.dtype).eps
    tol, max_steps = jnp.asarray(tol, start.value.dtype), jnp.asarray(max_steps, jnp.int32)

    def observe(watch: _Watch, iterate: Iterate) -> _Watch:
        finite = jnp.isfinite(iterate.value)
        better = finite & (iterate.value <= watch.best_value + rounding * jnp.abs(iterate.value))
        best_params, best_value = optax.tree.where(
            better, (iterate.params, iterate.value), (watch.best_params, watch.best_value)
        )
        # Where the least cost is 0 nothing is near it relatively, so a sliver of the descent so far stands in.
        allowed = tol * jnp.maximum(jnp.abs(iterate.value), tol * (start.value - iterate.value))
        not_uphill = iterate.value <= start.value + allowed
        due = (tol > 0) & better & not_uphill & ((iterate.step >= watch.next_check) | (iterate.step >= watch.deadline))
        cost, grad = smooth_model(iterate) if smooth_model else (loop.cost, iterate.grad)
        distance, work = decrement(cost, iterate.params, grad, allowed, due)
        near = due & (distance <= allowed)
        deadline = jnp.where(near, jnp.minimum(watch.deadline, 2 * iterate.step + 5), watch.deadline)
        next_check = jnp.where(
            due, iterate.step + 1 + jnp.minimum(work, iterate.step) // 4 + iterate.step // 16, watch.next_check
        )
        going = finite & (iterate.step < deadline) & ~(near & (distance <= _POLISH * allowed))
        return _Watch(going, best_params, best_value, next_check, deadline, watch.converged | near)

    valid = jnp.isfinite(start.value)
    first = _Watch(valid & (max_steps > 0), params, start.value + jnp.inf, jnp.int32(1), max_steps, jnp.bool_(False))
    end, watch = loop.run(start, first, observe)
    status = first_that_holds(
        (~valid, Status.INVALID_INPUT),
        (watch.converged, Status.CONVERGED),
        (~(end.value <= start.value + rounding * jnp.abs(start.value)) | ~jnp.isfinite(end.value), Status.DIVERGED),
        (jnp.bool_(True), Status.MAX_STEPS),
    )
    value = jnp.where(jnp.isfinite(watch.best_value), watch.best_value, start.value)
    return Outcome(watch.best_params, value, end.step, status, end.history)
