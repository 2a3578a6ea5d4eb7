"""The memory of L-BFGS in Byrd, Nocedal and Schnabel's compact form: four products in place of two loops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit.control import put, select
from jaxlogit.design import dot, dot_from_left
from jaxlogit.tracing import namespace


class Secants(NamedTuple):
    """A ring of the latest moves S and the changes Y in the gradient that they caused."""

    n_pairs: Array
    moves: Array  # (memory, size)
    changes: Array
    inverse: Array  # of the matrix of sᵢ·yⱼ for i no later than j; 0 in the row and column of an unused slot

    @staticmethod
    def blank(memory: int, like: Array, dtype: Any = None) -> "Secants":
        xp = namespace(like)
        moves, changes = (xp.zeros((memory, like.size), dtype or like.dtype) for _ in range(2))
        return Secants(xp.int32(0), moves, changes, xp.zeros((memory, memory), like.dtype))

    def remember(self, move: Array, change: Array, keep_others: Array | bool = False) -> "Secants":
        """A pair that teaches nothing, as after a failed search, clears the memory that led to it."""
        slot, ring, xp = self.n_pairs % len(self.moves), self.moves.dtype, namespace(self.moves)
        moves, changes = put(self.moves, slot, move.astype(ring)), put(self.changes, slot, change.astype(ring))
        overlaps, is_new = self._times(moves, change), xp.arange(len(moves)) == slot
        usable = overlaps[slot] > np.finfo(ring).tiny
        older = xp.where(is_new[:, None] | is_new[None] | ~(usable | keep_others), 0, self.inverse)
        column = xp.where(usable, (is_new - dot(older, overlaps)) / overlaps[slot], 0)
        return Secants(self.n_pairs + usable, moves, changes, xp.where(is_new[None], column[:, None], older))

    def solve(self, grad: Array, precondition: Callable[[Array], Array]) -> Array:
        """H⁻¹ grad, where `precondition`, rescaled to fit the latest pair, is the first guess at H⁻¹."""
        latest, weights = (self.n_pairs - 1) % len(self.moves), self.inverse.diagonal()
        shares, change = dot(self.inverse, self._times(self.moves, grad)), self.changes[latest].astype(grad.dtype)
        stretch = weights[latest] * dot(change, precondition(change))
        step = precondition(grad - self._mix(shares, self.changes)) / select(stretch > 0, stretch, 1)
        missing = shares / namespace(weights).where(weights > 0, weights, 1) - self._times(self.changes, step)
        return step + self._mix(dot(self.inverse.T, missing), self.moves)

    def _times(self, ring: Array, vector: Array) -> Array:
        return dot(ring, vector.astype(ring.dtype)).astype(vector.dtype)

    def _mix(self, shares: Array, ring: Array) -> Array:
        return dot_from_left(shares.astype(ring.dtype), ring).astype(shares.dtype)
