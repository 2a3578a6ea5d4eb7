"""Each class's block of the Hessian for X wider than tall, through matrices with a side of n."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlogit.design import dot, gram_strips, matmul, symmetric
from jaxlogit.solver.curvature.base import Curvature, inverse_root, triangular_solve
from jaxlogit.solver.problem import Problem


def row_space(problem: Problem, theta: Array) -> Curvature:
    """H = B + XᵀDX for a diagonal B. With Z = √D X B^-½ and L Lᵀ = I + Z Zᵀ, W = B^-½ (I − Zᵀ L⁻ᵀ (L + I)⁻¹ Z)."""
    rows = problem.rows._replace(weight=problem.weights())
    terms, curvatures = problem.terms(rows).astype(theta.dtype), problem.moments(theta, rows)[1].astype(theta.dtype)
    # Unpenalised terms need some curvature of their own in B: as little as the Cholesky factor can bear.
    floor = jnp.finfo(theta.dtype).eps ** 0.7 * jnp.sum(terms**2 * jnp.max(curvatures, axis=1, keepdims=True), axis=0)
    scale = inverse_root(problem.ridge + floor)[:, None]
    terms, roots = terms * scale.T, jnp.sqrt(curvatures.T)[:, :, None]
    identity = jnp.eye(len(terms), dtype=theta.dtype)[None]
    lower = jnp.linalg.cholesky(identity + roots * symmetric(gram_strips(terms.T))[None] * roots.mT)
    shifted = lower + identity

    def shrink(array: Array, first: Array, second: Array) -> Array:
        scores = dot(terms, array[:, 0])[:, None] if theta.ndim == 1 else matmul(terms, array)
        half = triangular_solve(first, roots * scores.T[:, :, None])
        back = (roots * triangular_solve(second, half, transpose_a=True))[:, :, 0]
        return array - (jnp.sum(terms * back.T, axis=0)[:, None] if theta.ndim == 1 else matmul(back, terms).T)

    def on_tables(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda array: function(array.reshape(len(theta), -1)).reshape(theta.shape)

    return Curvature(
        unwhiten=on_tables(lambda white: scale * shrink(white, shifted, lower)),
        whiten=on_tables(lambda grad: shrink(scale * grad, lower, shifted)),
    )
