"""The verdict on a smooth fit: converged, separated, stuck, or none of these yet.

All of it rests on the Newton step. Its gain is the distance to the least cost. If it also moves no row's score, an
optimum exists; if scores still move when nothing is left to gain, the classes are separated. The functions differ in
how well they know that step: from a curvature that may be dated, from conjugate gradients, or from an exact Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.model import Params, scores
from jaxlogit.optim.loop import Iterate
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.leverage import UnstableLeverage, gaussian_noise
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.solution import PERFECT_FIT, Solution
from jaxlogit.status import RUNNING, Status, first_that_holds
from jaxlogit.tracing import cond, namespace, select

HIDDEN = 0.3  # where damping is this much of a direction's curvature, rounding could be all the rest
_DOUBTFUL = 0.1  # of the leverage of 1 that a direction takes, allowing for the noise in its estimate
_IDLE_ROUNDS = 3  # one can come from an unlucky sample
_FADING_ROUNDS = 45  # an outlier's curvature can take dozens of rounds to fade, with no sign of progress meanwhile
_STEPS_BEFORE_HIDDEN = 15  # a hidden direction is harmless while others dominate, and an early sample may just miss it
_MOST_NEWTON_STEPS = 60  # an outlier's score gains about 1 in each
_MOST_UNSOLVED = 3  # Newton steps whose equations were not solved
_LONGEST_MOVE = 0.1  # of a score; a Newton step leaves half its square
# A relative distance from the least cost that leaves all scores within their tolerance, with a margin of five, even
# if it lies along one direction in which a row is seven standard deviations out.
_SETTLING = 7e-8
_SCORE_TOLERANCE = 0.01  # the promised distance of each score from the optimum's,
_RELATIVE_TOLERANCE = 1e-3  # or this much of its size


class Goal(NamedTuple):
    """A Goal says when to stop. The three tolerances bound the distance from the optimal cost, relative to the cost."""

    aim: Buffer  # stop here,
    accept: Buffer  # or here, if rounding or the step budget allows no more
    limit: Buffer  # how near to its infimum the cost of separated data is taken
    max_steps: Buffer
    can_separate: Buffer  # whether some direction escapes the penalty
    stop_if_hidden: Buffer  # whether the caller has a better way to deal with hidden directions than many steps
    settles_scores: Buffer  # whether the promise on each row's score holds, as it does unless the tolerance is loose
    ceiling: Buffer | None = None  # a start that costs more is refused, as DIVERGED

    @staticmethod
    def of(
        tol: Buffer, promised: float, dtype: Any, polish: bool, max_steps: Buffer, can_separate: Buffer, real: Any
    ) -> "Goal":
        """Build the goal for a fit with products in `dtype` and sums in `real`.

        To `polish` is to go on until rounding stops the steps.
        """
        xp, is_coarse = namespace(tol, max_steps, can_separate), np.dtype(dtype) == np.float32
        aim = (1e-13 if is_coarse else 1e-21) if polish else tol / 2
        tolerances = (xp.asarray(number, real)[()] for number in (aim, tol, promised / 4 if is_coarse else 1e-11))
        flags = np.True_ & can_separate, np.False_, np.True_ & (tol <= promised)
        return Goal(*tolerances, xp.asarray(max_steps, np.int32)[()], *flags)  # type: ignore[call-arg]

    def is_perfect(self, iterate: Iterate) -> Array:
        return self.can_separate & (iterate.value <= PERFECT_FIT)


class Round(NamedTuple):
    """A Round holds the steps on one measurement of the curvature, and the distances from the optimum that it gives."""

    start: Iterate
    end: Iterate
    start_distance: Array
    end_distance: Array
    memory: Any  # the state of the transformation that gave the directions


class Verdict(NamedTuple):
    status: Array
    distance: Array
    start_distance: Array
    hidden: Array
    unsettled: Buffer  # the distance is small, but must be smaller to prove anything
    stalls: Buffer
    is_proven: Buffer  # as in `Solution`


class Evidence(NamedTuple):
    """Evidence holds what a round's verdict needs to know of its curvature."""

    hidden: Buffer
    audit: Callable[[], UnstableLeverage] | None  # without one, a small distance is taken on trust
    has_one_block: Buffer | bool  # one block stood in for all classes, so that no distance is trusted
    is_sure: Buffer | bool  # the curvature cannot fade, and needs no audit
    moves_a_score: Callable[[Buffer], Buffer] | None  # whether the next step would; or, given true, far more than that
    is_finest: bool  # whether the products are in float64
    mixes_classes: bool  # whether the gradient is centred across the classes, which spreads each one's rounding
    keeps_tails: bool  # whether the loss is known to keep a curvature of under 1e-16, which Optax's round to 0


