"""One round of steps, for as long as one measurement of the curvature serves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit.control import cond, select
from jaxlogit.design import Buffer
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.stopping import Goal, Round
from jaxlogit.tracing import namespace

Report = Callable[[Buffer, Buffer, Buffer], Any]  # takes the number of steps just taken, and theta and the cost after

_MOST_UNSEEN = 1e5  # times the decrement; float32 products could not bring it down by more
_POLISH = 1e-9  # an aim under this is for the coefficients' sake, and the cost needs no proof so far
_BRISK = 5.0  # the factor by which such a step cuts the distance
_PATIENCE = 20  # steps without a new least distance, after which L-BFGS is only following rounding errors


class _Progress(NamedTuple):
    going: Buffer
    distance: Buffer
    least_distance: Buffer
    steps_since_least: Buffer


def descend(
    loop: Loop,
    curvature: Curvature,
    start: Iterate,
    goal: Goal,
    method: Method,
    unsettled: Array,
    most_gain: Callable[[Array], Array],
    report: Report,
) -> Round:
    """Step until the goal is met or new curvature would pay. If `unsettled`, go well past the goal.

    `most_gain` takes the gradient to a bound on what the curvature may not show.
    """
    xp = namespace(start.value)

    def distance_of(iterate: Iterate) -> Array:
        decrement = curvature.decrement(iterate.grad)
        return cond(
            curvature.is_lower_bound,
            lambda: decrement,
            lambda: cautious(decrement, iterate.step, most_gain(iterate.grad), goal.aim),
        )

    def target(iterate: Iterate) -> Array:
        return xp.minimum(goal.aim * iterate.value, select(unsettled, first / 1000, np.inf))

    def unfinished(iterate: Iterate, distance: Array) -> Array:
        return (distance > target(iterate)) & (iterate.step < goal.max_steps) & ~goal.is_perfect(iterate)

    def observe(last: _Progress, iterate: Iterate) -> _Progress:
        report(1, iterate.params, iterate.value)
        distance = distance_of(iterate)
        if method.is_newton:
            return last._replace(going=np.False_, distance=distance)
        steps = (iterate.step - start.step).astype(distance.dtype)
        steps_to_go = steps * xp.log(distance / target(iterate)) / xp.log(xp.maximum(first / distance, 1.01))
        renewal_pays = (steps >= _shortest_round(method, curvature, start, iterate)) & (steps_to_go > method.price + 2)
        since_least = select(distance < last.least_distance, np.int32(0), last.steps_since_least + 1)
        stuck = (iterate.state.step_size == 0) | (since_least > _PATIENCE)
        # Curvature that has dated needs some slack to pass its audit, and one brisk step more is cheaper than new.
        wants_slack = _has_dated(curvature, start, iterate) & (distance < last.distance / _BRISK) & (method.price > 2)
        wanted = distance * select(wants_slack & (last.distance > target(iterate)), _BRISK, 1.0)
        going = unfinished(iterate, wanted) & ~renewal_pays & ~stuck
        return _Progress(going, distance, xp.minimum(distance, last.least_distance), since_least)

    # L-BFGS starts afresh: what it learnt was a correction to the old curvature.
    fresh, first = start._replace(state=loop.optimizer.init(start.params)), distance_of(start)
    end, progress = loop.run(fresh, _Progress(unfinished(start, first), first, first, np.int32(0)), observe)
    return Round(start, end._replace(state=None), first, progress.distance, end.state.inner)


def cautious(decrement: Array, steps: Array, most_gain: Array, aim: Buffer, must_prove: Buffer | bool = False) -> Array:
    """An estimate of the cost above the optimum.

    A direction that is all but flat, as between a factor's dummies and the intercept, slows no step until it is all
    that is left. So the estimate also heeds a bound on what could be gained there: in full if it `must_prove`.
    """
    xp = namespace(decrement)
    unseen = select(must_prove, most_gain, xp.minimum(most_gain, _MOST_UNSEEN * decrement))
    return xp.maximum(caution(steps) * decrement, unseen * xp.minimum(aim / _POLISH, 1))


def caution(steps: Array) -> Array:
    """How far a decrement may understate the distance, after that many steps of L-BFGS."""
    # By the condition number κ that the preconditioner leaves, which shows in the step count: that is several times
    # √κ. The 4 allows for a sample's error and for drift.
    return 4 + (select(steps < 250, steps, np.int32(250)).astype(np.float32) / 8) ** 2


def _has_dated(curvature: Curvature, start: Iterate, iterate: Iterate) -> Array:
    # The fall in cost is about the mean square change in the scores, which is what dates the curvature.
    # Under a floor the steps go by the penalty, which does not date, so only a great fall matters.
    return start.value - iterate.value > select(curvature.is_lower_bound, 4, 0.01) * iterate.value


def _shortest_round(method: Method, curvature: Curvature, start: Iterate, iterate: Iterate) -> Array:
    dated = _has_dated(curvature, start, iterate)
    if method.form in (Form.SHARED, Form.DIAGONAL):  # with a weak form, what L-BFGS has learnt is worth more
        return select(dated, 5 + method.price // 2 + start.step // 2, 100 + 2 * method.price)
    return select(dated, 2 + method.price // 3, 4 + 2 * method.price)
