"""The Hessian's diagonal, for columns centred on each class's curvature, and perhaps turned to their principal axes."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Buffer, Dense, matmul
from jaxlogit.linalg import inverse_root
from jaxlogit.optim import Penalty
from jaxlogit.solver.curvature.factors import Curvature, factorize_blocks, from_factors, least_damping
from jaxlogit.solver.curvature.gram import about_means, gram, in_gram_blocks
from jaxlogit.solver.curvature.hessian import pooled_block
from jaxlogit.solver.passes import compiled_on_device, summed, to_host
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.tracing import cond, is_traced, largest, namespace, put

_UNHELD = 1e7  # times its penalty: a column with more curvature can hide a flat direction, as two timestamps do
_BLOCK_WIDTH = 32  # such columns


def diagonal(problem: Problem, theta: Array, with_block: bool = False) -> Curvature:
    """Measure the Hessian's diagonal, in one pass and with no more memory than theta.

    `with_block` adds all the curvature among a few columns.
    """
    mass, mean, spread = column_moments(problem, theta)
    ridge, xp = problem.ridge[1:, None], namespace(theta)
    # With more columns than rows, most directions have the penalty's curvature alone, so that measures the distance.
    # Steps in proportion to the penalty never stray into those directions: only outsize columns get their own scale.
    n_penalised = xp.sum(ridge > 0, dtype=theta.dtype)
    columns_per_row = n_penalised / (problem.n_shards * problem.n_rows.astype(theta.dtype))
    log_ratios = xp.log1p(xp.where(ridge > 0, spread * inverse_root(ridge) ** 2, 0))
    typical_ratio = xp.expm1(xp.sum(log_ratios, axis=0, keepdims=True) / xp.maximum(n_penalised, 1))
    wide, level = (ridge > 0) & (columns_per_row > 1), ridge * (1 + typical_ratio * columns_per_row)
    # Where the rows that are still in doubt outnumber the columns that outweigh their penalty, there are no such
    # directions, and that level would only hold back the columns in small units. That shows only after a step.
    is_determined = (xp.sum(-xp.expm1(-log_ratios)) < 4 * xp.sum(mass)) & xp.any(theta[1:] != 0)
    level = xp.where(is_determined & ~wide, xp.minimum(level, ridge + spread * columns_per_row), level)
    both = xp.where(wide, xp.maximum(level, spread + 5 * ridge), spread + level), xp.where(wide, ridge, spread + ridge)
    is_lower_bound, ratios = xp.all(wide) & xp.all(mass > 0), spread.max(axis=1) / (ridge[:, 0] + 1e-30)
    # Where most columns are such, the diagonal is only a first try.
    n_unheld = xp.sum(ratios > _UNHELD)
    has_block = with_block and (n_unheld > 1) & (n_unheld <= max(len(ratios) // 2, _BLOCK_WIDTH))
    if not (is_traced(has_block) or has_block):
        steps, distances = (_from_moments(theta, mass, mean, entries) for entries in both)
        return distances._replace(
            precondition=steps.solve, is_lower_bound=is_lower_bound, most_gain=partial(_most_gain, ridge)
        )
    columns = largest(xp.minimum(ratios, 1e38), min(_BLOCK_WIDTH, len(ratios)))
    block = _block(problem, theta, columns, mean[columns], has_block, mass.sum())
    steps, distances = (
        _joined(
            _from_moments(theta, mass, mean, put(entries, columns, xp.where(has_block, 1, entries[columns]))),
            block,
            1 + columns,
        )
        for entries in both
    )
    most_gain = partial(_most_gain, put(ridge.copy(), columns, xp.where(has_block, 0, ridge[columns])))
    return distances._replace(precondition=steps.solve, is_lower_bound=is_lower_bound & ~has_block, most_gain=most_gain)


def _most_gain(ridge: Array, grad: Array) -> Array:
    """Bound by the penalty what its columns could gain, even if the loss were flat."""
    return Penalty(l2=ridge).most_gain(grad.reshape(len(grad), -1)[1:])


def _block(problem: Problem, theta: Array, columns: Array, mean: Array, is_wanted: Buffer, mass: Array) -> Curvature:
    """Give each class's curvature among those columns about their means, or the identity unless it `is_wanted`."""
    xp, dtype, n_scores = namespace(theta), problem.dtype, mean.shape[1]

    def measure() -> Array:
        grams = gram(problem, about_means, mean.shape[::-1], theta, columns, mean.astype(dtype))
        return grams + xp.diag(problem.ridge[1 + columns]).astype(dtype)[None]

    blocks = cond(is_wanted, measure, lambda: xp.tile(xp.eye(len(columns), dtype=dtype), (n_scores, 1, 1)))
    return from_factors(factorize_blocks(lambda at: blocks[at], n_scores, xp.where(is_wanted, mass, 0), np.False_))


