"""Points on profile likelihoods, such as the ends of intervals, by Venzon and Moolgavkar's (1988) iteration."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver.likelihood.model import Model, solve
from jaxlogit.solver.likelihood.scoring import Base, backtracking

_MOST_STEPS = 500  # a guard against an endless loop
_NEAR = 1e-10  # for half the square of a step's length in standard errors


def profile(
    model: Model, optimum: Array, starts: Array, contrasts: Array, rise: Array, firth: bool
) -> tuple[Array, Array]:
    """For each contrast a, a point on its profile gives aᵀphi and its cost above the optimum's. NaN if not found.

    That point has the greatest aᵀphi whose cost is `rise` higher, or aᵀphi = 0 if `rise` is NaN. Each is sought from
    its own start, whose cost must be under that limit.
    """
    model, optimizer = model.with_products(), backtracking()
    least = model.cost(optimum, firth)

    def end(start: Array, contrast: Array) -> tuple[Array, Array]:
        def advance(carry: tuple[Array, Base, Array, Array]) -> tuple[Array, Base, Array, Array]:
            phi, base, last_tilt, count = carry
            value, grad, curvature = model.expand(phi, firth)
            downhill, outward = solve(curvature, jnp.stack([-grad, contrast], axis=1)).T
            # Where the gradient is a multiple of the contrast, and the quadratic model meets the target.
            tilt = jnp.sqrt(jnp.maximum(2 * (least + rise - value) - grad @ downhill, 0) / (contrast @ outward))
            tilt = jnp.where(jnp.isnan(rise), -contrast @ (phi + downhill) / (contrast @ outward), tilt)
            step = downhill + tilt * outward
            # Each step must lower the cost as its own tilt has it.
            base = base._replace(value=base.value + last_tilt * (contrast @ (phi - base.phi)))
            gain, size = step @ (tilt * contrast - grad) / 2, model.safe_share(phi, step)
            update, new = optimizer.update(step, base, phi, value=value, gain=gain, size=size)
            moved = jnp.all(new.phi == phi)
            new = new._replace(value=jnp.where(moved, value, carry[1].value))
            return phi + update, new, jnp.where(moved, tilt, last_tilt), count + 1

        first = start, optimizer.init(start), jnp.zeros_like(least), jnp.int32(0)
        _, last, tilt, _ = jax.lax.while_loop(lambda at: (at[1].gain > _NEAR) & (at[3] < _MOST_STEPS), advance, first)
        found = contrast @ (last.phi + last.step), last.value + tilt * (contrast @ last.step) - least
        return jax.tree.map(lambda part: jnp.where(last.gain <= 100 * _NEAR, part, jnp.nan), found)

    return jax.vmap(end)(starts, contrasts)
