"""A basis in which the terms are orthogonal, so that nearly collinear columns can be told apart."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.linalg import triangular_solve
from jaxlogit.solver.problem import Problem, Rows


def orthogonal_basis(problem: Problem, cost: Array) -> Array:
    """R⁻¹ from the QR factorisation of the terms, with the curvature that suits that cost, and of the penalty."""
    triangle = _triangle(problem, cost)
    return _inverse(triangle, ~triangle.any(axis=0))


def independent_basis(problem: Problem, cost: Array) -> tuple[Array, Array]:
    """The same without the terms that earlier ones explain to within rounding; and which those are."""
    triangle = _triangle(problem, cost)
    norms = jnp.linalg.norm(triangle, axis=0)
    floor = jnp.where(norms > 0, (2e-6 if triangle.dtype == jnp.float32 else 1e-11) * norms, 1)
    aliased = jnp.sum((floor[:, None] * _inverse(triangle, floor)) ** 2, axis=0) > 0.5  # the floor's share
    return _inverse(jnp.where(aliased[None], 0, triangle), aliased), aliased


def _triangle(problem: Problem, cost: Array) -> Array:
    dtype = problem.rows.X.scale.dtype
    curvature = jnp.clip(cost / problem.across(jnp.sum(problem.weights())), 1e-30, 0.25).astype(dtype)

    def add(triangle: Array, rows: Rows, _: Array) -> Array:
        terms = jnp.sqrt(curvature * rows.weights(dtype))[:, None] * problem.terms(rows)
        return jnp.linalg.qr(jnp.concatenate([triangle, terms]), mode="r")

    blocks = problem.in_blocks_of(max(problem.block, 4 * len(problem.ridge)))
    own = blocks.fold(add, jnp.diag(jnp.sqrt(problem.ridge / problem.across(1)).astype(dtype)))
    return jnp.linalg.qr(jax.lax.all_gather(own, problem.axes, tiled=True), mode="r") if problem.axes else own


def _inverse(triangle: Array, diagonal: Array) -> Array:
    """R⁻¹ with RᵀR = triangleᵀ triangle + diagonal²."""
    upper = jnp.linalg.qr(jnp.concatenate([jnp.diag(diagonal.astype(triangle.dtype)), triangle]), mode="r")
    return triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), lower=False)
