"""A fit by the caller's own optimizer, which sees the cost and the parameters exactly as documented."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.fitting import default
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import is_small, place
from jaxlogit.fitting.result import Answer, trimmed
from jaxlogit.fitting.scaling import no_scaling
from jaxlogit.model import Params
from jaxlogit.optim.converge import Outcome, converge
from jaxlogit.optim.loop import Loop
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
    problem = place(data, scaling, dtype, pad=batch_size is None)
    theta = np.zeros(data.theta_shape) if init is None else scaling.to_theta(init)
    length, batch_size = max_steps + 1 if history else 0, batch_size and min(batch_size, data.X.shape[0])
    outcome = _run(problem, Params(theta[1:], theta[0]), tol, max_steps, seed, optimizer, length, batch_size)
    del problem
    end, value, steps, status, record = jax.device_get(outcome)
    if status == Status.INVALID_INPUT:
        data.X.require_finite()
        raise ValueError("The cost overflows at the start. Rescale X, sample_weight, offset or init.")
    params = scaling.to_params(scaling.to_theta(Params(end.coef, data.fit_intercept * end.intercept)))
    saved_by_centring = data.ridge @ (end.coef**2 - params.coef**2).reshape(len(data.ridge), -1).sum(axis=1) / 2
    answer = Answer(params, float(value - saved_by_centring), int(steps), Status(int(status)), trimmed(record, steps))
    return _confirmed(answer, data, tol) if answer.status is Status.CONVERGED else answer


def _confirmed(answer: Answer, data: Data, tol: float) -> Answer:
    """The loop's test is blind to separation and can miss a very flat direction, so the default solver checks it."""
    best = default.fit_default(data, answer.params, None, default.MAX_STEPS, history=False)
    status = best.status
    if status is Status.CONVERGED and answer.cost - best.cost > max(tol, data.tolerance) * best.cost:
        status = Status.STALLED
    return answer._replace(status=status, aliased=best.aliased, separating=best.separating)


@partial(jax.jit, static_argnames=("optimizer", "history_length", "batch_size"))
def _run(
    problem: Problem,
    params: Params,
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
    return converge(Loop(cost, optimizer), params, tol, max_steps, history_length)
