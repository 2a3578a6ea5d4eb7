"""A dense matrix whose columns are standardised as they are read."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design.kernels import Buffer, block_matmul, dot, lane_matmul, matmul

_SHORT_ROW = 128  # a CPU multiplies and sums such rows up to three times slower than its matrix kernel takes them


def centres_last(n_rows: int, n_columns: int) -> bool:
    """Tell whether a block of that shape is centred after its product, which would wipe out a column far from 0."""
    return n_columns > 16 * n_rows


class Dense(NamedTuple):
    """A Dense represents the matrix `(values - centre) * scale`, of which only a block of rows exists at a time.

    `values` may have any real dtype. The dtype of `scale` is that of the products.
    """

    values: Buffer  # (n, p)
    centre: Buffer  # (p,)
    scale: Buffer  # (p,)

    def standardized(self) -> Array:
        return (self.values.astype(self.scale.dtype) - self.centre[None]) * self.scale[None]

    def times(self, coef: Array) -> Array:
        def standardized() -> Array:
            if coef.ndim == 2:
                return block_matmul(self.standardized(), coef).T
            return (lane_matmul if len(coef) <= _SHORT_ROW else dot)(self.standardized(), coef)

        def as_stored() -> Array:
            scaled = coef * self.scale
            return jnp.matmul(self.values, scaled, precision="default") - jnp.matmul(
                self.centre, scaled, precision="default"
            )

        # On a wide table, standardising the weights is much less work than standardising X.
        if coef.ndim == 1 and centres_last(*self.values.shape) and self.values.dtype == coef.dtype:
            return jax.lax.platform_dependent(cpu=as_stored, default=standardized)
        return standardized()

    def transposed_times(self, by_row: Array) -> Array:
        """Return `Xᵀ by_row`, (p, K), for a table (n, K)."""

        def on_cpu() -> Array:
            # Its fast kernel cannot standardise on the way, so columns that would cancel are centred when copied in.
            left = by_row[:, 0] if by_row.shape[1] == 1 else jax.lax.optimization_barrier(by_row.T)
            raw = jnp.matmul(left, self.values.astype(by_row.dtype), precision="default").reshape(by_row.shape[1], -1)
            return ((raw - jnp.outer(by_row.sum(axis=0), self.centre)) * self.scale[None]).T

        return jax.lax.platform_dependent(cpu=on_cpu, default=lambda: matmul(by_row.T, self.standardized()).T)

    def rows(self, pick: Callable[[Array], Array]) -> "Dense":
        """Return the rows that `pick` takes from the first axis of an array."""
        return self._replace(values=pick(self.values))

    def columns(self, index: Array) -> "Dense":
        return Dense(*(jnp.take(part, index, axis=-1, mode="clip") for part in self))

    def power_sums(self, weights: Array) -> list[Array]:
        """Return Σ weight · x and Σ weight · x² down each column, (p, K) each, for the K columns of `weights`."""
        X = self.standardized()
        if weights.shape[1] == 1:
            return [lane_matmul(weights[:, 0], power)[:, None] for power in (X, X**2)]
        return [matmul(weights.T, power).T for power in (X, X**2)]

    def largest_squares(self) -> Array:
        """Return the largest x² in each row."""
        return jnp.max(self.standardized() ** 2, axis=1, initial=0)


class Shared(Dense):
    """A Shared is a Dense that all lanes of a `vmap` use, so that their products with it become one matrix product."""

    def times(self, coef: Array) -> Array:
        return lane_matmul(coef.T, self.standardized().T).T
