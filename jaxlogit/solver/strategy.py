"""Running the planned methods of a smooth fit in turn, on one budget of steps, in a plain call or under a trace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from jaxlogit.control import cond, select, while_loop
from jaxlogit.design import Buffer
from jaxlogit.solver import plan
from jaxlogit.solver.descent import Report
from jaxlogit.solver.pilot import pilot
from jaxlogit.solver.plan import Form, Shape, Stage
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.separation import overlooked_separation
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.solve import Solver
from jaxlogit.solver.stopping import HIDDEN, Goal
from jaxlogit.status import RUNNING, Status, first_that_holds
from jaxlogit.tracing import namespace


@dataclass(frozen=True)
class Strategy:
    """An answer that a more careful method could change gets the status `STALLED`, unless its stage `is_last`."""

    pose: Callable[[Form], Problem]  # in a precision that suits that form of curvature
    goal: Goal
    null: Buffer  # theta with no weights
    report: Report = lambda steps, theta, cost: None
    is_orthogonal: bool = False  # whether the columns are known to be far from collinear, with or without a basis

    def start(self, shape: Shape, class_totals: Buffer, blank: Solution) -> tuple[Solution, Buffer | None]:
        """Move to a pilot's fit where that pays, and give the probes that guide the first sample of rows."""
        if not (size := plan.pilot_rows(shape)):
            return blank, None
        theta, probes = pilot(self.pose(Form.JOINT), self.null, class_totals, size)
        return blank._replace(theta=select((blank.steps == 0) & (self.goal.max_steps > 0), theta, blank.theta)), probes

    def run(
        self,
        stages: list[Stage],
        so_far: Solution,
        is_last: Buffer | bool,
        probes: Buffer | None = None,
        basis: Buffer | None = None,
    ) -> Solution:
        """Run the stages until one ends the fit. Only the final one can be the last."""
        for at, stage in enumerate(stages):
            is_final = at == len(stages) - 1
            run = partial(self._run_stage, stage, so_far, is_final and is_last, probes, basis)
            # No richer form helps with a hidden direction, so the caller's remedies for one come first.
            is_due = so_far.is_unfinished & (so_far.steps < self.goal.max_steps) & ((so_far.hidden <= HIDDEN) | is_last)
            so_far, probes = cond(at == 0 or is_due, run, lambda last=so_far: last), None  # type: ignore[misc]
        return so_far

    def _run_stage(
        self, stage: Stage, last: Solution, is_last: Buffer | bool, probes: Buffer | None, basis: Buffer | None
    ) -> Solution:
        (method, most_steps), is_last, xp = stage, np.True_ & is_last, namespace(last.theta)
        problem, left = self.pose(method.form), self.goal.max_steps - last.steps
        if most_steps := most_steps or (method.form is Form.JOINT and plan.JOINT_STEPS):
            left = select(is_last, left, xp.minimum(left, most_steps))
        goal = self.goal._replace(max_steps=left, stop_if_hidden=self.goal.stop_if_hidden | ~is_last)
        solver = Solver(problem, goal, basis, method)
        new = self._from_sensible_start(replace(solver, report=self.report), last, probes)

        is_blind = method.form is not Form.JOINT and (new.status == Status.CONVERGED) & self.goal.can_separate
        overlooked = cond(is_blind, partial(overlooked_separation, problem, new), lambda: new.separating)
        has_stopped, is_hidden = new.status != Status.MAX_STEPS, new.hidden > HIDDEN
        is_doubtful = (is_hidden | ~new.is_proven) & ~new.is_perfect
        # If the columns are orthogonal, it is the curvature that vanished.
        has_vanished = is_last & (self.is_orthogonal or basis is not None) & is_hidden & self.goal.can_separate
        is_blurred = is_hidden & (method.form is Form.DIAGONAL and problem.dtype == np.float32)
        status = first_that_holds(
            (~xp.isfinite(new.value), Status.INVALID_INPUT),
            (has_stopped & is_doubtful & (~is_last | is_blurred), Status.STALLED),
            (overlooked.any() | (has_stopped & has_vanished), Status.SEPARATED),
        )

        def join(old: Buffer, added: Buffer) -> Buffer:
            return xp.where(xp.arange(len(old)) >= last.steps, xp.roll(added, last.steps), old)

        return new._replace(
            steps=last.steps + new.steps,
            status=select(status == RUNNING, new.status, status),
            history=jax.tree.map(join, last.history, new.history),
            aliased=last.aliased,
            separating=overlooked,
        )

    def _from_sensible_start(self, solver: Solver, last: Solution, probes: Buffer | None) -> Solution:
        """A start that costs more than the goal's ceiling, or that leads to overflow, gives way to no weights."""
        length = 0 if last.history is None else len(last.history.cost)
        if self.goal.ceiling is None:
            return solver.solve(last.theta, probes, length)

        def attempt(carry: tuple[Solution, Buffer]) -> tuple[Solution, Buffer]:
            start, ceiling = select(carry[1] == 0, (last.theta, self.goal.ceiling), (self.null, np.inf))
            new = replace(solver, goal=solver.goal._replace(ceiling=ceiling)).solve(start, probes, length)
            has_failed = (new.status == Status.DIVERGED) | (new.status == Status.INVALID_INPUT)
            return new, carry[1] + select(has_failed, np.int32(1), np.int32(2))

        return while_loop(lambda carry: carry[1] < 2, attempt, (last, np.int32(0)))[0]
