"""A basis in which the terms are orthogonal, so that nearly collinear columns can be told apart."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.linalg import is_aliased, triangular_solve
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.tracing import cond

MOST_EXAMINED = 2000  # columns, for a QR factorisation that only checks an answer
_ROW_MARGIN = 100  # times the rounding of a row's values, which may be exceeded
_RARELY = 0.01  # in this share of the rows
_CENTRED_MARGIN = 3  # like `_ROW_MARGIN`, for the rounding of a row's centred values
_LEAST_PART = 1e-4  # of a combination of columns; less is an error in finding it
_SMALL_COUNT = 1024
_REFINEMENTS = 4  # of a projection, each of which gains a few digits


def orthogonal_basis(problem: Problem, cost: Array) -> Array:
    """Find a basis that makes the terms orthogonal.

    It is R⁻¹ from the QR factorisation of the terms, with the curvature that suits that cost, and of the penalty.
    """
    triangle = _triangle(problem, cost)
    return _inverse(triangle, ~triangle.any(axis=0))


class Independent(NamedTuple):
    """An Independent holds an orthogonal basis for the terms that earlier ones do not explain to within rounding.

    Its `blur` is infinite if leaving out the others may lose a predictor.
    """

    basis: Array
    aliased: Array
    fold: Array  # takes theta to one with the same scores and no aliased terms
    blur: Array  # the relative error that rounding leaves along the flattest direction of the other terms


def independent_basis(problem: Problem, cost: Array) -> Independent:
    """Find the aliased terms and `orthogonal_basis` without them, from one QR factorisation of the rows."""
    triangle = _triangle(problem, cost)
    norms = jnp.linalg.norm(triangle, axis=0)
    floor = jnp.where(norms > 0, (2e-6 if triangle.dtype == jnp.float32 else 1e-11) * norms, 1)
    aliased = is_aliased(_inverse(triangle, floor), floor)
    basis = _inverse(jnp.where(aliased[None], 0, triangle), aliased)
    condition = jnp.max(jnp.where(aliased, 0, norms)[:, None] * jnp.abs(basis))
    kept = jnp.where(aliased[None], 0, basis)
    fold = matmul(kept, matmul(matmul(triangle, kept).T, triangle))
    test = partial(_aliased_terms_matter, problem, cost, basis, aliased)
    is_lossy: Any = cond(problem.dtype == jnp.float32 and aliased.any(), test, lambda: np.False_)
    return Independent(basis, aliased, fold, jnp.where(is_lossy, jnp.inf, jnp.finfo(basis.dtype).eps * condition))


def _aliased_terms_matter(problem: Problem, cost: Array, basis: Array, aliased: Array) -> Array:
    """Tell whether an aliased term is more than a sum of the others, to within the rounding of each row's own values.

    In float32 a missing-value code beside its flag looks aliased, although the rest of it is a whole predictor. So
    does the cube of a year, whose rest is about as large as its rounding, but shows once the columns are centred.
    """
    dtype, curvature, eps = problem.dtype, _typical_curvature(problem, cost), float(jnp.finfo(problem.dtype).eps)

    def refine(_: Array, null: Array) -> Array:
        def sums(rows: Rows) -> tuple[Array, Array]:
            weighted = (curvature * rows.weights(dtype))[:, None] * (terms := problem.terms(rows))
            return matmul(weighted.T, matmul(terms, null)), jnp.sum(weighted * terms, axis=0)

        overlap, squares = problem.total(sums, (basis, basis[0]))
        null -= matmul(basis, matmul(basis.T, jnp.where(aliased[:, None], 0, overlap)))
        parts = jnp.abs(null) * jnp.sqrt(squares)[:, None]
        return jnp.where(parts >= _LEAST_PART * parts.max(axis=0, keepdims=True), null, 0)

    def count(rows: Rows) -> Array:
        terms, is_live = problem.terms(rows), rows.weights(dtype)[:, None] > 0
        rest, unseen = jnp.abs(matmul(terms, null)), eps * matmul(jnp.abs(terms), jnp.abs(null))
        allowed = _ROW_MARGIN * eps * matmul(_inexact_sizes(problem, rows), jnp.abs(null[1:]))
        is_seen = rest > _CENTRED_MARGIN * (unseen + 2 * eps)  # a row at the centre has the rounding of any other
        matters = (allowed > 0) & ((rest + unseen > allowed) | is_seen)
        return jnp.sum(jnp.where(is_live, matters.astype(dtype) - _RARELY, 0), axis=0)

    null = jax.lax.fori_loop(0, _REFINEMENTS, refine, jnp.diag(aliased.astype(dtype)))
    return jnp.any(problem.total(count, basis[0]) > 0)


def _inexact_sizes(problem: Problem, rows: Rows) -> Array:
    """Give each value's size before it was centred, in the solver's units; or 0 for a dummy or a small count."""
    (centre, scale), X = (part.astype(problem.dtype) for part in problem.origin), rows.X.rows(lambda array: array)
    sizes = jnp.abs(X.values.astype(problem.dtype) * X.scale[None] + (centre * scale - X.centre * X.scale)[None])
    raw = sizes / scale[None]
    # Subtracting a huge centre may itself have made a value whole.
    is_count = (raw <= _SMALL_COUNT) & (raw == jnp.round(raw)) & (jnp.abs(centre) <= _SMALL_COUNT)[None]
    return jnp.where(is_count, 0, sizes)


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
    """Return R⁻¹ with RᵀR = triangleᵀ triangle + diagonal²."""
    upper = jnp.linalg.qr(jnp.concatenate([jnp.diag(diagonal.astype(triangle.dtype)), triangle]), mode="r")
    return triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), lower=False)
