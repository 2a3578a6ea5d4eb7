"""Each class's block of the Hessian for X wider than tall, through matrices with a side of n."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import dot, gram_strips, matmul, symmetric
from jaxlogit.linalg import cholesky, inverse_root, triangular_solve
from jaxlogit.solver.curvature.factors import Curvature
from jaxlogit.solver.passes import compiled_on_device, to_host
from jaxlogit.solver.problem import Problem


class _Factors(NamedTuple):
    terms: Array  # X B^-½
    scale: Array  # B^-½
    roots: Array  # √D, for each class
    lower: Array  # L
    shifted: Array  # L + I


def row_space(problem: Problem, theta: Array) -> Curvature:
    """Measure each class's block H = B + XᵀDX, for a diagonal B, through matrices with a side of n.

    With Z = √D X B^-½ and L Lᵀ = I + Z Zᵀ, W = B^-½ (I − Zᵀ L⁻ᵀ (L + I)⁻¹ Z).
    """
    factors = _factorize(replace(problem, tile=None), theta)
    return Curvature(lambda white: to_host(_unwhiten(factors, white)), lambda grad: to_host(_whiten(factors, grad)))


@compiled_on_device
def _factorize(problem: Problem, theta: Array) -> _Factors:
    rows = problem.rows._replace(weight=problem.weights())
    terms, curvatures = (
        problem.terms(rows).astype(theta.dtype),
        problem.curvature(theta, rows).diagonal.astype(theta.dtype),
    )
    # Unpenalised terms need some curvature of their own in B: as little as the Cholesky factor can bear.
    floor = jnp.finfo(theta.dtype).eps ** 0.7 * jnp.sum(terms**2 * jnp.max(curvatures, axis=1, keepdims=True), axis=0)
    scale = inverse_root(problem.ridge + floor)[:, None]
    terms, roots = terms * scale.T, jnp.sqrt(curvatures.T)[:, :, None]
    identity = jnp.eye(len(terms), dtype=theta.dtype)[None]
    lower = cholesky(identity + roots * symmetric(gram_strips(terms.T))[None] * roots.mT).upper.mT  # type: ignore[union-attr]
    return _Factors(terms, scale, roots, lower, lower + identity)


@compiled_on_device
def _whiten(factors: _Factors, grad: Array) -> Array:
    table = factors.scale * grad.reshape(len(grad), -1)
    return _shrink(factors, table, factors.lower, factors.shifted).reshape(grad.shape)


@compiled_on_device
def _unwhiten(factors: _Factors, white: Array) -> Array:
    def of_one(table: Array) -> Array:
        return factors.scale * _shrink(factors, table, factors.shifted, factors.lower)

    tables = white.reshape(*white.shape[:2], -1)
    return (of_one(tables[0]) if len(white) == 1 else jax.vmap(of_one)(tables)).reshape(white.shape)


def _shrink(factors: _Factors, table: Array, first: Array, second: Array) -> Array:
    terms, roots, is_binary = factors.terms, factors.roots, table.shape[1] == 1
    scores = dot(terms, table[:, 0])[:, None] if is_binary else matmul(terms, table)
    half = triangular_solve(first, roots * scores.T[:, :, None])
    back = (roots * triangular_solve(second, half, transpose_a=True))[:, :, 0]
    return table - (jnp.sum(terms * back.T, axis=0)[:, None] if is_binary else matmul(back, terms).T)
