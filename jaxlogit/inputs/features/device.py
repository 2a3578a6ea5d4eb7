"""A JAX array as `Features`, worked on where it lies: on an accelerator, or sharded over several devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Dense
from jaxlogit.inputs.devices import kernels
from jaxlogit.inputs.devices.spread import Spread
from jaxlogit.inputs.features.table import Features
from jaxlogit.tracing import in_float64

Units = tuple[np.ndarray, np.ndarray]  # each column's centre and scale


@dataclass(frozen=True, kw_only=True)
class DeviceFeatures(Features):
    """A DeviceFeatures is a table that stays on its devices.

    Its rows are this process's own, and `rows` copies them to the host. Sums down the columns cover all processes.
    """

    array: jax.Array
    layout: Spread
    picked: np.ndarray | None  # of the own rows; None for all
    columns: np.ndarray | None

    @staticmethod
    def of(X: jax.Array, picked: np.ndarray | None = None, columns: np.ndarray | None = None) -> "DeviceFeatures":
        spread = Spread.of(X)
        shape = spread.n_own if picked is None else len(picked), X.shape[1] if columns is None else len(columns)
        rows = partial(_download, X, spread, picked, columns)
        return DeviceFeatures(shape, X.dtype, rows, None, 2**22, array=X, layout=spread, picked=picked, columns=columns)

    @property
    def spread(self) -> Spread | None:
        return self.layout if self.picked is None else None

    @cached_property
    def accelerated(self) -> jax.Array | None:
        if self.picked is not None:
            return None
        with in_float64():
            cut = partial(kernels.take, indices=self.columns, axis=1)
            return self.array if self.columns is None else self.layout.map(cut, self.array)

    def take(self, rows: np.ndarray | slice = slice(None), columns: np.ndarray | None = None) -> "DeviceFeatures":
        picked, n_columns = self.picked, self.array.shape[1]
        if not (isinstance(rows, slice) and rows == slice(None)):
            picked = (np.arange(self.shape[0]) if picked is None else picked)[rows]
        kept = self._all_columns[slice(None) if columns is None else columns]
        return DeviceFeatures.of(self.array, picked, None if np.array_equal(kept, range(n_columns)) else kept)

    def product(
        self, coef: np.ndarray, within: slice = slice(None), dtype: Any = np.float64, units: Units | None = None
    ) -> np.ndarray:
        width = coef.shape[1] if coef.ndim == 2 else 1
        table = np.zeros((self.array.shape[1], width if width < 8 else -(-width // 8) * 8))  # fewer shapes to compile
        table[self._all_columns, :width] = coef.reshape(len(coef), width)
        scores = np.concatenate(self._on_shards(kernels.product, units, None, table, width=width))[:, :width]
        scores = scores if self.picked is None else scores[self.picked]
        return np.ascontiguousarray(scores[within, 0 if coef.ndim == 1 else slice(None)], dtype)

    def transposed_product(self, by_row: np.ndarray, units: Units | None = None, power: int = 1) -> np.ndarray:
        table = by_row[:, None] if by_row.ndim == 1 else by_row
        sums = sum(self._on_shards(kernels.power_sums, units, table, width=table.shape[1]))
        return self.layout.peers.sum(sums)[power - 1, self._all_columns].reshape(self.shape[1], *by_row.shape[1:])

    def sums_of_squares(self, weight: np.ndarray, about_mean: bool) -> np.ndarray:
        mean = about_mean * self.transposed_product(weight) / self.layout.peers.sum(weight.sum())
        return self.transposed_product(weight, (mean, np.ones_like(mean)), power=2)

    def gram(self, mass: np.ndarray, units: Units, basis: np.ndarray | None) -> np.ndarray:
        """Return Σ mass · t tᵀ for the standardised rows t = (1, x), times `basis` if there is one."""
        terms, whole = np.concatenate([[0], 1 + self._all_columns]), None
        if basis is not None:
            whole = np.zeros((1 + self.array.shape[1], basis.shape[1]))
            whole[terms] = basis
        total = self.layout.peers.sum(sum(self._on_shards(kernels.gram, units, mass, whole)))
        return total[np.ix_(terms, terms)] if basis is None else total

    def require_finite(self) -> None:
        with self.layout.peers.together(), in_float64():
            for number, shard in enumerate(self.layout.shards(self.array)):
                row = number * len(shard) + int(kernels.first_bad_row(shard))
                values = _download(self.array, self.layout, None, None, np.array([row]))[0]
                if len(bad := np.flatnonzero(~np.isfinite(values))):
                    self._refuse(values[bad[0]], row, bad[0])

    @property
    def _all_columns(self) -> np.ndarray:
        return np.arange(self.array.shape[1]) if self.columns is None else self.columns

    def _on_shards(
        self, kernel: Callable[..., Any], units: Units | None, by_row: np.ndarray | None, *shared: Any, width: int = 1
    ) -> list[np.ndarray]:
        """Run the kernel on each of this process's shards. All are started before any is awaited."""
        shards, p = self.layout.shards(self.array), self.array.shape[1]
        centre, scale = np.zeros(p), np.ones(p)
        if units is not None:
            centre[self._all_columns], scale[self._all_columns] = units
        if by_row is not None and self.picked is not None:
            by_row, given = np.zeros((self.layout.n_own, *by_row.shape[1:])), by_row
            np.add.at(by_row, self.picked, given)
        own = [()] * len(shards) if by_row is None else [(part,) for part in np.split(by_row, len(shards))]
        entries = 2**18 if self.layout.platform == "cpu" else 2**27
        block = min(max(entries // (p + width), 256), len(shards[0]))
        with in_float64():
            results = [
                kernel(Dense(X, centre, scale), *part, *shared, block) for X, part in zip(shards, own, strict=True)
            ]
            return list(map(np.asarray, results))


def _download(
    X: jax.Array, spread: Spread, picked: np.ndarray | None, columns: np.ndarray | None, rows: slice | np.ndarray
) -> np.ndarray:
    if picked is not None:
        rows = picked[rows]
    index, shards = np.arange(*rows.indices(spread.n_own)) if isinstance(rows, slice) else rows, spread.shards(X)
    values, (owner, place) = np.empty((len(index), X.shape[1]), X.dtype), np.divmod(index, max(len(shards[0]), 1))
    with in_float64():
        for number in np.unique(owner):
            own = place[owner == number]
            padded = np.resize(own, max(1 << (len(own) - 1).bit_length(), 32))  # fewer shapes to compile
            values[owner == number] = np.asarray(kernels.take(shards[number], padded, axis=0))[: len(own)]
    return values if columns is None else values[:, columns]
