"""Samples of rows, drawn in proportion to their importance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Sample(NamedTuple):
    """Sums over these rows, each times its factor, estimate sums over all rows."""

    rows: Array
    factor: Array


def draw(importance: Array, size: int) -> Sample:
    """A systematic sample of at most `size` rows. A row whose share is over 1 / size is certain to be in it, once."""

    def spread(_: Array, chance: Array) -> Array:
        # What the certain rows cannot use goes to the others.
        certain = chance >= 1
        room, rest = size - jnp.sum(certain, dtype=chance.dtype), jnp.sum(jnp.where(certain, 0, chance))
        return jnp.where(certain, 1, jnp.minimum(chance * (room / jnp.maximum(rest, 1e-20)), 1))

    chance = jax.lax.fori_loop(0, 3, spread, importance / jnp.maximum(2 * jnp.max(importance), 1e-30))
    edges = jnp.cumsum(chance)
    marks = jnp.arange(size, dtype=edges.dtype) + 0.5
    index = jnp.minimum(jnp.searchsorted(edges, marks), len(edges) - 1)
    return Sample(index, jnp.where((marks <= edges[-1]) & (chance[index] > 0), 1 / chance[index], 0))
