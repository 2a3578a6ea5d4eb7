"""Driving the proximal solver from the host: the size of its working set, its method and its precision."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.diagnostics.aliasing import is_nearly_collinear
from jaxlogit.execution.compiling import compiled
from jaxlogit.execution.progress import announce
from jaxlogit.execution.turns import TURN
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.optim import Penalty
from jaxlogit.optim.loop import History
from jaxlogit.preparation.null_model import null_model
from jaxlogit.preparation.placement import DesignCache, block_rows, float32_suffices
from jaxlogit.solver.passes import to_host
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal import plan
from jaxlogit.solver.proximal.follow import Halt, PathSettings, Points, Position, Tolerances, blank_state, follow
from jaxlogit.solver.proximal.working_set import entry_alphas, flat_misfit_and_gradient
from jaxlogit.solver.stopping import Goal
from jaxlogit.status import Status

_LEAST_TURN = 40  # steps: a working set is chosen afresh after each turn
_MOST_POINTS = 32  # in one turn
_NEWTON_STEPS_IN_FLOAT32 = 80  # more mean that rounding is in the way


class Optima(NamedTuple):
    """Successive points of a path, in the solver's units."""

    terms: np.ndarray | None  # (points, size), or None for all in order
    values: np.ndarray
    cost: np.ndarray
    steps: np.ndarray
    status: list[Status]


