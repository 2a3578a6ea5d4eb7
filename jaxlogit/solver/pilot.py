"""A rough fit to a sample of the rows, from which the fit to a tall table starts."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.passes import ByRow, compiled_on_device, to_host
from jaxlogit.solver.problem import Problem, Rows, draw
from jaxlogit.solver.solve import Solver
from jaxlogit.tracing import namespace

_MOST_PILOT_STEPS = 30  # a sample that needs more is no guide to the whole


def pilot(problem: Problem, theta: Buffer, class_totals: Buffer, shape: plan.Shape) -> tuple[Buffer, Buffer]:
    """Find where the full fit should start, from a sample of that shape, and the probes that guide its first sample."""
    size = shape.rows
    drawn, ridge = _draw_rows(problem, class_totals, size=size)
    X: Any = problem.rows.X
    values, *columns = drawn.arrays
    part = replace(problem, rows=Rows(X._replace(values=values), *columns), ridge=to_host(ridge))
    part = part.with_row_count(min(size, part.capacity))
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    rough, no = theta.dtype.type(theta.size / size), np.False_
    method = plan.stages(shape)[0].method
    goal = Goal(rough, rough, rough, np.int32(_MOST_PILOT_STEPS), no, no, no)
    solution = Solver(part, goal, None, method, certify=False).solve(theta)
    return solution.theta, solution.probes


@compiled_on_device
def _draw_rows(problem: Problem, class_totals: Buffer, *, size: int) -> tuple[ByRow, Buffer]:
    """Give the sample's rows, and the ridge that suits it."""
    y, dtype, xp = problem.rows.y, problem.dtype, namespace(problem.rows.y)
    # Rare classes hold more information per row, so they are drawn more often and weighted down to match.
    rarity = (xp.where(class_totals > 0, class_totals / class_totals.sum(), 1) ** -0.5).astype(dtype)
    if y.ndim == 2:
        importance = xp.sum(y.astype(dtype) * rarity[None], axis=1)
    else:
        importance = rarity[0] + y.astype(dtype) * (rarity[1] - rarity[0]) if len(rarity) == 2 else rarity[y]
    rows: Any = problem.gathered(draw(importance * problem.weights(dtype), problem.share(size)))
    # A sample separates where the whole does not. A penalty worth a fraction of one of its rows keeps it finite.
    lightest = problem.across(xp.min(xp.where(rows.weight > 0, rows.weight, np.inf)), jax.lax.pmin)
    is_column = np.arange(len(problem.ridge)) > 0
    return ByRow((rows.X.values, *rows[1:])), problem.ridge + xp.where(is_column, 0.1 * lightest, 0)
