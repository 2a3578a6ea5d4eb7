"""The default fit: the quickest strategy first, and a more careful one only if its answer is in doubt."""

import numpy as np

from jaxlogit.fitting.aliasing import Aliasing, find_aliasing
from jaxlogit.fitting.answers import Answer
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import DesignCache, float32_suffices, is_small, planned_shape
from jaxlogit.fitting.scaling import Scaling, converged_or_rounded
from jaxlogit.fitting.separation import runaway_columns
from jaxlogit.fitting.strategy import SmoothDriver, Strategy
from jaxlogit.model import Params
from jaxlogit.solver import plan
from jaxlogit.solver.orthogonal import orthogonal_basis
from jaxlogit.solver.plan import Form, Stage
from jaxlogit.solver.separation import overlooked_separation
from jaxlogit.solver.solve import Solution
from jaxlogit.solver.stopping import HIDDEN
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
    """For a smooth cost. Call it with 64-bit types enabled.

    Methods that an easier fit has outlasted, by the steps that it `spent`, are left out.
    """
    scaling = cache.scaling
    driver = SmoothDriver(data, cache, data.tolerance if tol is None else tol, max_steps, history)
    stages = [stage for stage in plan.stages(planned_shape(data)) if (stage.most_steps or np.inf) > spent]
    if is_small(data) and plan.is_short(planned_shape(data)):
        stages = [Stage(plan.NEWTON)]
    strategy = Strategy(stages, np.float32 if float32_suffices(data, tol) else np.float64)
    solution = driver.run(strategy, scaling, None if init is None else scaling.to_theta(init))
    if solution.status == Status.INVALID_INPUT:
        data.X.require_finite()
    solution, scaling, aliasing = _without_aliasing(driver, solution, scaling)
    solution = _with_more_care(driver, solution, scaling)
    if solution.status == Status.INVALID_INPUT:
        data.refuse_overflow()

    status, params = Status(int(solution.status)), scaling.to_params(solution.theta)
    if (separating := _separating_columns(driver, solution, scaling, aliasing)) is not None:
        free = data.penalty.is_unpenalised[separating] | (not data.can_separate)
        status, separating = Status.SEPARATED, separating[free]
    if status is Status.CONVERGED:
        status = converged_or_rounded(params, scaling, data.tolerance)
    cost = scaling.unit * float(solution.value)
    aliased = None if aliasing is None else aliasing.aliased - 1
    return Answer(params, cost, driver.steps, status, driver.history(), aliased, separating)


def _without_aliasing(
    driver: SmoothDriver, solution: Solution, scaling: Scaling
) -> tuple[Solution, Scaling, Aliasing | None]:
    """If the fit gives cause, find the aliased columns and finish without them."""
    data = driver.data
    would_show = not solution.is_perfect and driver.form in (Form.JOINT, Form.PER_CLASS)
    if not driver.in_doubt(solution) and (would_show or not data.can_separate):
        return solution, scaling, None
    aliasing = find_aliasing(data, scaling)
    if aliasing is None:
        return solution, scaling, None
    if len(aliasing.kept) == data.n_counted_rows:
        # With more columns than rows, a fit is better spread over all of them than over the first few.
        if driver.in_doubt(solution):
            strategy = Strategy(driver.strategy.stages[-1:], np.float64, last_resort=True)
            solution = driver.run(strategy, scaling, solution.theta)
    elif len(aliasing.aliased):
        scaling = scaling.without(aliasing.aliased - 1)
        solution = driver.run(driver.strategy, scaling, aliasing.fold(solution.theta))
    return solution, scaling, aliasing


def _with_more_care(driver: SmoothDriver, solution: Solution, scaling: Scaling) -> Solution:
    """While the answer is in doubt, go on in float64, and then in a basis that makes the columns orthogonal."""
    data = driver.data
    if not driver.in_doubt(solution) or driver.strategy.last_resort:
        return solution
    method = plan.most_exact(planned_shape(data))
    if driver.strategy.dtype is np.float32:
        solution = driver.run(Strategy([Stage(method)], np.float64), scaling, solution.theta)
    if not driver.in_doubt(solution):
        return solution
    basis = None
    if method.form is Form.JOINT and method.sample is None and method.price <= _CHEAP:
        method = method._replace(price=0)  # Newton's method, as beside an outlier L-BFGS learns nothing that holds
    if method.form in (Form.JOINT, Form.PER_CLASS) and solution.hidden > HIDDEN and data.X.can_write(*data.X.shape):
        problem = driver.cache.problem(data, np.float64, scaling)
        basis = np.asarray(compiled(orthogonal_basis, data)(problem, solution.value))
    return driver.run(Strategy([Stage(method)], np.float64, basis, last_resort=True), scaling, solution.theta)


def _separating_columns(
    driver: SmoothDriver, solution: Solution, scaling: Scaling, aliasing: Aliasing | None
) -> np.ndarray | None:
    """None if the classes are not separated."""
    data = driver.data
    # A perfect fit that does not converge has a penalty too weak for float64 to feel, in these columns' units.
    if solution.status == Status.SEPARATED or (solution.status != Status.CONVERGED and solution.is_perfect):
        return runaway_columns(solution, aliasing)
    if solution.status != Status.CONVERGED or not data.can_separate:
        return None
    spans_the_rows = aliasing is not None and len(aliasing.kept) == data.n_counted_rows
    if spans_the_rows and data.peers.max(not data.labels.shares(data.weights() > 0).all()):
        return np.flatnonzero(data.penalty.is_unpenalised)  # each row's scores are free, and some share is 0
    if driver.strategy.basis is not None and solution.hidden > HIDDEN:
        return runaway_columns(solution, aliasing)  # the columns are orthogonal, so it is the curvature that vanished
    if driver.form is Form.JOINT:
        return None
    problem = driver.cache.problem(data, driver.cache.dtype or np.float64, scaling)
    involved = np.asarray(
        compiled(overlooked_separation, data)(problem, driver.cache.pad(solution.theta), solution.distance)
    )
    return np.flatnonzero(involved) if involved.any() else None
