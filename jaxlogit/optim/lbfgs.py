"""L-BFGS, with any linear map as its first guess at the inverse Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.design import dot, dot_from_left
from jaxlogit.optim.line_search import with_line_search
from jaxlogit.tracing import namespace, put, select


class Secants(NamedTuple):
    """Secants hold a ring buffer of the latest moves S and the changes Y in the gradient that they caused."""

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
        """Add a move and the change in the gradient that it caused.

        A pair that teaches nothing, as after a failed search, clears the memory that led to it.
        """
        slot, ring, xp = self.n_pairs % len(self.moves), self.moves.dtype, namespace(self.moves)
        moves, changes = put(self.moves, slot, move.astype(ring)), put(self.changes, slot, change.astype(ring))
        overlaps, is_new = self._times(moves, change), xp.arange(len(moves)) == slot
        usable = overlaps[slot] > np.finfo(ring).tiny
        older = xp.where(is_new[:, None] | is_new[None] | ~(usable | keep_others), 0, self.inverse)
        column = xp.where(usable, (is_new - dot(older, overlaps)) / overlaps[slot], 0)
        return Secants(self.n_pairs + usable, moves, changes, xp.where(is_new[None], column[:, None], older))

    def solve(self, grad: Array, precondition: Callable[[Array], Array]) -> Array:
        """Return H⁻¹ grad, where `precondition`, rescaled to fit the latest pair, is the first guess at H⁻¹."""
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


class LBFGSState(NamedTuple):
    params: Array  # as of the previous update
    updates: Array  # the gradient there. Optax looks for one field named `grad`, which is the line search's.
    secants: Secants


def scale_by_lbfgs(
    precondition: Callable[[Array], Array], memory: int, memory_dtype: Any
) -> optax.GradientTransformation:
    """Turn the gradient of one array into H⁻¹ times it. If that array is NumPy's, the state is updated in place."""

    def init(params: Array) -> LBFGSState:
        return LBFGSState(params, namespace(params).zeros_like(params), Secants.blank(memory, params, memory_dtype))

    def update(updates: Array, state: LBFGSState, params: Array) -> tuple[Array, LBFGSState]:
        secants = state.secants.remember((params - state.params).ravel(), (updates - state.updates).ravel())
        uphill = secants.solve(updates.ravel(), lambda vector: precondition(vector.reshape(params.shape)).ravel())
        return uphill.reshape(params.shape), LBFGSState(params, updates, secants)

    return optax.GradientTransformation(init, update)


def preconditioned_lbfgs(
    precondition: Callable[[Any], Any] = lambda grad: grad, *, memory: int = 10, memory_dtype: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Build an L-BFGS optimizer whose first guess at H⁻¹ is the linear map `precondition`.

    Its steps come from `with_line_search`.

    The last `memory` steps correct the guess, and are kept in `memory_dtype`, by default that of the parameters.
    `update` needs `value=` and `value_fn=`.

    >>> curvature = jnp.array([1.0, 1e4])
    >>> optimizer = jl.optim.preconditioned_lbfgs(lambda grad: grad / curvature)
    >>> jl.minimize(lambda w: 1 + jnp.sum(curvature * (w - 2) ** 2) / 2, jnp.zeros(2), optimizer).steps
    1
    """

    def init(params: Any) -> LBFGSState:
        return scale_by_lbfgs(precondition, memory, memory_dtype).init(ravel_pytree(params)[0])

    def update(updates: Any, state: LBFGSState, params: Any) -> tuple[Any, LBFGSState]:
        grad, unravel = ravel_pytree(updates)
        flat = scale_by_lbfgs(lambda vector: ravel_pytree(precondition(unravel(vector)))[0], memory, memory_dtype)
        uphill, state = flat.update(grad, state, ravel_pytree(params)[0])
        return unravel(uphill), state

    return with_line_search(optax.GradientTransformation(init, update))