def _joined(rest: Curvature, block: Curvature, terms: Array) -> Curvature:
    """Combine two curvatures: `rest` has a curvature of 1 for those terms, and `block` has theirs."""

    def unwhiten(white: Array) -> Array:
        return rest.unwhiten(put(white.copy(), np.s_[:, terms], block.unwhiten(white[:, terms])))

    def whiten(grad: Array) -> Array:
        white = rest.whiten(grad)
        return put(white, terms, block.whiten(white[terms]))

    return Curvature(unwhiten, whiten, lambda noise: block.hidden(noise[:, terms]))


def shared_axes(problem: Problem, theta: Array) -> Curvature:
    """Measure each class's curvature along the principal axes of their pooled block. It suits many classes."""
    basis, *moments = _principal_axes(problem, theta)
    mass, mean, entries, hidden = to_host(moments)
    return _from_moments(theta, mass, mean, entries)._replace(hidden=lambda _: hidden).via(basis)


@compiled_on_device
def _principal_axes(problem: Problem, theta: Array) -> tuple[Array, ...]:
    dtype, ridge, xp = problem.dtype, problem.ridge[1:, None], namespace(theta)
    mass, mean, spread = column_moments(problem, theta)
    # In the penalty's units the axes leave it diagonal too. Where it is weak, the columns' own spread sets the units.
    units = inverse_root(ridge + 1e-4 * xp.mean(spread, axis=1, keepdims=True))
    within_classes = units * (pooled_block(problem, theta)[1:, 1:] - matmul(mean * mass, mean.T)) * units.T
    axes = (units * xp.linalg.eigh(xp.nan_to_num(within_classes.astype(dtype), posinf=0, neginf=0))[1]).astype(dtype)

    mass, mean, spread = column_moments(problem, theta, axes)
    damping = least_damping(dtype) * xp.mean(spread, axis=0, keepdims=True)
    entries = spread + xp.sum(axes**2 * ridge, axis=0)[:, None] + damping
    basis = put(xp.pad(axes, ((1, 0), (1, 0))), (0, 0), 1)
    return basis, mass, mean, entries, xp.max(damping * inverse_root(entries) ** 2)


def column_moments(problem: Problem, theta: Array, axes: Array | None = None) -> tuple[Array, Array, Array]:
    """Return, by class, the total curvature, each column's mean under it, and its sum of squares about that mean."""
    mass, first, second = column_sums(problem, theta, axes)
    mean = problem.constant * first * inverse_root(mass) ** 2
    # The floor allows for cancellation.
    return mass, mean, namespace(mass).maximum(second - mean * first, 1e-5 * second)


@summed
def column_sums(problem: Problem, theta: Array, axes: Array | None = None) -> list[Array]:
    """Sum the rows' curvatures, and those times x and times x², for each class."""

    def sums(rows: Rows) -> list[Array]:
        X, curvatures = rows.X, problem.curvature(theta, rows).diagonal
        if axes is not None:
            X = Dense(matmul(X.standardized(), axes), jnp.zeros_like(X.scale), jnp.ones_like(X.scale))
        return [jnp.sum(curvatures, axis=0, keepdims=True), *X.power_sums(curvatures)]

    table = theta.reshape(len(theta), -1)
    problem = problem if axes is None else in_gram_blocks(problem, len(theta))
    return problem.total(sums, [table[:1], table[1:], table[1:]])


def _from_moments(theta: Array, mass: Array, mean: Array, entries: Array) -> Curvature:
    xp = namespace(mass)
    scale, mean = inverse_root(xp.concatenate([mass, entries])), xp.concatenate([xp.zeros_like(mass), mean])
    return centred_diagonal(scale.reshape(theta.shape), mean.reshape(theta.shape))


def centred_diagonal(scale: Array, mean: Array) -> Curvature:
    """Build a curvature of 1 / scale² for the centred columns.

    The intercept takes up what a step does to the mean score.
    """

    def unwhiten(white: Array) -> Array:
        steps = scale[None] * white
        return put(steps, np.s_[:, 0], steps[:, 0] - (mean[None] * steps).sum(axis=1))

    return Curvature(unwhiten, lambda grad: scale * (grad - mean * grad[:1]))
