"""The optimum of a traced fit, alone or as a lane of a `vmap`. Its methods are fixed when it is compiled."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.batching import batch_plan, fit_batch, in_row_space, lanes_of_whole_solver, row_space_plan
from jaxlogit.solver.traced.lanes import Lanes, any_batched, with_batch_rule
from jaxlogit.solver.traced.nonsmooth import fit_nonsmooth
from jaxlogit.solver.traced.smooth import fit_smooth
from jaxlogit.solver.traced.task import Layout, Task


def find_optimum(task: Task, layout: Layout) -> Solution:
    """Solve a traced fit's task. The result has no derivatives: `implicit.attach_derivatives` adds them."""
    return with_batch_rule(partial(fit_alone, layout=layout), partial(_fit_lanes, layout))(jax.lax.stop_gradient(task))


def fit_alone(task: Task, so_far: Solution | None = None, *, layout: Layout) -> Solution:
    so_far = task.unstarted(layout.history_length) if so_far is None else so_far
    return (fit_smooth if task.nonsmooth_penalty is None else fit_nonsmooth)(task, so_far, layout)


def _fit_lanes(layout: Layout, lanes: Lanes) -> Solution:
    alone, shares_X = partial(fit_alone, layout=layout), not any_batched(lanes.batched.problem.rows.X)
    if not shares_X and (chosen := row_space_plan(layout)):
        found = lanes.map(in_row_space, chosen.lanes)
    elif chosen := batch_plan(layout, shares_X):
        found = fit_batch(lanes, chosen, _common_part(lanes))
    else:
        return lanes.map(alone, lanes_of_whole_solver(layout))
    return lanes.revise(found, found.is_unfinished, alone) if layout.thorough else found


def _common_part(lanes: Lanes) -> Task:
    """Build a task from what the lanes share, with plain values for the rest."""
    task, own = lanes.pick(jnp.int32(0)), lanes.batched
    problem, rows = task.problem, task.problem.rows
    weight = task.usual_weight if own.problem.rows.weight else rows.weight
    rows = rows._replace(weight=weight, offset=None if own.problem.rows.offset else rows.offset)
    at_alpha_1 = jnp.concatenate([1 - problem.constant[None], jnp.minimum(problem.origin[1] ** 2, 1e30)])
    return task._replace(
        problem=replace(problem, rows=rows, ridge=at_alpha_1 if own.problem.ridge else problem.ridge),
        null=jnp.zeros_like(task.null),
        start=None if own.start else task.start,
    )
