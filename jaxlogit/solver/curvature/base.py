"""What every form of the curvature offers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul

triangular_solve = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)


class Curvature(NamedTuple):
    """Linear maps on arrays shaped like theta, with W Wᵀ ≈ H⁻¹.

    `hidden` takes white noise to the largest share that numerical damping has in any direction's curvature.
    """

    unwhiten: Callable[[Array], Array]  # W
    whiten: Callable[[Array], Array]  # Wᵀ
    hidden: Callable[[Array], Array] = lambda noise: jnp.zeros((), noise.dtype)
    precondition: Callable[[Array], Array] | None = None  # where something other than W Wᵀ makes better steps
    is_floor: Array | bool = False  # whether no direction can have less curvature than this, at any theta

    def solve(self, grad: Array) -> Array:
        return self.precondition(grad) if self.precondition else self.unwhiten(self.whiten(grad))

    def decrement(self, grad: Array) -> Array:
        """gᵀ H⁻¹ g / 2: what a Newton step would gain. It does not depend on the columns' units."""
        return jnp.sum(self.whiten(grad) ** 2) / 2

    def portable(self, theta: Array) -> "Portable":
        """What steps need of it, as a pytree that one compiled call can hand to another."""
        both, arrays = jax.closure_convert(lambda grad: (self.whiten(grad), self.solve(grad)), theta)
        return Portable(jax.tree_util.Partial(lambda arrays, grad: both(grad, *arrays), arrays), self.is_floor)

    def via(self, basis: Array | None) -> "Curvature":
        """For theta, from the curvature for the coordinates u with theta = basis u."""
        if basis is None:
            return self

        def times(matrix: Array, array: Array) -> Array:
            return matmul(matrix, array.astype(matrix.dtype)).astype(array.dtype)

        return Curvature(
            lambda white: times(basis, self.unwhiten(white)),
            lambda grad: self.whiten(times(basis.T, grad)),
            self.hidden,
        )


class Portable(NamedTuple):
    whiten_and_solve: Callable[[Array], tuple[Array, Array]]
    is_floor: Array | bool

    def unpack(self) -> Curvature:
        whiten, solve = (lambda grad, at=at: self.whiten_and_solve(grad)[at] for at in range(2))
        return Curvature(NotImplemented, whiten, precondition=solve, is_floor=self.is_floor)


def least_damping(dtype: jnp.dtype) -> float:
    """What rounding can do to the eigenvalues of a Gram matrix with a unit diagonal."""
    return 1e-6 if dtype == jnp.float32 else 1e-14


def inverse_root(curvature: Array) -> Array:
    return jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1))
