"""The default fit: the quickest route first, and a more careful one only if its answer is in doubt."""

import numpy as np

from jaxlogit.fitting.aliasing import find_aliasing, orthogonal_basis
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.evaluation import exact_cost
from jaxlogit.fitting.journey import Journey, Route
from jaxlogit.fitting.placement import is_small, padded_shape
from jaxlogit.fitting.result import Answer
from jaxlogit.fitting.scaling import robust_scaling
from jaxlogit.fitting.separation import overlooked_separation, runaway_columns
from jaxlogit.model import Params
from jaxlogit.solver import plan
from jaxlogit.solver.plan import Form, Stage
from jaxlogit.solver.solve import HIDDEN, PERFECT_FIT
from jaxlogit.status import Status

MAX_STEPS = 5000


def fit_default(data: Data, init: Params | None, tol: float | None, max_steps: int, history: bool) -> Answer:
    """Call it with 64-bit types enabled."""
    shape, scaling = padded_shape(data), robust_scaling(data)
    journey = Journey(data, data.tolerance if tol is None else tol, max_steps, history)
    route = Route(plan.stages(shape), np.float32 if _float32_suffices(data, tol) else np.float64)
    solution = journey.travel(route, scaling, None if init is None else scaling.to_theta(init))

    if solution.status == Status.INVALID_INPUT:
        data.X.require_finite()

    aliased = np.zeros(0, np.intp)
    perfect = solution.status == Status.SEPARATED and solution.value <= PERFECT_FIT
    unseen = journey.form not in (Form.JOINT, Form.PER_CLASS) and data.can_separate
    if perfect or unseen or journey.in_doubt(solution):
        aliasing = find_aliasing(data, scaling)
        aliased = aliasing.aliased - 1
        if len(aliasing.kept) == data.n_counted_rows:
            # With more columns than rows, a fit is better spread over all of them than over the first few.
            route = Route(route.stages[-1:], np.float64, last_resort=True)
            solution = journey.travel(route, scaling, solution.theta) if journey.in_doubt(solution) else solution
        elif len(aliased):
            scaling.scale[aliased] = 0
            solution = journey.travel(route, scaling, aliasing.fold(solution.theta))

    method = plan.most_exact(shape)
    if journey.in_doubt(solution) and route.dtype is np.float32:
        route = Route([Stage(method)], np.float64)
        solution = journey.travel(route, scaling, solution.theta)
    if journey.in_doubt(solution) and not route.last_resort:
        basis = None
        if method.form in (Form.JOINT, Form.PER_CLASS) and solution.hidden > HIDDEN:
            basis = orthogonal_basis(data, scaling, np.clip(solution.value / data.n_counted_rows, 1e-30, 0.25))
        route = Route([Stage(method)], np.float64, basis, last_resort=True)
        solution = journey.travel(route, scaling, solution.theta)

    status, params = Status(int(solution.status)), scaling.to_params(solution.theta)
    if status is Status.INVALID_INPUT:
        raise ValueError("The cost overflows float64. Rescale X, sample_weight or offset, whichever is extreme.")
    if status in (Status.STALLED, Status.MAX_STEPS) and solution.value <= PERFECT_FIT:
        status = Status.SEPARATED  # beside these columns' units the penalty is too weak for float64 to feel
    separating = runaway_columns(solution) if status is Status.SEPARATED else None
    if status is Status.CONVERGED and data.can_separate:
        if route.basis is not None and solution.hidden > HIDDEN:
            separating = runaway_columns(solution)  # the columns are orthogonal, so it is the curvature that vanished
        elif journey.form is not Form.JOINT:
            separating = overlooked_separation(data, scaling, params, 100 * scaling.unit * solution.distance)
    if separating is not None:
        status, separating = Status.SEPARATED, separating[~np.isin(separating, aliased)]
        separating = separating[data.ridge[separating] == 0] if data.can_separate else separating
    is_coarse = route.dtype is np.float32 and data.tolerance < 1e-6
    cost = exact_cost(data, params) if is_coarse else scaling.unit * float(solution.value)
    return Answer(params, cost, journey.steps, status, journey.history(), aliased, separating)


def _float32_suffices(data: Data, tol: float | None) -> bool:
    """Rounding X and the products moves the optimum a little, and the cost there only by the square of that."""
    wide_on_device = data.X.accelerated is not None and not np.can_cast(data.X.dtype, np.float32)
    return not (is_small(data) or wide_on_device or (tol is not None and tol < 1e-9))
