"""L-BFGS in step, on one curvature that all lanes share."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Dense, lane_matmul, matmul
from jaxlogit.optim import with_line_search
from jaxlogit.optim.lbfgs import scale_by_lbfgs
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature, measure
from jaxlogit.solver.curvature.base import inverse_root
from jaxlogit.solver.curvature.hessian import MOST_PAIRED_TERMS
from jaxlogit.solver.descent import caution
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.sampling import Sample
from jaxlogit.solver.settling import moves_a_score
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.batching.proof import is_done, is_proven, may_go_on
from jaxlogit.solver.traced.lanes import with_batch_rule
from jaxlogit.solver.traced.task import Task
from jaxlogit.status import Status

_MOST_STEPS = 60  # a lane that needs more does not hold up the others
_MARGIN = 3  # by which its next step may fall short of the optimum


class Axes(NamedTuple):
    """Directions along which the typical Hessian and its penalty are both diagonal."""

    directions: Array
    spread: Array  # the cross-entropy's curvature along each, for a total curvature of 1
    witnesses: Sample  # a few rows that reach every direction


def common_axes(task: Task) -> Axes:
    problem, theta = task.problem, task.unstarted().theta
    mass = _total_curvature(problem, theta)
    whitening = measure(problem, theta, mass, Form.JOINT).unwhiten(jnp.eye(len(theta), dtype=theta.dtype)).T
    penalty_share, rotation = jnp.linalg.eigh(matmul(whitening.T * problem.ridge[None], whitening))
    directions = matmul(whitening, rotation)
    n_witnesses = min(max(problem.capacity // 8, 4 * len(theta)), 16 * len(theta), problem.capacity)
    probes = matmul(leverage.white_noise(theta), directions.T)
    rows, factor = leverage.sample_rows(problem, theta, leverage.Survey(probes, theta, False), size=n_witnesses)
    is_new = (factor > 0) & (rows != jnp.roll(rows, 1))
    return Axes(directions, jnp.maximum(1 - penalty_share, 1e-6) / mass, Sample(rows, is_new.astype(factor.dtype)))


def _total_curvature(problem: Problem, theta: Array) -> Array:
    return problem.total(lambda rows: jnp.sum(problem.curvature(theta, rows).diagonal), theta[0])


class _Watch(NamedTuple):
    going: Array
    distance: Array


def by_lbfgs(axes: Axes, task: Task) -> Solution:
    problem, blank, n_witnesses = task.problem, task.unstarted(), len(axes.witnesses.rows)
    mass = _total_curvature(problem, blank.theta)
    scale = inverse_root(mass * axes.spread + matmul(problem.ridge, axes.directions**2))
    curvature = Curvature(
        lambda white: matmul(scale[None] * white, axes.directions.T), lambda grad: scale * matmul(grad, axes.directions)
    )
    # The witnesses hold only their share of the curvature, and overstate the distance to match.
    aim = jnp.minimum(task.goal.aim, task.goal.accept * n_witnesses / problem.capacity / 4)
    is_wide = len(blank.theta) > MOST_PAIRED_TERMS

    def observe(last: _Watch, iterate: Iterate) -> _Watch:
        distance = caution(iterate.step) * curvature.decrement(iterate.grad)
        # A step or two more is quicker than a wide Hessian, if the penalty alone then bounds the distance.
        shortfall = 2 * _penalty_bound(problem, iterate.grad[1:]) / (task.goal.accept * iterate.value)
        is_nearly_bounded = is_wide & (shortfall > 1) & (shortfall < 1000) & (distance < last.distance / 2)
        stops = is_done(task, distance, last.distance, aim, iterate.value) & ~is_nearly_bounded
        return _Watch(may_go_on(task, iterate.step, _MOST_STEPS) & ~stops & (iterate.state.step_size > 0), distance)

    direction = scale_by_lbfgs(curvature.solve, memory=8, memory_dtype=None)
    loop = Loop(problem.cost, with_line_search(direction))
    end, _ = loop.run(loop.start(blank.theta), _Watch(may_go_on(task, blank.steps, 1), blank.value), observe)
    next_step = direction.update(end.grad, end.state.inner, end.params)[0]
    is_moving = task.goal.settles_scores & moves_a_score(problem, end.params, _MARGIN * next_step)
    end, rows = end._replace(state=None), problem.rows.take(axes.witnesses)
    if is_wide:  # such a Hessian is formed no sooner for many lanes at once, and one at a time it stays in the cache
        rows = rows._replace(X=Dense(*rows.X))
    few = task._replace(problem=replace(problem, rows=rows, n_rows=jnp.int32(n_witnesses), block=n_witnesses))
    proven = with_batch_rule(_unless_proven)((few, end, _is_bounded(task, end))) if is_wide else _is_witnessed(few, end)
    status, probes = (
        jnp.where(proven & ~is_moving, jnp.int32(Status.CONVERGED), blank.status),
        leverage.make_probes(curvature, end.params),
    )
    return blank._replace(theta=end.params, value=end.value, steps=end.step, status=status, probes=probes)


def _penalty_bound(problem: Problem, by_column: Array) -> Array:
    """On the distance from the optimum, were the intercept at its best. It is of no use if a column is unpenalised."""
    return jnp.sum(by_column**2 / problem.ridge[1:]) / 2


def _is_bounded(task: Task, end: Iterate) -> Array:
    """Whether the penalty's curvature, which cannot fade, proves the optimum near."""
    problem = task.problem

    def sums(rows: Rows) -> Array:
        return lane_matmul(problem.curvature(end.params, rows).diagonal[:, 0], problem.terms(rows))

    moments = problem.total(sums, end.params)
    step = end.grad[0] / (moments[0] + problem.ridge[0])  # of the intercept
    distance = step * end.grad[0] / 2 + _penalty_bound(problem, (end.grad - step * moments)[1:])
    return task.valid & (jnp.abs(step) < 0.1) & (1.2 * distance <= task.goal.accept * end.value)


def _is_witnessed(few: Task, end: Iterate) -> Array:
    """The task has a few of the rows, and the iterate's gradient is that of all."""
    floor = measure(few.problem, end.params, end.value, Form.JOINT)
    return is_proven(few, floor, floor.solve(end.grad), floor.decrement(end.grad), end.value)


def _unless_proven(lane: tuple[Task, Iterate, Array]) -> Array:
    few, end, proven = lane
    return jax.lax.cond(proven, lambda: proven, lambda: _is_witnessed(few, end))
