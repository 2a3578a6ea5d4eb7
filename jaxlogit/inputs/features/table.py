"""A table of numbers on the host."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlogit.inputs.devices.spread import Spread
from jaxlogit.threads import CHUNK_ENTRIES, chunks, map_chunks


@dataclass(frozen=True)
class Features:
    """A table of numbers. `rows(slice or index)` gives part of it as a NumPy array, perhaps a view."""

    shape: tuple[int, int]
    dtype: np.dtype
    rows: Callable[[Any], np.ndarray]
    names: tuple[Hashable, ...] | None = None
    chunk_entries: int = CHUNK_ENTRIES

    @staticmethod
    def unread(shape: tuple[int, int], dtype: np.dtype) -> "Features":
        """A traced table, which has a shape but no rows to read."""
        return Features(shape, dtype, NotImplemented)

    @property
    def spread(self) -> Spread | None:
        """Where the table lies, if a fit can use it in place."""
        return None

    @property
    def accelerated(self) -> jax.Array | None:
        """This is the JAX array, if a fit can use it in place."""
        return None

    def name(self, column: int | np.integer) -> Hashable:
        return int(column) if self.names is None else self.names[column]

    def chunks(self, within: slice = slice(None), most_rows: int = 2**31) -> list[slice]:
        first, stop, _ = within.indices(self.shape[0])
        return chunks(first, stop, max(min(self.chunk_entries // max(self.shape[1], 1), most_rows), 16))

    def blocks(self, most_rows: int) -> Iterator[tuple[slice, Any]]:
        """The rows in turn, in float64."""
        return ((chunk, self.rows(chunk).astype(np.float64, copy=False)) for chunk in self.chunks(most_rows=most_rows))

    def map_chunks(self, function: Callable[[slice], Any]) -> list[Any]:
        return map_chunks(function, self.chunks())

    def take(self, rows: np.ndarray | slice = slice(None), columns: np.ndarray | None = None) -> "Features":
        """Part of the table, still unread."""
        index = np.arange(self.shape[0])[rows]

        def read(part: Any) -> np.ndarray:
            values = self.rows(part if len(index) == self.shape[0] and isinstance(rows, slice) else index[part])
            return values if columns is None else values[:, columns]

        width = self.shape[1] if columns is None else len(columns)
        entries = self.chunk_entries * max(width, 1) // max(self.shape[1], 1)  # whole rows are read on the way
        return Features((len(index), width), self.dtype, read, self._names_of(columns), entries)

    def can_write(self, n_rows: int, n_columns: int) -> bool:
        """Whether a dense block of that shape is in proportion to the table."""
        return True

    def _names_of(self, columns: np.ndarray | None) -> tuple[Hashable, ...] | None:
        return self.names if columns is None or self.names is None else tuple(map(self.name, columns))

    def product(self, coef: np.ndarray, within: slice = slice(None), dtype: Any = np.float64) -> np.ndarray:
        """`X[within] @ coef`, on the host."""
        first, stop, _ = within.indices(self.shape[0])
        result: np.ndarray = np.empty((stop - first, *coef.shape[1:]), dtype)

        def multiply(chunk: slice) -> None:
            with np.errstate(invalid="ignore", over="ignore"):
                values = self.rows(chunk).astype(dtype, copy=False)
                np.matmul(values, coef, out=result[chunk.start - first : chunk.stop - first])

        map_chunks(multiply, self.chunks(within))
        return result

    def transposed_product(self, by_row: np.ndarray) -> np.ndarray:
        """`X.T @ by_row` in float64."""
        total = np.zeros((*by_row.shape[1:], self.shape[1]))
        for chunk in self.chunks():
            total += by_row[chunk].T @ self.rows(chunk).astype(np.float64, copy=False)
        return total.T

    def sums_of_squares(self, weight: np.ndarray, about_mean: bool) -> np.ndarray:
        """Σ weight · x² down each column, in float64."""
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
    """The first few items, for a message."""
    items = list(items)
    shown = ", ".join(repr(item.item() if isinstance(item, np.generic) else item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
