"""Cheap steps on a quadratic plus a `Penalty`, which put weights at 0 or a bound, or release them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import dot
from jaxlogit.optim.proximal.penalty import Penalty
from jaxlogit.tracing import namespace

_STEPS = 32  # of all weights at once, in place of one step for each


def sweep(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, ...]:
    """Give better weights and their gradient. `table` has a row for each weight: its curvature, then its penalty."""
    return tuple(map(namespace(w).asarray, _sweep(hessian, table, w, grad)))


@jax.jit
def _sweep(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, Array]:
    return jax.lax.platform_dependent(hessian, table, w, grad, cpu=_in_turn, default=_at_once)


def _in_turn(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, Array]:
    """Coordinate descent. An accelerator would launch several kernels for each weight."""

    def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def read(array: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

        (w, grad), (curvature, *penalty) = carry, read(table)
        new = Penalty(*penalty).prox(read(w), read(grad), curvature)
        moved = jax.lax.dynamic_update_index_in_dim(w, new, index, 0, allow_negative_indices=False)
        return moved, grad + (new - read(w)) * read(hessian).astype(w.dtype)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(w)), visit, (w, grad))


class _Momentum(NamedTuple):
    now: Array  # the weights and their gradient, stacked
    before: Array
    stiffness: Array  # a guess at the curvature along the next step, over that of the diagonal
    run: Array  # steps since the momentum was last dropped


def _at_once(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, Array]:
    """Accelerated proximal gradient steps (Beck and Teboulle, 2009). One that does not pay is taken back."""
    curvature, penalty = table[:, 0], Penalty(*table.T[1:])

    def step(_: Array, last: _Momentum) -> _Momentum:
        ahead, slope = last.now + last.run / (last.run + 3) * (last.now - last.before)
        new = penalty.prox(ahead, slope, last.stiffness * curvature)
        change = dot(hessian, (new - ahead).astype(hessian.dtype)).astype(w.dtype)
        found = jnp.sum((new - ahead) * change) / jnp.maximum(jnp.sum(curvature * (new - ahead) ** 2), 1e-30)
        rise = jnp.sum((last.now[1] + slope + change) / 2 * (new - last.now[0]) + penalty.changes(last.now[0], new))
        stiffness = jnp.maximum(jnp.maximum(0.8 * last.stiffness, found), 0.5)
        moved = _Momentum(jnp.stack([new, slope + change]), last.now, stiffness, last.run + 1)
        return optax.tree.where(rise < 0, moved, _Momentum(last.now, last.now, 1.5 * stiffness, 0 * last.run))

    start, zero = jnp.stack([w, grad]), jnp.zeros((), w.dtype)
    end = jax.lax.fori_loop(0, _STEPS, step, _Momentum(start, start, zero + 1, zero)).now
    return end[0], end[1]
