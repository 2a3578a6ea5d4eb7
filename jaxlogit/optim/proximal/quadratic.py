"""The minimum of a quadratic plus a `Penalty`.

Sweeps of coordinate descent find which weights are 0 or at a bound. They are slow where columns are correlated, so a
Newton step on the other weights finishes the job.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxlogit.design import matmul
from jaxlogit.optim.proximal.penalty import Penalty

ACCURACY = 1e-6  # of the gain: the error that is left then hardly slows Newton's method
_MOST_ROUNDS = 12


class Progress(NamedTuple):
    w: Array
    grad: Array  # of the quadratic
    gain: Array  # since the start
    left: Array  # roughly what single weights could still gain


def minimize_quadratic(hessian: Array, start: Array, grad: Array, penalty: Penalty, negligible: Array) -> Progress:
    """The quadratic has that gradient at `start`. A gain under `negligible` is taken for rounding."""
    curvature = jnp.diagonal(hessian)
    table = jnp.stack(jnp.broadcast_arrays(curvature, *penalty), axis=1)
    most_sweeps = max(len(start) // 24, 2)  # which take about as long as the Newton step

    def assess(w: Array, now: Array) -> Progress:
        gain = -jnp.sum((grad + now) / 2 * (w - start) + penalty.changes(start, w))
        return Progress(w, now, gain, jnp.sum((curvature + penalty.l2) * (penalty.prox(w, now, curvature) - w) ** 2))

    def unfinished(at: Progress) -> Array:
        return at.left > ACCURACY * at.gain + negligible

    def play(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        swept, _ = jax.lax.while_loop(
            lambda carry: (carry[1] == 0) | (unfinished(carry[0]) & (carry[1] < most_sweeps)),
            lambda carry: (assess(*_sweep(hessian, table, carry[0].w, carry[0].grad)), carry[1] + 1),
            (carry[0], jnp.int32(0)),
        )
        stepped = jax.lax.cond(
            unfinished(swept), lambda: assess(*_newton_step(hessian, swept.w, swept.grad, penalty)), lambda: swept
        )
        return stepped, carry[1] + 1

    first = Progress(start, grad, jnp.zeros_like(negligible), jnp.full_like(negligible, jnp.inf)), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: unfinished(carry[0]) & (carry[1] < _MOST_ROUNDS), play, first)[0]


def _sweep(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, Array]:
    def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def read(array: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

        (w, grad), (curvature, *penalty) = carry, read(table)
        new = Penalty(*penalty).prox(read(w), read(grad), curvature)
        moved = jax.lax.dynamic_update_index_in_dim(w, new, index, 0, allow_negative_indices=False)
        return moved, grad + (new - read(w)) * read(hessian)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(w)), visit, (w, grad))


def _newton_step(hessian: Array, w: Array, grad: Array, penalty: Penalty) -> tuple[Array, Array]:
    """On the weights that are at no kink or bound. Any that would cross one stop there."""
    steepest = penalty.steepest(w, grad)
    lower, upper, _ = penalty.face(w, steepest)
    free = (lower < w) & (w < upper)
    system = jnp.where(free[:, None] & free[None], hessian, 0) + jnp.diag(jnp.where(free, penalty.l2, 1))
    factor = jax.lax.linalg.cholesky(system.T, symmetrize_input=False)
    step = jnp.nan_to_num(cho_solve((factor, True), jnp.where(free, -steepest, 0)))
    # As far as the first crossing the cost is sure to fall. Longer steps often do better, and settle many at once.
    safe = jnp.min(jnp.where(step != 0, (jnp.where(step < 0, lower, upper) - w) / step * (1 + 1e-14), 1), initial=1)
    sizes = jnp.stack([safe, safe ** (2 / 3), safe ** (1 / 3), jnp.ones_like(safe)])[:, None]
    trials = jnp.clip(w[None] + sizes * step[None], lower[None], upper[None])
    grads = grad[None] + matmul(trials - w[None], hessian)
    rises = jax.vmap(lambda new, now: jnp.sum((grad + now) / 2 * (new - w) + penalty.changes(w, new)))(trials, grads)
    best = jax.lax.argmin(rises, 0, jnp.int32)
    return trials[best], grads[best]
