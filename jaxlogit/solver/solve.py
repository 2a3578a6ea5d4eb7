"""The default solver: measure the curvature, descend while it serves, and repeat until the optimum is certain."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import newton, preconditioned_lbfgs
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature, diagonal, measure
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.status import RUNNING, Status, first_that_holds

PERFECT_FIT = 1e-11  # a cost this low, with weights of about 1, means that a hyperplane separates the classes
_DOUBTFUL = 0.1  # of the leverage of 1 that a direction takes, allowing for the noise in its estimate
HIDDEN = 0.3  # where damping is this much of a direction's curvature, rounding could be all the rest


class Goal(NamedTuple):
    """When to stop. The three tolerances bound the distance from the optimal cost, relative to the cost."""

    aim: Buffer  # stop here,
    accept: Buffer  # or here, if rounding or the step budget allows no more
    limit: Buffer  # how near to its infimum the cost of separated data is taken
    max_steps: Buffer
    can_separate: Buffer  # whether some direction escapes the penalty
    stop_if_hidden: Buffer  # whether the caller has a better way to deal with hidden directions than many steps
    ceiling: Buffer  # a start that costs more is refused, as DIVERGED


class Solution(NamedTuple):
    theta: Buffer
    value: Buffer
    steps: Buffer
    status: Buffer
    distance: Buffer  # estimated cost above the optimum
    hidden: Buffer  # near 1 if some direction has too little curvature to be seen in this precision
    probes: Buffer  # random steps with covariance H⁻¹
    history: History | None


class _Round(NamedTuple):
    iterate: Iterate
    status: Array
    distance: Array
    hidden: Array
    probes: Array
    unsettled: Array
    stalls: Array


class _Pace(NamedTuple):
    going: Array
    distance: Array
    least_distance: Array
    steps_since_least: Array


def solve(
    problem: Problem,
    theta: Array,
    goal: Goal,
    method: Method,
    probes: Array | None = None,
    basis: Array | None = None,
    history_length: int = 0,
    certify: bool = True,
) -> Solution:
    """Minimise `problem.cost` from theta. The `probes` of an earlier solution guide the first sample of rows.

    Without `certify` nothing checks that a small Newton decrement proves a small distance.
    """
    per_class = method.form is Form.PER_CLASS
    relative_scores = method.form is Form.JOINT
    rough_start = per_class and method.sample and probes is None

    # JOINT holds one class still. The other forms must be kept from drifting along a shift across classes.
    confine = (lambda array: array) if method.form is Form.JOINT else centred

    def cost(theta: Array) -> Array:
        return problem.cost(confine(theta))

    def loop(curvature: Curvature) -> Loop:
        optimizer = _optimizer(method, lambda grad: confine(curvature.solve(grad)), theta.size)
        return Loop(cost, optimizer, problem.raw_gradient_norm)

    def play(last: _Round) -> _Round:
        start, sample = last.iterate, None
        rough = jnp.isinf(last.distance) if rough_start else False
        if method.sample and per_class:
            sample = leverage.sample_for_each_class(problem, start.params, last.probes, method.sample, rough)
        elif method.sample:
            sample = leverage.sample_rows(problem, start.params, last.probes, method.sample)
        curvature = measure(problem, start.params, start.value, method.form, sample, basis, rough)
        end, first_distance, distance = _descend(loop(curvature), curvature, start, goal, method, last.unsettled)
        probes = leverage.make_probes(curvature, theta)

        def audit() -> leverage.Doubt:
            measured = problem if per_class else problem.on(sample)
            return leverage.audit(measured, start.params, end.params, probes, distance, not relative_scores)

        # Neither the cost nor the distance fell by enough to count.
        idle = (start.value - end.value <= goal.accept * end.value) & ~(distance < last.distance / 2)
        spent = end.step >= goal.max_steps
        near = (distance <= goal.accept * end.value) & jnp.logical_not(rough)
        hidden = jnp.zeros_like(distance)
        doubt = leverage.Doubt(hidden, hidden, hidden)
        if certify:
            doubt = jax.lax.cond(near | idle, audit, lambda: doubt)
            hidden = curvature.hidden(leverage.white_noise(theta)[0])
        # While an outlier's curvature fades, which takes dozens of rounds, neither cost nor distance shows progress.
        stalls = jnp.where(idle, last.stalls + jnp.where(doubt.faded > _DOUBTFUL, 1, 15), 0)
        blind = goal.stop_if_hidden & (hidden > HIDDEN) & (last.hidden > HIDDEN) & (end.step >= 15)
        # Under a penalty an optimum exists, and only an outlier can hide it.
        open_leverage = jnp.where(goal.can_separate, doubt.unsettled, doubt.outlying)
        unsettled = open_leverage > _DOUBTFUL
        sound = near & (doubt.faded + open_leverage <= _DOUBTFUL)
        # An outlier can hide a lower cost until its curvature has faded, so wait for that while float64 can tell.
        limit = jnp.where(doubt.outlying > _DOUBTFUL, 1e-20, goal.limit)
        at_limit = unsettled & (first_distance <= limit * end.value)
        status = first_that_holds(
            (~jnp.isfinite(end.value), Status.INVALID_INPUT),
            (goal.can_separate & (at_limit | (end.value <= PERFECT_FIT)), Status.SEPARATED),
            (sound & ((distance <= goal.aim * end.value) | idle | spent), Status.CONVERGED),
            (spent, Status.MAX_STEPS),
            ((stalls >= 45) | blind, Status.STALLED),
        )
        return _Round(end, status, distance, hidden, probes, unsettled, stalls)

    if probes is None and method.sample and not rough_start:
        probes = leverage.make_probes(diagonal(problem, theta), theta)
    elif probes is None:
        probes = jnp.zeros_like(leverage.white_noise(theta))
    far = jnp.asarray(jnp.inf, theta.dtype)
    start = Loop(cost, optax.identity(), problem.raw_gradient_norm).start(theta, history_length)._replace(state=None)
    first = _Round(
        start,
        first_that_holds((start.value > goal.ceiling, Status.DIVERGED)),
        far,
        jnp.zeros_like(far),
        probes,
        jnp.bool_(False),
        jnp.int32(0),
    )
    last = jax.lax.while_loop(lambda state: state.status == RUNNING, play, first)
    end = last.iterate
    return Solution(end.params, end.value, end.step, last.status, last.distance, last.hidden, last.probes, end.history)


def _optimizer(method: Method, solve: Callable[[Array], Array], size: int) -> optax.GradientTransformation:
    memory = 12 if size < 2**18 else 6
    return newton(solve) if method.is_newton else preconditioned_lbfgs(solve, memory=memory)


def _descend(
    loop: Loop, curvature: Curvature, start: Iterate, goal: Goal, method: Method, unsettled: Array
) -> tuple[Iterate, Array, Array]:
    """Step until the goal is met or new curvature would pay. Also returns the distances before and after."""

    def distance_at(iterate: Iterate) -> Array:
        # The decrement can understate the distance by the condition number κ that the preconditioner leaves, and κ
        # shows in the step count, which is about 5√κ. The 4 allows for a sample's error and for drift.
        return curvature.decrement(iterate.grad) * (
            4 + (jnp.minimum(iterate.step, 250).astype(start.value.dtype) / 8) ** 2
        )

    first = distance_at(start)

    def target(iterate: Iterate) -> Array:
        return jnp.minimum(goal.aim * iterate.value, jnp.where(unsettled, first / 1000, jnp.inf))

    def unfinished(iterate: Iterate, distance: Array) -> Array:
        perfect = goal.can_separate & (iterate.value <= PERFECT_FIT)
        return (distance > target(iterate)) & (iterate.step < goal.max_steps) & ~perfect

    def observe(last: _Pace, iterate: Iterate) -> _Pace:
        distance = distance_at(iterate)
        if method.is_newton:
            return last._replace(going=jnp.bool_(False), distance=distance)
        since = jnp.where(distance < last.least_distance, 0, last.steps_since_least + 1)
        steps = (iterate.step - start.step).astype(distance.dtype)
        steps_to_go = steps * jnp.log(distance / target(iterate)) / jnp.log(jnp.maximum(first / distance, 1.01))
        # The fall in cost is about the mean square change in the scores, which is what dates the curvature.
        dated = start.value - iterate.value > 0.01 * iterate.value
        due = steps >= jnp.where(dated, 2 + method.price // 3, 4 + 2 * method.price)
        if method.form in (Form.SHARED, Form.DIAGONAL):
            # With a weak form, what L-BFGS has learnt is worth more.
            due = steps >= jnp.where(dated, 5 + method.price // 2 + start.step // 2, 100 + 2 * method.price)
        renew = (due & (steps_to_go > method.price + 2)) | (iterate.state.step_size == 0) | (since > 20)
        return _Pace(
            unfinished(iterate, distance) & ~renew, distance, jnp.minimum(distance, last.least_distance), since
        )

    # L-BFGS starts afresh: what it learnt was a correction to the old curvature.
    end, pace = loop.run(
        start._replace(state=loop.optimizer.init(start.params)),
        _Pace(unfinished(start, first), first, first, jnp.int32(0)),
        observe,
    )
    return end._replace(state=None), first, pace.distance
