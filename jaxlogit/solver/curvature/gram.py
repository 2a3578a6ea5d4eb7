"""The one pass that forms Gram matrices, and the weightings of the rows that it is used with.

A weighting is a function `(problem, rows, *arrays)` that gives the `Roots` of a block of rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer, Sparse, gram_strips, matmul, symmetric
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import LEAST_GRAM_ROWS, Problem, Rows


class Roots(NamedTuple):
    """Roots hold the rows `factor * (terms - shift)`, whose Gram matrix is wanted.

    A first axis on the last two gives a stack of Gram matrices.
    """

    terms: Array
    factor: Array
    shift: Array | None = None

    def strips(self) -> list[Array]:
        if self.factor.ndim == 3:  # one at a time, so that only one weighted copy of the block exists
            return jax.lax.map(lambda own: Roots(self.terms, *own).strips(), self[1:])
        terms = self.terms if self.shift is None else self.terms - self.shift[None]
        return gram_strips(self.factor * terms)


def gram(problem: Problem, weighting: Callable[..., Roots], shape: tuple[int, ...], *arrays: Any) -> Buffer:
    """Sum the weighting's Gram matrices, in the dtype of the products. `shape` is (width,), or (stacked, width)."""
    return symmetric(gram_pass(problem, arrays, weighting=weighting, shape=shape))


@summed
def gram_pass(
    problem: Problem, arrays: tuple[Any, ...], *, weighting: Callable[..., Roots], shape: tuple[int, ...]
) -> list[Array]:
    strips = jax.eval_shape(gram_strips, jax.ShapeDtypeStruct((1, shape[-1]), problem.dtype))
    like: Any = [jax.ShapeDtypeStruct(shape[:-1] + strip.shape, strip.dtype) for strip in strips]
    # A few columns of a sparse X are read from its transpose, without writing out any row.
    blocks = problem if weighting is about_means else in_gram_blocks(problem, shape[-1])
    return blocks.total(lambda rows: weighting(problem, rows, *arrays).strips(), like)


def in_gram_blocks(problem: Problem, width: int) -> Problem:
    """Cut the rows into blocks that suit a Gram matrix of that width."""
    least = min(LEAST_GRAM_ROWS, 8 * width)
    if width > len(problem.ridge) or problem.block < least or isinstance(problem.rows.X, Sparse):
        return problem.in_blocks_of(max(problem.block * len(problem.ridge) // max(width, len(problem.ridge)), least))
    return problem


def by_weight(problem: Problem, rows: Rows, basis: Array | None) -> Roots:
    """Return the roots of Σ weight · x xᵀ."""
    return Roots(_terms(problem, rows, basis), jnp.sqrt(rows.weights(problem.dtype))[:, None])


def jointly(problem: Problem, rows: Rows, theta: Array, basis: Array | None) -> Roots:
    """Return the roots of Σ p (1 − p) x xᵀ, or with K classes of the blocks Σ pₖ pₗ x xᵀ."""
    (curvatures, p), terms = problem.curvature(theta, rows), _terms(problem, rows, basis)
    if p is None:
        return Roots(terms, jnp.sqrt(curvatures))
    return Roots((p[:, :, None] * terms[:, None, :]).reshape(len(p), -1), jnp.sqrt(rows.weights(p.dtype))[:, None])


def by_class(problem: Problem, rows: Rows, theta: Array, basis: Array | None) -> Roots:
    """Return the roots of Σ pₖ (1 − pₖ) x xᵀ for each class."""
    return Roots(_terms(problem, rows, basis), jnp.sqrt(problem.curvature(theta, rows).diagonal.T)[..., None])


def pooled(problem: Problem, rows: Rows, theta: Array) -> Roots:
    """Return the roots of Σ pₖ (1 − pₖ) x xᵀ, summed over the classes."""
    return Roots(problem.terms(rows), jnp.sqrt(problem.curvature(theta, rows).diagonal.sum(axis=1, keepdims=True)))


def about_means(problem: Problem, rows: Rows, theta: Array, columns: Array, mean: Array) -> Roots:
    """Return the roots of each class's curvature among those columns, about their means (columns, classes)."""
    factor = jnp.sqrt(problem.curvature(theta, rows).diagonal.T)[..., None]
    return Roots(rows.X.columns(columns).standardized(), factor, mean.T)


def by_term(problem: Problem, rows: Rows, theta: Array, column: Array, kind: Array) -> Roots:
    """Return the roots of Σ p (1 − p) x xᵀ for terms of those columns and classes.

    With K classes, stack those of Σ pₖ pₗ x xᵀ after them.
    """
    curvatures, p = problem.curvature(theta, rows)
    terms, own = problem.terms(rows)[:, column], jnp.sqrt(curvatures)
    if p is None:
        return Roots(terms, own)
    return Roots(terms, jnp.stack([own, jnp.sqrt(rows.weights(p.dtype))[:, None] * p])[:, :, kind])


def _terms(problem: Problem, rows: Rows, basis: Array | None) -> Array:
    return problem.terms(rows) if basis is None else matmul(problem.terms(rows), basis)
