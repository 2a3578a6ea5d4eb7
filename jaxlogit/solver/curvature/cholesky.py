"""Curvature from the Cholesky factors of dense blocks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver.curvature.base import Curvature, inverse_root, least_damping, triangular_solve


class Factors(NamedTuple):
    """lower lowerᵀ = scale H scale + damping I, where `scale` gives H a unit diagonal."""

    lower: Array
    scale: Array
    damping: Array


def factored(
    block: Callable[[Array], Array], count: int, theta: Array, cost: Array, alike: Array | bool = False
) -> Curvature:
    """`block(i)` is the Hessian's block for class i or, if `count` is 1, all of it."""
    factorize_block = jax.jit(lambda index: factorize(block(index), cost))
    if count == 1:
        return from_factors(factorize_block(jnp.int32(0)), theta)
    return from_factors(_factorize_each(factorize_block, count, alike), theta)


def from_factors(factors: Factors, theta: Array) -> Curvature:
    """Of the whole Hessian, or of each class's block along a first axis."""
    lower, scale, damping = factors if factors.lower.ndim == 3 else (array[None] for array in factors)
    count, width, _ = lower.shape
    upper = lower.mT  # which leaves compiled code in the layout that LAPACK wants

    def to_blocks(array: Array) -> Array:
        return array.T.reshape(count, width, 1).astype(lower.dtype)

    def from_blocks(blocks: Array) -> Array:
        return blocks.reshape(theta.shape[::-1]).T.astype(theta.dtype)

    def hidden(noise: Array) -> Array:
        # Power iteration on damping · (H + damping)⁻¹.
        def iterate(_: Array, vector: Array) -> Array:
            half = triangular_solve(lower, vector * jax.lax.rsqrt(jnp.sum(vector**2)))
            return damping[:, None, None] * triangular_solve(lower, half, transpose_a=True)

        return jnp.sqrt(jnp.sum(jax.lax.fori_loop(0, 4, iterate, to_blocks(noise)) ** 2)).astype(theta.dtype)

    return Curvature(
        unwhiten=lambda white: from_blocks(scale * triangular_solve(upper.mT, to_blocks(white), transpose_a=True)),
        whiten=lambda grad: from_blocks(triangular_solve(upper.mT, scale * to_blocks(grad))),
        hidden=hidden,
    )


def _factorize_each(factorize: Callable[[Array], Factors], count: int, alike: Array | bool) -> Factors:
    def step(last: Factors, index: Array) -> tuple[Factors, Factors]:
        factors = jax.lax.cond(alike & (index > 0), lambda: last, lambda: factorize(index))
        # LAPACK wants columns contiguous, and stacking the transposes saves a copy.
        return factors, factors._replace(lower=factors.lower.T)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(factorize, jnp.int32(0)))
    stacked = jax.lax.scan(step, blank, jnp.arange(count, dtype=jnp.int32))[1]
    return stacked._replace(lower=stacked.lower.mT)


def factorize(hessian: Array, cost: Array) -> Factors:
    """With the least damping that rounding allows."""

    def attempt(last: Factors) -> Factors:
        return factorize_once(
            hessian, cost, 10 * last.damping, partial(jax.lax.linalg.cholesky, symmetrize_input=False)
        )

    least = jnp.asarray(least_damping(hessian.dtype), hessian.dtype)
    untried = Factors(jnp.full_like(hessian, jnp.nan), jnp.zeros_like(hessian[:, :1]), least / 10)
    return jax.lax.while_loop(lambda last: jnp.isnan(last.lower[-1, -1]) & (last.damping < 1), attempt, untried)


def factorize_once(hessian: Array, cost: Array, damping: Array, cholesky: Callable[[Array], Array]) -> Factors:
    """A Cholesky factorisation that fails gives NaN."""
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)
    # A term whose curvature has all but vanished must not be scaled up without bound: so would its rounding errors be.
    scale = inverse_root(jnp.sum(hessian * identity, axis=1, keepdims=True) + 1e-9 * cost.astype(hessian.dtype))
    return Factors(cholesky(scale * hessian * scale.T + damping * identity), scale, damping)
