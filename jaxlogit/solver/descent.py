"""One round of steps, for as long as one measurement of the curvature serves."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim.loop import Iterate, Job, Loop
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.stopping import Goal, Round

_MOST_UNSEEN = 1e5  # times the decrement; float32 products could not bring it down by more
_POLISH = 1e-9  # an aim under this is for the coefficients' sake, and the cost needs no proof so far
_PATIENCE = 20  # steps without a new least distance, after which L-BFGS is only following rounding errors


class Pace(NamedTuple):
    going: Array
    distance: Array
    least_distance: Array
    steps_since_least: Array
    first_distance: Array


def descent(
    loop: Loop,
    curvature: Curvature,
    start: Iterate,
    goal: Goal,
    method: Method,
    unsettled: Array,
    most_gain: Callable[[Array], Array],
) -> Job:
    """Step until the goal is met or new curvature would pay. If `unsettled`, go well past the goal.

    `most_gain` takes the gradient to a bound on what the curvature may not show.
    """

    def distance_of(iterate: Iterate) -> Array:
        decrement = curvature.decrement(iterate.grad)
        guess = cautious(decrement, iterate.step, most_gain(iterate.grad), goal.aim)
        return jnp.where(curvature.is_floor, decrement, guess)

    def target(iterate: Iterate, first: Array) -> Array:
        return jnp.minimum(goal.aim * iterate.value, jnp.where(unsettled, first / 1000, jnp.inf))

    def unfinished(iterate: Iterate, distance: Array, first: Array) -> Array:
        return (distance > target(iterate, first)) & (iterate.step < goal.max_steps) & ~goal.is_perfect(iterate)

    def observe(last: Pace, iterate: Iterate) -> Pace:
        distance, first = distance_of(iterate), last.first_distance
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
        fresh, first = start._replace(state=loop.optimizer.init(start.params)), distance_of(start)
        return fresh, Pace(unfinished(start, first, first) | (start.step < 0), first, first, jnp.int32(0), first)

    def result(carry: tuple[Iterate, Pace]) -> Round:
        end, pace = carry
        return Round(start, end._replace(state=None), pace.first_distance, pace.distance)

    return Job(begin, lambda carry, pause_at: loop.run(carry[0], carry[1], observe, pause_at), result)


def cautious(decrement: Array, steps: Array, most_gain: Array, aim: Buffer, must_prove: Buffer | bool = False) -> Array:
    """An estimate of the cost above the optimum.

    A direction that is all but flat, as between a factor's dummies and the intercept, slows no step until it is all
    that is left. So the estimate also heeds a bound on what could be gained there: in full if it `must_prove`.
    """
    unseen = jnp.where(must_prove, most_gain, jnp.minimum(most_gain, _MOST_UNSEEN * decrement))
    return jnp.maximum(caution(steps) * decrement, unseen * jnp.minimum(aim / _POLISH, 1))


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
