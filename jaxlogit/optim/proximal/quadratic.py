"""The minimum of a quadratic plus a `Penalty`.

Sweeps over the weights find which weights are 0 or at a bound. They are slow where columns are correlated, so a
Newton step on the other weights finishes the job.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxlogit.design import matmul, take
from jaxlogit.optim.proximal.penalty import Penalty
from jaxlogit.optim.proximal.sweeps import sweep

ACCURACY = 1e-5  # of the gain: the error that is left then hardly slows Newton's method
_MOST_ROUNDS = 30  # a rough minimum still leads downhill, and the next step goes on from it
_BLOCKED = 0.01  # of a Newton step
_LAST_STEPS = 1e-6  # of the cost: a step that gains less may be taken for proof of the optimum
_HARMLESS = 1e-3  # of its L1 strength: a weight with less of a pull gains little, however flat the way
_BRISK = 0.2  # sweeps go on while each leaves less than this of what was left


class Progress(NamedTuple):
    w: Array
    grad: Array  # of the quadratic
    gain: Array  # since the start
    left: Array  # roughly what single weights could still gain


def minimize_quadratic(
    hessian: Array,
    start: Array,
    grad: Array,
    penalty: Penalty,
    cost: Array,
    negligible: Array,
    balance: Callable[[Array], Array],
) -> Progress:
    """The quadratic has that gradient at `start`. A gain under `negligible` is of no interest.

    `balance` may lower the penalty by a move that the quadratic ignores.
    """
    curvature = jnp.diagonal(hessian).astype(start.dtype)
    table = jnp.stack(jnp.broadcast_arrays(curvature, *penalty), axis=1)

    def assess(w: Array, now: Array) -> Progress:
        gain = -jnp.sum((grad + now) / 2 * (w - start) + penalty.changes(start, w))
        beyond_rounding = jnp.abs(penalty.prox(w, now, curvature) - w) - 4 * jnp.finfo(w.dtype).eps * jnp.abs(w)
        return Progress(w, now, gain, jnp.sum((curvature + penalty.l2) * jnp.maximum(beyond_rounding, 0) ** 2))

    def unfinished(at: Progress) -> Array:
        return at.left > ACCURACY * at.gain + negligible

    def improve(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        w, now = sweep(hessian, table, carry[0].w, carry[0].grad)
        return assess(balance(w), now), carry[0].left

    def newton(at: Progress) -> tuple[Progress, Array]:
        w, now, length = _newton_step(hessian, at.w, at.grad, penalty)
        return assess(w, now), length < _BLOCKED

    def may_hide_a_gain(at: Progress) -> Array:
        """Sweeps cannot see along a flat direction, as between nearly collinear columns. In float32 they never can."""
        outweighs_l1 = jnp.abs(penalty.steepest(at.w, at.grad)) > _HARMLESS * penalty.l1
        return (at.gain <= _LAST_STEPS * cost) & jnp.any(outweighs_l1)

    def play(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        at, blocked, count = carry
        # A sweep would bring back the weight that has just blocked a step, to block the next one too.
        at, _ = jax.lax.while_loop(
            lambda carry: ~blocked & unfinished(carry[0]) & (carry[0].left <= _BRISK * carry[1]), improve, (at, unknown)
        )
        is_due = unfinished(at) | ((count == 0) & (start.dtype == jnp.float32 or may_hide_a_gain(at)))
        at, blocked = jax.lax.cond(is_due, newton, lambda at: (at, blocked), at)
        return at, blocked, count + 1

    unknown = jnp.full_like(negligible, jnp.inf)
    first = Progress(start, grad, jnp.zeros_like(negligible), unknown), jnp.bool_(False), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: unfinished(carry[0]) & (carry[2] < _MOST_ROUNDS), play, first)[0]


def _newton_step(hessian: Array, w: Array, grad: Array, penalty: Penalty) -> tuple[Array, Array, Array]:
    """On the weights that are at no kink or bound. Any that would cross one stop there. Also gives the length."""
    steepest = penalty.steepest(w, grad)
    lower, upper, _ = penalty.face(w, steepest)
    free = (lower < w) & (w < upper)
    # A factorisation takes time in proportion to the cube of its size, so compile a few and use the least that fits.
    sizes = sorted({min(max(len(w) * sixteenths // 16, 16), len(w)) for sixteenths in (8, 11, 16)})
    solvers = [partial(_solve_free, size) for size in sizes]
    ridge, needed = jnp.broadcast_to(penalty.l2, w.shape), sum(jnp.sum(free) > size for size in sizes)
    step = jax.lax.switch(needed, solvers, hessian, ridge, -steepest, jnp.argsort(~free, stable=True), free)
    # As far as the first crossing the cost is sure to fall. Longer steps often do better, and settle many at once.
    safe = jnp.min(jnp.where(step != 0, (jnp.where(step < 0, lower, upper) - w) / step * (1 + 1e-14), 1), initial=1)
    lengths = jnp.stack([safe, safe ** (2 / 3), safe ** (1 / 3), jnp.ones_like(safe)])[:, None]
    trials = jnp.clip(w[None] + lengths * step[None], lower[None], upper[None])
    grads = grad[None] + matmul((trials - w[None]).astype(hessian.dtype), hessian)
    rises = jax.vmap(lambda new, now: jnp.sum((grad + now) / 2 * (new - w) + penalty.changes(w, new)))(trials, grads)
    best = jax.lax.argmin(rises, 0, jnp.int32)
    return trials[best], grads[best], lengths[best, 0]


def _solve_free(size: int, hessian: Array, ridge: Array, right: Array, free_first: Array, free: Array) -> Array:
    index = free_first[:size]
    used, ridge, part = (
        take(array, index) for array in (free, ridge.astype(hessian.dtype), right.astype(hessian.dtype))
    )
    system = jnp.where(used[:, None] & used[None], take(take(hessian, index).T, index), 0)
    factor = jax.lax.linalg.cholesky((system + jnp.diag(jnp.where(used, ridge, 1))).T, symmetrize_input=False)
    solution = cho_solve((factor, True), jnp.where(used, part, 0)).astype(right.dtype)
    return jnp.zeros_like(right).at[index].set(jnp.where(jnp.isfinite(solution), solution, 0), unique_indices=True)
