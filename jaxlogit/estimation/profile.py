"""Points on profile likelihoods, such as the ends of intervals, by Venzon and Moolgavkar's (1988) iteration."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.estimation.model import Model, solve
from jaxlogit.estimation.scoring import Base, backtracking

AT_ZERO = math.nan  # in the place of a rise
_MOST_STEPS = 500  # a guard against an endless loop
_NEAR = 1e-10  # for half the square of a step's length in standard errors


class Points(NamedTuple):
    """Each contrast a has a point on its profile. Both numbers are NaN if it was not found."""

    value: Buffer  # aᵀphi
    rise: Buffer  # the cost, above the optimum's


class _State(NamedTuple):
    phi: Array
    base: Base
    multiplier: Array  # Lagrange's, at the base
    steps: Array


def profile(model: Model, optimum: Array, starts: Array, contrasts: Array, rise: Array, firth: bool) -> Points:
    """For each contrast a it finds the greatest aᵀphi at that `rise` in the cost; or for `AT_ZERO`, aᵀphi = 0.

    Each is sought from its own start, whose cost must be under that limit. One compiled program serves both jobs.
    """
    model, optimizer = model.with_products(), backtracking()
    least = model.cost(optimum, firth)

    def point(start: Array, contrast: Array) -> Points:
        def advance(state: _State) -> _State:
            phi, base = state.phi, state.base
            value, grad, curvature = model.expand(phi, firth)
            downhill, outward = solve(curvature, jnp.stack([-grad, contrast], axis=1)).T
            # The step goes to where the gradient is a multiple of the contrast, and the quadratic model meets the aim.
            to_limit = jnp.sqrt(jnp.maximum(2 * (least + rise - value) - grad @ downhill, 0) / (contrast @ outward))
            multiplier = jnp.where(jnp.isnan(rise), -contrast @ (phi + downhill) / (contrast @ outward), to_limit)
            step = downhill + multiplier * outward
            # Each step must lower the Lagrangian of its own multiplier.
            shifted = base._replace(value=base.value + state.multiplier * (contrast @ (phi - base.phi)))
            gain, size = step @ (multiplier * contrast - grad) / 2, model.safe_share(phi, step)
            update, new = optimizer.update(step, shifted, phi, value=value, gain=gain, size=size, curvature=curvature)
            moved = jnp.all(new.phi == phi)
            new = new._replace(value=jnp.where(moved, value, base.value))
            return _State(phi + update, new, jnp.where(moved, multiplier, state.multiplier), state.steps + 1)

        def is_going(state: _State) -> Array:
            return (state.base.gain > _NEAR) & (state.steps < _MOST_STEPS)

        first = _State(start, optimizer.init(start), jnp.zeros_like(least), jnp.int32(0))
        _, last, multiplier, _ = jax.lax.while_loop(is_going, advance, first)
        found = Points(contrast @ (last.phi + last.step), last.value + multiplier * (contrast @ last.step) - least)
        return jax.tree.map(lambda part: jnp.where(last.gain <= 100 * _NEAR, part, jnp.nan), found)

    return jax.vmap(point)(starts, contrasts)
