"""Float64 sums and products on one device's rows. X is widened and standardised a block at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Dense, class_strips, matmul, symmetric
from jaxlogit.solver.problem import Problem, Rows

_compiled = partial(jax.jit, static_argnames="block")


def _problem(X: Dense, by_row: Array | None, block: int, constant: Any = 1.0) -> Problem:
    """Wrap X in a `Problem`, with `by_row` in the place of the labels."""
    rows = Rows(X, jnp.zeros((len(X.values), 0)) if by_row is None else by_row, None, None)
    ridge = jnp.zeros(1 + len(X.scale))
    return Problem(rows, jnp.int32(len(X.values)), ridge, jnp.float64(constant), (X.centre, X.scale), block)


@_compiled
def product(X: Dense, coef: Array, block: int) -> Array:
    """Multiply the standardised X by `coef` (p, m), to give (n, m)."""

    def part(rows: Rows) -> Array:
        return jnp.where(rows.weights(bool)[None], matmul(rows.X.standardized(), coef).T, 0)

    return _problem(X, None, block).tabulate(part).T


@_compiled
def power_sums(X: Dense, by_row: Array, block: int) -> Array:
    """Sum x and x² down each column, weighted by each column of `by_row` (n, m): (2, p, m)."""

    def part(rows: Rows) -> Array:
        return jnp.stack(rows.X.power_sums(rows.weights(float)[:, None] * rows.y))

    return _problem(X, by_row, block).total(part, jnp.zeros((2, len(X.scale), by_row.shape[1])))


@_compiled
def gram(X: Dense, mass: Array, basis: Array | None, block: int) -> Array:
    """Return Σ mass · t tᵀ, for the rows t = (1, x), times `basis` if there is one."""
    problem = _problem(X, mass, block)

    def part(rows: Rows) -> Array:
        terms = problem.terms(rows) if basis is None else matmul(problem.terms(rows), basis)
        return symmetric(class_strips([terms], (rows.weights(float) * rows.y)[None, None]))

    return problem.total(part, jnp.zeros((len(problem.ridge) if basis is None else basis.shape[1],) * 2))


@jax.jit
def first_bad_row(X: Array) -> Array:
    """Return the first row with a NaN or an infinity, or 0 if all are finite."""
    return jnp.argmin(jnp.all(jnp.isfinite(X), axis=1))


take = jax.jit(partial(jnp.take, mode="clip"), static_argnames="axis")
standardized = jax.jit(Dense.standardized)
