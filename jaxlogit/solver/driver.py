"""The driver of every smooth fit: the planned methods first, and more careful attempts while the answer is in doubt.

Python runs it in a plain call and on a stream, so an attempt compiles nothing unless it is made. Under a trace the
same functions become `lax.cond` and `lax.while_loop`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import HIDDEN, Goal, final_status
from jaxlogit.solver.newton_cg import confirm
from jaxlogit.solver.pilot import pilot
from jaxlogit.solver.plan import Form, Shape, Stage
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.solve import Report, Solver
from jaxlogit.status import Status
from jaxlogit.tracing import cond, is_traced, namespace, select, while_loop

_MOST_NARROW_WEIGHT = 1e3  # larger weights on standardised columns cancel each other, and float32 blurs what is left


class Attempt(NamedTuple):
    """An Attempt lists methods to run in turn, and what is changed for them. The last three fields may be traced."""

    stages: tuple[Stage, ...]
    in_float64: bool = False
    is_fallback: bool = True
    is_last: Any = False  # if not, an answer that more care could change gets the status `STALLED`
    drops_aliased: Any = False  # where that is the only change, the attempt is made only if a column is aliased
    is_orthogonal: Any = False  # whether to work in a basis that makes the columns so


class Source(Protocol):
    """A Source gives the driver what differs between rows in memory, in a stream and under a trace."""

    def problem(self, attempt: Attempt, form: Form | None) -> Problem:
        """Pose the problem in a precision that suits that form of curvature, or else in the finest."""

    def goal(self, attempt: Attempt) -> Goal:
        """Give the tolerances that suit the attempt's precision."""

    def prepare(self, attempt: Attempt, so_far: Solution) -> tuple[Solution, Buffer | None]:
        """Give the start, with any aliased terms marked in it, and any basis."""


