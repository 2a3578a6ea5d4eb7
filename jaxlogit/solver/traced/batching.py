"""Fitting the lanes of a `vmap` in step, so that their passes over a shared X become matrix products.

A lane's answer never depends on the other lanes. One that is not proven optimal is left unfinished.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Dense, Shared, lane_matmul, matmul
from jaxlogit.linalg import Triangle, cholesky, inverse_root
from jaxlogit.optim import with_line_search
from jaxlogit.optim.backtracking import BacktrackingState, NewtonStep, is_near, newton_steps
from jaxlogit.optim.lbfgs import scale_by_lbfgs
from jaxlogit.optim.line_search import ROUNDING
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver import leverage, plan
from jaxlogit.solver.convergence import moves_a_score, proves_optimum
from jaxlogit.solver.curvature import Curvature, measure
from jaxlogit.solver.curvature.factors import Factors, factorize_once, from_factors, least_damping
from jaxlogit.solver.curvature.hessian import MOST_PAIRED_TERMS, joint_hessian
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem, Rows, Sample
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.solve import caution
from jaxlogit.solver.traced.lanes import Lanes, any_batched, with_batch_rule
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status

_MOST_UNROLLED_WIDTH = 20  # past this, LAPACK's work outweighs the price of calling it for each lane
_MOST_NEWTON_STEPS, _MOST_LBFGS_STEPS = 12, 60  # a lane that needs more does not hold up the others
_MOST_WIDE_STEPS = 40  # wide rows separate, and each step adds only about 1 to their margins
_MARGIN = 3  # by which its next step may fall short of the optimum
# A Hessian for each lane grows with the square of the terms. Past these, the next method is the quicker.
_MOST_NEWTON_TERMS, _MOST_NEWTON_SIZE, _MOST_SHARED_TERMS = 40, 200, 1100


class BatchPlan(NamedTuple):
    newton: bool  # or else L-BFGS, on curvature that the lanes share
    lanes: int  # at once
    block: int  # rows


def batch_plan(layout: Layout, shares_X: bool) -> BatchPlan | None:
    """Choose how to fit the lanes in step, or return None where that would be no quicker than fits in turn."""
    shape = layout.shape
    is_cheap = plan.stages(shape)[0].method.is_newton
    if shape.scores > 1:
        use_newton = shape.size <= _MOST_NEWTON_SIZE
    else:
        use_newton = shape.terms <= _MOST_NEWTON_TERMS or (is_cheap and shape.rows < 8 * shape.terms)
    use_lbfgs = shape.scores == 1 and shape.terms <= _MOST_SHARED_TERMS
    if layout.plans or layout.history_length or shape.entries is not None or not layout.has_exact_curvature:
        return None
    if not ((use_newton or use_lbfgs) if shares_X else is_cheap):
        return None
    entries = 2**26 if shape.is_accelerated else 2**17  # in a block of all lanes: ample work, or a CPU's cache
    width = shape.scores**2 if shares_X else shape.size
    by_hessians = 64 * entries // shape.size**2
    if shares_X and not use_newton and shape.terms > MOST_PAIRED_TERMS:  # such lanes form theirs one at a time
        by_hessians = max(by_hessians, 128)
    lanes = max(min(entries // (min(shape.rows, 512) * width), by_hessians, 2**26 // shape.rows), 2)
    return BatchPlan(use_newton or not shares_X, lanes, max(entries // (lanes * width), 512))


def lanes_of_whole_solver(layout: Layout) -> int:
    """Count the lanes to run at once where `batch_plan` has no method. Each pays for every branch and a copy of X.

    On a CPU that never pays. An accelerator would spend a small fit waiting for its kernels to be launched.
    """
    shape = layout.shape
    if not shape.is_accelerated or shape.entries is not None or shape.size > _MOST_NEWTON_SIZE:
        return 1
    return max(2**24 // (shape.size * max(shape.rows, shape.size)), 1)


def in_step(problem: Problem, chosen: BatchPlan, shares_X: bool) -> Problem:
    """Return the problem in the form that suits `vmap`."""
    X = Shared(*problem.rows.X) if shares_X else problem.rows.X
    return replace(problem, rows=problem.rows._replace(X=X)).in_blocks_of(chosen.block)


def fit_batch(lanes: Lanes, chosen: BatchPlan, typical: Task) -> Solution:
    """Fit the lanes in step. `typical` is like the lanes' tasks, and sets the curvature that they share."""
    shares_X = not any_batched(lanes.batched.problem.rows.X)
    fit = by_newton if chosen.newton else partial(by_lbfgs, common_axes(typical))
    return lanes.map(lambda task: fit(task._replace(problem=in_step(task.problem, chosen, shares_X))), chosen.lanes)


