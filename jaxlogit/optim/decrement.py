"""The Newton decrement of any cost, without forming its Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.optim.conjugate import Progress, conjugate_gradients

_MOST_ITERATIONS = 200  # each takes two gradients, so this bounds the price of a test


class Decrement(NamedTuple):
    value: Array
    iterations: Array


def decrement(cost: Callable[[Any], Array], params: Any, grad: Any, enough: Array, wanted: Array) -> Decrement:
    """gᵀ H⁻¹ g / 2 by conjugate gradients, which approach it from below and so can stop once it passes `enough`.

    Where `wanted` is false no work is done, under `vmap` too.
    """
    (point, unravel), flat_grad = ravel_pytree(params), ravel_pytree(grad)[0]
    gradient = jax.grad(lambda vector: cost(unravel(vector)))
    eps = jnp.finfo(point.dtype).eps
    most = min(_MOST_ITERATIONS, 5 + 3 * point.size)

    def going(at: Progress) -> Array:
        return wanted & (at.gain <= enough) & (at.iterations < most) & ~(at.left <= eps**2 * at.first_left)

    def times(direction: Array) -> Array:
        return jax.jvp(gradient, (point,), (direction,))[1]

    # Along a direction that the cost ignores, such as a softmax's shift, rounding would promise an endless gain.
    end = conjugate_gradients(times, flat_grad, going, damping=float(eps) ** 1.1)
    return Decrement(end.gain.astype(enough.dtype), end.iterations)
