"""A basis in which the terms are orthogonal, so that nearly collinear columns can be told apart."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.linalg import triangular_solve
from jaxlogit.solver.problem import Problem, Rows

_SIGNIFICANT = 25  # the square of a score statistic that rounding noise all but never reaches
_REFINEMENTS = 4  # of a projection, each of which gains a few digits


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


def aliased_terms_matter(problem: Problem, theta: Array, cost: Array, basis: Array, aliased: Array) -> Array:
    """Tell whether what the other terms leave of an aliased one is more than rounding, by a score test.

    In float32 a missing-value code beside its flag looks aliased, although the rest of it is a whole predictor.
    """
    dtype, curvature = problem.dtype, _typical_curvature(problem, cost)

    def refine(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def sums(rows: Rows) -> tuple[Array, Array, Array]:
            offset = jnp.zeros((len(rows.y), *theta.shape[1:]), dtype) if rows.offset is None else rows.offset
            slopes = jax.grad(lambda offset: problem.misfit(theta, rows._replace(offset=offset)))(offset)
            slopes, rests = (
                slopes.reshape(len(slopes), -1).astype(dtype),
                matmul(terms := problem.terms(rows), carry[0]),
            )
            overlap = matmul(terms.T, (curvature * rows.weights(dtype))[:, None] * rests)
            return overlap, matmul(rests.T, slopes), matmul(rests.T**2, slopes**2)

        overlap, score, variance = problem.total(sums, (basis, *[theta.reshape(len(theta), -1).astype(dtype)] * 2))
        correction = matmul(basis, matmul(basis.T, jnp.where(aliased[:, None], 0, overlap)))
        return carry[0] - correction, jnp.any((score**2 > _SIGNIFICANT * variance) & (variance > 0))

    return jax.lax.fori_loop(0, _REFINEMENTS, refine, (jnp.diag(aliased.astype(dtype)), jnp.bool_(False)))[1]


def _typical_curvature(problem: Problem, cost: Array) -> Array:
    return jnp.clip(cost / problem.across(jnp.sum(problem.weights())), 1e-30, 0.25).astype(problem.dtype)


def _triangle(problem: Problem, cost: Array) -> Array:
    dtype, curvature = problem.dtype, _typical_curvature(problem, cost)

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
