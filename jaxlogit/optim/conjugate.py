"""Conjugate gradients, which solve H x = b from products with H alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Progress(NamedTuple):
    solution: Array
    gain: Array  # bᵀx / 2, which approaches bᵀH⁻¹b / 2 from below
    iterations: Array
    residual: Array
    left: Array  # its square, as the preconditioner measures it
    first_left: Array


def conjugate_gradients(
    times: Callable[[Array], Array],
    right: Array,
    going: Callable[[Progress], Array],
    precondition: Callable[[Array], Array] = lambda residual: residual,
    damping: float = 0.0,
) -> Progress:
    """Iterate from 0 while `going`. H gains `damping` times its own curvature along the first direction."""

    def iterate(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        last, direction, extra = carry
        bent = times(direction)
        if damping:
            extra = jnp.where(last.iterations == 0, damping * jnp.abs(jnp.sum(direction * bent)) / last.left, extra)
            bent = bent + extra * direction
        length = last.left / jnp.sum(direction * bent)
        residual = last.residual - length * bent
        steepest = precondition(residual)
        left, gain = jnp.sum(residual * steepest), last.gain + jnp.abs(length * last.left / 2)
        now = Progress(last.solution + length * direction, gain, last.iterations + 1, residual, left, last.first_left)
        return now, steepest + left / last.left * direction, extra

    steepest, zero = precondition(right), jnp.zeros((), right.dtype)
    left = jnp.sum(right * steepest)
    first = Progress(jnp.zeros_like(right), zero, jnp.int32(0), right, left, left)
    return jax.lax.while_loop(lambda carry: going(carry[0]), iterate, (first, steepest, zero))[0]
