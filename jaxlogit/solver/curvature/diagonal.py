"""The Hessian's diagonal, for columns centred on each class's curvature, and perhaps turned to their principal axes."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Dense, matmul
from jaxlogit.solver.curvature.base import Curvature, inverse_root, least_damping
from jaxlogit.solver.curvature.hessian import in_gram_blocks, weighted_gram
from jaxlogit.solver.problem import Problem, Rows


def diagonal(problem: Problem, theta: Array) -> Curvature:
    """It takes one pass, and no more memory than theta."""
    mass, mean, spread = column_moments(problem, theta)
    ridge = problem.ridge[1:, None]
    # With more columns than rows, most directions have the penalty's curvature alone, so that measures the distance.
    # Steps in proportion to the penalty never stray into those directions: only outsize columns get their own scale.
    n_penalised = jnp.sum(ridge > 0, dtype=theta.dtype)
    columns_per_row = n_penalised / problem.across(problem.n_rows.astype(theta.dtype))
    log_ratios = jnp.log1p(jnp.where(ridge > 0, spread * inverse_root(ridge) ** 2, 0))
    typical_ratio = jnp.expm1(jnp.sum(log_ratios, axis=0, keepdims=True) / jnp.maximum(n_penalised, 1))
    wide, level = (ridge > 0) & (columns_per_row > 1), ridge * (1 + typical_ratio * columns_per_row)
    # Where the rows that are still in doubt outnumber the columns that outweigh their penalty, there are no such
    # directions, and that level would only hold back the columns in small units. That shows only after a step.
    is_determined = (jnp.sum(-jnp.expm1(-log_ratios)) < 4 * jnp.sum(mass)) & jnp.any(theta[1:] != 0)
    level = jnp.where(is_determined & ~wide, jnp.minimum(level, ridge + spread * columns_per_row), level)
    steps = _from_moments(theta, mass, mean, jnp.where(wide, jnp.maximum(level, spread + 5 * ridge), spread + level))
    distances = _from_moments(theta, mass, mean, jnp.where(wide, ridge, spread + ridge))
    return distances._replace(precondition=steps.solve, is_floor=jnp.all(wide) & jnp.all(mass > 0))


def shared_axes(problem: Problem, theta: Array) -> Curvature:
    """For many classes: all have the principal axes of their pooled block, and each its own curvature along them."""
    dtype, ridge = problem.rows.X.scale.dtype, problem.ridge[1:, None]
    mass, mean, spread = column_moments(problem, theta)
    pooled = weighted_gram(problem, lambda rows: jnp.sum(problem.moments(theta, rows)[1], axis=1))[1:, 1:]
    # In the penalty's units the axes leave it diagonal too. Where it is weak, the columns' own spread sets the units.
    units = inverse_root(ridge + 1e-4 * jnp.mean(spread, axis=1, keepdims=True))
    within_classes = units * (pooled - matmul(mean * mass, mean.T)) * units.T
    axes = (units * jnp.linalg.eigh(within_classes.astype(dtype), symmetrize_input=False)[1]).astype(dtype)

    mass, mean, spread = column_moments(in_gram_blocks(problem, len(theta)), theta, axes)
    damping = least_damping(dtype) * jnp.mean(spread, axis=0, keepdims=True)
    entries = spread + jnp.sum(axes**2 * ridge, axis=0)[:, None] + damping
    basis = jnp.pad(axes, ((1, 0), (1, 0))).at[0, 0].set(1)
    hidden = jnp.max(damping * inverse_root(entries) ** 2)
    return _from_moments(theta, mass, mean, entries)._replace(hidden=lambda _: hidden).via(basis)


def column_moments(problem: Problem, theta: Array, axes: Array | None = None) -> tuple[Array, Array, Array]:
    """By class: the total curvature, each column's mean under it, and its sum of squares about that mean."""
    return moments_from_sums(problem.constant, *column_sums(problem, theta, axes))


def column_sums(problem: Problem, theta: Array, axes: Array | None = None) -> list[Array]:
    """By class: of the curvature, and of that times x and times x²."""

    def sums(rows: Rows) -> list[Array]:
        X, curvatures = rows.X, problem.moments(theta, rows)[1]
        if axes is not None:
            X = Dense(matmul(X.standardized(), axes), jnp.zeros_like(X.scale), jnp.ones_like(X.scale))
        return [jnp.sum(curvatures, axis=0, keepdims=True), *X.power_sums(curvatures)]

    table = theta.reshape(len(theta), -1)
    return problem.total(sums, [table[:1], table[1:], table[1:]])


def moments_from_sums(constant: Array, mass: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
    mean = constant * first * inverse_root(mass) ** 2
    return mass, mean, jnp.maximum(second - mean * first, 1e-5 * second)  # the floor allows for cancellation


def _from_moments(theta: Array, mass: Array, mean: Array, entries: Array) -> Curvature:
    scale, mean = inverse_root(jnp.concatenate([mass, entries])), jnp.concatenate([jnp.zeros_like(mass), mean])
    return centred_diagonal(scale.reshape(theta.shape), mean.reshape(theta.shape))


def centred_diagonal(scale: Array, mean: Array) -> Curvature:
    """A curvature of 1 / scale² for the centred columns. The intercept takes up what a step does to the mean score."""

    def unwhiten(white: Array) -> Array:
        is_intercept = jax.lax.broadcasted_iota(jnp.int32, scale.shape, 0) == 0
        return scale * white - jnp.where(is_intercept, jnp.sum(mean * scale * white, axis=0, keepdims=True), 0)

    return Curvature(unwhiten, lambda grad: scale * (grad - mean * grad[:1]))
