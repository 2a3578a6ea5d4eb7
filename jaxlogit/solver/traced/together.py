"""Many smooth fits in step, so that their passes over a shared X are one matrix product.

A lane's answer never depends on the other lanes. One that is not proven optimal is left unfinished.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Shared, matmul
from jaxlogit.optim import newton, preconditioned_lbfgs
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver import leverage, plan
from jaxlogit.solver.curvature import Curvature, measure
from jaxlogit.solver.curvature.base import inverse_root
from jaxlogit.solver.descent import caution
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import Sample
from jaxlogit.solver.stopping import DOUBTFUL, HIDDEN
from jaxlogit.solver.traced.lanes import Lanes, any_batched
from jaxlogit.solver.traced.task import Found, Layout, Task
from jaxlogit.status import Status

_NEWTON_STEPS, _LBFGS_STEPS = 12, 60  # a lane that needs more does not hold up the others
_MOST_NEWTON_TERMS, _MOST_NEWTON_SIZE, _MOST_SHARED_TERMS = 40, 200, 1100


class Pace(NamedTuple):
    newton: bool  # or else L-BFGS, on curvature that the lanes share
    lanes: int  # at once
    block: int  # rows


def pace(layout: Layout, shares_X: bool) -> Pace | None:
    """None where fits in step would be no quicker than fits in turn."""
    shape = layout.shape
    is_cheap = plan.stages(shape)[0].method.is_newton
    if shape.scores > 1:
        use_newton = shape.size <= _MOST_NEWTON_SIZE
    else:
        use_newton = shape.terms <= _MOST_NEWTON_TERMS or (is_cheap and shape.rows < 8 * shape.terms)
    use_lbfgs = shape.scores == 1 and shape.terms <= _MOST_SHARED_TERMS
    if layout.plans or layout.history_length or shape.entries is not None:
        return None
    if not ((use_newton or use_lbfgs) if shares_X else is_cheap):
        return None
    entries = 2**17 if layout.on_cpu else 2**26  # in a block of all lanes: what the cache holds, or ample work
    width = shape.scores**2 if shares_X else shape.size
    lanes = min(entries // (min(shape.rows, 512) * width), 64 * entries // shape.size**2, 2**26 // shape.rows)
    lanes = max(lanes, 2)
    return Pace(use_newton or not shares_X, lanes, max(entries // (lanes * width), 512))


def in_step(problem: Problem, pace: Pace, shares_X: bool) -> Problem:
    """The problem in the form that suits `vmap`."""
    X = Shared(*problem.rows.X) if shares_X else problem.rows.X
    return replace(problem, rows=problem.rows._replace(X=X)).in_blocks_of(pace.block)


def fit_together(lanes: Lanes, pace: Pace, typical: Task) -> Found:
    """`typical` is like the lanes' tasks, and sets the curvature that they share."""
    shares_X = not any_batched(lanes.batched.problem.rows.X)
    fit = _by_newton if pace.newton else partial(_by_lbfgs, _common_axes(typical))
    return lanes.map(lambda task: fit(task._replace(problem=in_step(task.problem, pace, shares_X))), pace.lanes)


class _Watch(NamedTuple):
    going: Array
    distance: Array


def _watch(task: Task, last: _Watch, iterate: Iterate, distance: Array, aim: Array, most_steps: int) -> _Watch:
    levelled = (distance > last.distance / 2) & (distance <= task.goal.accept * iterate.value / 1000)
    can_go_on = (
        task.valid & (iterate.state.step_size > 0) & (iterate.step < jnp.minimum(task.goal.max_steps, most_steps))
    )
    return _Watch(can_go_on & (distance > aim * iterate.value) & ~levelled, distance)


def _start(task: Task, loop: Loop) -> tuple[Iterate, _Watch]:
    start = loop.start(Found.unstarted(task).theta)
    return start, _Watch(task.valid & (task.goal.max_steps > 0), start.value + jnp.inf)


