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


class _Progress(NamedTuple):
    so_far: Decrement
    residual: Array
    direction: Array
    damping: Array


def decrement(cost: Callable[[Any], Array], params: Any, grad: Any, enough: Array, wanted: Array) -> Decrement:
    """gᵀ H⁻¹ g / 2 by conjugate gradients, which approach it from below and so can stop once it passes `enough`.

    Where `wanted` is false no work is done, under `vmap` too.
    """
    (point, unravel), flat_grad = ravel_pytree(params), ravel_pytree(grad)[0]
    gradient = jax.grad(lambda vector: cost(unravel(vector)))
    eps = jnp.finfo(point.dtype).eps
    most = min(_MOST_ITERATIONS, 5 + 3 * point.size)

    def going(last: _Progress) -> Array:
        solved = dot(last.residual, last.residual) <= eps**2 * dot(flat_grad, flat_grad)
        return wanted & (last.so_far.value <= enough) & (last.so_far.iterations < most) & ~solved

    def iterate(last: _Progress) -> _Progress:
        so_far, residual, direction, damping = last
        bent, norm = jax.jvp(gradient, (point,), (direction,))[1], dot(residual, residual)
        # Along a direction that the cost ignores, such as a softmax's shift, rounding would promise an endless gain.
        damping = jnp.where(so_far.iterations == 0, eps**1.1 * jnp.abs(dot(direction, bent)) / norm, damping)
        bent = bent + damping * direction
        length = norm / dot(direction, bent)
        residual = residual - length * bent
        total = Decrement(so_far.value + jnp.abs(length * norm / 2).astype(enough.dtype), so_far.iterations + 1)
        return _Progress(total, residual, residual + dot(residual, residual) / norm * direction, damping)

    first = _Progress(Decrement(jnp.zeros_like(enough), jnp.int32(0)), flat_grad, flat_grad, jnp.zeros((), point.dtype))
    return jax.lax.while_loop(going, iterate, first).so_far
