"""A smooth fit in a plain call: the attempts that the driver may make, and its solution in the caller's units."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.diagnostics.aliasing import Aliasing, find_aliasing
from jaxlogit.diagnostics.separation import runaway_columns
from jaxlogit.execution.jobs import compiled
from jaxlogit.execution.progress import announce
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.optim.loop import trimmed
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import null_model
from jaxlogit.preparation.placement import DesignCache, float32_suffices, is_small, planned_shape
from jaxlogit.preparation.scaling import converged_or_rounded
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import HIDDEN, Goal
from jaxlogit.solver.driver import Attempt, Driver
from jaxlogit.solver.orthogonal import orthogonal_basis
from jaxlogit.solver.plan import Form, Shape, Stage
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.solution import Solution
from jaxlogit.status import Status

MAX_STEPS = 5000
_CHEAP = 3  # passes for a Hessian


def fit_default(
    data: Data,
    cache: DesignCache,
    init: Params | None,
    tol: float | None,
    max_steps: int,
    history: bool,
    spent: int = 0,
) -> Answer:
    """Fit a smooth cost. Call it with 64-bit types enabled.

    `spent` is how many steps an easier fit took, as along a path. Methods with a smaller budget than that are skipped.
    """
    shape, in_float32, unit = planned_shape(data), float32_suffices(data, tol), cache.scaling.unit
    planned = tuple(stage for stage in plan.stages(shape) if (stage.most_steps or np.inf) > spent)
    if is_small(data) and plan.is_short(shape):
        planned = (Stage(plan.NEWTON),)
    source = HostSource(data, cache, in_float32, data.tolerance if tol is None else tol, max_steps, *null_model(data))
    driver = Driver(
        source,
        _attempts(shape, planned, in_float32),
        cache.pad(source.null),
        lambda steps, _, cost: announce(int(steps), unit * cost),
        in_float32,
        names_aliased=True,
    )
    start = driver.null if init is None else cache.pad(cache.scaling.to_theta(init))
    blank = Solution.unstarted(start, history and max_steps + 1)
    if init is None and max_steps:
        return source.answer(driver.after_pilot(shape, data.labels.totals.astype(np.float64), blank))
    return source.answer(driver.solve(blank))


def _attempts(shape: Shape, planned: tuple[Stage, ...], in_float32: bool) -> list[Attempt]:
    """List the driver's attempts: the planned methods, and then the fallbacks.

    Those leave out aliased columns; then go on in float64; and last use a basis that makes the columns orthogonal.
    """
    exact = plan.most_exact(shape)
    is_last = not exact.is_full  # as no basis can follow
    # Beside an outlier, L-BFGS learns nothing that holds.
    last = plan.NEWTON if exact.form is Form.JOINT and exact.sample is None and exact.price <= _CHEAP else exact
    return [
        Attempt(planned, is_fallback=False, is_last=is_last),
        Attempt(planned, drops_aliased=True, is_last=is_last),
        *[Attempt((Stage(exact),), in_float64=True, is_last=is_last)] * in_float32,
        Attempt((Stage(last),), in_float64=True, is_orthogonal=exact.is_full, is_last=True),
    ]


@dataclass
class HostSource:
    """A HostSource gives the driver rows that the host can examine. It finds aliased columns in the caller's own X."""

    data: Data
    cache: DesignCache
    in_float32: bool  # whether the products are in float32, unless an attempt asks for more
    tol: float
    max_steps: int
    null: Buffer  # theta with no weights,
    ceiling: float  # and a bound on its cost
    aliasing: Aliasing | None = None  # once it has been looked for

    @property
    def n_rows(self) -> int:
        return self.data.n_counted_rows

    def dtype(self, attempt: Attempt) -> type:
        return np.float32 if self.in_float32 and not attempt.in_float64 else np.float64

    def problem(self, attempt: Attempt, form: Form | None) -> Problem:
        # The row space magnifies rounding in the gradient.
        return self.cache.problem(self.data, np.float64 if form in (Form.ROW_SPACE, None) else self.dtype(attempt))

    def goal(self, attempt: Attempt) -> Goal:
        data, dtype, highest = self.data, self.dtype(attempt), np.float64(self.ceiling / self.cache.scaling.unit)
        polish = is_small(data) and self.tol <= data.tolerance
        goal = Goal.of(self.tol, data.tolerance, dtype, polish, self.max_steps, data.can_separate, np.float64)
        return goal._replace(ceiling=highest, stop_if_hidden=np.bool_(dtype is np.float32))

    def prepare(self, attempt: Attempt, so_far: Solution) -> tuple[Solution, Buffer | None]:
        if attempt.drops_aliased:
            self.aliasing = self.find_aliasing(so_far)
            # With more columns than rows, a fit is better spread over all of them than over the first few.
            if self.aliasing is not None and not self._spans_the_rows:
                aliased = np.isin(np.arange(len(so_far.theta)), self.aliasing.aliased)
                so_far = so_far._replace(theta=self.aliasing.fold(so_far.theta), aliased=aliased)
        return so_far, self.find_basis(so_far) if attempt.is_orthogonal else None

    def find_aliasing(self, so_far: Solution) -> Aliasing | None:
        if so_far.status == Status.INVALID_INPUT:
            self.data.X.require_finite()
        return find_aliasing(self.data, self.cache.scaling)

    def find_basis(self, so_far: Solution) -> Buffer | None:
        data = self.data
        if so_far.hidden <= HIDDEN or self._spans_the_rows or not data.X.can_write(*data.X.shape):
            return None
        problem = self.cache.problem(data, np.float64).without(so_far.aliased)
        return np.asarray(compiled(orthogonal_basis, data)(problem, so_far.value))

    @property
    def _spans_the_rows(self) -> bool:
        return self.aliasing is not None and len(self.aliasing.kept) == self.n_rows

    def answer(self, solution: Solution) -> Answer:
        """Put a solution into the caller's units, and name the columns that separate the classes."""
        data, terms = self.data, self.data.theta_shape[0]  # the rest are padding
        if solution.status == Status.INVALID_INPUT:
            data.refuse_overflow()
        scaling = self.cache.scaling.without(solution.aliased[1:terms])
        solution = solution._replace(theta=solution.theta[:terms], probes=solution.probes[:, :terms])
        status, params = Status(int(solution.status)), scaling.to_params(solution.theta)
        if (separating := self._separating_columns(solution)) is not None:
            free = data.penalty.is_unpenalised[separating] | (not data.can_separate)
            status, separating = Status.SEPARATED, separating[free]
        if status is Status.CONVERGED:
            status = converged_or_rounded(params, scaling, data.tolerance)
        history = jax.tree.map(lambda series: scaling.unit * series, trimmed(solution.history, solution.steps))
        cost, aliased = scaling.unit * float(solution.value), self.aliasing and self.aliasing.aliased - 1
        return Answer(params, cost, int(solution.steps), status, history, aliased, separating)

    def _separating_columns(self, solution: Solution) -> np.ndarray | None:
        """Return the columns that separate the classes, or None if the classes are not separated."""
        data = self.data
        if solution.status != Status.CONVERGED:
            # A perfect fit that does not converge has a penalty too weak for float64 to feel, in these columns' units.
            is_separated = solution.status == Status.SEPARATED or solution.is_perfect
            return runaway_columns(solution, self.aliasing) if is_separated else None
        if data.can_separate and self._spans_the_rows:
            has_empty_share = not data.labels.shares(data.weights() > 0).all()
            if data.peers.max(has_empty_share):
                return np.flatnonzero(data.penalty.is_unpenalised)  # each row's scores are free, and some share is 0
        return None
