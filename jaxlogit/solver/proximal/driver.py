"""The driver of every fit with L1 or bounds: it makes one attempt after another, until an alpha is done.

Python runs it in a plain call and on a stream, where each attempt is chosen in the light of the last. Under a trace the
attempts are fixed beforehand, and each becomes a `lax.cond`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.optim.loop import History
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.passes import to_host
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.follow import Halt, PathSettings, Points, Position, Tolerances, blank_state, follow
from jaxlogit.solver.proximal.plan import Method
from jaxlogit.solver.proximal.working_set import flat_misfit_and_gradient
from jaxlogit.status import Status, first_that_holds
from jaxlogit.tracing import clip, cond, is_tracing, namespace, select, while_loop

_MOST_POINTS = 32  # in one attempt
_OVERSTATED = 100  # times: how far the curvature of a loss that is not exact may exceed its Hessian


class Attempt(NamedTuple):
    """An Attempt is a run of one method, from one position."""

    problem: Problem
    method: Method
    goal: Goal  # its steps are those at one alpha, after which the attempt is given up
    alphas: Buffer  # those that it may take
    position: Position | None = None  # None to evaluate the cost afresh where the last attempt stopped
    resumes: bool = False  # whether the last attempt's curvature still serves
    allowance: Any = np.int32(2**30)  # steps before it pauses
    is_rough: bool = False  # whether another method has to confirm its answer
    may_settle: bool = False  # whether the promised accuracy will do, if rounding stops it short of its aim
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function


class Run(NamedTuple):
    """A Run holds where the last attempt stopped, why, and the optima that it found."""

    position: Position
    halt: Buffer
    points: Points
    state: Any = None

    @staticmethod
    def at(position: Position) -> "Run":
        blank = namespace(position.theta).zeros(1, position.theta.dtype)
        points = Points(np.int32(0), None, position.theta.reshape(1, -1), blank, blank.astype(np.int32))
        return Run(position, np.int32(Halt.NOT_YET), points)


class Source(Protocol):
    """A Source gives the driver what differs between rows in memory, in a stream and under a trace."""

    def next_attempt(self, last: Run, alphas: Buffer) -> Attempt | None:
        """Choose what to try next at the first of those alphas, or return None if nothing is left."""

    def report(self, run: Run) -> None:
        """Take note of how an attempt ended."""


@dataclass(frozen=True)
class ProximalDriver:
    """A ProximalDriver minimises a loss plus alpha times the penalty `unit`, at descending alphas."""

    source: Source
    unit: AnyPenalty
    max_steps: Buffer  # at one alpha

    def solve(self, run: Run, alphas: Buffer, is_wanted: Buffer = np.True_) -> tuple[Run, Points, Buffer]:
        """Go on until one or more alphas are done, or nothing is left to try at the first.

        Return the state to go on from, the answers, and their status.
        """
        run = run._replace(points=run.points._replace(count=np.int32(0)))
        while (is_tracing() or not run.points.count) and (attempt := self.source.next_attempt(run, alphas)):
            is_due = is_wanted & (run.points.count == 0)
            run = cond(is_due, partial(self._attempt, attempt, run), lambda last=run: last)  # type: ignore[misc]
        is_done, present = run.points.count > 0, as_points(run.position, self.unit.times(alphas[0]))
        status = first_that_holds(
            (is_done, Status.CONVERGED),
            (is_tracing() and ~(abs(present.cost[0]) < np.inf), Status.INVALID_INPUT),
            ((run.halt != Halt.STUCK) & (run.position.steps >= self.max_steps), Status.MAX_STEPS),
            (np.True_, Status.STALLED),
        )
        return run, select(is_done, run.points, present), status

    def _attempt(self, attempt: Attempt, first: Run) -> Run:
        def take_turn(carry: tuple[Run, Buffer]) -> tuple[Run, Buffer]:
            goal = attempt.goal._replace(aim=select(carry[1] == 0, attempt.goal.aim, attempt.goal.accept / 2))
            return self._follow(attempt._replace(goal=goal), carry[0]), carry[1] + 1

        def going(carry: tuple[Run, Buffer]) -> Buffer:
            (_, halt, points, _), turns = carry
            return (turns == 0) | ((turns == 1) & attempt.may_settle & (halt == Halt.STUCK) & (points.count == 0))

        return while_loop(going, take_turn, (first, np.int32(0)))[0]

    def _follow(self, attempt: Attempt, last: Run) -> Run:
        (problem, method, goal, alphas, position), (theta, _, _, steps, history) = attempt[:5], last.position
        position = position or position_at(problem, self.unit, theta, steps, history)
        if not problem.loss.has_exact_curvature:
            goal = goal._replace(aim=goal.aim / _OVERSTATED, accept=goal.accept / _OVERSTATED)
        room = 1 if is_tracing() else max(min(_MOST_POINTS, 2**20 // (method.size or theta.size)), 1)
        count = 1 if attempt.is_rough else min(len(alphas), room)
        padded = namespace(alphas).pad(alphas[:count], (0, room - count))
        tolerances = Tolerances.of(goal, method)
        settings = PathSettings(self.unit, padded, np.int32(count), tolerances, goal.max_steps, attempt.allowance)
        state = last.state if attempt.resumes else None
        if method.size is None and state is None:
            state = attempt.compile(blank_state)(problem, position.theta, settings, method)
        position = position._replace(history=jax.tree.map(lambda series: series.copy(), position.history))
        path = attempt.compile(follow)(problem, position, state, settings, method)
        run = Run._make([*to_host((path.position, path.halt, path.points)), path.state])
        if attempt.is_rough and run.points.count:
            position, points = run.position._replace(steps=run.points.steps[0]), run.points._replace(count=np.int32(0))
            run = Run(position, np.int32(Halt.OUT_OF_STEPS), points)
        self.source.report(run)
        return _in_all_terms(run) if is_tracing() else run


def position_at(problem: Problem, unit: AnyPenalty, theta: Buffer, steps: Buffer, history: History | None) -> Position:
    """Evaluate the loss at the point inside the bounds that is nearest to theta."""
    theta = clip(theta, unit.lower.reshape(theta.shape), unit.upper.reshape(theta.shape))
    return Position(theta, *flat_misfit_and_gradient(problem, theta), steps, history)


def as_points(position: Position, penalty: AnyPenalty) -> Points:
    """Give the present iterate in the form of an answer."""
    (theta, misfit, _, steps, _), xp = position, namespace(position.theta)
    cost = misfit + penalty.value(theta.ravel())
    return Points(np.int32(1), None, theta.reshape(1, -1), xp.reshape(cost, 1), xp.reshape(steps, 1))


def _in_all_terms(run: Run) -> Run:
    """Leave out what differs in shape between methods, as the branches of a `lax.cond` must agree."""
    points = run.points
    if points.terms is not None:
        values = jax.numpy.zeros(run.position.theta.size, points.values.dtype).at[points.terms[0]].set(points.values[0])
        points = points._replace(terms=None, values=values[None])
    return run._replace(points=points, state=None)
