"""One round of steps, for as long as one measurement of the curvature serves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit.optim.loop import Iterate, Job, Loop
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.stopping import Goal, Round

_PATIENCE = 20  # steps without a new least distance, after which L-BFGS is only following rounding errors


class Pace(NamedTuple):
    going: Array
    distance: Array
    least_distance: Array
    steps_since_least: Array
    first_distance: Array


def descent(loop: Loop, curvature: Curvature, start: Iterate, goal: Goal, method: Method, unsettled: Array) -> Job:
    """Step until the goal is met or new curvature would pay. If `unsettled`, go well past the goal."""

    def target(iterate: Iterate, first: Array) -> Array:
        return jnp.minimum(goal.aim * iterate.value, jnp.where(unsettled, first / 1000, jnp.inf))

    def unfinished(iterate: Iterate, distance: Array, first: Array) -> Array:
        return (distance > target(iterate, first)) & (iterate.step < goal.max_steps) & ~goal.is_perfect(iterate)

    def observe(last: Pace, iterate: Iterate) -> Pace:
        distance, first = _distance(curvature, iterate), last.first_distance
        if method.is_newton:
            return last._replace(going=jnp.bool_(False), distance=distance)
        steps = (iterate.step - start.step).astype(distance.dtype)
        steps_to_go = steps * jnp.log(distance / target(iterate, first)) / jnp.log(jnp.maximum(first / distance, 1.01))
        renewal_pays = (steps >= _shortest_round(method, curvature, start, iterate)) & (steps_to_go > method.price + 2)
        since_least = jnp.where(distance < last.least_distance, 0, last.steps_since_least + 1)
        stuck = (iterate.state.step_size == 0) | (since_least > _PATIENCE)
        going = unfinished(iterate, distance, first) & ~renewal_pays & ~stuck
        return Pace(going, distance, jnp.minimum(distance, last.least_distance), since_least, first)

    def begin() -> tuple[Iterate, Pace]:
        # L-BFGS starts afresh: what it learnt was a correction to the old curvature.
        fresh, first = start._replace(state=loop.optimizer.init(start.params)), _distance(curvature, start)
        return fresh, Pace(unfinished(start, first, first) | (start.step < 0), first, first, jnp.int32(0), first)

    def result(carry: tuple[Iterate, Pace]) -> Round:
        end, pace = carry
        return Round(start, end._replace(state=None), pace.first_distance, pace.distance)

    return Job(begin, lambda carry, pause_at: loop.run(carry[0], carry[1], observe, pause_at), result)


def _distance(curvature: Curvature, iterate: Iterate) -> Array:
    """A cautious estimate of the cost above the optimum."""
    return curvature.decrement(iterate.grad) * jnp.where(curvature.is_floor, 1, caution(iterate.step))


def caution(steps: Array) -> Array:
    """How far a decrement may understate the distance, after that many steps of L-BFGS."""
    # By the condition number κ that the preconditioner leaves, which shows in the step count: that is several times
    # √κ. The 4 allows for a sample's error and for drift.
    return 4 + (jnp.minimum(steps, 250) / 8) ** 2


def _shortest_round(method: Method, curvature: Curvature, start: Iterate, iterate: Iterate) -> Array:
    # The fall in cost is about the mean square change in the scores, which is what dates the curvature.
    # Under a floor the steps go by the penalty, which does not date, so only a great fall matters.
    dated = start.value - iterate.value > jnp.where(curvature.is_floor, 4, 0.01) * iterate.value
    if method.form in (Form.SHARED, Form.DIAGONAL):  # with a weak form, what L-BFGS has learnt is worth more
        return jnp.where(dated, 5 + method.price // 2 + start.step // 2, 100 + 2 * method.price)
    return jnp.where(dated, 2 + method.price // 3, 4 + 2 * method.price)
