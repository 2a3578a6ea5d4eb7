"""Cholesky factors of many small matrices. A call to LAPACK for each takes longer than its arithmetic."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.linalg import Triangle
from jaxlogit.solver.traced.lanes import Lanes, with_batch_rule

_MOST_WIDTH = 20  # past this, LAPACK's work outweighs the price of calling it for each lane


def small_cholesky(matrix: Array) -> Triangle:
    lapack = partial(jax.lax.linalg.cholesky, symmetrize_input=False)
    return Triangle((with_batch_rule(lapack, _across_lanes) if len(matrix) <= _MOST_WIDTH else lapack)(matrix).mT)


def _across_lanes(lanes: Lanes) -> Array:
    """Column by column, with the lanes along the last axis, where they fill the vector registers."""
    position = jnp.arange(lanes.tree.shape[-1], dtype=jnp.int32)[:, None]

    def eliminate(at: Array, rest: Array) -> Array:
        column = jnp.where(position >= at, rest[at] * jax.lax.rsqrt(rest[at, at])[None], 0)
        return jnp.where(position[:, None] == at, column[None], rest - column[:, None] * column[None])

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(position)), eliminate, lanes.tree.T).T
