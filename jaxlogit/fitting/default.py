"""The default smooth fit: the quickest methods first, and more careful ones only if their answer is in doubt."""

from dataclasses import dataclass, replace

import jax
import numpy as np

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
from jaxlogit.preparation.scaling import Scaling, converged_or_rounded
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import HIDDEN, Goal, Solution
from jaxlogit.solver.orthogonal import orthogonal_basis
from jaxlogit.solver.plan import Form, Stage
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.strategy import Strategy
from jaxlogit.status import Status

MAX_STEPS = 5000
_MOST_NARROW_WEIGHT = 1e3  # larger weights on standardised columns cancel each other, and float32 blurs what is left
_CHEAP = 3  # passes for a Hessian


@dataclass(frozen=True)
class _Attempt:
    """This is a precision and a choice of columns to run the solver with."""

    data: Data
    cache: DesignCache
    scaling: Scaling
    dtype: type  # of the products
    tol: float
    max_steps: int

    def problem(self, form: Form | None) -> Problem:
        # The row space magnifies rounding in the gradient.
        return self.cache.problem(self.data, np.float64 if form in (Form.ROW_SPACE, None) else self.dtype, self.scaling)

    def strategy(self) -> Strategy:
        data, unit, (null, ceiling) = self.data, self.scaling.unit, null_model(self.data)
        polish = is_small(data) and self.tol <= data.tolerance
        goal = Goal.of(self.tol, data.tolerance, self.dtype, polish, self.max_steps, data.can_separate, np.float64)
        goal = goal._replace(ceiling=np.float64(ceiling / unit), stop_if_hidden=np.bool_(self.dtype is np.float32))
        return Strategy(
            self.problem, goal, self.cache.pad(null), lambda steps, _, cost: announce(int(steps), unit * cost)
        )

    def in_doubt(self, solution: Solution) -> bool:
        """Tell whether a more careful attempt could end differently."""
        if solution.status == Status.MAX_STEPS:
            return solution.steps < self.max_steps
        if solution.status == Status.SEPARATED and solution.is_perfect:
            return False
        if self.dtype is np.float32 and np.abs(solution.theta).max() > _MOST_NARROW_WEIGHT:
            return True
        return solution.status in (Status.STALLED, Status.INVALID_INPUT) or solution.hidden > HIDDEN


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
    shape, dtype = planned_shape(data), np.float32 if float32_suffices(data, tol) else np.float64
    attempt = _Attempt(data, cache, cache.scaling, dtype, data.tolerance if tol is None else tol, max_steps)
    stages = [stage for stage in plan.stages(shape) if (stage.most_steps or np.inf) > spent]
    if is_small(data) and plan.is_short(shape):
        stages = [Stage(plan.NEWTON)]
    strategy, probes = attempt.strategy(), None
    start = strategy.null if init is None else cache.pad(cache.scaling.to_theta(init))
    solution = Solution.unstarted(start, history and max_steps + 1)
    if init is None and max_steps:
        solution, probes = strategy.start(shape, data.labels.totals.astype(np.float64), solution)
    solution = strategy.run(stages, solution, not plan.most_exact(shape).is_full, probes)
    if solution.status == Status.INVALID_INPUT:
        data.X.require_finite()
    solution, attempt, aliasing = _without_aliasing(attempt, stages, solution)
    if not _spans_the_rows(aliasing, data):
        solution = _with_fallbacks(attempt, solution)
    if solution.status == Status.INVALID_INPUT:
        data.refuse_overflow()
    return to_answer(data, attempt.scaling, solution, aliasing)


def _without_aliasing(
    attempt: _Attempt, stages: list[Stage], solution: Solution
) -> tuple[Solution, _Attempt, Aliasing | None]:
    """If the fit gives cause, find the aliased columns and finish without them."""
    data = attempt.data
    would_show = solution.sees_aliasing and not solution.is_perfect
    if not attempt.in_doubt(solution) and (would_show or not data.can_separate):
        return solution, attempt, None
    aliasing = find_aliasing(data, attempt.scaling)
    if _spans_the_rows(aliasing, data):
        # With more columns than rows, a fit is better spread over all of them than over the first few.
        if attempt.in_doubt(solution):
            solution = replace(attempt, dtype=np.float64).strategy().run(stages[-1:], solution, is_last=True)
    elif aliasing is not None and len(aliasing.aliased):
        attempt = replace(attempt, scaling=attempt.scaling.without(aliasing.aliased - 1))
        folded = solution._replace(theta=aliasing.fold(solution.theta))
        solution = attempt.strategy().run(stages, folded, not plan.most_exact(planned_shape(data)).is_full)
    return solution, attempt, aliasing


def _spans_the_rows(aliasing: Aliasing | None, data: Data) -> bool:
    return aliasing is not None and len(aliasing.kept) == data.n_counted_rows


def _with_fallbacks(attempt: _Attempt, solution: Solution) -> Solution:
    """While the answer is in doubt, go on in float64, and then in a basis that makes the columns orthogonal."""
    if not attempt.in_doubt(solution):
        return solution
    data, precise = attempt.data, replace(attempt, dtype=np.float64)
    method, basis = plan.most_exact(planned_shape(data)), None
    if attempt.dtype is np.float32:
        solution = precise.strategy().run([Stage(method)], solution, is_last=not method.is_full)
    if not attempt.in_doubt(solution):
        return solution
    if method.form is Form.JOINT and method.sample is None and method.price <= _CHEAP:
        method = plan.NEWTON  # as beside an outlier L-BFGS learns nothing that holds
    if method.is_full and solution.hidden > HIDDEN and data.X.can_write(*data.X.shape):
        basis = np.asarray(compiled(orthogonal_basis, data)(precise.problem(method.form), solution.value))
    return precise.strategy().run([Stage(method)], solution, is_last=True, basis=basis)


def to_answer(data: Data, scaling: Scaling, solution: Solution, aliasing: Aliasing | None) -> Answer:
    """Put a solution into the caller's units, and name the columns that separate the classes."""
    terms = data.theta_shape[0]  # the rest are padding
    solution = solution._replace(theta=solution.theta[:terms], probes=solution.probes[:, :terms])
    status, params = Status(int(solution.status)), scaling.to_params(solution.theta)
    if (separating := _separating_columns(data, solution, aliasing)) is not None:
        free = data.penalty.is_unpenalised[separating] | (not data.can_separate)
        status, separating = Status.SEPARATED, separating[free]
    if status is Status.CONVERGED:
        status = converged_or_rounded(params, scaling, data.tolerance)
    history = jax.tree.map(lambda series: scaling.unit * series, trimmed(solution.history, solution.steps))
    aliased = None if aliasing is None else aliasing.aliased - 1
    return Answer(
        params, scaling.unit * float(solution.value), int(solution.steps), status, history, aliased, separating
    )


def _separating_columns(data: Data, solution: Solution, aliasing: Aliasing | None) -> np.ndarray | None:
    """Give None if the classes are not separated."""
    is_converged = solution.status == Status.CONVERGED
    # A perfect fit that does not converge has a penalty too weak for float64 to feel, in these columns' units.
    if not is_converged:
        return (
            runaway_columns(solution, aliasing) if solution.status == Status.SEPARATED or solution.is_perfect else None
        )
    if data.can_separate and _spans_the_rows(aliasing, data):
        has_empty_share = not data.labels.shares(data.weights() > 0).all()
        if data.peers.max(has_empty_share):
            return np.flatnonzero(data.penalty.is_unpenalised)  # each row's scores are free, and some share is 0
    return None
