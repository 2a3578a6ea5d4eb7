"""Running the planned methods of a smooth fit in turn, from a pilot's start, in a plain call or under a trace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import HIDDEN, Goal, Solution
from jaxlogit.solver.newton_cg import confirm
from jaxlogit.solver.passes import ByRow, compiled_on_device, to_host
from jaxlogit.solver.plan import Form, Shape, Stage
from jaxlogit.solver.problem import Problem, Rows, draw
from jaxlogit.solver.solve import Report, Solver
from jaxlogit.status import RUNNING, Status, first_that_holds
from jaxlogit.tracing import cond, namespace, select, while_loop

_MOST_PILOT_STEPS = 30  # a sample that needs more is no guide to the whole


@dataclass(frozen=True)
class Strategy:
    """An answer that a more careful method could change gets the status `STALLED`, unless its stage `is_last`."""

    pose: Callable[[Form | None], Problem]  # in a precision that suits that form of curvature, or else the finest
    goal: Goal
    null: Buffer  # theta with no weights
    report: Report = lambda steps, theta, cost: None
    is_orthogonal: bool = False  # whether the columns are known to be far from collinear, with or without a basis
    may_separate: bool = True  # as in `Solver`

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
        solver = Solver(problem, goal, basis, method, report=self.report, may_separate=self.may_separate)
        new = self._from_sensible_start(solver, last, probes)

        if method.form is Form.DIAGONAL or (method.form is not Form.JOINT and self.may_separate):
            # In float32, a direction that is hidden or a fit that has stalled gets another try in float64 first.
            is_final = is_last & ~self.goal.stop_if_hidden
            is_due = (is_last & ~new.is_proven & (is_final | (new.hidden <= HIDDEN))) | (
                is_final & (new.status == Status.STALLED)
            )
            new = cond(is_due & ~new.is_perfect, partial(self._confirm, solver, new), lambda: new)
        has_stopped, is_hidden = new.status != Status.MAX_STEPS, new.hidden > HIDDEN
        is_doubtful = (is_hidden | ~new.is_proven) & ~new.is_perfect
        # If the columns are orthogonal, it is the curvature that vanished.
        has_vanished = is_last & (self.is_orthogonal or basis is not None) & is_hidden & self.goal.can_separate
        is_blurred = is_hidden & (method.form is Form.DIAGONAL and problem.dtype == np.float32)
        status = first_that_holds(
            (~xp.isfinite(new.value), Status.INVALID_INPUT),
            (has_stopped & is_doubtful & (~is_last | is_blurred), Status.STALLED),
            (has_stopped & has_vanished, Status.SEPARATED),
        )

        def join(old: Buffer, added: Buffer) -> Buffer:
            return xp.where(xp.arange(len(old)) >= last.steps, xp.roll(added, last.steps), old)

        return new._replace(
            steps=last.steps + new.steps,
            status=select(status == RUNNING, new.status, status),
            history=jax.tree.map(join, last.history, new.history),
            aliased=last.aliased,
        )

    def _confirm(self, solver: Solver, found: Solution) -> Solution:
        return confirm(replace(solver, problem=self.pose(None)), found)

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


def pilot(problem: Problem, theta: Buffer, class_totals: Buffer, size: int) -> tuple[Buffer, Buffer]:
    """Find where the full fit should start, and the probes that guide its first sample."""
    drawn, ridge = _draw_rows(problem, class_totals, size=size)
    X: Any = problem.rows.X
    values, *columns = drawn.arrays
    part = replace(problem, rows=Rows(X._replace(values=values), *columns), ridge=to_host(ridge))
    part = part.with_row_count(min(size, part.capacity))
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    rough, no = theta.dtype.type(theta.size / size), np.False_
    method = plan.stages(plan.Shape(size, len(theta), theta.size // len(theta)))[0].method
    goal = Goal(rough, rough, rough, np.int32(_MOST_PILOT_STEPS), no, no, no)
    solution = Solver(part, goal, None, method, certify=False).solve(theta)
    return solution.theta, solution.probes


@compiled_on_device
def _draw_rows(problem: Problem, class_totals: Buffer, *, size: int) -> tuple[ByRow, Buffer]:
    """Give the sample's rows, and the ridge that suits it."""
    y, dtype, xp = problem.rows.y, problem.dtype, namespace(problem.rows.y)
    # Rare classes hold more information per row, so they are drawn more often and weighted down to match.
    rarity = (xp.where(class_totals > 0, class_totals / class_totals.sum(), 1) ** -0.5).astype(dtype)
    if y.ndim == 2:
        importance = xp.sum(y.astype(dtype) * rarity[None], axis=1)
    else:
        importance = rarity[0] + y.astype(dtype) * (rarity[1] - rarity[0]) if len(rarity) == 2 else rarity[y]
    rows: Any = problem.gathered(draw(importance * problem.weights(dtype), problem.share(size)))
    # A sample separates where the whole does not. A penalty worth a fraction of one of its rows keeps it finite.
    lightest = problem.across(xp.min(xp.where(rows.weight > 0, rows.weight, np.inf)), jax.lax.pmin)
    is_column = np.arange(len(problem.ridge)) > 0
    return ByRow((rows.X.values, *rows[1:])), problem.ridge + xp.where(is_column, 0.1 * lightest, 0)