def by_newton(task: Task, most_steps: int = _MOST_NEWTON_STEPS) -> Solution:
    """Fit one lane by Newton's method. A lane that is not proven optimal is left at its start."""
    problem, blank, goal = task.problem, task.unstarted(), task.goal
    aim = jnp.maximum(goal.aim, 1e-10)  # the last step squares it

    def factorized(theta: Array) -> Factors:
        hessian = joint_hessian(problem, theta, None)
        damping = jnp.array(least_damping(hessian.dtype), hessian.dtype)
        return factorize_once(hessian, jnp.ones((), theta.dtype), damping, small_cholesky)

    def evaluate(theta: Array, _: BacktrackingState) -> NewtonStep:
        (value, grad), factors = jax.value_and_grad(problem.cost)(theta), factorized(theta)
        step = from_factors(factors).solve(grad)
        return NewtonStep(-step, jnp.sum(grad * step) / 2, value, ROUNDING * value, factors)

    def is_done(best: BacktrackingState, before: BacktrackingState) -> Array:
        return ~task.valid | is_near(best.gain, before.gain, aim * best.value, goal.accept * best.value / 1000)

    unfactorized = jax.tree.map(jnp.zeros_like, jax.eval_shape(factorized, blank.theta))
    budget = jnp.minimum(goal.max_steps, most_steps) - 1  # the last is taken without an evaluation
    end = newton_steps(evaluate, blank.theta, is_done, budget, unfactorized).run().best
    proven = task.valid & (end.count < goal.max_steps)
    proven &= proves_optimum(problem, goal, from_factors(end.kept), end.step, end.gain, end.value)
    found = blank._replace(
        theta=end.params + end.step, value=end.value - end.gain, steps=end.count + 1, status=jnp.int32(Status.CONVERGED)
    )
    return optax.tree.where(proven, found, blank)


def row_space_plan(layout: Layout) -> BatchPlan | None:
    """Choose how to fit wide lanes in step, once each is rotated into the span of its rows; or return None."""
    shape = layout.shape
    if shape.terms <= 2 * shape.rows or shape.is_coupled:
        return None
    return batch_plan(layout._replace(shape=shape._replace(terms=1 + shape.rows)), shares_X=False)


def in_row_space(task: Task) -> Solution:
    """Fit one wide lane by Newton's method in the span of its rows, where an L2 penalty keeps the weights."""
    problem, blank, n = task.problem, task.unstarted(), task.problem.capacity
    root = jax.lax.rsqrt(problem.ridge[1:]).astype(problem.dtype)[:, None]  # infinite for a free column
    axes, triangle = jnp.linalg.qr(root * problem.rows.X.standardized().T)
    ones = jnp.ones(n, problem.dtype)
    rows, ridge = problem.rows._replace(X=Dense(triangle.T, 0 * ones, ones)), problem.ridge[: 1 + n].at[1:].set(1)
    square = task._replace(problem=replace(problem, rows=rows, ridge=ridge), null=task.null[: 1 + n], start=None)
    found = by_newton(square, _MOST_WIDE_STEPS)
    coef = matmul((root * axes).astype(found.theta.dtype), found.theta[1:])
    # The rotation is only as exact as its largest column, which a weak penalty or huge units make vast. The cost
    # bounds the squares of both the weights and the residuals that its errors are multiplied by.
    error = jnp.finfo(problem.dtype).eps * jnp.linalg.norm(triangle) * jnp.sqrt(2 * found.value)
    is_proven = (found.status == Status.CONVERGED) & (error**2 <= task.goal.accept / 10)
    theta = jnp.concatenate([found.theta[:1], coef])
    solved = blank._replace(theta=theta, value=found.value, steps=found.steps, status=found.status)
    return optax.tree.where(is_proven, solved, blank)


