"""When a lane stops, and whether it is then proven to be at its optimum."""

import jax.numpy as jnp
from jax import Array

from jaxlogit.model import scores
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.problem import Rows
from jaxlogit.solver.stopping import HIDDEN
from jaxlogit.solver.traced.task import Task

_LONGEST_MOVE = 0.1  # of a score; a Newton step leaves half its square


def may_go_on(task: Task, steps: Array, most_steps: int) -> Array:
    return task.valid & (steps < jnp.minimum(task.goal.max_steps, most_steps))


def is_done(task: Task, distance: Array, last_distance: Array, aim: Array, cost: Array) -> Array:
    """Near enough, or as near as rounding allows, or NaN."""
    levelled = (distance > last_distance / 2) & (distance <= task.goal.accept * cost / 1000)
    return ~(distance > aim * cost) | levelled


def is_proven(task: Task, curvature: Curvature, step: Array, distance: Array, cost: Array) -> Array:
    """From a Newton step on the Hessian of some or all rows.

    Changing those rows' probabilities to first order along the step cancels the gradient exactly. If they are still
    probabilities, they are a feasible point of the dual problem: an optimum exists, and `distance` is about the gap.
    """

    def widen(widest: Array, rows: Rows, _: Array) -> Array:
        moves = scores(task.problem.params(step), rows.X)
        spans = jnp.abs(moves) if moves.ndim == 1 else jnp.ptp(moves, axis=1)
        return jnp.maximum(widest, jnp.max(jnp.where(rows.weights(spans.dtype) > 0, spans, 0)))

    is_short = task.problem.fold(widen, jnp.zeros((), task.problem.rows.X.scale.dtype)) <= _LONGEST_MOVE
    is_exact = curvature.hidden(leverage.white_noise(step)[0]) <= HIDDEN
    return task.valid & is_short & is_exact & (1.5 * distance <= task.goal.accept * cost)
