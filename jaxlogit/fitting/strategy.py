"""Running solvers one after another on a single step budget."""

from typing import NamedTuple

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import DesignCache, is_small, planned_shape
from jaxlogit.fitting.progress import announce
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.optim.loop import History
from jaxlogit.solver import plan
from jaxlogit.solver.pilot import pilot
from jaxlogit.solver.plan import Form, Method, Stage
from jaxlogit.solver.solve import Solution, Solver
from jaxlogit.solver.stopping import HIDDEN, Goal
from jaxlogit.status import Status
from jaxlogit.tracing import namespace


class Strategy(NamedTuple):
    stages: list[Stage]
    dtype: type  # of the products
    basis: Buffer | None = None
    last_resort: bool = False


class SmoothDriver:
    """Counts the steps, and keeps the history, of every strategy that a fit takes."""

    def __init__(self, data: Data, cache: DesignCache, tol: float, max_steps: int, history: bool) -> None:
        self.data, self.cache, self.tol, self.max_steps = data, cache, tol, max_steps
        self.steps = 0
        self.strategy: Strategy  # the latest, and the form of curvature that it ended with
        self.form: Form
        self.records: list[History] | None = [] if history else None

    def run(self, strategy: Strategy, scaling: Scaling, theta: Buffer | None) -> Solution:
        """Run the strategy's stages until one ends the fit. A start that is worse than no weights at all is dropped."""
        data, cache, probes, self.strategy = self.data, self.cache, None, strategy
        problem, (null, ceiling) = cache.problem(data, strategy.dtype, scaling), null_model(data)
        null, theta = cache.pad(null), None if theta is None else cache.pad(theta)
        if theta is None and self.max_steps and (size := plan.pilot_rows(planned_shape(data))):
            theta, probes = pilot(problem, null, data.labels.totals.astype(np.float64), size)

        def run_stage(method: Method, most_steps: int | None) -> Solution:
            if strategy.dtype is np.float32 and method.form is Form.JOINT:
                most_steps = most_steps or plan.JOINT_STEPS
            length = 0 if self.records is None else self.max_steps + 1
            proposed = [] if theta is None else [(theta, ceiling / scaling.unit)]
            for start, highest in [*proposed, (null, np.inf)]:
                goal = self._goal(strategy, most_steps, highest)
                solver = Solver(
                    problem,
                    goal,
                    strategy.basis,
                    method,
                    report=lambda steps, cost: announce(int(steps), scaling.unit * cost),
                )
                solution = solver.solve(start, probes, length)
                if solution.status not in (Status.DIVERGED, Status.INVALID_INPUT):
                    break
            self._record(solution, method, scaling.unit)
            return solution

        for method, most_steps in strategy.stages:
            if method.form is Form.ROW_SPACE and strategy.dtype is np.float32:
                problem = cache.problem(data, np.float64, scaling)  # this form magnifies rounding in the gradient
            solution = run_stage(method, most_steps)
            theta, probes = solution.theta, None
            unproven = not (solution.is_proven or solution.is_perfect)  # the last word only if nothing else fits
            unfinished = solution.status in (Status.MAX_STEPS, Status.STALLED) and solution.hidden <= HIDDEN
            if self.steps >= self.max_steps or not (unproven or unfinished):
                break
        terms = data.theta_shape[0]
        return solution._replace(theta=solution.theta[:terms], probes=solution.probes[:, :terms])

    def in_doubt(self, solution: Solution) -> bool:
        """Whether a more careful strategy could end differently."""
        if solution.status == Status.MAX_STEPS:
            return self.steps < self.max_steps
        if solution.status == Status.SEPARATED and solution.is_perfect:
            return False
        return solution.status in (Status.STALLED, Status.INVALID_INPUT) or bool(solution.hidden > HIDDEN)

    def history(self) -> History | None:
        return None if self.records is None else History(*map(np.concatenate, zip(*self.records, strict=True)))

    def _goal(self, strategy: Strategy, most_steps: int | None, ceiling: float) -> Goal:
        until_rounding = is_small(self.data) and self.tol <= self.data.tolerance
        return Goal(
            aim=np.float64(1e-21 if until_rounding else self.tol / 2),
            accept=np.float64(self.tol),
            limit=np.float64(1e-11 if strategy.dtype is np.float64 else self.data.tolerance / 4),
            max_steps=np.int32(min(self.max_steps - self.steps, most_steps or self.max_steps)),
            can_separate=np.bool_(self.data.can_separate),
            stop_if_hidden=np.bool_(not strategy.last_resort),
            ceiling=np.float64(ceiling),
        )

    def _record(self, solution: Solution, method: Method, unit: float) -> None:
        if self.records is not None and solution.history is not None:
            new = slice(1 if self.records else 0, int(solution.steps) + 1)
            self.records.append(History(*(unit * series[new] for series in solution.history)))
        self.steps, self.form = self.steps + int(solution.steps), method.form


def null_model(data: Data) -> tuple[Buffer, Buffer]:
    """No weights and the intercept that gives each class its share; and a generous bound on the cost of that."""
    totals, xp = data.labels.totals, namespace(data.labels.totals)
    odds = xp.where(totals > 0, totals, 1e-3 * xp.where(totals > 0, totals, np.inf).min())
    odds = odds if data.fit_intercept else xp.ones_like(odds)
    logs = xp.log(odds / odds.sum())
    intercept, cost = logs - logs.mean() if data.labels.score_shape else logs[1] - logs[0], -xp.sum(totals * logs)
    if data.offset is not None:
        share = (xp.ones(len(data.offset), logs.dtype) if data.weight is None else data.weight) / totals.sum()
        intercept = intercept - data.fit_intercept * data.peers.sum(
            (data.offset.T * share[(None,) * intercept.ndim]).sum(-1)
        )
        rest = abs(data.offset + intercept[None]).reshape(len(data.offset), -1).max(axis=1)
        cost += 2 * totals.sum() * data.peers.sum(xp.sum(share * rest))
    return xp.concatenate([intercept[None], xp.zeros((data.X.shape[1], *intercept.shape), logs.dtype)]), 2 * cost
