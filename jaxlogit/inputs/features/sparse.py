"""A SciPy sparse matrix as `Features`."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.design import summed_in_own_type
from jaxlogit.inputs.arrays import is_numeric
from jaxlogit.inputs.features.table import Features
from jaxlogit.inputs.limits import require_few_rows

_MOST_WRITTEN = 2**24  # entries, however few the matrix has


@dataclass(frozen=True, kw_only=True)
class SparseFeatures(Features):
    """`rows` writes rows out in full, so it suits only a few. The caller's arrays are shared, and never written."""

    matrix: Any  # CSR or CSC, perhaps with unsorted or repeated indices

    @property
    def by_row(self) -> Any:
        return self._both[0]

    @property
    def by_column(self) -> Any:
        return self._both[1]

    @cached_property
    def _both(self) -> tuple[Any, Any]:
        """CSR and CSC without repeated entries. Converting sorts the indices, so repeats then show at no cost."""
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
        """They stay sparse."""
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
    """SciPy copies even for a slice of everything."""
    return matrix if isinstance(rows, slice) and len(range(matrix.shape[0])[rows]) == matrix.shape[0] else matrix[rows]
