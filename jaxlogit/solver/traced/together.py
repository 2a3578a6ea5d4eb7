"""Many smooth fits in step, so that their passes over a shared X are one matrix product.

A lane's answer never depends on the other lanes. One that is not proven optimal is left unfinished.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Shared, matmul
from jaxlogit.model import scores
from jaxlogit.optim import preconditioned_lbfgs
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver import leverage, plan
from jaxlogit.solver.curvature import Curvature, measure
from jaxlogit.solver.curvature.base import inverse_root, least_damping
from jaxlogit.solver.curvature.cholesky import Factors, factorize_once, from_factors
from jaxlogit.solver.curvature.hessian import joint_hessian
from jaxlogit.solver.descent import caution
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.sampling import Sample
from jaxlogit.solver.stopping import HIDDEN
from jaxlogit.solver.traced.lanes import Lanes, any_batched
from jaxlogit.solver.traced.small_cholesky import small_cholesky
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


def _going(task: Task, steps: Array, most_steps: int) -> Array:
    return task.valid & (steps < jnp.minimum(task.goal.max_steps, most_steps))


def _is_done(task: Task, distance: Array, last_distance: Array, aim: Array, cost: Array) -> Array:
    """Near enough, or as near as rounding allows, or NaN."""
    levelled = (distance > last_distance / 2) & (distance <= task.goal.accept * cost / 1000)
    return ~(distance > aim * cost) | levelled


class _Stride(NamedTuple):
    theta: Array
    steps: Array
    factors: Factors  # these three are of the latest step
    step: Array
    distance: Array
    going: Array


def _by_newton(task: Task) -> Found:
    """In full steps, which never need the cost itself. A lane that they lead astray is left at its start."""
    problem, blank = task.problem, Found.unstarted(task)
    aim = jnp.maximum(task.goal.aim / 10, 1e-10)  # the last step squares it
    rough_cost = jnp.min(task.totals) / jnp.sum(task.totals) * jnp.sum(problem.weights()) + 1

    def factorized(theta: Array) -> Factors:
        hessian = joint_hessian(problem, theta, None)
        return factorize_once(
            hessian, rough_cost, jnp.array(least_damping(hessian.dtype), hessian.dtype), small_cholesky
        )

    def advance(last: _Stride) -> _Stride:
        grad, factors = jax.grad(problem.cost)(last.theta), factorized(last.theta)
        step = from_factors(factors, grad).solve(grad)
        distance = jnp.sum(grad * step) / 2
        going = _going(task, last.steps + 1, _NEWTON_STEPS) & ~_is_done(task, distance, last.distance, aim, rough_cost)
        return _Stride(last.theta - step, last.steps + 1, factors, step, distance, going)

    shapes = jax.eval_shape(factorized, blank.theta)
    first = blank.theta, blank.steps, jax.tree.map(jnp.zeros_like, shapes), blank.theta, blank.value
    end = jax.lax.while_loop(lambda at: at.going, advance, _Stride(*first, _going(task, blank.steps, 1)))
    value = problem.cost(end.theta)
    proven = _is_proven(task, problem, from_factors(end.factors, end.theta), end.step, end.distance, value)
    found = blank._replace(theta=end.theta, value=value, steps=end.steps, status=jnp.int32(Status.CONVERGED))
    return optax.tree.where(proven, found, blank)


def _is_proven(
    task: Task, witnesses: Problem, curvature: Curvature, step: Array, distance: Array, cost: Array
) -> Array:
    """From a Newton step on the Hessian of some or all rows.

    Changing those rows' probabilities to first order along the step cancels the gradient exactly. If they are still
    probabilities, they are a feasible point of the dual problem: an optimum exists, and `distance` is about the gap.
    """

    def widen(widest: Array, rows: Rows, _: Array) -> Array:
        moves = scores(witnesses.params(step), rows.X)
        spans = jnp.abs(moves) if moves.ndim == 1 else jnp.ptp(moves, axis=1)
        return jnp.maximum(widest, jnp.max(jnp.where(rows.weights(spans.dtype) > 0, spans, 0)))

    is_short = witnesses.fold(widen, jnp.zeros((), witnesses.rows.X.scale.dtype)) <= 0.3
    is_exact = curvature.hidden(leverage.white_noise(step)[0]) <= HIDDEN
    return task.valid & is_short & is_exact & (1.5 * distance <= task.goal.accept * cost)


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


class _Watch(NamedTuple):
    going: Array
    distance: Array


def _by_lbfgs(axes: _Axes, task: Task) -> Found:
    problem, blank = task.problem, Found.unstarted(task)
    mass = _total_curvature(problem, blank.theta)
    scale = inverse_root(mass * axes.spread + matmul(problem.ridge, axes.directions**2))
    curvature = Curvature(
        lambda white: matmul(axes.directions, scale * white), lambda grad: scale * matmul(grad, axes.directions)
    )
    # The witnesses hold only their share of the curvature, and overstate the distance to match.
    aim = jnp.minimum(task.goal.aim, task.goal.accept * len(axes.witnesses.rows) / problem.capacity / 4)

    def observe(last: _Watch, iterate: Iterate) -> _Watch:
        distance = caution(iterate.step) * curvature.decrement(iterate.grad)
        is_done = _is_done(task, distance, last.distance, aim, iterate.value) | (iterate.state.step_size == 0)
        return _Watch(_going(task, iterate.step, _LBFGS_STEPS) & ~is_done, distance)

    loop = Loop(problem.cost, preconditioned_lbfgs(curvature.solve, memory=8))
    end, _ = loop.run(loop.start(blank.theta), _Watch(_going(task, blank.steps, 1), blank.value), observe)
    witnesses = problem.on(axes.witnesses)
    floor = measure(witnesses, end.params, end.value, Form.JOINT)
    proven = _is_proven(task, witnesses, floor, floor.solve(end.grad), floor.decrement(end.grad), end.value)
    status = jnp.where(proven, jnp.int32(Status.CONVERGED), blank.status)
    probes = leverage.make_probes(curvature, end.params)
    return blank._replace(theta=end.params, value=end.value, steps=end.step, status=status, probes=probes)
