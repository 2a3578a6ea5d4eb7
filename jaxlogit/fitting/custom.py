"""A fit by the caller's own optimizer, which sees the cost and the parameters exactly as documented."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.closures import Program, program_key
from jaxlogit.execution.jobs import Turns, in_turns
from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.inputs.arrays import as_key
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.optim import Penalty, within_orthant
from jaxlogit.optim.converge import Tracking, converge
from jaxlogit.optim.loop import Job, trimmed
from jaxlogit.optim.minibatch import by_epoch
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import penalty_value
from jaxlogit.preparation.placement import DesignCache, is_small, padded_shape, require_writable_rows
from jaxlogit.preparation.scaling import Scaling, no_scaling
from jaxlogit.solver.problem import Problem, Sample
from jaxlogit.status import Status
from jaxlogit.tracing import in_float64, namespace, select

MAX_STEPS = 10_000
MAX_EPOCHS = 100


class RunOptions(NamedTuple):
    """A RunOptions holds the caller's choices of how a fit is to be solved."""

    optimizer: Any  # None for the default solver
    tol: float | None
    max_steps: int
    tracking: Tracking = Tracking()
    batch_size: int | None = None
    seed: Any = 0


def fit_with_optimizer(data: Data, init: Params | None, run: RunOptions) -> Answer:
    """Fit with the caller's Optax optimizer. Call it with 64-bit types enabled."""
    require_suitable(data, run)
    tol, scaling = data.tolerance if run.tol is None else run.tol, no_scaling(data)
    dtype = np.float32 if data.tolerance > 1e-8 and not is_small(data) else np.float64
    problem = DesignCache(data, scaling, pad_rows=run.batch_size is None, pad_columns=False).problem(data, dtype)
    theta = np.zeros(data.theta_shape) if init is None else scaling.to_theta(init)
    nonsmooth = None if data.penalty.is_smooth else nonsmooth_penalty(data)
    inputs = problem, scaling, Params(theta[1:], theta[0]), nonsmooth, tol or None, run.max_steps
    tracking = keyed(run.tracking, run.optimizer, inputs[2])
    static = {"optimizer": run.optimizer, "tracking": tracking, "batch_size": run.batch_size}
    outcome = _descend_in_turns(data, Turns(_step_time(data, run.batch_size)), *inputs, run.seed, **static)
    del problem, inputs
    end, value, steps, status, history, recorded = jax.device_get(outcome)
    if status == Status.INVALID_INPUT:
        data.X.require_finite()
        raise ValueError("The cost overflows at the start. Rescale X, sample_weight, offset or init.")
    coef, intercept = end.coef, data.fit_intercept * end.intercept
    params = Params(coef, intercept)
    if coef.ndim == 2:
        params = Params(data.penalty.centred(coef), intercept - intercept.mean())
    saved_by_centring = penalty_value(data, coef) - penalty_value(data, params.coef) if coef.ndim == 2 else 0
    answer = Answer(params, float(value - saved_by_centring), int(steps), Status(int(status)), trimmed(history, steps))
    answer = answer._replace(recorded=trimmed(recorded, steps))
    return _confirmed(answer, data, tol) if answer.status is Status.CONVERGED else answer


def keyed(tracking: Tracking, optimizer: optax.GradientTransformation, params: Any) -> Tracking:
    """Make `record` share compiled code only while it reads the same values."""
    if tracking.record is None:
        return tracking
    key = program_key(tracking.record, params, jax.eval_shape(optimizer.init, params))
    return tracking._replace(record=Program(tracking.record, key))


def _step_time(data: Data, batch_size: int | None) -> float:
    """Estimate the nanoseconds for one step, cautiously, as an optimizer may search along each."""
    shape = padded_shape(data)
    return 5 * shape.pass_time + 2e4 * (shape.rows / batch_size if batch_size else 1)


