"""Ends of profile-likelihood intervals, by Venzon and Moolgavkar's (1988) iteration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.model import scores
from jaxlogit.solver.likelihood.model import Model, solve

_MOST_STEPS = 500
_NEAR = 1e-15  # the square of a step's length in standard errors


class _Search(NamedTuple):
    phi: Array  # the latest point that was accepted, the cost there, and the step from it
    value: Array
    step: Array
    tilt: Array
    length: Array
    size: Array  # of that step, to try next
    count: Array


def profile_ends(model: Model, optimum: Array, contrasts: Array, rise: Array, firth: bool) -> Array:
    """For each contrast a, the greatest aᵀphi whose cost is at most `rise` above the optimum's. NaN if not found."""
    target = model.cost(optimum, firth) + rise

    def end(contrast: Array) -> Array:
        def advance(last: _Search) -> _Search:
            phi = last.phi + last.size * last.step
            value, grad, curvature = model.expand(phi, firth)
            downhill, outward = solve(curvature, jnp.stack([-grad, contrast], axis=1)).T
            # Where the gradient is a multiple of the contrast, and the quadratic model meets the target.
            tilt = jnp.sqrt(jnp.maximum(2 * (target - value) - grad @ downhill, 0) / (contrast @ outward))
            step = downhill + tilt * outward
            length = step @ (tilt * contrast - grad)
            moves = jnp.where(model.weight > 0, jnp.abs(scores(model.params(step), model.terms).T), 0)
            new = _Search(
                phi, value, step, tilt, length, jnp.minimum((5 + last.count**2) / jnp.max(moves), 1), last.count
            )
            # Each step must lower the cost that its own tilt defines.
            gained = last.value - value + last.tilt * last.size * (contrast @ last.step)
            is_good = (gained >= 0.1 * last.size * last.length - 1e-12 * (1 + jnp.abs(value))) & jnp.isfinite(length)
            kept = jax.tree.map(lambda a, b: jnp.where(is_good, a, b), new, last._replace(size=last.size / 3))
            return kept._replace(count=last.count + 1)

        zero = jnp.zeros_like(target)
        first = _Search(optimum, zero + jnp.inf, jnp.zeros_like(optimum), zero, zero + 1, zero, jnp.int32(0))
        last = jax.lax.while_loop(lambda at: (at.length > _NEAR) & (at.count < _MOST_STEPS), advance, first)
        return jnp.where(last.length <= 1e3 * _NEAR, contrast @ (last.phi + last.step), jnp.nan)

    return jax.vmap(end)(contrasts)