def first_verdict(start: Iterate, goal: Goal) -> Verdict:
    is_too_dear = goal.ceiling is not None and start.value > goal.ceiling
    status, zero = first_that_holds((is_too_dear, Status.DIVERGED)), start.value.dtype.type(0)
    return Verdict(status, zero + np.inf, zero + np.inf, zero, np.False_, np.int32(0), np.True_)


def is_routine(this_round: Round, goal: Goal) -> Buffer:
    """Tell whether a Newton step was so ordinary that no verdict could end the fit, or change its next step."""
    start, end, start_distance, distance, _ = this_round
    has_gained = (start.value - end.value > goal.accept * end.value) | (distance < start_distance / 2)
    is_short = (distance > goal.aim * end.value) & (start_distance > goal.limit * end.value) & ~goal.is_perfect(end)
    return has_gained & is_short & (end.step < goal.max_steps) & (end.step < _STEPS_BEFORE_HIDDEN - 1)


def judge(last: Verdict, this_round: Round, goal: Goal, evidence: Evidence) -> Verdict:
    """Decide after a round whether the fit has converged, is separated, has stalled or should go on."""
    start, end, start_distance, distance, _ = this_round
    hidden, audit, has_one_block, is_sure, moves_a_score, is_finest, mixes_classes, keeps_tails = evidence
    idle = (start.value - end.value <= goal.accept * end.value) & ~(distance < last.distance / 2)
    spent = end.step >= goal.max_steps
    near = (distance <= goal.accept * end.value) & (np.True_ ^ has_one_block)
    finished = (distance <= goal.aim * end.value) | idle | spent
    no_doubt = UnstableLeverage(*[distance.dtype.type(0)] * len(UnstableLeverage._fields))
    is_due = (near | idle) & (np.True_ ^ is_sure)
    doubt = no_doubt if audit is None else cond(is_due, audit, lambda: no_doubt)

    # Under a penalty an optimum exists, and only an outlier can hide it.
    open_leverage = select(goal.can_separate, doubt.unsettled, doubt.outlying)
    unsettled = open_leverage > _DOUBTFUL
    proven = near & ((doubt.faded + open_leverage <= _DOUBTFUL) | (doubt.unproven <= _DOUBTFUL))
    # An outlier can hide a lower cost until its curvature has faded, so wait for that while float64 can tell.
    limit = select(doubt.outlying > _DOUBTFUL, 1e-20 if keeps_tails else 1e-13, goal.limit)
    at_limit = goal.can_separate & unsettled & (doubt.extreme <= _DOUBTFUL) & (start_distance <= limit * end.value)
    stalled = last.stalls + select(doubt.faded > _DOUBTFUL, np.int32(1), np.int32(_FADING_ROUNDS // _IDLE_ROUNDS))
    stalls = select(idle, stalled, np.int32(0))
    stays_hidden = goal.stop_if_hidden & (hidden > HIDDEN) & (last.hidden > HIDDEN) & (end.step >= _STEPS_BEFORE_HIDDEN)
    # What a further round in float64 has failed to reduce is rounding.
    is_checked = proven & finished & goal.settles_scores & ~(last.unsettled & idle & is_finest)
    # Rounding in float32 leaves a distance that can unsettle a light row. Under separation a step also moves it far.
    is_suspect = moves_a_score is not None and not is_finest and at_limit
    is_moving = np.False_
    if moves_a_score is not None:
        is_moving = cond(is_checked | is_suspect, lambda: moves_a_score(is_suspect), lambda: np.False_)
    at_limit &= is_moving | (np.True_ ^ is_suspect)
    loses_a_class = mixes_classes and not is_finest and proven & finished & (doubt.faint > _DOUBTFUL)
    status = first_that_holds(
        (~(abs(end.value) < np.inf), Status.INVALID_INPUT),
        (at_limit | goal.is_perfect(end), Status.SEPARATED),
        (loses_a_class & goal.settles_scores, Status.STALLED),
        (proven & finished & ~is_moving, Status.CONVERGED),
        (spent, Status.MAX_STEPS),
        ((stalls >= _FADING_ROUNDS) | stays_hidden, Status.STALLED),
    )
    return Verdict(status, distance, start_distance, hidden, unsettled | is_moving, stalls, last.is_proven)


class NewtonVerdict(NamedTuple):
    """A NewtonVerdict holds the status after a true Newton step, and what the next verdict needs to know of it."""

    status: Buffer
    gain: Buffer
    n_unsolved: Buffer
    n_steps: Buffer

    @property
    def going(self) -> Buffer:
        return self.status == RUNNING


def judge_newton_step(
    last: NewtonVerdict, end: Iterate, goal: Goal, gain: Buffer, is_solved: Buffer, is_settled: Buffer, is_finest: bool
) -> NewtonVerdict:
    """Decide after a step on the whole Hessian. It `is_settled` if what it leaves moves no score."""
    cost, is_stuck = end.value, end.state.step_size == 0
    is_rounding = is_finest & (is_stuck | (gain > last.gain / 1.5)) & (gain <= 1e-13 * cost)
    at_limit = goal.can_separate & is_solved & (gain <= goal.limit * cost)
    # The first step may have been all about other directions than one that separates.
    is_near = is_solved & (gain <= goal.accept * cost) & (~goal.can_separate | (last.gain < np.inf) | is_stuck)
    n_unsolved, n_steps = last.n_unsolved + (~is_solved).astype(np.int32), last.n_steps + 1
    status = first_that_holds(
        (goal.is_perfect(end) | (at_limit & ~is_settled), Status.SEPARATED),
        (is_near & (is_settled | is_rounding | ~(goal.settles_scores | goal.can_separate)), Status.CONVERGED),
        (end.step >= goal.max_steps, Status.MAX_STEPS),
        (is_stuck | (n_unsolved >= _MOST_UNSOLVED) | (n_steps >= _MOST_NEWTON_STEPS), Status.STALLED),
    )
    return NewtonVerdict(status, gain, n_unsolved, n_steps)


def proves_optimum(problem: Problem, goal: Goal, curvature: Curvature, step: Array, gain: Array, cost: Array) -> Array:
    """Tell whether a Newton step, on the Hessian of some or all rows, proves that the optimum exists and is near.

    Changing those rows' probabilities to first order along the step cancels the gradient exactly. If they are still
    probabilities, they are a feasible point of the dual problem: an optimum exists, and `gain` is about the gap.
    """

    def widen(widest: Array, rows: Rows, _: Array) -> Array:
        moves = scores(problem.params(step), rows.X)
        spans = jnp.abs(moves) if moves.ndim == 1 else jnp.ptp(moves, axis=1)
        return jnp.maximum(widest, jnp.max(jnp.where(rows.weights(spans.dtype) > 0, spans, 0)))

    is_short = problem.fold(widen, jnp.zeros((), problem.dtype)) <= _LONGEST_MOVE
    return is_short & (curvature.hidden(gaussian_noise(step)) <= HIDDEN) & (1.5 * gain <= goal.accept * cost)


def final_status(found: Solution, goal: Goal, is_doubtful: Buffer, is_orthogonal: Buffer) -> Buffer:
    """Give the status that a method ends with. An answer that more care could change is `STALLED`."""
    has_stopped = found.status != Status.MAX_STEPS
    # Rounding in the gradient alone could leave that much to gain, or pass for separation.
    is_claimed = (found.status == Status.CONVERGED) | (found.has_ended & (found.value > 1))  # some row is in doubt
    excess = 10 * found.blur**2 / found.value
    is_lossy = select(is_claimed, (excess > goal.accept) | (goal.settles_scores & (excess > _SETTLING)), found.blur > 1)
    # Among orthogonal columns, a direction is hidden only because its curvature has vanished.
    has_vanished = is_orthogonal & (found.hidden > HIDDEN) & goal.can_separate
    return first_that_holds(
        (~(abs(found.value) < np.inf), Status.INVALID_INPUT),
        (has_stopped & (is_doubtful | is_lossy), Status.STALLED),
        (has_stopped & has_vanished, Status.SEPARATED),
        (np.True_, found.status),
    )


def score_allowance(s: Array) -> Array:
    """Return how far each of those scores may be from the optimum's."""
    return jnp.maximum(_SCORE_TOLERANCE, _RELATIVE_TOLERANCE * jnp.abs(s))


def moves_a_score(problem: Problem, theta: Buffer, step: Buffer) -> Buffer:
    """Tell whether that step from theta would move any row's score by more than the promise allows."""
    both = namespace(theta).stack([theta, step], axis=1).reshape(len(theta), -1)
    return _count_moves(problem, problem.params(both)) > np.float32(0)


@summed
def _count_moves(problem: Problem, both: Params) -> Array:
    def count(rows: Rows) -> Array:
        s, moves = scores(both, rows.X).T.reshape(2, -1, len(rows.y))
        s = s if rows.offset is None else s + rows.offset.reshape(len(rows.y), -1).T.astype(s.dtype)
        if len(s) > 1:  # only scores relative to the others count
            s, moves = s - s.mean(axis=0, keepdims=True), moves - moves.mean(axis=0, keepdims=True)
        is_far = jnp.abs(moves) > score_allowance(s)
        return jnp.sum(jnp.where(is_far, rows.weights(s.dtype)[None], 0))

    return problem.total(count, jnp.zeros((), problem.dtype))
