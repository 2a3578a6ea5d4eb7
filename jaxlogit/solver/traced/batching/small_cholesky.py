"""Cholesky factors of many small matrices. A call to LAPACK for each takes longer than its arithmetic."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.linalg import Triangle, cholesky
from jaxlogit.solver.traced.lanes import Lanes, with_batch_rule

_MOST_WIDTH = 20  # past this, LAPACK's work outweighs the price of calling it for each lane


def small_cholesky(matrix: Array) -> Triangle:
    return (with_batch_rule(cholesky, _across_lanes) if len(matrix) <= _MOST_WIDTH else cholesky)(matrix)


def _across_lanes(lanes: Lanes) -> Triangle:
    """Column by column, with the lanes along the last axis, where they fill the vector registers."""
    position = jnp.arange(lanes.tree.shape[-1], dtype=jnp.int32)[:, None]

    def eliminate(at: Array, rest: Array) -> Array:
        column = jnp.where(position >= at, rest[at] * jax.lax.rsqrt(rest[at, at])[None], 0)
        return jnp.where(position[:, None] == at, column[None], rest - column[:, None] * column[None])

    return Triangle(jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(position)), eliminate, lanes.tree.T).T.mT)
