"""Which rows the curvature rests on: the ones to sample, and the ones whose change would make it wrong.

A probe is a random step with covariance H⁻¹. The mean square of what the probes do to a row's score estimates
xᵀH⁻¹x, the row's looseness; that times the row's curvature is its leverage, its share of H. Leverages add up to the
number of parameters, and rows that alone determine some direction have at least 1 between them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.model import scores
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.problem import Problem, Rows

_FADED = 0.25  # a row's curvature has fallen to this fraction
_UNSETTLED = 0.05  # the square of how far a row's score could still move


def white_noise(theta: Array) -> Array:
    """Random signs, the same on every call: eight arrays shaped like theta, or two where that is large."""
    count = 8 if theta.size < 2**16 else 2
    return jnp.asarray(np.random.default_rng(0).integers(2, size=(count, *theta.shape), dtype=np.int8) * 2 - 1, theta.dtype)


def make_probes(curvature: Curvature, theta: Array) -> Array:
    return jax.vmap(curvature.unwhiten)(white_noise(theta))


def importance(problem: Problem, theta: Array, probes: Array, per_class: bool) -> Array:
    """How much each row matters to the Hessian, or to each class's block of it: (1, n) or (K, n)."""
    dtype = problem.rows.X.scale.dtype

    def fill(table: Array, rows: Rows, start: Array) -> Array:
        p, curvatures = problem.moments(theta, rows)
        looseness = _looseness(problem, probes, rows, p, per_class)
        # The estimates are noisy, so no row is taken to be much less loose than the typical one in its block.
        typical = jnp.sum(jnp.minimum(curvatures * looseness, 0.1), axis=0) / (jnp.sum(curvatures, axis=0) + 1e-30)
        part = jnp.minimum(curvatures * (looseness + typical[None] / 2), 1)
        part = part.T if per_class else jnp.sum(part, axis=1)[None]
        corner = (jnp.int32(0), start)
        return jax.lax.dynamic_update_slice(table, part + jax.lax.dynamic_slice(table, corner, part.shape), corner)

    return problem.fold(fill, jnp.zeros((theta.shape[1] if per_class else 1, problem.capacity), dtype))


class Doubt(NamedTuple):
    """The total leverage of the rows that make a small Newton decrement no proof of a small distance."""

    faded: Array  # their curvature has fallen since it was measured
    unsettled: Array  # the optimum could be so far off, in their scores, that it would fall


def audit(problem: Problem, measured_at: Array, theta: Array, probes: Array, distance: Array, per_class: bool) -> Doubt:
    """If the other rows determine every direction, a finite optimum exists and the decrement is the distance to it."""

    def part(rows: Rows) -> Doubt:
        (p, then), (_, now) = problem.moments(measured_at, rows), problem.moments(theta, rows)
        looseness = _looseness(problem, probes, rows, p, per_class)
        leverage = jnp.where(then > 0, then * looseness, 0)
        unsettled = looseness * (2 * distance).astype(then.dtype) > _UNSETTLED
        return Doubt(jnp.sum(jnp.where(now < _FADED * then, leverage, 0)), jnp.sum(jnp.where(unsettled, leverage, 0)))

    return problem.total(part, Doubt(distance, distance))


def _looseness(problem: Problem, probes: Array, rows: Rows, p: Array, per_class: bool) -> Array:
    stacked = jnp.moveaxis(probes, 0, 1).reshape(probes.shape[1], -1).astype(p.dtype)
    moves = scores(problem.params(stacked), rows.X).astype(p.dtype).reshape(len(p), len(probes), -1)
    if p.shape[1] > 1 and not per_class:
        moves = moves - jnp.sum(p[:, None] * moves, axis=2, keepdims=True)  # only scores relative to the others count
    return jnp.minimum(jnp.mean(moves**2, axis=1), 1e30)
