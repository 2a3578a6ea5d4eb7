"""What every form of the curvature offers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.linalg import placed_for_products, product
from jaxlogit.tracing import namespace


class Curvature(NamedTuple):
    """Linear maps on arrays shaped like theta, with W Wᵀ ≈ H⁻¹.

    `hidden` takes white noise to the largest share that numerical damping has in any direction's curvature.
    """

    unwhiten: Callable[[Array], Array]  # W, on a stack of such arrays
    whiten: Callable[[Array], Array]  # Wᵀ
    hidden: Callable[[Array], Array] = lambda noise: noise.dtype.type(0)
    precondition: Callable[[Array], Array] | None = None  # where something other than W Wᵀ makes better steps
    is_lower_bound: Buffer = np.False_  # whether no direction can have less curvature than this, at any theta
    most_gain: Callable[[Array], Array] | None = None  # from the gradient, along directions that it is blind to

    def solve(self, grad: Array) -> Array:
        return self.precondition(grad) if self.precondition else self.unwhiten(self.whiten(grad)[None])[0]

    def decrement(self, grad: Array) -> Array:
        """gᵀ H⁻¹ g / 2: what a Newton step would gain. It does not depend on the columns' units."""
        return (self.whiten(grad) ** 2).sum() / 2

    def via(self, basis: Buffer | None) -> "Curvature":
        """Give the curvature for theta, from this one for the coordinates u with theta = basis u."""
        if basis is None:
            return self
        matrix = placed_for_products(basis)

        def times(stack: Buffer, transpose: bool) -> Buffer:
            columns = stack.swapaxes(0, 1)
            result = product(matrix, columns.reshape(len(columns), -1).astype(matrix.dtype), transpose)
            return result.reshape(columns.shape).swapaxes(0, 1).astype(stack.dtype)

        return Curvature(
            lambda white: times(self.unwhiten(white), transpose=False),
            lambda grad: self.whiten(times(grad[None], transpose=True)[0]),
            self.hidden,
        )


def least_damping(dtype: np.dtype) -> float:
    """What rounding can do to the eigenvalues of a Gram matrix with a unit diagonal."""
    return 1e-6 if dtype == np.float32 else 1e-14


def inverse_root(curvature: Array) -> Array:
    xp = namespace(curvature)
    return 1 / xp.sqrt(xp.where(curvature > 0, curvature, 1))
