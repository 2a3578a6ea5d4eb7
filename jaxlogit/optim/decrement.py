"""The Newton decrement of any cost, without forming its Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.design import dot

_MOST_ITERATIONS = 200


class Decrement(NamedTuple):
    value: Array
    iterations: Array


def decrement(cost: Callable[[Any], Array], params: Any, grad: Any, enough: Array, wanted: Array) -> Decrement:
    """gᵀ H⁻¹ g / 2 by conjugate gradients, which approach it from below and so can stop once it passes `enough`.

    Where `wanted` is false no work is done, under `vmap` too.
    """
    (point, unravel), residual = ravel_pytree(params), ravel_pytree(grad)[0]
    gradient = jax.grad(lambda vector: cost(unravel(vector)))
    solved = jnp.finfo(point.dtype).eps ** 2 * dot(residual, residual)
    most = min(_MOST_ITERATIONS, 5 + 3 * point.size)

    def going(carry: tuple[Decrement, Array, Array]) -> Array:
        so_far, residual, _ = carry
        return wanted & (so_far.value <= enough) & (so_far.iterations < most) & ~(dot(residual, residual) <= solved)

    def iterate(carry: tuple[Decrement, Array, Array]) -> tuple[Decrement, Array, Array]:
        so_far, residual, direction = carry
        bent = jax.jvp(gradient, (point,), (direction,))[1]
        norm = dot(residual, residual)
        length = norm / dot(direction, bent)
        residual = residual - length * bent
        total = Decrement(so_far.value + jnp.abs(length * norm / 2).astype(enough.dtype), so_far.iterations + 1)
        return total, residual, residual + dot(residual, residual) / norm * direction

    return jax.lax.while_loop(going, iterate, (Decrement(jnp.zeros_like(enough), jnp.int32(0)), residual, residual))[0]
