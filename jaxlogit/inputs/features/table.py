"""A table of numbers on the host, dense or sparse."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlogit.design import summed_in_own_type
from jaxlogit.inputs.arrays import is_numeric, require_few_rows
from jaxlogit.inputs.devices.spread import Spread
from jaxlogit.threads import CHUNK_ENTRIES, chunks, map_chunks

_MOST_WRITTEN = 2**24  # entries, however few the matrix has


@dataclass(frozen=True)
class Features:
    """A Features is a table of numbers. `rows(slice or index)` gives part of it as a NumPy array, perhaps a view."""

    shape: tuple[int, int]
    dtype: np.dtype
    rows: Callable[[Any], np.ndarray]
    names: tuple[Hashable, ...] | None = None
    chunk_entries: int = CHUNK_ENTRIES

    @staticmethod
    def unread(shape: tuple[int, int], dtype: np.dtype) -> "Features":
        """Return a table that has a shape but no rows to read, as for a traced X."""
        return Features(shape, dtype, NotImplemented)

    @property
    def is_read(self) -> bool:
        return self.rows is not NotImplemented

    @property
    def spread(self) -> Spread | None:
        """The spread says where the table lies, if a fit can use it in place. Otherwise it is None."""
        return None

    @property
    def accelerated(self) -> jax.Array | None:
        """The table is this JAX array, if a fit can use it in place. Otherwise the value is None."""
        return None

    def name(self, column: int | np.integer) -> Hashable:
        return int(column) if self.names is None else self.names[column]

    def chunks(self, within: slice = slice(None), most_rows: int = 2**31) -> list[slice]:
        first, stop, _ = within.indices(self.shape[0])
        return chunks(first, stop, max(min(self.chunk_entries // max(self.shape[1], 1), most_rows), 16))

    def blocks(self, most_rows: int) -> Iterator[tuple[slice, Any]]:
        """Yield each block of rows in turn, as its slice and its values in float64."""
        return ((chunk, self.rows(chunk).astype(np.float64, copy=False)) for chunk in self.chunks(most_rows=most_rows))

    def map_chunks(self, function: Callable[[slice], Any]) -> list[Any]:
        return map_chunks(function, self.chunks())

    def take(self, rows: np.ndarray | slice = slice(None), columns: np.ndarray | None = None) -> "Features":
        """Select some rows and columns of the table, without reading them."""
        index = np.arange(self.shape[0])[rows]

        def read(part: Any) -> np.ndarray:
            values = self.rows(part if len(index) == self.shape[0] and isinstance(rows, slice) else index[part])
            return values if columns is None else values[:, columns]

        width = self.shape[1] if columns is None else len(columns)
        entries = self.chunk_entries * max(width, 1) // max(self.shape[1], 1)  # whole rows are read on the way
        return Features((len(index), width), self.dtype, read, self._names_of(columns), entries)

    def can_write(self, n_rows: int, n_columns: int) -> bool:
        """Tell whether a dense block of that shape is small enough to create, in proportion to the table."""
        return True

    def _names_of(self, columns: np.ndarray | None) -> tuple[Hashable, ...] | None:
        return self.names if columns is None or self.names is None else tuple(map(self.name, columns))

    def product(self, coef: np.ndarray, within: slice = slice(None), dtype: Any = np.float64) -> np.ndarray:
        """Return `X[within] @ coef`, on the host."""
        first, stop, _ = within.indices(self.shape[0])
        result: np.ndarray = np.empty((stop - first, *coef.shape[1:]), dtype)

        def multiply(chunk: slice) -> None:
            with np.errstate(invalid="ignore", over="ignore"):
                values = self.rows(chunk).astype(dtype, copy=False)
                np.matmul(values, coef, out=result[chunk.start - first : chunk.stop - first])

        map_chunks(multiply, self.chunks(within))
        return result

    def transposed_product(self, by_row: np.ndarray) -> np.ndarray:
        """Return `X.T @ by_row` in float64."""
        total = np.zeros((*by_row.shape[1:], self.shape[1]))
        for chunk in self.chunks():
            total += by_row[chunk].T @ self.rows(chunk).astype(np.float64, copy=False)
        return total.T

    def sums_of_squares(self, weight: np.ndarray, about_mean: bool) -> np.ndarray:
        """Return Σ weight · x² down each column, in float64. If `about_mean`, the columns are centred first."""
        with np.errstate(all="ignore"):
            mean = about_mean * self.transposed_product(weight) / weight.sum()
            return sum((weight[rows] @ (self.rows(rows) - mean) ** 2 for rows in self.chunks()), np.zeros_like(mean))

    def require_finite(self) -> None:
        for chunk in self.chunks():
            values = self.rows(chunk)
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                self._refuse(values[row, column], chunk.start + row, column)

    def _refuse(self, value: float, row: int | np.integer, column: int | np.integer) -> NoReturn:
        kind = "a missing value (NaN)" if np.isnan(value) else "an infinite value"
        raise ValueError(
            f"X has {kind} in row {row}, column {self.name(column)!r}. Drop such rows, or fill the values in."
        )


def listing(items: Iterable[Any], most: int = 10) -> str:
    """Format the first few items for a message, and count the rest."""
    items = list(items)
    shown = ", ".join(repr(item.item() if isinstance(item, np.generic) else item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


@dataclass(frozen=True, kw_only=True)
class SparseFeatures(Features):
    """A SparseFeatures wraps a SciPy sparse matrix. The caller's arrays are shared, and never written.

    `rows` makes rows dense, so it suits only a few.
    """

    matrix: Any  # CSR or CSC, perhaps with unsorted or repeated indices

    @property
    def by_row(self) -> Any:
        return self._both[0]

    @property
    def by_column(self) -> Any:
        return self._both[1]

    @cached_property
    def _both(self) -> tuple[Any, Any]:
        """The matrix is kept as CSR and as CSC, without repeated entries.

        Converting sorts the indices, so repeats then show at no cost.
        """
        given = self.matrix
        other = given.asformat("csc" if given.format == "csr" else "csr")
        if not other.has_canonical_format:
            other.sum_duplicates()
            given = other.asformat(given.format)
        return (given, other) if given.format == "csr" else (other, given)

    def forget_transpose(self) -> None:
        """Free the second form, which is as large as the matrix. It is made again if asked for."""
        vars(self).pop("_both", None)

    def take(self, rows: np.ndarray | slice = slice(None), columns: np.ndarray | None = None) -> Features:
        matrix = self.matrix if columns is None else self.by_column[:, columns]
        return sparse_features(_rows(matrix, rows), self._names_of(columns))

    def blocks(self, most_rows: int) -> Iterator[tuple[slice, Any]]:
        """Yield each block of rows in turn, as its slice and a sparse float64 matrix."""
        chunks = (slice(start, start + most_rows) for start in range(0, self.shape[0], most_rows))
        return ((chunk, _rows(self.by_row, chunk).astype(np.float64, copy=False)) for chunk in chunks)

    def can_write(self, n_rows: int, n_columns: int) -> bool:
        return n_rows * n_columns <= max(4 * self.matrix.nnz, _MOST_WRITTEN)

    def product(self, coef: np.ndarray, within: slice = slice(None), dtype: Any = np.float64) -> np.ndarray:
        return _rows(self.matrix, within) @ coef.astype(dtype, copy=False)

    def transposed_product(self, by_row: np.ndarray) -> np.ndarray:
        return self.matrix.T @ by_row

    def sums_of_squares(self, weight: np.ndarray, about_mean: bool) -> np.ndarray:
        columns = self.by_column.astype(np.float64)
        mean = about_mean * (columns.T @ weight) / weight.sum()
        columns.data = (columns.data - np.repeat(mean, np.diff(columns.indptr))) ** 2
        stored = columns.T @ weight
        columns.data[:] = 1
        return stored + np.maximum(weight.sum() - columns.T @ weight, 0) * mean**2

    def require_finite(self) -> None:
        if not np.isfinite(self.matrix.data).all():
            entries = self.by_row.tocoo()
            at = np.isfinite(entries.data).argmin()
            self._refuse(entries.data[at], entries.row[at], entries.col[at])


def read_sparse(X: Any, names: tuple[Hashable, ...] | None = None) -> Features:
    from scipy.sparse import csc_array, csr_array

    if len(X.shape) != 2:
        raise ValueError(f"X has shape {X.shape}; expected (rows, columns). For one row, use X[[row]].")
    if not is_numeric(X.dtype):
        raise ValueError(f"X must hold real numbers, but has the dtype {X.dtype}.")
    require_few_rows(X.shape[0])
    matrix = csc_array(X) if X.format == "csc" else csr_array(X)
    matrix.check_format()  # compiled code trusts the indices
    return sparse_features(summed_in_own_type(matrix), names)


def sparse_features(matrix: Any, names: tuple[Hashable, ...] | None) -> Features:
    if not matrix.shape[1]:
        return Features(matrix.shape, matrix.dtype, np.zeros(matrix.shape).__getitem__, names)
    return SparseFeatures(matrix.shape, matrix.dtype, lambda rows: matrix[rows].toarray(), names, matrix=matrix)


def _rows(matrix: Any, rows: np.ndarray | slice) -> Any:
    """Return those rows, or the matrix itself for a slice of everything, which SciPy would copy."""
    return matrix if isinstance(rows, slice) and len(range(matrix.shape[0])[rows]) == matrix.shape[0] else matrix[rows]