def _by_newton(task: Task) -> Found:
    problem = task.problem
    aim = jnp.maximum(task.goal.aim, 1e-11)  # the step after the proof squares it

    def advance(carry: tuple[Iterate, _Watch]) -> tuple[Iterate, _Watch]:
        curvature = measure(problem, carry[0].params, carry[0].value, Form.JOINT)
        iterate = Loop(problem.cost, newton(curvature.solve)).step(carry[0])
        return iterate, _watch(task, carry[1], iterate, curvature.decrement(iterate.grad), aim, _NEWTON_STEPS)

    end, _ = jax.lax.while_loop(lambda carry: carry[1].going, advance, _start(task, Loop(problem.cost, newton())))
    found, curvature = _judged(task, problem, end)
    last_step = jnp.where(found.status == Status.CONVERGED, curvature.solve(end.grad), 0)
    return found._replace(theta=found.theta - last_step)


class _Axes(NamedTuple):
    """Directions along which the typical Hessian and its penalty are both diagonal."""

    directions: Array
    spread: Array  # the cross-entropy's curvature along each, for a total curvature of 1
    witnesses: Sample  # a few rows that reach every direction


def _common_axes(task: Task) -> _Axes:
    problem, theta = task.problem, Found.unstarted(task).theta
    mass = _total_curvature(problem, theta)
    whitening = jax.vmap(measure(problem, theta, mass, Form.JOINT).unwhiten, 0, 1)(
        jnp.eye(len(theta), dtype=theta.dtype)
    )
    penalty_share, rotation = jnp.linalg.eigh(matmul(whitening.T * problem.ridge[None], whitening))
    directions = matmul(whitening, rotation)
    n_witnesses = min(max(problem.capacity // 8, 4 * len(theta)), 16 * len(theta), problem.capacity)
    probes = matmul(leverage.white_noise(theta), directions.T)
    rows, factor = leverage.sample_rows(problem, theta, leverage.Survey(probes, theta, False), n_witnesses)
    is_new = (factor > 0) & (rows != jnp.roll(rows, 1))
    return _Axes(directions, jnp.maximum(1 - penalty_share, 1e-6) / mass, Sample(rows, is_new.astype(factor.dtype)))


def _total_curvature(problem: Problem, theta: Array) -> Array:
    return problem.total(lambda rows: jnp.sum(problem.moments(theta, rows)[1]), theta[0])


def _by_lbfgs(axes: _Axes, task: Task) -> Found:
    problem = task.problem
    mass = _total_curvature(problem, Found.unstarted(task).theta)
    scale = inverse_root(mass * axes.spread + matmul(problem.ridge, axes.directions**2))
    curvature = Curvature(
        lambda white: matmul(axes.directions, scale * white), lambda grad: scale * matmul(grad, axes.directions)
    )
    # The witnesses hold only their share of the curvature, and overstate the distance to match.
    aim = jnp.minimum(task.goal.aim, task.goal.accept * len(axes.witnesses.rows) / problem.capacity / 4)

    def observe(last: _Watch, iterate: Iterate) -> _Watch:
        distance = caution(iterate.step) * curvature.decrement(iterate.grad)
        return _watch(task, last, iterate, distance, aim, _LBFGS_STEPS)

    loop = Loop(problem.cost, preconditioned_lbfgs(curvature.solve, memory=8))
    end, _ = loop.run(*_start(task, loop), observe)
    return _judged(task, problem.on(axes.witnesses), end)[0]


def _judged(task: Task, witnesses: Problem, end: Iterate) -> tuple[Found, Curvature]:
    """The Hessian of any rows is a floor under that of all. If it cannot fade nearby, it bounds the distance."""
    curvature = measure(witnesses, end.params, end.value, Form.JOINT)
    distance = curvature.decrement(end.grad)
    doubt = leverage.audit(
        witnesses, end.params, end.params, leverage.make_probes(curvature, end.params), distance, False
    )
    visible = curvature.hidden(leverage.white_noise(end.params)[0]) <= HIDDEN
    proven = task.valid & (1.5 * distance <= task.goal.accept * end.value) & (doubt.unsettled <= DOUBTFUL) & visible
    found = Found.unstarted(task)
    status = jnp.where(proven, jnp.int32(Status.CONVERGED), found.status)
    return found._replace(theta=end.params, value=end.value, steps=end.step, status=status), curvature
