"""A fit by the caller's own optimizer, which sees the cost and the parameters exactly as documented."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.fitting import default
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.evaluation import penalty_value
from jaxlogit.fitting.placement import Stock, is_small, require_writable_rows
from jaxlogit.fitting.proximal import centred_coef
from jaxlogit.fitting.result import Answer, trimmed
from jaxlogit.fitting.scaling import no_scaling
from jaxlogit.model import Params
from jaxlogit.optim import Penalty, within_orthant
from jaxlogit.optim.converge import Outcome, converge
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.optim.minibatch import by_epoch
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import Sample
from jaxlogit.status import Status

MAX_STEPS = 10_000
MAX_EPOCHS = 100


def fit_with_optimizer(
    data: Data,
    optimizer: optax.GradientTransformation,
    init: Params | None,
    tol: float | None,
    max_steps: int,
    history: bool,
    batch_size: int | None,
    seed: int,
) -> Answer:
    """Call it with 64-bit types enabled."""
    tol, scaling = data.tolerance if tol is None else tol, no_scaling(data)
    dtype = np.float32 if data.tolerance > 1e-8 and not is_small(data) else np.float64
    problem = Stock(data, scaling, pad=batch_size is None).problem(data, dtype)
    theta = np.zeros(data.theta_shape) if init is None else scaling.to_theta(init)
    start, kinks = Params(theta[1:], theta[0]), None
    if not data.penalty.is_smooth:
        _require_first_order(optimizer, start, batch_size)
        kinks = _kinks(data)
        start = start._replace(coef=np.clip(start.coef, kinks.lower, kinks.upper))
    length, batch_size = max_steps + 1 if history else 0, batch_size and min(batch_size, data.X.shape[0])
    require_writable_rows(data, batch_size or 0, "Lower batch_size.")
    outcome = _run(problem, start, kinks, tol, max_steps, seed, optimizer, length, batch_size)
    del problem
    end, value, steps, status, record = jax.device_get(outcome)
    if status == Status.INVALID_INPUT:
        data.X.require_finite()
        raise ValueError("The cost overflows at the start. Rescale X, sample_weight, offset or init.")
    coef, intercept = end.coef, data.fit_intercept * end.intercept
    if kinks is not None:
        coef = np.clip(coef, kinks.lower, kinks.upper)
    params = Params(coef, intercept)
    if coef.ndim == 2:
        params = Params(centred_coef(coef, data.penalty), intercept - intercept.mean())
    saved_by_centring = penalty_value(data, coef) - penalty_value(data, params.coef) if coef.ndim == 2 else 0
    answer = Answer(params, float(value - saved_by_centring), int(steps), Status(int(status)), trimmed(record, steps))
    return _confirmed(answer, data, tol) if answer.status is Status.CONVERGED else answer


def _kinks(data: Data) -> Penalty:
    """The L1 term and the bounds, in the shape of the weights."""
    alpha, l1_ratio, factors, lower, upper = data.penalty
    by_column = alpha * l1_ratio * factors, 0 * factors, lower, upper
    return Penalty(*(np.multiply.outer(array, np.ones(data.labels.score_shape)) for array in by_column))


def _require_first_order(optimizer: optax.GradientTransformation, params: Params, batch_size: int | None) -> None:
    remedy = "With L1 or bounds, use the default solver, or a first-order optimizer such as optax.sgd on all rows."
    if batch_size:
        raise ValueError(f"The noise of mini-batches keeps weights from settling at exactly 0 or at a bound. {remedy}")
    try:
        jax.eval_shape(lambda params: optimizer.update(params, optimizer.init(params), params), params)
    except TypeError as error:
        raise ValueError(
            f"This optimizer asks for more than gradients, and so needs a smooth cost. {remedy}"
        ) from error


def _confirmed(answer: Answer, data: Data, tol: float) -> Answer:
    """The loop's test is blind to separation and can miss a very flat direction, so the default solver checks it."""
    best = fit_any(data, answer.params, None, default.MAX_STEPS)
    status = best.status
    if status is Status.CONVERGED and answer.cost - best.cost > max(tol, data.tolerance) * best.cost:
        status = Status.STALLED
    return answer._replace(status=status, aliased=best.aliased, separating=best.separating)


@partial(jax.jit, static_argnames=("optimizer", "history_length", "batch_size"))
def _run(
    problem: Problem,
    params: Params,
    kinks: Penalty | None,
    tol: Array,
    max_steps: Array,
    seed: Array,
    optimizer: optax.GradientTransformation,
    history_length: int,
    batch_size: int | None,
) -> Outcome:
    def stack(params: Params) -> Array:
        return jnp.concatenate([params.intercept[None], params.coef])

    def cost(params: Params) -> Array:
        return problem.total_misfit(stack(params)) + problem.penalty(stack(params))

    def batch_cost(params: Params, index: Array, real: Array) -> Array:
        """An estimate of the whole cost, so that a learning rate means the same at any batch size."""
        misfit = problem.misfit(stack(params), problem.rows.take(Sample(index, real)))
        return (problem.capacity * misfit + jnp.sum(real, dtype=misfit.dtype) * problem.penalty(stack(params))) / len(
            index
        )

    if batch_size:
        optimizer = by_epoch(optimizer, batch_cost, problem.capacity, batch_size, seed)
    if kinks is None:
        return converge(Loop(cost, optimizer), params, tol, max_steps, history_length)

    def whole_cost(params: Params) -> Array:
        """Its gradient is that of the smooth part, to which `within_orthant` adds the rest."""
        return cost(params) + jax.lax.stop_gradient(kinks.value(params.coef))

    def residual(iterate: Iterate) -> Params:
        return iterate.grad._replace(coef=kinks.steepest(iterate.params.coef, iterate.grad.coef))

    def on_face(iterate: Iterate) -> tuple[Callable[[Params], Array], Params]:
        coef, grad = iterate.params.coef, residual(iterate)
        free = kinks.face(coef, grad.coef).free
        return lambda params: cost(params._replace(coef=jnp.where(free, params.coef, coef))), grad

    optimizer = within_orthant(optimizer, Params(kinks, Penalty()))
    loop = Loop(whole_cost, optimizer, lambda iterate: History(iterate.value, optax.tree.norm(residual(iterate))))
    return converge(loop, params, tol, max_steps, history_length, on_face)
