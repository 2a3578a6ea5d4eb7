"""Conjugate gradients, which solve H x = b from products with H alone, and so give any cost's Newton decrement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.tracing import namespace, select, while_loop

_MOST_ITERATIONS = 200  # each takes two gradients, so this bounds the price of a test
_MOST_FOR_A_STEP = 2000


class Progress(NamedTuple):
    solution: Array
    gain: Array  # bᵀx / 2, which approaches bᵀH⁻¹b / 2 from below
    iterations: Any
    residual: Array
    left: Array  # its square, as the preconditioner measures it
    first_left: Array
    is_convex: Any = np.True_  # whether H has been positive along every direction, if that is watched


def conjugate_gradients(
    times: Callable[[Array], Array],
    right: Array,
    going: Callable[[Progress], Array],
    precondition: Callable[[Array], Array] = lambda residual: residual,
    damping: float = 0.0,
    may_be_concave: bool = False,
) -> Progress:
    """Solve H x = right from x = 0, for as long as `going` holds. `times` multiplies by H.

    H gains `damping` times its own curvature along the first direction. If it `may_be_concave`, a direction in which it
    is counts as if its curvature were positive, so that x still leads downhill, and the iteration stops there.
    """

    def iterate(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        last, direction, extra = carry
        product = times(direction)
        if damping:
            extra = select(last.iterations == 0, damping * abs((direction * product).sum()) / last.left, extra)
            product = product + extra * direction
        length = last.left / (direction * product).sum()
        length, is_convex = (abs(length), ~(length < 0)) if may_be_concave else (length, last.is_convex)
        residual = last.residual - length * product
        steepest = precondition(residual)
        left, gain = (residual * steepest).sum(), last.gain + abs(length * last.left / 2)
        solution = last.solution + length * direction
        now = Progress(solution, gain, last.iterations + 1, residual, left, last.first_left, is_convex)
        return now, steepest + left / last.left * direction, extra

    steepest, zero = precondition(right), right.dtype.type(0)
    left = (right * steepest).sum()
    first = Progress(namespace(right).zeros_like(right), zero, np.int32(0), right, left, left)

    def goes_on(carry: tuple[Progress, Array, Array]) -> Array:
        return going(carry[0]) & carry[0].is_convex if may_be_concave else going(carry[0])

    return while_loop(goes_on, iterate, (first, steepest, zero))[0]


def newton_step(
    times: Callable[[Array], Array],
    grad: Array,
    precondition: Callable[[Array], Array],
    accuracy: float,
    may_be_concave: bool = False,
) -> tuple[Progress, Array]:
    """Solve H x = grad to that relative residual, and tell whether it was reached."""

    def is_unsolved(at: Progress) -> Array:
        return at.left > accuracy**2 * at.first_left

    def going(at: Progress) -> Array:
        return is_unsolved(at) & (at.iterations < min(_MOST_FOR_A_STEP, 50 + 10 * grad.size))

    end = conjugate_gradients(times, grad, going, precondition, 1e-14, may_be_concave)
    return end, ~is_unsolved(end) & end.is_convex


class Decrement(NamedTuple):
    value: Array
    iterations: Array


def decrement(cost: Callable[[Any], Array], params: Any, grad: Any, enough: Array, wanted: Array) -> Decrement:
    """Estimate the Newton decrement gᵀ H⁻¹ g / 2 by conjugate gradients.

    They approach it from below, and so can stop once it passes `enough`. Where `wanted` is false no work is done, under
    `vmap` too.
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
