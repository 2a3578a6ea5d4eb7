"""Fisher scoring, for the likelihood alone or with Firth's penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.estimation.model import Model, solve
from jaxlogit.optim.loop import Job

_ARMIJO = 0.2  # far above the usual, as beside an outlier Firth's cost has twice the curvature that the step assumes
_MOST_ROUNDING = 1e-3  # in the cost; past it a point has too little curvature to be an optimum
_AIM = 1e-17  # for a step's gain, which is half the square of its length in standard errors


class Scored(NamedTuple):
    phi: Buffer
    value: Buffer
    gain: Buffer  # of a further step
    steps: Buffer


class Base(NamedTuple):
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

    def init(phi: Array) -> Base:
        unknown = jnp.array(jnp.inf, phi.dtype)
        return Base(phi, unknown, jnp.zeros_like(phi), unknown, jnp.zeros_like(unknown))

    def update(
        step: Array, base: Base, phi: Array, *, value: Array, gain: Array, size: Array, curvature: Array
    ) -> tuple[Array, Base]:
        # A log-determinant loses as many digits as the least pivot does.
        lost = jnp.max(jnp.diagonal(curvature) / jnp.diagonal(jnp.linalg.cholesky(curvature)) ** 2, initial=1)
        fall, rounding = base.value - value, 1e-12 * (1 + jnp.abs(value)) + jnp.fmin(1e-14 * lost, _MOST_ROUNDING)
        enough = jnp.where(base.size > 0, 2 * _ARMIJO * base.size * base.gain, 0)
        # Where rounding hides the change in the cost, the gain must fall, or an overshoot could swing on for ever.
        is_closer = (fall >= enough - rounding) & (gain <= (1 - base.size / 10) * base.gain)
        paid = ((fall >= enough + rounding) | is_closer) & jnp.isfinite(gain)
        base = optax.tree.where(paid, Base(phi, value, step, gain, size), base._replace(size=base.size / 3))
        return base.phi + base.size * base.step - phi, base

    return optax.GradientTransformationExtraArgs(init, update)


class _Round(NamedTuple):
    phi: Array
    base: Base
    turn: Array
    going: Array


def score(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> Scored:
    """From `start`, along the columns of `free` if it is given."""
    return scoring_job(model, start, free, max_steps, firth).run()


def scoring_job(model: Model, start: Array, free: Array | None, max_steps: Array, firth: bool) -> Job:
    optimizer = backtracking()

    def take_step(last: _Round) -> _Round:
        value, grad, curvature = model.expand(last.phi, firth)
        step = solve(curvature, -grad) if free is None else free @ solve(free.T @ curvature @ free, -grad @ free)
        gain, size = -grad @ step / 2, model.safe_share(last.phi, step)
        update, base = optimizer.update(
            step, last.base, last.phi, value=value, gain=gain, size=size, curvature=curvature
        )
        levelled = (base.gain >= last.base.gain) & (base.gain <= 1e3 * _AIM)
        going = (base.gain > _AIM) & ~levelled & (base.size > 1e-12) & (last.turn < max_steps)
        return _Round(optax.apply_updates(last.phi, update), base, last.turn + 1, going)

    def begin() -> _Round:
        return _Round(start, optimizer.init(start), jnp.int32(0), jnp.bool_(True))

    def advance(first: _Round, pause_at: Array | None) -> _Round:
        return jax.lax.while_loop(lambda at: at.going & (pause_at is None or at.turn <= pause_at), take_step, first)

    def result(last: _Round) -> Scored:
        phi, value, _, gain, _ = last.base
        return Scored(phi, value, gain, last.turn - 1)

    return Job(begin, advance, result)
