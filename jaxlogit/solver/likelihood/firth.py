"""Minimising Firth's penalised cost."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.optim import with_line_search
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver.likelihood.model import Model, solve
from jaxlogit.status import Status, first_that_holds

_AIM = 1e-22  # for a step's gain, which is half the square of its length in standard errors


class _Watch(NamedTuple):
    going: Array
    gain: Array


def minimize_firth(model: Model, start: Array, free: Array, tol: Array, max_steps: Array) -> tuple[Array, ...]:
    """Along the columns of `free`. Gives phi, its cost, the number of steps and the status."""

    def direction(grad: Array, phi: Array) -> Array:
        curvature = matmul(free.T, matmul(model.expand(phi, firth=True)[2], free))
        return matmul(free, solve(curvature, matmul(grad, free)))

    # The state keeps what the latest full step was to gain.
    def update(grad: Array, _: Array, phi: Array) -> tuple[Array, Array]:
        uphill = direction(grad, phi)
        return uphill, jnp.sum(grad * uphill) / 2

    def observe(last: _Watch, iterate: Iterate) -> _Watch:
        gain = jnp.where(iterate.step > 0, iterate.state.inner, jnp.inf)
        levelled = (gain >= last.gain) & (gain <= 1e-6 * tol)
        stuck = (iterate.state.step_size == 0) & (iterate.step > 0)
        return _Watch((gain > _AIM) & ~levelled & ~stuck & (iterate.step < max_steps), gain)

    optimizer = with_line_search(optax.GradientTransformation(lambda phi: jnp.zeros((), phi.dtype), update))
    loop = Loop(partial(model.cost, firth=True), optimizer)
    end, watch = loop.run(loop.before_start(start), _Watch(jnp.bool_(True), jnp.array(jnp.inf, start.dtype)), observe)
    status = first_that_holds(
        (watch.gain <= tol / 100, Status.CONVERGED),
        (end.step >= max_steps, Status.MAX_STEPS),
        (jnp.bool_(True), Status.STALLED),
    )
    return end.params, end.value, end.step, status
