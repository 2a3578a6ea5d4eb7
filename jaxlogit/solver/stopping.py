"""The verdict after each round: converged, separated, stuck, or none of these yet."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim.loop import Iterate
from jaxlogit.solver.leverage import Doubt
from jaxlogit.status import Status, first_that_holds

PERFECT_FIT = 1e-11  # a cost this low, with weights of about 1, means that a hyperplane separates the classes
HIDDEN = 0.3  # where damping is this much of a direction's curvature, rounding could be all the rest
_DOUBTFUL = 0.1  # of the leverage of 1 that a direction takes, allowing for the noise in its estimate
_IDLE_ROUNDS = 3  # one can come from an unlucky sample
_FADING_ROUNDS = 45  # an outlier's curvature can take dozens of rounds to fade, with no sign of progress meanwhile
_STEPS_BEFORE_HIDDEN = 15  # a hidden direction is harmless while others dominate, and an early sample may just miss it


class Goal(NamedTuple):
    """When to stop. The three tolerances bound the distance from the optimal cost, relative to the cost."""

    aim: Buffer  # stop here,
    accept: Buffer  # or here, if rounding or the step budget allows no more
    limit: Buffer  # how near to its infimum the cost of separated data is taken
    max_steps: Buffer
    can_separate: Buffer  # whether some direction escapes the penalty
    stop_if_hidden: Buffer  # whether the caller has a better way to deal with hidden directions than many steps
    ceiling: Buffer  # a start that costs more is refused, as DIVERGED

    def is_perfect(self, iterate: Iterate) -> Array:
        return self.can_separate & (iterate.value <= PERFECT_FIT)


class Round(NamedTuple):
    """The steps taken on one measurement of the curvature, and the distances from the optimum that it gives."""

    start: Iterate
    end: Iterate
    start_distance: Array
    end_distance: Array


class Verdict(NamedTuple):
    status: Array
    distance: Array
    start_distance: Array
    hidden: Array
    unsettled: Array  # the distance is small, but must be smaller to prove anything
    stalls: Array
    is_proven: Array  # as in `Solution`


def first_verdict(start: Iterate, goal: Goal) -> Verdict:
    status, zero = first_that_holds((start.value > goal.ceiling, Status.DIVERGED)), jnp.zeros_like(start.value)
    return Verdict(status, zero + jnp.inf, zero + jnp.inf, zero, jnp.bool_(False), jnp.int32(0), jnp.bool_(True))


def judge(
    last: Verdict,
    played: Round,
    goal: Goal,
    hidden: Array,
    audit: Callable[[], Doubt] | None,
    rough: Array | bool,
    sure: Array | bool,
) -> Verdict:
    """Without an `audit` a small distance is taken on trust. From a `rough` curvature it never is.

    A curvature that is `sure` cannot fade, and needs no audit.
    """
    start, end, start_distance, distance = played
    idle = (start.value - end.value <= goal.accept * end.value) & ~(distance < last.distance / 2)
    spent = end.step >= goal.max_steps
    near = (distance <= goal.accept * end.value) & jnp.logical_not(rough)
    no_doubt = Doubt(*[jnp.zeros_like(distance)] * len(Doubt._fields))
    doubt = no_doubt if audit is None else jax.lax.cond((near | idle) & jnp.logical_not(sure), audit, lambda: no_doubt)

    # Under a penalty an optimum exists, and only an outlier can hide it.
    open_leverage = jnp.where(goal.can_separate, doubt.unsettled, doubt.outlying)
    unsettled = open_leverage > _DOUBTFUL
    proven = near & (jnp.minimum(doubt.faded + open_leverage, doubt.unproven) <= _DOUBTFUL)
    # An outlier can hide a lower cost until its curvature has faded, so wait for that while float64 can tell.
    limit = jnp.where(doubt.outlying > _DOUBTFUL, 1e-20, goal.limit)
    at_limit = goal.can_separate & unsettled & (start_distance <= limit * end.value)
    stalls = jnp.where(idle, last.stalls + jnp.where(doubt.faded > _DOUBTFUL, 1, _FADING_ROUNDS // _IDLE_ROUNDS), 0)
    blind = goal.stop_if_hidden & (hidden > HIDDEN) & (last.hidden > HIDDEN) & (end.step >= _STEPS_BEFORE_HIDDEN)
    status = first_that_holds(
        (~jnp.isfinite(end.value), Status.INVALID_INPUT),
        (at_limit | goal.is_perfect(end), Status.SEPARATED),
        (proven & ((distance <= goal.aim * end.value) | idle | spent), Status.CONVERGED),
        (spent, Status.MAX_STEPS),
        ((stalls >= _FADING_ROUNDS) | blind, Status.STALLED),
    )
    return Verdict(status, distance, start_distance, hidden, unsettled, stalls, last.is_proven)
