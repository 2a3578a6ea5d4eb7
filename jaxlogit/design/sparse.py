"""A sparse matrix with the methods of `Dense`.

It is cut into short runs of entries of one length, which XLA multiplies as fast as SciPy does.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design.dense import Dense
from jaxlogit.design.kernels import Buffer, aligned_zeros, take

_WIDTHS = 4, 8, 16  # a sum over a chunk is unrolled, so wider ones compile slowly
_CHUNK_PRICE = 5  # adding a chunk to its row takes as long as this many entries
_MOST_SUMS = 2**19  # chunks times classes, held at once


class Chunks(NamedTuple):
    """Chunks hold the entries of a sparse matrix in runs of one length.

    Each row fills whole chunks, padded with zeros, so memory follows the entries however long a row is.
    """

    values: Buffer  # (chunks, width)
    columns: Buffer  # (chunks, width)
    owner: Buffer  # (chunks,): the row, in ascending order
    first: Buffer  # (rows + 1,): where each row's chunks begin

    @property
    def n_rows(self) -> int:
        return len(self.first) - 1

    def times(self, right: Array, power: int = 1) -> Array:
        """Return `matrix @ right`, for a vector or a table, with each entry of the matrix raised to `power`."""
        right = jax.lax.optimization_barrier(right)  # or XLA computes it afresh for every entry that reads it

        def add(total: Array, values: Array, columns: Array, owner: Array) -> Array:
            values = jax.lax.expand_dims(values.astype(right.dtype), range(2, 1 + right.ndim))
            sums = sum(  # `jnp.sum` is several times slower
                math.prod([values[:, at]] * power, start=take(right, columns[:, at])) for at in range(values.shape[1])
            )
            return total.at[owner].add(sums, indices_are_sorted=True, **_UNCHECKED)

        def add_group(index: Array, total: Array) -> Array:
            return add(total, *(jax.lax.dynamic_slice_in_dim(part, index * size, size) for part in self[:3]))

        total = jnp.zeros((self.n_rows, *right.shape[1:]), right.dtype)
        size = max(_MOST_SUMS * len(right) // max(right.size, 1), 1)
        if len(self.owner) <= size:
            return add(total, *self[:3])
        n_groups = len(self.owner) // size
        total = jax.lax.fori_loop(0, n_groups, add_group, total)
        return add(total, *(part[n_groups * size :] for part in self[:3]))

    def largest(self, scale: Array) -> Array:
        """Return the largest absolute entry in each row, with the columns multiplied by `scale`."""
        places = range(self.values.shape[1])
        sizes = reduce(jnp.maximum, (jnp.abs(self.values[:, at] * take(scale, self.columns[:, at])) for at in places))
        return jnp.zeros(self.n_rows, sizes.dtype).at[self.owner].max(sizes, indices_are_sorted=True, **_UNCHECKED)

    def gram(self, mass: Array, n_columns: int) -> Array:
        """Return Σ mass · x xᵀ over the rows, from the pairs of entries in each. It suits short rows."""
        values, columns = self.values.astype(mass.dtype), self.columns.astype(jnp.int32)
        weighted, position = take(mass, self.owner)[:, None] * values, jnp.arange(len(self.owner), dtype=jnp.int32)

        def add_pairs(gap: Array, half: Array) -> Array:
            """Add the products of a row's chunks that are `gap` apart.

            Those at a gap of 0 are halved, as adding the transpose counts them twice.
            """
            other = jnp.minimum(position + gap, len(position) - 1)
            share = jnp.where(position + gap < take(self.first, self.owner + 1), jnp.where(gap == 0, 0.5, 1), 0)
            products = (share.astype(mass.dtype)[:, None] * weighted)[:, :, None] * take(values, other)[:, None]
            return half.at[n_columns * columns[:, :, None] + take(columns, other)[:, None]].add(products, **_UNCHECKED)

        blank = jnp.zeros(n_columns**2, mass.dtype)
        half = jax.lax.fori_loop(jnp.int32(0), jnp.max(jnp.diff(self.first)), add_pairs, blank).reshape(n_columns, -1)
        return half + half.T

    def dense(self, rows: Array, n_columns: int) -> Array:
        """Return those rows as a dense array."""
        begin = take(self.first, rows)
        lengths = take(self.first, rows + 1) - begin
        ends, group = jnp.cumsum(lengths), min(len(self.owner), 2048)

        def add_group(index: Array, block: Array) -> Array:
            position = index * group + jnp.arange(group, dtype=ends.dtype)
            row = jnp.minimum(jnp.searchsorted(ends, position, side="right"), len(rows) - 1)
            real = position < ends[-1]
            chunk = jnp.where(real, take(begin + lengths - ends, row) + position, 0)
            values = jnp.where(real[:, None], take(self.values, chunk), 0)
            return block.at[row[:, None], take(self.columns, chunk).astype(jnp.int32)].add(values, **_UNCHECKED)

        blank = jnp.zeros((len(rows), n_columns), self.values.dtype)
        return jax.lax.fori_loop(jnp.zeros_like(ends[-1]), -(-ends[-1] // group), add_group, blank)


def summed_in_own_type(matrix: Any) -> Any:
    """Merge the repeated entries of a matrix of booleans or short integers.

    SciPy adds up repeated entries in the matrix's dtype, where True + True is True. Products would not.
    """
    if matrix.dtype.kind in "biu" and matrix.dtype.itemsize < 4 and not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def pack(matrix: Any, dtype: Any, n_rows: int, capacity: Callable[[int], int] = int) -> Chunks:
    """Convert a SciPy CSR matrix to `Chunks`, with empty rows up to `n_rows`.

    `capacity` may round the number of chunks up.
    """
    lengths = np.diff(matrix.indptr)
    by_width = {width: (lengths + (width - 1)) // width for width in _WIDTHS}
    width, counts = min(by_width.items(), key=lambda item: int(item[1].sum()) * (item[0] + _CHUNK_PRICE))
    first = np.zeros(n_rows + 1, np.int32)
    np.cumsum(counts, out=first[1 : len(counts) + 1])
    first[len(counts) + 1 :] = used = int(first[len(counts)])
    size = capacity(max(used, 1))
    owner = aligned_zeros((size,), np.int32)
    owner[:used], owner[used:] = np.repeat(np.arange(len(counts), dtype=np.int32), counts), n_rows - 1
    fill, used_rows = np.full(used, width, np.uint8), np.flatnonzero(counts)
    fill[first[used_rows + 1] - 1] = (lengths - (counts - 1) * width)[used_rows]  # only a row's last chunk is short
    filled = np.tri(width + 1, width, -1, dtype=bool).take(fill, axis=0)
    values = aligned_zeros((size, width), dtype)
    columns = aligned_zeros((size, width), np.uint16 if matrix.shape[1] <= 2**16 else np.int32)
    for packed, entries in ((values, matrix.data), (columns, matrix.indices)):
        packed[:used].reshape(-1)[filled.reshape(-1)] = entries.astype(packed.dtype, copy=False)
    return Chunks(values, columns, owner, first)


_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Sparse(NamedTuple):
    """A Sparse represents the matrix `values * scale`.

    It is held twice so that both products gather: scattering is several times slower.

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
