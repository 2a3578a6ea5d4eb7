"""The default solver: measure the curvature, descend while it serves, and repeat until the optimum is certain."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.optim import newton, preconditioned_lbfgs
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature, measure
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import draw
from jaxlogit.status import RUNNING, Status, first_that_holds

PERFECT_FIT = 1e-11  # a cost this low, with weights of about 1, means that a hyperplane separates the classes
_DOUBTFUL = 0.1  # of the leverage of 1 that a direction takes, allowing for the noise in its estimate
_MEMORY = 12


class Goal(NamedTuple):
    """When to stop. The three tolerances bound the distance from the optimal cost, relative to the cost."""

    aim: Array  # stop here,
    accept: Array  # or here, if rounding or the step budget allows no more
    limit: Array  # how near to its infimum the cost of separated data is taken
    max_steps: Array
    can_separate: Array  # whether some direction escapes the penalty


class Solution(NamedTuple):
    theta: Array
    value: Array
    steps: Array
    status: Array
    distance: Array  # estimated cost above the optimum
    hidden: Array  # near 1 if some direction has too little curvature to be seen in this precision
    probes: Array  # random steps with covariance H⁻¹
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


@partial(jax.jit, static_argnames=("method", "history_length", "certify"))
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
    """Minimise `problem.cost` from theta. The `probes` of an earlier solution guide the first sample of rows."""
    per_class = method.form is Form.PER_CLASS
    relative_scores = method.form is Form.JOINT

    def loop(curvature: Curvature | None) -> Loop:
        return Loop(problem.cost, _optimizer(method, curvature), problem.raw_gradient_norm)

    def play(last: _Round) -> _Round:
        start, sample = last.iterate, None
        if method.sample:
            importance = leverage.importance(problem, start.params, last.probes, per_class)
            sample = jax.lax.map(partial(draw, size=method.sample), importance)
        curvature = measure(problem, start.params, method.form, sample, basis)
        end, first_distance, distance = _descend(loop(curvature), curvature, start, goal, method, last.unsettled)
        probes = leverage.make_probes(curvature, theta)

        def inspect() -> tuple[leverage.Doubt, Array]:
            measured = problem if sample is None or per_class else problem.subset(sample.index[0], sample.factor[0])
            doubt = leverage.audit(measured, start.params, end.params, probes, distance, not relative_scores)
            return doubt, curvature.hidden(leverage.white_noise(theta)[0])

        # Neither the cost nor the distance fell by enough to count.
        idle = (start.value - end.value <= goal.accept * end.value) & ~(distance < last.distance / 2)
        stalls = jnp.where(idle, last.stalls + 1, 0)
        spent = end.step >= goal.max_steps
        near = distance <= goal.accept * end.value
        zero = jnp.zeros_like(distance)
        doubt, hidden = trusting = leverage.Doubt(zero, zero), zero
        if certify:
            doubt, hidden = jax.lax.cond(near | (stalls >= 3), inspect, lambda: trusting)
        unsettled = doubt.unsettled > _DOUBTFUL
        sound = near & (doubt.faded + doubt.unsettled <= _DOUBTFUL)
        # One huge value in a column unsettles its row too, but only separation sends coefficients away.
        runaway = jnp.max(jnp.mean(probes**2, axis=0)) * first_distance > 1e-6
        at_limit = unsettled & runaway & (first_distance <= goal.limit * end.value)
        status = first_that_holds(
            (~jnp.isfinite(end.value), Status.INVALID_INPUT),
            (goal.can_separate & (at_limit | (end.value <= PERFECT_FIT)), Status.SEPARATED),
            (sound & ((distance <= goal.aim * end.value) | idle | spent), Status.CONVERGED),
            (spent, Status.MAX_STEPS),
            (stalls >= 3, Status.STALLED),
        )
        return _Round(end, status, distance, hidden, probes, unsettled, stalls)

    if probes is None and method.sample:
        probes = leverage.make_probes(measure(problem, theta, Form.DIAGONAL), theta)
    elif probes is None:
        probes = jnp.zeros_like(leverage.white_noise(theta))
    far = jnp.asarray(jnp.inf, theta.dtype)
    start = loop(None).start(theta, history_length)
    first = _Round(start, jnp.int32(RUNNING), far, far, probes, jnp.bool_(False), jnp.int32(0))
    last = jax.lax.while_loop(lambda state: state.status == RUNNING, play, first)
    end = last.iterate
    return Solution(end.params, end.value, end.step, last.status, last.distance, last.hidden, last.probes, end.history)


def _optimizer(method: Method, curvature: Curvature | None) -> optax.GradientTransformation:
    precondition = curvature.solve if curvature else lambda grad: grad
    return newton(precondition) if method.is_newton else preconditioned_lbfgs(precondition, memory=_MEMORY)


def _descend(
    loop: Loop, curvature: Curvature, start: Iterate, goal: Goal, method: Method, unsettled: Array
) -> tuple[Iterate, Array, Array]:
    """Step until the goal is met or new curvature would pay. Returns the iterate, and the distances before and after."""

    def distance_at(iterate: Iterate) -> Array:
        # The decrement can understate the distance by the condition number κ that the preconditioner leaves, and κ
        # shows in the step count, which is about 5√κ. The 4 allows for a sample's error and for drift.
        return curvature.decrement(iterate.grad) * (4 + (iterate.step.astype(start.value.dtype) / 8) ** 2)

    first = distance_at(start)

    def target(iterate: Iterate) -> Array:
        return jnp.minimum(goal.aim * iterate.value, jnp.where(unsettled, first / 1000, jnp.inf))

    def unfinished(iterate: Iterate, distance: Array) -> Array:
        perfect = goal.can_separate & (iterate.value <= PERFECT_FIT)
        return (distance > target(iterate)) & (iterate.step < goal.max_steps) & ~perfect

    def observe(_: _Pace, iterate: Iterate) -> _Pace:
        distance = distance_at(iterate)
        if method.is_newton:
            return _Pace(jnp.bool_(False), distance)
        steps = (iterate.step - start.step).astype(distance.dtype)
        steps_to_go = steps * jnp.log(distance / target(iterate)) / jnp.log(jnp.maximum(first / distance, 1.01))
        # The fall in cost is about the mean square change in the scores, which is what dates the curvature.
        dated = start.value - iterate.value > 0.01 * iterate.value
        due = steps >= jnp.where(dated, 2 + method.price // 3, 4 + 2 * method.price)
        renew = (due & (steps_to_go > method.price + 2)) | (iterate.state.step_size == 0)
        return _Pace(unfinished(iterate, distance) & ~renew, distance)

    end, pace = loop.run(start, _Pace(unfinished(start, first), first), observe)
    return end, first, pace.distance
