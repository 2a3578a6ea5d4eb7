"""Fisher scoring, with or without Firth's penalty: to the optimum, or to a point on a profile likelihood."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.estimation.model import Model
from jaxlogit.linalg import cholesky
from jaxlogit.optim.loop import Job
from jaxlogit.tracing import select

_ARMIJO = 0.2  # far above the usual, as beside an outlier Firth's cost has twice the curvature that the step assumes
_MOST_ROUNDING = 1e-3  # in the cost; past it a point has too little curvature to be an optimum
_AIM = 1e-17  # for a step's gain, which is half the square of its length in standard errors
_PROFILE_AIM = 1e-10  # the same, for a point on a profile
_MOST_PROFILE_STEPS = 500  # a guard against an endless loop
AT_ZERO = math.nan  # in the place of a rise


class Scored(NamedTuple):
    phi: Buffer
    cost: Buffer
    gain: Buffer  # of a further step
    steps: Buffer


class Accepted(NamedTuple):
    """The latest point that lowered the cost, and the full step from it."""

    phi: Array
    value: Array
    step: Array
    gain: Array
    size: Array


def backtracking() -> optax.GradientTransformationExtraArgs:
    """Take the given step, or if the last one did not pay, go back and take a third of that.

    Unlike a line search it evaluates nothing itself, so one pass gives the cost, its gradient and the next step.
    """

    def init(phi: Array) -> Accepted:
        unknown = jnp.array(jnp.inf, phi.dtype)
        return Accepted(phi, unknown, jnp.zeros_like(phi), unknown, jnp.zeros_like(unknown))

    def update(
        step: Array, base: Accepted, phi: Array, *, value: Array, gain: Array, size: Array, curvature: Array
    ) -> tuple[Array, Accepted]:
        # A log-determinant loses as many digits as the least pivot does.
        lost = jnp.max(jnp.diagonal(curvature) / cholesky(curvature).pivots ** 2, initial=1)
        fall, rounding = base.value - value, 1e-12 * (1 + jnp.abs(value)) + jnp.fmin(1e-14 * lost, _MOST_ROUNDING)
        enough = jnp.where(base.size > 0, 2 * _ARMIJO * base.size * base.gain, 0)
        # Where rounding hides the change in the cost, the gain must fall, or an overshoot could swing on for ever.
        is_closer = (fall >= enough - rounding) & (gain <= (1 - base.size / 10) * base.gain)
        paid = ((fall >= enough + rounding) | is_closer) & jnp.isfinite(gain)
        base = optax.tree.where(paid, Accepted(phi, value, step, gain, size), base._replace(size=base.size / 3))
        return base.phi + base.size * base.step - phi, base

    return optax.GradientTransformationExtraArgs(init, update)


class _State(NamedTuple):
    phi: Array
    base: Accepted
    pull: Array  # of the constraint at the base: Lagrange's multiplier times the constraint's gradient
    turn: Array
    going: Array


# From phi and the cost's expansion there, to a step and the pull that the gradient should equal after it.
_Propose = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def _steps(model: Model, start: Array, propose: _Propose, aim: float, max_steps: Array | int, firth: bool) -> Job:
    """Take scoring steps until one would gain less than `aim`. Each must lower the Lagrangian of its own pull."""
    optimizer = backtracking()

    def take_step(last: _State) -> _State:
        phi, old = last.phi, last.base
        value, grad, curvature = model.expand(phi, firth)
        step, pull = propose(phi, value, grad, curvature)
        gain, size = step @ (pull - grad) / 2, model.safe_share(phi, step)
        shifted = old._replace(value=old.value + last.pull @ (phi - old.phi))
        update, base = optimizer.update(step, shifted, phi, value=value, gain=gain, size=size, curvature=curvature)
        value, pull = select(jnp.all(base.phi == phi), (base.value, pull), (old.value, last.pull))
        levelled = (base.gain >= old.gain) & (base.gain <= 1e3 * _AIM)
        going = (base.gain > aim) & ~levelled & (base.size > 1e-12) & (last.turn < max_steps)
        return _State(phi + update, base._replace(value=value), pull, last.turn + 1, going)

    def begin() -> _State:
        return _State(start, optimizer.init(start), jnp.zeros_like(start), jnp.int32(0), jnp.bool_(True))

    def advance(first: _State, pause_at: Array | None) -> _State:
        return jax.lax.while_loop(lambda at: at.going & (pause_at is None or at.turn <= pause_at), take_step, first)

    return Job(begin, advance, lambda last: last)


def score(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> Scored:
    """Minimise the cost from `start`, along the columns of `free` if it is given."""
    return scoring_job(model, start, free, max_steps, firth).run()


def scoring_job(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> Job:
    def propose(phi: Array, _: Array, grad: Array, curvature: Array) -> tuple[Array, Array]:
        if free is None:
            return cholesky(curvature).divide(-grad), jnp.zeros_like(phi)
        return free @ cholesky(free.T @ curvature @ free).divide(-grad @ free), jnp.zeros_like(phi)

    def result(last: _State) -> Scored:
        return Scored(last.base.phi, last.base.value, last.base.gain, last.turn - 1)

    return _steps(model, start, propose, _AIM, max_steps, firth)._replace(result=result)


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

        _, last, pull, *_ = _steps(model, start, propose, _PROFILE_AIM, _MOST_PROFILE_STEPS, firth).run()
        found = contrast @ (last.phi + last.step), last.value + pull @ last.step - least
        return select(last.gain <= 100 * _PROFILE_AIM, found, (jnp.nan, jnp.nan))

    return jax.vmap(point)(starts, contrasts)
