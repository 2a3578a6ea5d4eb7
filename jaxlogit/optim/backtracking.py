"""Newton's method where the cost, its gradient and its curvature come from one evaluation, which is compiled once.

A line search would need the cost by itself, and so twice the code. Here a step that did not pay is found out at the
next evaluation, and taken back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxlogit.design import Buffer
from jaxlogit.optim.loop import Job
from jaxlogit.tracing import namespace, select, while_loop

_SUFFICIENT = 0.2  # of what the slope promises: beside an outlier, Firth's cost has twice the curvature of its model
_LEAST_SIZE = 1e-12  # of a step


class NewtonStep(NamedTuple):
    """A NewtonStep holds what one evaluation finds: the cost, and the step from that point."""

    step: Buffer
    gain: Buffer  # of the step, by the quadratic model
    value: Buffer
    rounding: Any  # of the value
    kept: Any  # whatever else the caller wants of the last point
    size: Any = 1.0  # the share of the step to try first
    allowance: Any = 0.0  # by which the cost may have risen since the last point, as it does towards a constraint


class BacktrackingState(NamedTuple):
    """A BacktrackingState holds the latest accepted point, and the step from it."""

    params: Buffer
    step: Buffer
    gain: Buffer
    value: Buffer
    size: Buffer
    kept: Any
    count: Buffer  # of the steps that have paid; −1 before the first evaluation


def backtracking(kept: Any = None) -> optax.GradientTransformationExtraArgs:
    """Take the given step; or if the last one did not pay, go back and take a third of that.

    `update` needs the `NewtonStep` as `found=`. Under a trace, `kept` has the shapes of that field of it.
    """

    def init(params: Buffer) -> BacktrackingState:
        zero = params.dtype.type(0)
        no_step, unknown = namespace(params).zeros_like(params), zero + np.inf
        return BacktrackingState(params, no_step, unknown, unknown, zero, kept, np.int32(-1))

    def update(
        step: Buffer, base: BacktrackingState, params: Buffer, *, found: NewtonStep, **_: Any
    ) -> tuple[Buffer, BacktrackingState]:
        surplus = base.value + found.allowance - found.value - 2 * _SUFFICIENT * base.size * base.gain
        # Where rounding hides the change in the cost, the gain must fall, or an overshoot could swing on for ever.
        is_closer = (surplus >= -found.rounding) & (found.gain <= (1 - base.size / 10) * base.gain)
        has_paid = ((surplus > found.rounding) | is_closer) & (abs(found.gain) < np.inf)
        size = 0 * base.size + found.size
        accepted = BacktrackingState(params, step, found.gain, found.value, size, found.kept, base.count + 1)
        base = select(has_paid | (base.count < 0), accepted, base._replace(size=base.size / 3))
        return base.params + base.size * base.step - params, base

    return optax.GradientTransformationExtraArgs(init, update)


class NewtonRun(NamedTuple):
    """A NewtonRun holds the state of `newton_steps`: the next point to try, and the best so far."""

    trial: Buffer
    best: BacktrackingState
    going: Buffer

    @property
    def steps(self) -> Buffer:
        return self.best.count

    @property
    def params(self) -> Buffer:
        return self.best.params

    @property
    def gain(self) -> Buffer:
        return self.best.gain

    @property
    def cost(self) -> Buffer:
        return self.best.value


def is_near(distance: Buffer, last_distance: Buffer, aim: Any, rounding: Any) -> Buffer:
    """Tell whether a distance is within the aim, or has stopped halving under `rounding`, or is NaN."""
    return ~(distance > aim) | ((distance > last_distance / 2) & (distance <= rounding))


def newton_steps(
    evaluate: Callable[[Buffer, BacktrackingState], NewtonStep],
    start: Buffer,
    is_done: Callable[[BacktrackingState, BacktrackingState], Buffer],
    max_steps: Any,
    kept: Any = None,
) -> Job:
    """Build a job that takes Newton steps until `is_done(best, the best before)`.

    `evaluate` takes a trial and the best point so far.
    """
    optimizer = backtracking(kept)

    def take_step(last: NewtonRun) -> NewtonRun:
        found = evaluate(last.trial, last.best)
        update, best = optimizer.update(found.step, last.best, last.trial, found=found)
        can_step = (best.size > _LEAST_SIZE) & (abs(best.gain) < np.inf) & (best.count < max_steps)
        going = can_step & ~is_done(best, last.best)
        return NewtonRun(last.trial + update, best, going)

    def advance(first: NewtonRun, pause_at: Buffer | None) -> NewtonRun:
        return while_loop(lambda at: at.going & (pause_at is None or at.steps < pause_at), take_step, first)

    return Job(lambda: NewtonRun(start, optimizer.init(start), np.True_), advance, lambda last: last)