class Axes(NamedTuple):
    """Axes hold directions along which the typical Hessian and its penalty are both diagonal."""

    directions: Array
    spread: Array  # the loss's curvature along each, for a total curvature of 1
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
    """Fit one lane by L-BFGS, preconditioned along the axes that all lanes share."""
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
        rounding = task.goal.accept * iterate.value / 1000
        stops = is_near(distance, last.distance, aim * iterate.value, rounding) & ~is_nearly_bounded
        return _Watch(
            may_go_on(task, iterate.step, _MOST_LBFGS_STEPS) & ~stops & (iterate.state.step_size > 0), distance
        )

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
    """Bound the distance from the optimum by the ridge, were the intercept at its best.

    It is of no use if a column is unpenalised.
    """
    return jnp.sum(by_column**2 / problem.ridge[1:]) / 2


def _is_bounded(task: Task, end: Iterate) -> Array:
    """Tell whether the penalty's curvature, which cannot fade, proves the optimum near."""
    problem = task.problem

    def sums(rows: Rows) -> Array:
        return lane_matmul(problem.curvature(end.params, rows).diagonal[:, 0], problem.terms(rows))

    moments = problem.total(sums, end.params)
    step = end.grad[0] / (moments[0] + problem.ridge[0])  # of the intercept
    distance = step * end.grad[0] / 2 + _penalty_bound(problem, (end.grad - step * moments)[1:])
    return task.valid & (jnp.abs(step) < 0.1) & (1.2 * distance <= task.goal.accept * end.value)


def _is_witnessed(few: Task, end: Iterate) -> Array:
    """Tell whether the Hessian of a few rows proves the optimum near.

    The task has those rows, and the iterate's gradient is that of all.
    """
    floor = measure(few.problem, end.params, end.value, Form.JOINT)
    step, gain = floor.solve(end.grad), floor.decrement(end.grad)
    return few.valid & proves_optimum(few.problem, few.goal, floor, step, gain, end.value)


def _unless_proven(lane: tuple[Task, Iterate, Array]) -> Array:
    few, end, proven = lane
    return jax.lax.cond(proven, lambda: proven, lambda: _is_witnessed(few, end))


def may_go_on(task: Task, steps: Array, most_steps: int) -> Array:
    return task.valid & (steps < jnp.minimum(task.goal.max_steps, most_steps))


def small_cholesky(matrix: Array) -> Triangle:
    return (with_batch_rule(cholesky, _across_lanes) if len(matrix) <= _MOST_UNROLLED_WIDTH else cholesky)(matrix)


def _across_lanes(lanes: Lanes) -> Triangle:
    """Find all lanes' Cholesky factors at once, column by column.

    The lanes are along the last axis, where they fill the vector registers.
    """
    position = jnp.arange(lanes.tree.shape[-1], dtype=jnp.int32)[:, None]

    def eliminate(at: Array, rest: Array) -> Array:
        column = jnp.where(position >= at, rest[at] * jax.lax.rsqrt(rest[at, at])[None], 0)
        return jnp.where(position[:, None] == at, column[None], rest - column[:, None] * column[None])

    return Triangle(jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(position)), eliminate, lanes.tree.T).T.mT)
