"""A rough fit to a sample of the rows, which saves the first and most wasteful passes over all of them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver import plan
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import draw
from jaxlogit.solver.solve import Solver
from jaxlogit.solver.stopping import Goal


def pilot(problem: Problem, theta: Array, class_totals: Array, size: int) -> tuple[Array, Array]:
    """Where the full fit should start, and the probes that guide its first sample."""
    y, dtype = problem.rows.y, problem.rows.X.scale.dtype
    # Rare classes hold more information per row, so they are drawn more often and weighted down to match.
    rarity = jax.lax.rsqrt(jnp.where(class_totals > 0, class_totals / class_totals.sum(), 1)).astype(dtype)
    if y.ndim == 2:
        importance = jnp.sum(y.astype(dtype) * rarity[None], axis=1)
    else:
        importance = rarity[0] + y.astype(dtype) * (rarity[1] - rarity[0]) if theta.ndim == 1 else rarity[y]
    sample = draw(importance * problem.weights().astype(dtype), own := problem.share(size))
    rows = problem.rows.take(sample._replace(factor=sample.factor.astype(theta.dtype)))
    # A sample separates where the whole does not. A penalty worth a fraction of one of its rows keeps it finite.
    lightest = problem.across(jnp.min(jnp.where(sample.factor > 0, rows.weights(theta.dtype), jnp.inf)), jax.lax.pmin)
    part = replace(problem, rows=rows, n_rows=jnp.int32(own), ridge=problem.ridge.at[1:].add(0.1 * lightest))
    part = part.in_blocks_of(problem.block)
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    rough = jnp.asarray(theta.size / size, theta.dtype)
    method = plan.stages(plan.Shape(size, len(theta), theta.size // len(theta)))[0].method
    goal = Goal(rough, rough, rough, jnp.int32(30), jnp.bool_(False), jnp.bool_(False), rough + jnp.inf)
    solution = Solver(part, goal, None, method, certify=False).solve(theta)
    return solution.theta, solution.probes