def nonsmooth_penalty(data: Data) -> Penalty:
    """Return the L1 term and the bounds, in the shape of the weights."""
    (alpha, l1_ratio, _, lower, upper, *_), factors = data.penalty, data.penalty.l1_factors
    xp, shape = namespace(factors), (len(factors), *data.labels.score_shape)
    by_column = alpha * l1_ratio * factors, 0 * factors, lower, upper
    return Penalty(*(xp.broadcast_to(array, shape[::-1]).T for array in by_column))


def require_suitable(data: Data, run: RunOptions) -> None:
    data.refuse_recoding("optimizer=")
    require_writable_rows(data, min(run.batch_size or 0, data.X.shape[0]), "Lower batch_size.")
    if run.batch_size:
        data.require_one_device("batch_size")
    if data.penalty.is_smooth:
        return
    if data.penalty.groups is not None:
        raise ValueError("penalty_groups needs the default solver. Leave out optimizer.")
    optimizer, theta = run.optimizer, np.zeros(data.theta_shape)
    remedy = "With L1 or bounds, use the default solver, or a first-order optimizer such as optax.sgd on all rows."
    if run.batch_size:
        raise ValueError(f"The noise of mini-batches keeps weights from settling at exactly 0 or at a bound. {remedy}")
    require_first_order(optimizer, Params(theta[1:], theta[0]), remedy)


def require_first_order(optimizer: optax.GradientTransformation, params: Any, remedy: str) -> None:
    try:
        jax.eval_shape(lambda params: optimizer.update(params, optimizer.init(params), params), params)
    except TypeError as error:
        raise ValueError(
            f"This optimizer asks for more than gradients, and so needs a smooth cost. {remedy}"
        ) from error


def _confirmed(answer: Answer, data: Data, tol: float) -> Answer:
    """Check a converged answer with the default solver.

    The loop's test is blind to separation and can miss a very flat direction.
    """
    with in_float64():
        best = fit_any(data, answer.params, None, default.MAX_STEPS)
    status = Status(int(confirmed_status(answer.cost, best.cost, np.int32(best.status), tol, data)))
    return answer._replace(status=status, aliased=best.aliased, separating=best.separating)


def confirmed_status(cost: Any, least_cost: Any, status: Any, tol: Any, data: Data) -> Any:
    """Turn the status and cost of the default solver's fit into the status of an optimizer's, which has that cost."""
    is_short = cost - least_cost > namespace(tol).maximum(tol, data.tolerance) * least_cost
    return select((status == Status.CONVERGED) & is_short, np.int32(Status.STALLED), status)


def descend(
    problem: Problem,
    scaling: Scaling,
    params: Params,
    nonsmooth_penalty: Penalty | None,
    tol: Array | None,
    max_steps: Array,
    seed: Any,
    optimizer: optax.GradientTransformation,
    tracking: Tracking,
    batch_size: int | None,
) -> Job:
    """Build the job that runs `optimizer` on the cost in the caller's units, whatever those of the problem."""

    def cost(params: Params) -> Array:
        theta = scaling.to_theta(params)
        return scaling.unit * (problem.total_misfit(theta) + problem.penalty(theta))

    def batch_cost(params: Params, index: Array, real: Array) -> Array:
        """Estimate the whole cost from one batch, so that a learning rate means the same at any batch size."""
        theta = scaling.to_theta(params)
        misfit = problem.capacity * problem.misfit(theta, problem.rows.take(Sample(index, real)))
        return scaling.unit * (misfit + jnp.sum(real, dtype=misfit.dtype) * problem.penalty(theta)) / len(index)

    if batch_size:
        size, tracking = min(batch_size, problem.capacity), tracking.unwrapped()
        optimizer = by_epoch(optimizer, batch_cost, problem.capacity, size, as_key(seed))
    if nonsmooth_penalty is not None:
        optimizer, tracking = within_orthant(optimizer, Params(nonsmooth_penalty, Penalty())), tracking.unwrapped()
    return converge(cost, optimizer, params, tol, max_steps, tracking)


_descend_in_turns = in_turns(descend)
