"""The intercept in the caller's units, which has to cancel `centre @ coef` however large that is."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.preparation.scaling import power_of_two
from jaxlogit.solver.problem import centred


def intercept_for(level: Array, coef: Array, centre: Buffer, centre_error: Buffer | None) -> tuple[Array, Array]:
    """Give `level - centre @ coef` in the dtype of `coef`, centred across classes; and the most that it is off by.

    `centre_error` is what the centre has lost to its own dtype.
    """
    wide = coef.astype(level.dtype).T
    centre = jnp.broadcast_to(centre, wide.shape)
    large, small = _exact_dot(*jax.lax.stop_gradient((centre, wide)))
    small += 0 if centre_error is None else jnp.sum(jnp.broadcast_to(centre_error, wide.shape) * wide, axis=-1)
    plain = level - jnp.sum(centre * wide, axis=-1)
    exact = jax.lax.stop_gradient(level - large - small) + (plain - jax.lax.stop_gradient(plain))
    intercept = jax.lax.optimization_barrier(centred(exact[None])[0].astype(coef.dtype))
    error = (intercept.astype(level.dtype) + large) - level + small
    return intercept, jnp.max(jnp.abs(centred(jax.lax.stop_gradient(error)[None])))


def _exact_dot(left: Array, right: Array) -> tuple[Array, Array]:
    """Give two numbers that add up to the product along the last axis, with about twice the dtype's digits."""
    info = jnp.finfo(left.dtype)
    # Numbers with half the digits have exact products, and multiples of one step have an exact sum.
    short_left, short_right = (jax.lax.reduce_precision(side, info.nexp, info.nmant // 2 - 1) for side in (left, right))
    products = short_left * short_right
    step = 4 * float(info.eps) * power_of_two(jnp.sum(jnp.abs(products), axis=-1, keepdims=True) + 1)
    coarse = step * jnp.round(products / step)
    rest = (products - coarse) + (short_left * (right - short_right) + (left - short_left) * right)
    return jnp.sum(coarse, axis=-1), jnp.sum(rest, axis=-1)
