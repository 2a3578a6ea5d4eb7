"""A rough fit to a sample of the rows, which saves the first and most wasteful passes over all of them."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver import plan
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import draw
from jaxlogit.solver.solve import Goal, solve


@partial(jax.jit, static_argnames="size")
def pilot(problem: Problem, theta: Array, class_totals: Array, size: int) -> tuple[Array, Array]:
    """Where the full fit should start, and the probes that guide its first sample."""
    y, dtype = problem.rows.y, problem.rows.X.scale.dtype
    # Rare classes hold more information per row, so they are drawn more often and weighted down to match.
    rarity = jax.lax.rsqrt(jnp.where(class_totals > 0, class_totals / class_totals.sum(), 1)).astype(dtype)
    if y.ndim == 2:
        importance = jnp.sum(y.astype(dtype) * rarity[None], axis=1)
    else:
        importance = rarity[0] + y.astype(dtype) * (rarity[1] - rarity[0]) if theta.ndim == 1 else rarity[y]
    importance = jnp.where(jnp.arange(problem.capacity) < problem.n_rows, importance * problem.rows.weights(dtype), 0)
    part = problem.subset(*draw(importance, size))
    # A sample separates where the whole does not. A penalty worth a fraction of one of its rows keeps it finite.
    part = replace(part, ridge=part.ridge.at[1:].add(0.1 * jnp.min(jnp.where(part.rows.weight > 0, part.rows.weight, jnp.inf))))
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    rough = jnp.asarray(theta.size / size, theta.dtype)
    method = plan.stages(plan.Shape(size, len(theta), theta.size // len(theta)))[0].method
    solution = solve(part, theta, Goal(rough, rough, rough, jnp.int32(30), jnp.bool_(False)), method, certify=False)
    return solution.theta, solution.probes