class ProximalDriver:
    """Keeps its place between calls. Make it and call it with 64-bit types enabled.

    With a `head` it fits only that many rows, from the first, and compiles nothing new for them.
    """

    def __init__(
        self,
        data: Data,
        cache: DesignCache,
        init: Params | None,
        tol: float | None,
        max_steps: int,
        polish: bool,
        head: int | None = None,
        dtype: type | None = None,
    ) -> None:
        self.data, self.cache, self.max_steps, self.head = data, cache, max_steps, head
        self.tol = data.tolerance if tol is None else tol
        self.polish = polish and self.tol <= data.tolerance
        is_coarse = not dtype and float32_suffices(data, tol, polish) and not is_nearly_collinear(data, cache.scaling)
        self.dtype = dtype or (np.float32 if is_coarse else np.float64)
        self.problem, self.unit = self._pose(), _padded(cache.scaling.unit_penalty(data), cache.shape.size)
        self.wanted, self.insist, self.steps_before = 0, False, 0
        self.plan: plan.Plan | None = None
        self.state: Any = None
        self.position: Position
        null, ceiling = null_model(data)
        self._move_to(null if init is None else cache.scaling.to_theta(init))
        if init is not None and not self.position.misfit <= ceiling / cache.scaling.unit:
            self._move_to(null)
        if not np.isfinite(self.position.grad).all() and self.dtype is np.float32:
            self._widen()
        if not (np.isfinite(self.position.grad).all() and np.isfinite(self.position.misfit)):
            data.refuse_overflow()

    def record_history(self) -> None:
        self.position = self.position._replace(history=History(*np.full((2, self.max_steps + 2), np.nan)))

    def advance(self, alphas: np.ndarray) -> Optima:
        """Work for one turn, and return the optima for as many of the descending alphas as that took: perhaps none."""
        if self.plan is None:
            self.plan = self.choose_plan(alphas[0], len(alphas))
            self.state, self.steps_before = None, int(self.position.steps)
        method, settings = self.plan.method, self._settings(alphas, self.plan)
        start, run = blank_state, follow
        if not self.plan.in_python:
            start, run = (compiled(function, self.data, "method") for function in (start, run))
        if method.size is None and self.state is None:
            self.state = start(self.problem, self.position.theta, settings, method)
        position = self.position._replace(history=jax.tree.map(np.copy, self.position.history))
        path = run(self.problem, position, self.state, settings, method)
        before, halt = int(self.position.steps), int(path.halt)
        self.position, self.state = to_host(path.position), path.state
        optima = _converged(path.points)
        cost = optima.cost[-1] if optima.status else float(np.asarray(path.points.cost)[0])
        announce(int(optima.steps.sum()) + int(path.position.steps) - before, self.cache.scaling.unit * cost)
        if optima.status:
            self.steps_before = 0
        if halt == Halt.CROWDED:
            self.wanted, self.plan = method.size or 0, None
        elif halt != Halt.PAUSED and not self._try_harder():
            optima = self._give_up(optima, alphas[len(optima.status)], halt)
        return optima

    def latest(self, alpha: float, status: Status) -> Optima:
        """Give the present iterate as one point."""
        theta, misfit, _, steps, _ = self.position
        cost = misfit + self.unit.times(alpha).value(theta.ravel())
        return Optima(None, theta.reshape(1, -1), np.array([cost]), np.array([steps]), [status])

    def _pose(self) -> Problem:
        problem = self.cache.problem(self.data, self.dtype)
        return problem if self.head is None else replace(problem, n_rows=np.int32(self.head))

    def _move_to(self, theta: np.ndarray, steps: Any = 0, history: History | None = None) -> None:
        theta = self.cache.pad(theta)
        theta = np.clip(theta, self.unit.lower.reshape(theta.shape), self.unit.upper.reshape(theta.shape))
        misfit, grad = flat_misfit_and_gradient(self.problem, theta)
        self.position = Position(theta, misfit, grad, np.int32(steps), history)

    def choose_plan(self, alpha: float, n_alphas: int) -> plan.Plan:
        active = np.asarray(self.position.theta).ravel() != 0
        n_active, shape = int(active.sum()), self.cache.shape
        entering = int(np.sum(~active & (entry_alphas(self.unit, self.position.grad) > alpha)))
        # Correlated terms crowd each other out, and the lasso keeps fewer terms than there are rows.
        most = self.data.n_counted_rows // 2 if self.data.penalty.l1_ratio == 1 else shape.size
        self.wanted = max(self.wanted, n_active + 1, min(n_active + entering // 2, most))
        if self.data.penalty.l1_ratio == 0 or alpha == 0:
            self.wanted = shape.size
        chosen = plan.plan(shape, self.wanted, lambda part: block_rows(part, self.data), self.insist)
        return chosen._replace(in_python=self.problem.tile is not None and plan.suits_python(chosen, shape, n_alphas))

    def _settings(self, alphas: np.ndarray, current: plan.Plan) -> PathSettings:
        padded = np.zeros(max(min(_MOST_POINTS, 2**20 // (current.method.size or len(self.unit.l1))), 1))
        count = min(len(alphas), len(padded))
        padded[:count] = alphas[:count]
        in_float32 = current.method.newton and self.dtype is np.float32
        patience = _NEWTON_STEPS_IN_FLOAT32 + current.method.price if in_float32 else current.patience
        least_turn = 1 if current.method.size is None else 4 if current.method.newton else _LEAST_TURN
        goal = Goal.of(self.tol, self.data.tolerance, np.float64, self.polish, 0, self.data.can_separate, np.float64)
        return PathSettings(
            self.unit,
            padded,
            np.int32(count),
            Tolerances.of(goal, current.method),
            max_steps=np.int32(min(self.max_steps, self.steps_before + (patience or self.max_steps))),
            allowance=np.int32(max(1e9 * TURN / current.step_time, least_turn)),
            has_backup=np.bool_(current.patience),
        )

    def _try_harder(self) -> bool:
        assert self.plan is not None
        if self.position.steps >= self.max_steps:
            return False
        if self.plan.patience:
            self.insist = True
        elif self.dtype is np.float32:
            self._widen()
        elif self.polish:
            self.polish = False
        else:
            return False
        self.plan = None
        return True

    def _widen(self) -> None:
        self.dtype = np.float64
        self.problem = self._pose()
        self._move_to(np.asarray(self.position.theta), self.position.steps, self.position.history)

    def _give_up(self, optima: Optima, alpha: float, halt: int) -> Optima:
        """Add the last iterate as one more point."""
        last = self.latest(alpha, Status.STALLED if halt == Halt.STUCK else Status.MAX_STEPS)
        values = optima.values
        if optima.terms is not None:
            values = np.zeros((len(optima.status), last.values.size))
            np.put_along_axis(values, optima.terms, optima.values, axis=1)
        self.position, self.plan = self.position._replace(steps=np.int32(0)), None
        costs, counts = np.append(optima.cost, last.cost), np.append(optima.steps, last.steps)
        return Optima(None, np.vstack([values, last.values]), costs, counts, optima.status + last.status)


def _padded(penalty: Penalty, size: int) -> Penalty:
    """The terms of padding are bounded at 0."""
    return Penalty(*(np.concatenate([side, np.zeros(size - len(side))]) for side in penalty))


def _converged(points: Points) -> Optima:
    count = int(points.count)
    terms, values, cost, steps = jax.tree.map(lambda rows: np.asarray(rows)[:count], points[1:])
    return Optima(terms, values, cost, steps, [Status.CONVERGED] * count)
