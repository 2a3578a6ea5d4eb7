"""The Hessian's diagonal, for columns centred where the curvature is. It takes one pass and no extra memory."""

import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.solver.curvature.base import Curvature, inverse_root
from jaxlogit.solver.problem import Problem, Rows


def diagonal(problem: Problem, theta: Array) -> Curvature:
    def moments(rows: Rows) -> list[Array]:
        X, curvatures = rows.X.standardized(), problem.moments(theta, rows)[1]
        if theta.ndim == 1:
            sums = [jnp.sum(power * curvatures, axis=0)[:, None] for power in (X, X**2)]
        else:
            sums = [matmul(curvatures.T, power).T for power in (X, X**2)]
        return [jnp.sum(curvatures, axis=0, keepdims=True), *sums]

    table = theta.reshape(len(theta), -1)
    mass, first, second = problem.total(moments, [table[:1], table[1:], table[1:]])
    mean = problem.constant * first * inverse_root(mass) ** 2
    data, ridge = jnp.maximum(second - mean * first, 1e-5 * second), problem.ridge[1:, None]

    def with_diagonal(entries: Array) -> Curvature:
        scale = inverse_root(jnp.concatenate([mass, entries]))

        def unwhiten(white: Array) -> Array:
            step = scale * white.reshape(table.shape)
            return step.at[0].add(-jnp.sum(mean * step[1:], axis=0)).reshape(theta.shape)

        def whiten(grad: Array) -> Array:
            grad = grad.reshape(table.shape)
            return (scale * jnp.concatenate([grad[:1], grad[1:] - mean * grad[:1]])).reshape(theta.shape)

        return Curvature(unwhiten, whiten)

    # With more columns than rows, most directions have the penalty's curvature alone, so that measures the distance.
    # Steps in proportion to the penalty never stray into those directions: only outsize columns get their own scale.
    penalised = ridge > 0
    columns_per_row = jnp.sum(penalised, dtype=theta.dtype) / problem.n_rows.astype(theta.dtype)
    log_ratio = jnp.log1p(jnp.where(penalised, data * inverse_root(ridge) ** 2, 0))
    typical = jnp.expm1(
        jnp.sum(log_ratio, axis=0, keepdims=True) / jnp.maximum(jnp.sum(penalised, dtype=theta.dtype), 1)
    )
    wide = penalised & (columns_per_row > 1)
    level = ridge * (1 + typical * columns_per_row)
    steps = with_diagonal(jnp.where(wide, jnp.maximum(level, data), data + level))
    return with_diagonal(jnp.where(wide, ridge, data + ridge))._replace(precondition=steps.solve)
