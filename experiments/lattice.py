"""The two-dimensional Ising model with periodic edges: a sampler, and the exact results for an infinite lattice."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ellipk

SIDE = 40
CRITICAL = 2 / np.log(1 + np.sqrt(2))
_BURN_IN, _THINNING = 40, 2  # updates; even at the critical temperature a state is forgotten within about ten


def exact_energy(T: np.ndarray) -> np.ndarray:
    """Onsager's, for each spin."""
    modulus = 2 * np.sinh(2 / T) / np.cosh(2 / T) ** 2
    return -(1 + 2 / np.pi * (2 * np.tanh(2 / T) ** 2 - 1) * ellipk(modulus**2)) / np.tanh(2 / T)


def exact_magnetisation(T: np.ndarray) -> np.ndarray:
    """Onsager's and Yang's."""
    return np.maximum(1 - np.sinh(2 / T) ** -4.0, 0) ** 0.125


def neighbour_products(spins: np.ndarray) -> np.ndarray:
    """Of each spin with the one above it and the one to its left: (n, 2 · SIDE²)."""
    return np.hstack([(spins * np.roll(spins, 1, axis)).reshape(len(spins), -1) for axis in (1, 2)])


def sample(key: Array, T: float, chains: int, length: int) -> np.ndarray:
    """(chains · length, SIDE, SIDE) spins of ±1."""
    return np.asarray(_chains(jax.random.split(key, chains), T, length)).reshape(-1, SIDE, SIDE)


@partial(jax.jit, static_argnames="length")
@partial(jax.vmap, in_axes=(0, None, None))
def _chains(key: Array, T: Array, length: int) -> Array:
    def update(spins: Array, key: Array) -> tuple[Array, Array]:
        return (spins := _swendsen_wang(key, spins, T)), spins

    keys = jax.random.split(key, _BURN_IN + _THINNING * length)
    return jax.lax.scan(update, jnp.ones((SIDE, SIDE), jnp.int8), keys)[1][_BURN_IN::_THINNING]


def _swendsen_wang(key: Array, spins: Array, T: Array) -> Array:
    """Bond equal neighbours at random, and give each cluster a new sign. Flips of single spins would freeze stripes."""
    draws = jax.random.uniform(key, (3, SIDE, SIDE))
    bonds = [(spins == jnp.roll(spins, 1, axis)) & (draws[axis] > jnp.exp(-2 / T)) for axis in (0, 1)]

    def merge(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each site's root is a site of its cluster. It moves to the least one that a bond leads to."""
        roots = least = carry[0]
        for axis, bond in enumerate(bonds):
            least = jnp.minimum(least, jnp.where(bond, jnp.roll(roots, 1, axis), least))
            least = jnp.minimum(least, jnp.roll(jnp.where(bond, roots, SIDE**2), -1, axis))
        links = least.ravel().at[roots.ravel()].min(least.ravel(), mode="promise_in_bounds")
        for _ in range(2):
            links = links.at[links].get(mode="promise_in_bounds")
        return links.reshape(SIDE, SIDE), jnp.any(least != roots)

    roots = jax.lax.while_loop(lambda carry: carry[1], merge, (jnp.arange(SIDE**2).reshape(SIDE, SIDE), True))[0]
    return jnp.where(draws[2].ravel()[roots] < 0.5, 1, -1).astype(jnp.int8)
