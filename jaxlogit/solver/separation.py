"""Noticing separation that a partial Hessian cannot."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.solver.problem import Problem, Rows


def overlooked_separation(problem: Problem, theta: Array, distance: Array) -> Array:
    """The columns involved, (p,), if the classes fall into groups that no row confuses, or one rules a class out."""
    negligible, n_scores = 100 * distance, theta.size // len(theta)

    def sums(rows: Rows) -> list[Array]:
        p, curvatures = problem.moments(theta, rows)
        weight = rows.weights(p.dtype)[:, None]
        confusion = jnp.sum(curvatures, keepdims=True) if theta.ndim == 1 else matmul((weight * p).T, p)
        return [confusion, rows.X.power_sums(curvatures)[1], rows.X.power_sums(weight)[1]]

    table = theta.reshape(len(theta), -1)[1:]
    confusion, curvature, reach = problem.total(sums, [jnp.eye(n_scores, dtype=theta.dtype), table, table[:, :1]])
    unpenalised, used = problem.ridge[1:] == 0, reach[:, 0] > 0
    grouped = ~_is_connected(confusion > negligible) & jnp.all(unpenalised | ~used)
    ruling_out = jnp.min(curvature, axis=1) <= negligible * jnp.minimum(reach[:, 0], 1)
    return unpenalised & used & (grouped | ruling_out)


def _is_connected(links: Array) -> Array:
    def double_reach(_: Array, links: Array) -> Array:
        return links | (matmul(links.astype(jnp.float32), links.astype(jnp.float32)) > 0)

    return jnp.all(jax.lax.fori_loop(0, math.ceil(math.log2(len(links))), double_reach, links))
