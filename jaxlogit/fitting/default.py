"""The default fit: the quickest route first, and a more careful one only if its answer is in doubt."""

from typing import NamedTuple

import jax
import numpy as np

from jaxlogit.fitting.aliasing import find_aliasing, orthogonal_basis
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import is_small, padded_shape, place
from jaxlogit.fitting.result import Answer
from jaxlogit.fitting.scaling import Scaling, robust_scaling
from jaxlogit.fitting.separation import overlooked_separation, runaway_columns
from jaxlogit.model import Params
from jaxlogit.optim.loop import History
from jaxlogit.solver import plan
from jaxlogit.solver.pilot import pilot
from jaxlogit.solver.plan import Form, Stage
from jaxlogit.solver.solve import PERFECT_FIT, Goal, Solution, solve
from jaxlogit.status import Status

MAX_STEPS = 5000
_HIDDEN = 0.75  # damping makes up this much of some direction's curvature, which is more than the stopping test allows


class _Route(NamedTuple):
    stages: list[Stage]
    dtype: type
    basis: np.ndarray | None = None


def fit_default(data: Data, init: Params | None, tol: float | None, max_steps: int, history: bool) -> Answer:
    """Call it with 64-bit types enabled."""
    shape, scaling = padded_shape(data), robust_scaling(data)
    journey = _Journey(data, tol, max_steps, history)
    stages = plan.stages(shape)
    route = _Route(stages, np.float32 if _float32_suffices(data, stages, tol) else np.float64)
    theta = _null_model(data) if init is None else scaling.to_theta(init)
    solution = journey.travel(route, scaling, theta, plan.pilot_rows(shape) if init is None else None)
    if init is not None and solution.status in (Status.STALLED, Status.INVALID_INPUT):
        solution = journey.travel(route, scaling, _null_model(data))

    aliased = np.zeros(0, np.intp)
    perfect = solution.status == Status.SEPARATED and solution.value <= PERFECT_FIT
    blind = route.stages[-1].method.form in (Form.ROW_SPACE, Form.DIAGONAL) and data.can_separate
    if _in_doubt(solution) or perfect or blind:
        data.X.require_finite()
        aliasing = find_aliasing(data, scaling)
        aliased = aliasing.aliased - 1
        if len(aliased) and not (perfect and len(aliasing.kept) == data.X.shape[0]):
            # With more columns than rows a perfect fit is better spread over all of them than over the first few.
            scaling.scale[aliased] = 0
            solution = journey.travel(route, scaling, aliasing.fold(solution.theta))

    if _in_doubt(solution):
        method = plan.most_exact(shape)
        needs_basis = solution.hidden > _HIDDEN and method.form in (Form.JOINT, Form.PER_CLASS)
        route = _Route([Stage(method)], np.float64, orthogonal_basis(data, scaling) if needs_basis else None)
        theta = _null_model(data) if solution.status == Status.INVALID_INPUT else solution.theta
        solution = journey.travel(route, scaling, theta)

    status, params = Status(int(solution.status)), scaling.to_params(solution.theta)
    if status is Status.INVALID_INPUT:
        raise ValueError("The cost overflows float64. Rescale X, sample_weight or offset, whichever is extreme.")
    separating = runaway_columns(solution) if status is Status.SEPARATED else None
    if status is Status.CONVERGED and data.can_separate:
        if route.basis is not None and solution.hidden > _HIDDEN:
            separating = runaway_columns(solution)  # the columns are orthogonal, so it is the curvature that vanished
        elif journey.form is not Form.JOINT:
            separating = overlooked_separation(data, scaling, params, 100 * scaling.unit * solution.distance)
    if separating is not None:
        status, separating = Status.SEPARATED, separating[(data.ridge[separating] == 0) & ~np.isin(separating, aliased)]
    cost = scaling.unit * float(solution.value)
    return Answer(params, cost, journey.steps, status, journey.history(), aliased, separating)


def _in_doubt(solution: Solution) -> bool:
    if solution.status in (Status.STALLED, Status.INVALID_INPUT):
        return True
    return solution.status != Status.MAX_STEPS and solution.value > PERFECT_FIT and bool(solution.hidden > _HIDDEN)


def _float32_suffices(data: Data, stages: list[Stage], tol: float | None) -> bool:
    """Rounding X and the products moves the optimum a little, and the cost there only by the square of that."""
    wide_on_device = data.X.accelerated is not None and not np.can_cast(data.X.dtype, np.float32)
    needs_float64 = any(stage.method.form is Form.ROW_SPACE for stage in stages)
    return not (is_small(data) or wide_on_device or needs_float64 or (tol is not None and tol < 1e-9))


def _null_model(data: Data) -> np.ndarray:
    """No weights, and the intercept that gives each class its share."""
    theta, totals = np.zeros(data.theta_shape), data.labels.totals
    if data.fit_intercept:
        logs = np.log(np.where(totals > 0, totals, totals[totals > 0].min() * 1e-3))
        theta[0] = logs[1] - logs[0] if theta.ndim == 1 else logs - logs.mean()
        theta[0] -= 0 if data.offset is None else np.average(data.offset, axis=0, weights=data.weight)
    return theta


class _Journey:
    """Runs solvers one after another on a single step budget, and keeps their history."""

    def __init__(self, data: Data, tol: float | None, max_steps: int, history: bool) -> None:
        self.data, self.tol, self.max_steps = data, data.tolerance if tol is None else tol, max_steps
        self.steps, self.form = 0, Form.JOINT
        self.records: list[History] | None = [] if history else None

    def travel(self, route: _Route, scaling: Scaling, theta: np.ndarray, pilot_rows: int | None = None) -> Solution:
        problem, probes = place(self.data, scaling, route.dtype), None
        if pilot_rows and self.max_steps:
            theta, probes = pilot(problem, theta, self.data.labels.totals.astype(np.float64), pilot_rows)
        for method, most_steps in route.stages:
            goal = self._goal(route, min(self.max_steps - self.steps, most_steps or self.max_steps))
            length = 0 if self.records is None else self.max_steps + 1
            solution = jax.device_get(solve(problem, theta, goal, method, probes, route.basis, length))
            self._record(solution, scaling.unit)
            theta, probes, self.form = solution.theta, None, method.form
            # A diagonal is blind to most kinds of separation, so it has the last word only where nothing else fits.
            unproven = method.form is Form.DIAGONAL and self.data.can_separate and solution.value > PERFECT_FIT
            if self.steps >= self.max_steps or not (unproven or solution.status in (Status.MAX_STEPS, Status.STALLED)):
                break
        return solution

    def history(self) -> History | None:
        return None if self.records is None else History(*map(np.concatenate, zip(*self.records, strict=True)))

    def _goal(self, route: _Route, max_steps: int) -> Goal:
        to_rounding = is_small(self.data) and self.tol <= self.data.tolerance
        limit = 1e-11 if route.dtype is np.float64 else self.data.tolerance / 4
        tolerances = map(np.float64, (1e-21 if to_rounding else self.tol / 2, self.tol, limit))
        return Goal(*tolerances, np.int32(max_steps), np.bool_(self.data.can_separate))

    def _record(self, solution: Solution, unit: float) -> None:
        if self.records is not None and solution.history is not None:
            new = slice(1 if self.records else 0, int(solution.steps) + 1)
            self.records.append(History(*(unit * series[new] for series in solution.history)))
        self.steps += int(solution.steps)
