"""The memory of L-BFGS in Byrd, Nocedal and Schnabel's compact form: four products in place of two loops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit.design import dot, dot_from_left


class Secants(NamedTuple):
    """A ring of the latest moves S and the changes Y in the gradient that they caused."""

    n_pairs: Array
    moves: Array  # (memory, size)
    changes: Array
    inverse: Array  # of the matrix of sᵢ·yⱼ for i no later than j; 0 in the row and column of an unused slot

    @staticmethod
    def blank(memory: int, like: Array, dtype: Any = None) -> "Secants":
        ring = jnp.zeros((memory, like.size), dtype or like.dtype)
        return Secants(jnp.int32(0), ring, ring, jnp.zeros((memory, memory), like.dtype))

    def remember(self, move: Array, change: Array, keep_others: Array | bool = False) -> "Secants":
        """A pair that teaches nothing, as after a failed search, clears the memory that led to it."""
        slot, ring = self.n_pairs % len(self.moves), self.moves.dtype
        moves, changes = self.moves.at[slot].set(move.astype(ring)), self.changes.at[slot].set(change.astype(ring))
        overlaps, is_new = self._times(moves, change), jnp.arange(len(moves)) == slot
        usable = overlaps[slot] > jnp.finfo(ring).tiny
        older = jnp.where(is_new[:, None] | is_new[None] | ~(usable | keep_others), 0, self.inverse)
        column = jnp.where(usable, (is_new - dot(older, overlaps)) / overlaps[slot], 0)
        return Secants(self.n_pairs + usable, moves, changes, jnp.where(is_new[None], column[:, None], older))

    def solve(self, grad: Array, precondition: Callable[[Array], Array]) -> Array:
        """H⁻¹ grad, where `precondition`, rescaled to fit the latest pair, is the first guess at H⁻¹."""
        latest, weights = (self.n_pairs - 1) % len(self.moves), jnp.diagonal(self.inverse)
        shares, change = dot(self.inverse, self._times(self.moves, grad)), self.changes[latest].astype(grad.dtype)
        stretch = weights[latest] * dot(change, precondition(change))
        step = precondition(grad - self._mix(shares, self.changes)) / jnp.where(stretch > 0, stretch, 1)
        missing = shares / jnp.where(weights > 0, weights, 1) - self._times(self.changes, step)
        return step + self._mix(dot(self.inverse.T, missing), self.moves)

    def _times(self, ring: Array, vector: Array) -> Array:
        return dot(ring, vector.astype(ring.dtype)).astype(vector.dtype)

    def _mix(self, shares: Array, ring: Array) -> Array:
        return dot_from_left(shares.astype(ring.dtype), ring).astype(shares.dtype)