@dataclass(frozen=True)
class Driver:
    """A Driver makes the attempts of a smooth fit in order, each from where the one before stopped."""

    source: Source
    attempts: list[Attempt]
    null: Buffer  # theta with no weights
    report: Report = lambda steps, theta, cost: None
    in_float32: bool = False  # whether the products are in float32 until an attempt is `in_float64`
    names_aliased: bool = False  # whether to look for aliased columns even where they would do no harm
    is_well_conditioned: bool = False  # whether the columns are far from collinear even without a basis
    may_separate: bool = True  # as in `Solver`

    def solve(self, so_far: Solution, probes: Buffer | None = None) -> Solution:
        """Make each attempt that is due, starting from `so_far`.

        The `probes` of a pilot guide the first sample of rows.
        """
        for _, alike in groupby(self.attempts, attrgetter("stages", "in_float64", "is_fallback")):
            so_far, probes = self._attempt_each(list(alike), so_far, probes), None
        return so_far

    def after_pilot(self, shape: Shape, class_totals: Buffer, blank: Solution) -> Solution:
        """Solve from a fit to a sample of the rows, where that pays."""
        if not (size := plan.pilot_rows(shape)):
            return self.solve(blank)
        first = self.attempts[0]
        theta, probes = pilot(
            self.source.problem(first, Form.JOINT), self.null, class_totals, shape._replace(rows=size)
        )
        is_fresh = (blank.steps == 0) & (self._first_goal.max_steps > 0)
        return self.solve(blank._replace(theta=select(is_fresh, theta, blank.theta)), probes)

    @cached_property
    def _first_goal(self) -> Goal:
        """All attempts share its budget of steps."""
        return self.source.goal(self.attempts[0])

    def _attempt_each(self, alike: list[Attempt], so_far: Solution, probes: Buffer | None) -> Solution:
        """Run attempts that differ only in their flags as the turns of one loop, which a trace compiles once."""

        def attempt_at(index: Buffer) -> Attempt:
            if not is_traced(index):
                return alike[min(index, len(alike) - 1)]
            return alike[0]._replace(
                is_last=_entry([attempt.is_last for attempt in alike], index),
                drops_aliased=_entry([attempt.drops_aliased for attempt in alike], index),
                is_orthogonal=_entry([attempt.is_orthogonal for attempt in alike], index),
            )

        def going(carry: tuple[Solution, Buffer]) -> Buffer:
            last, index = carry
            is_first = (index == 0) & (alike[0] is self.attempts[0])
            return (index < len(alike)) & select(is_first, last.is_unfinished, self._is_due(attempt_at(index), last))

        def take_turn(carry: tuple[Solution, Buffer]) -> tuple[Solution, Buffer]:
            return self._attempt(attempt_at(carry[1]), carry[0], probes), carry[1] + 1

        first = so_far, np.int32(0)
        rest = partial(take_turn, first) if len(alike) == 1 else partial(while_loop, going, take_turn, first)
        is_usual = alike[0] is self.attempts[0] and len(alike) > 1
        # XLA would hoist work out of a loop that seldom runs.
        return cond(is_usual or going(first), lambda: rest()[0], lambda: so_far)

    def _is_due(self, attempt: Attempt, last: Solution) -> Buffer:
        """Tell whether that attempt could end differently."""
        goal, status = self._first_goal, last.status
        is_blurred = (last.hidden > HIDDEN) | (self.in_float32 and abs(last.theta).max() > _MOST_NARROW_WEIGHT)
        is_doubtful = select(
            status == Status.INVALID_INPUT,
            np.bool_(self.attempts[-1].in_float64),
            (status == Status.STALLED) | (is_blurred & ~((status == Status.SEPARATED) & last.is_perfect)),
        )
        has_steps_left = last.steps < goal.max_steps
        if not self.names_aliased:
            return (is_doubtful | (status == Status.MAX_STEPS)) & has_steps_left
        is_unseen = attempt.drops_aliased & goal.can_separate & (~last.sees_aliasing | last.is_perfect)
        return select(status == Status.MAX_STEPS, has_steps_left, is_doubtful) | is_unseen

    def _attempt(self, attempt: Attempt, last: Solution, probes: Buffer | None) -> Solution:
        start, basis = self.source.prepare(attempt, last) if attempt.is_fallback else (last, None)
        is_idle = attempt.is_fallback and (start.aliased == last.aliased).all()
        is_idle = is_idle & attempt.drops_aliased & (np.True_ ^ attempt.is_orthogonal)
        return cond(is_idle, lambda: start, partial(self._run_stages, attempt, start, probes, basis))

    def _run_stages(self, attempt: Attempt, so_far: Solution, probes: Buffer | None, basis: Buffer | None) -> Solution:
        """Run the stages until one ends the fit."""
        for at, stage in enumerate(attempt.stages):
            own = attempt if at == len(attempt.stages) - 1 else attempt._replace(is_last=False)
            run = partial(self._run_stage, stage, own, so_far, probes, basis)
            # No richer form helps with a hidden direction, so the remedies for one come first.
            is_due = so_far.is_unfinished & ((so_far.hidden <= HIDDEN) | attempt.is_last)
            is_due &= so_far.steps < self._first_goal.max_steps
            so_far, probes = cond(at == 0 or is_due, run, lambda last=so_far: last), None  # type: ignore[misc]
        return so_far

    def _run_stage(
        self, stage: Stage, attempt: Attempt, last: Solution, probes: Buffer | None, basis: Buffer | None
    ) -> Solution:
        (method, most_steps), is_last, xp = stage, np.True_ & attempt.is_last, namespace(last.theta)

        def pose(form: Form | None) -> Problem:
            problem = self.source.problem(attempt, form)
            has_aliased = attempt.is_fallback and (is_traced(last.aliased) or last.aliased.any())
            return problem.without(last.aliased) if has_aliased else problem

        problem, goal = pose(method.form), self.source.goal(attempt) if attempt.is_fallback else self._first_goal
        if not problem.loss.has_exact_curvature:  # L-BFGS has to learn how the Hessian differs from the curvature
            method = method._replace(price=max(method.price, plan.BY_DIAGONAL.price))
        left = goal.max_steps - last.steps
        if most_steps := most_steps or (method.form is Form.JOINT and plan.JOINT_STEPS):
            left = select(is_last, left, xp.minimum(left, most_steps))
        own_goal = goal._replace(max_steps=left, stop_if_hidden=goal.stop_if_hidden | ~is_last)
        solver = Solver(problem, own_goal, basis, method, report=self.report, may_separate=self.may_separate)
        new = self._from_sensible_start(solver, last, probes)
        new = self._confirmed(solver, new, is_last, partial(pose, None))._replace(blur=last.blur)
        is_hidden = new.hidden > HIDDEN
        needs_float64 = is_hidden & (method.form is Form.DIAGONAL and problem.dtype == np.float32)
        is_unproven = (((is_hidden | ~new.is_proven) & ~is_last) | needs_float64) & ~new.is_perfect
        is_from_sample = problem.for_curvature is not problem and new.status == Status.SEPARATED
        is_orthogonal = is_last & (self.is_well_conditioned or basis is not None)

        def join(old: Buffer, added: Buffer) -> Buffer:
            return xp.where(xp.arange(len(old)) >= last.steps, xp.roll(added, last.steps), old)

        return new._replace(
            steps=last.steps + new.steps,
            status=final_status(new, goal, is_unproven | is_from_sample, is_orthogonal),
            history=jax.tree.map(join, last.history, new.history),
            aliased=last.aliased,
        )

    def _confirmed(self, solver: Solver, new: Solution, is_last: Buffer, finest: Callable[[], Problem]) -> Solution:
        """Check a solution by true Newton steps, if the solver's curvature left out part of the Hessian."""
        method, is_clear = solver.method, new.hidden <= HIDDEN
        if not solver.problem.loss.has_exact_curvature:
            is_due = ((new.status == Status.CONVERGED) | (new.status == Status.STALLED)) & (is_last | is_clear)
        elif method.form is Form.DIAGONAL or (method.form is not Form.JOINT and self.may_separate):
            # In float32, a direction that is hidden or a fit that has stalled gets another try in float64 first.
            has_no_other_try = is_last & ~solver.goal.stop_if_hidden
            is_due = is_last & ~new.is_proven & (has_no_other_try | is_clear)
            is_due |= has_no_other_try & (new.status == Status.STALLED)
        else:
            return new

        def check() -> Solution:
            keeps_precision = method.is_full and not solver.problem.loss.has_exact_curvature
            return confirm(solver if keeps_precision else replace(solver, problem=finest()), new)

        return cond(is_due & ~new.is_perfect, check, lambda: new)

    def _from_sensible_start(self, solver: Solver, last: Solution, probes: Buffer | None) -> Solution:
        """Solve from the last theta, or from no weights if that costs more than the goal's ceiling or overflows."""
        length, ceiling = 0 if last.history is None else len(last.history.cost), solver.goal.ceiling
        if ceiling is None:
            return solver.solve(last.theta, probes, length)

        def attempt(carry: tuple[Solution, Buffer]) -> tuple[Solution, Buffer]:
            start, highest = select(carry[1] == 0, (last.theta, ceiling), (self.null, np.inf))
            new = replace(solver, goal=solver.goal._replace(ceiling=highest)).solve(start, probes, length)
            has_failed = (new.status == Status.DIVERGED) | (new.status == Status.INVALID_INPUT)
            return new, carry[1] + select(has_failed, np.int32(1), np.int32(2))

        return while_loop(lambda carry: carry[1] < 2, attempt, (last, np.int32(0)))[0]


def _entry(flags: list[bool], index: Buffer) -> Buffer:
    """Return `flags[index]`. It stays concrete if all are equal, so that a trace compiles less."""
    return flags[0] if len(set(flags)) == 1 else jnp.take(jnp.array(flags), index, mode="clip")
