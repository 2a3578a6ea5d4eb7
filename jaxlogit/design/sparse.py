"""A sparse matrix with the methods of `Dense`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design.buffers import Buffer
from jaxlogit.design.chunks import Chunks
from jaxlogit.design.dense import Dense


class Sparse(NamedTuple):
    """The matrix `values * scale`, held twice so that both products gather: scattering is several times slower.

    Products take all rows at once. Only rows or columns that are picked out, as for a Hessian, are written in full.
    """

    by_row: Chunks
    by_column: Chunks
    scale: Buffer  # (p,)

    def standardized(self) -> Array:
        return self.rows(lambda rows: rows).standardized()

    def times(self, coef: Array) -> Array:
        return _product(self.by_row, self.by_column, coef * jax.lax.expand_dims(self.scale, range(1, coef.ndim)))

    def transposed_times(self, by_row: Array) -> Array:
        return self._column_sums(by_row, 1)

    def rows(self, pick: Callable[[Array], Array]) -> Dense:
        index = pick(jnp.arange(self.by_row.n_rows, dtype=jnp.int32))
        return Dense(self.by_row.dense(index, len(self.scale)), jnp.zeros_like(self.scale), self.scale)

    def columns(self, index: Array) -> Dense:
        scale = self.scale[index]
        return Dense(self.by_column.dense(index, self.by_row.n_rows).T, jnp.zeros_like(scale), scale)

    def power_sums(self, weights: Array) -> list[Array]:
        return [self._column_sums(weights, power) for power in (1, 2)]

    def _column_sums(self, weights: Array, power: int) -> Array:
        # Were both powers to read the same array, XLA would gather it once, into a copy as large as X.
        sums = self.by_column.times(power * (weights[:, 0] if weights.shape[1] == 1 else weights), power)
        return sums.reshape(-1, weights.shape[1]) * (self.scale[:, None] ** power / power)

    def gram(self, mass: Array) -> Array:
        return self.by_row.gram(mass, len(self.scale)) * self.scale[:, None] * self.scale[None]

    def largest_squares(self) -> Array:
        return self.by_row.largest(self.scale) ** 2


@jax.custom_vjp
def _product(by_row: Chunks, by_column: Chunks, coef: Array) -> Array:
    return by_row.times(coef)


_product.defvjp(
    lambda by_row, by_column, coef: (by_row.times(coef), by_column),
    lambda by_column, cotangent: (None, None, by_column.times(cotangent)),
)
