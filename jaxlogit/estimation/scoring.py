"""Fisher scoring, with or without Firth's penalty: to the optimum, or to a point on a profile likelihood."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.estimation.model import Model
from jaxlogit.linalg import cholesky
from jaxlogit.optim.backtracking import BacktrackingState, NewtonRun, NewtonStep, newton_steps
from jaxlogit.optim.loop import Job
from jaxlogit.tracing import select

_MOST_ROUNDING = 1e-3  # in the cost; past it a point has too little curvature to be an optimum
_AIM = 1e-17  # for a step's gain, which is half the square of its length in standard errors
_PROFILE_AIM = 1e-10  # the same, for a point on a profile
_MOST_PROFILE_STEPS = 500  # a guard against an endless loop
AT_ZERO = math.nan  # in the place of a rise

# From phi and the cost's expansion there, to a step and the pull that the gradient should equal after it: Lagrange's
# multiplier times the gradient of a constraint.
_Propose = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def _steps(model: Model, start: Array, propose: _Propose, aim: float, max_steps: Array | int, firth: bool) -> Job:
    """Take scoring steps until one would gain less than `aim`. Each must lower the Lagrangian of its own pull."""

    def evaluate(phi: Array, base: BacktrackingState) -> NewtonStep:
        value, grad, curvature = model.expand(phi, firth)
        step, pull = propose(phi, value, grad, curvature)
        # A log-determinant loses as many digits as the least pivot does.
        lost = jnp.max(jnp.diagonal(curvature) / cholesky(curvature).pivots ** 2, initial=1)
        rounding = 1e-12 * (1 + jnp.abs(value)) + jnp.fmin(1e-14 * lost, _MOST_ROUNDING)
        gain, allowance = step @ (pull - grad) / 2, base.kept @ (phi - base.params)
        return NewtonStep(step, gain, value, rounding, pull, model.safe_share(phi, step), allowance)

    def is_done(best: BacktrackingState, before: BacktrackingState) -> Array:
        return (best.gain <= aim) | ((best.gain >= before.gain) & (best.gain <= 1e3 * _AIM))

    return newton_steps(evaluate, start, is_done, max_steps, jnp.zeros_like(start))


def score(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> NewtonRun:
    """Minimise the cost from `start`, along the columns of `free` if it is given."""
    return scoring_job(model, start, free, max_steps, firth).run()


def scoring_job(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> Job:
    def propose(phi: Array, _: Array, grad: Array, curvature: Array) -> tuple[Array, Array]:
        if free is None:
            return cholesky(curvature).divide(-grad), jnp.zeros_like(phi)
        return free @ cholesky(free.T @ curvature @ free).divide(-grad @ free), jnp.zeros_like(phi)

    return _steps(model, start, propose, _AIM, max_steps, firth)


def profile(
    model: Model, optimum: Array, starts: Array, contrasts: Array, rise: Array, firth: bool
) -> tuple[Array, Array]:
    """For each contrast a, find the greatest aᵀphi at that `rise` in the cost; or for `AT_ZERO`, aᵀphi = 0.

    This is Venzon and Moolgavkar's (1988) iteration. Each point is sought from its own start, whose cost must be under
    that limit. It gives aᵀphi and the rise at each, or NaN for one that was not found.
    """
    model = model.with_products()
    least = model.cost(optimum, firth)

    def point(start: Array, contrast: Array) -> tuple[Array, Array]:
        def propose(phi: Array, value: Array, grad: Array, curvature: Array) -> tuple[Array, Array]:
            downhill, outward = cholesky(curvature).divide(jnp.stack([-grad, contrast], axis=1)).T
            # The step goes to where the gradient is a multiple of the contrast, and the quadratic model meets the aim.
            to_limit = jnp.sqrt(jnp.maximum(2 * (least + rise - value) - grad @ downhill, 0) / (contrast @ outward))
            multiplier = jnp.where(jnp.isnan(rise), -contrast @ (phi + downhill) / (contrast @ outward), to_limit)
            return downhill + multiplier * outward, multiplier * contrast

        last = _steps(model, start, propose, _PROFILE_AIM, _MOST_PROFILE_STEPS, firth).run().best
        found = contrast @ (last.params + last.step), last.value + last.kept @ last.step - least
        return select(last.gain <= 100 * _PROFILE_AIM, found, (jnp.nan, jnp.nan))

    return jax.vmap(point)(starts, contrasts)
