"""L-BFGS that starts from a given inverse Hessian, for which `optax.scale_by_lbfgs` has no place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.design import dot
from jaxlogit.optim.line_search import with_line_search


class LBFGSState(NamedTuple):
    updates: Array
    params: Array  # flat, as of the previous update; so is `grad`
    grad: Array
    moves: Array  # (memory, size): a ring of the latest changes in the parameters
    changes: Array  # (memory, size): the changes in the gradient that they caused
    weights: Array  # (memory,): 1 / (move · change), or 0 for a pair that is not to be used


def preconditioned_lbfgs(
    precondition: Callable[[Any], Any] = lambda grad: grad, *, memory: int = 10
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS whose first guess at H⁻¹ is the linear map `precondition`, with steps from `with_line_search`.

    The last `memory` steps correct the guess by Nocedal's two-loop recursion. `update` needs `value=` and `value_fn=`.

    >>> curvature = jnp.array([1.0, 1e4])
    >>> optimizer = jl.optim.preconditioned_lbfgs(lambda grad: grad / curvature)
    >>> jl.minimize(lambda w: 1 + jnp.sum(curvature * (w - 2) ** 2) / 2, jnp.zeros(2), optimizer).steps
    1
    """

    def init(params: Any) -> LBFGSState:
        flat = ravel_pytree(params)[0]
        ring = jnp.zeros((memory, flat.size), flat.dtype)
        return LBFGSState(jnp.int32(0), flat, jnp.zeros_like(flat), ring, ring, jnp.zeros(memory, flat.dtype))

    def update(updates: Any, state: LBFGSState, params: Any) -> tuple[Any, LBFGSState]:
        grad, unravel = ravel_pytree(updates)
        state = _remember(state, ravel_pytree(params)[0], grad)
        return unravel(_two_loops(state, lambda flat: ravel_pytree(precondition(unravel(flat)))[0])), state

    return with_line_search(optax.GradientTransformation(init, update))


def _remember(state: LBFGSState, params: Array, grad: Array) -> LBFGSState:
    move, change = params - state.params, grad - state.grad
    curvature = dot(move, change)
    usable = (state.updates > 0) & (curvature > jnp.finfo(curvature.dtype).tiny)
    slot = state.updates % len(state.weights)
    # A step that taught nothing, as after a failed search, clears the memory that led to it.
    weights = jnp.where(usable, state.weights.at[slot].set(1 / curvature), 0)
    moves, changes = state.moves.at[slot].set(move), state.changes.at[slot].set(change)
    return LBFGSState(state.updates + 1, params, grad, moves, changes, weights)


def _two_loops(state: LBFGSState, precondition: Callable[[Array], Array]) -> Array:
    memory = len(state.weights)
    used = jnp.sum(state.weights > 0, dtype=jnp.int32)

    def pair(age: Array | int) -> tuple[Array, Array, Array]:
        slot = (state.updates - 1 - age) % memory
        return state.moves[slot], state.changes[slot], state.weights[slot]

    def strip(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (vector, shares), (move, change, weight) = carry, pair(age)
        share = weight * dot(move, vector)
        return vector - share * change, shares.at[age].set(share)

    vector, shares = jax.lax.fori_loop(jnp.int32(0), used, strip, (state.grad, jnp.zeros_like(state.weights)))
    _, change, weight = pair(0)
    vector, guessed_move = jax.vmap(precondition)(jnp.stack([vector, change]))
    vector = vector * jnp.where(used > 0, 1 / (weight * dot(change, guessed_move)), 1)

    def restore(index: Array, vector: Array) -> Array:
        age = used - 1 - index
        move, change, weight = pair(age)
        return vector + (shares[age] - weight * dot(change, vector)) * move

    return jax.lax.fori_loop(jnp.int32(0), used, restore, vector)
