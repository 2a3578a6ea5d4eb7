"""The matrix of `Terms` for an X that stays on its devices."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlogit.inputs.features.device import DeviceFeatures, Units

_BLOCK_ENTRIES = 2**22  # 32 MB


@dataclass(frozen=True)
class InPlace:
    """The standardised rows (1, x), without the 1 unless `first` is 1, and times `basis` if there is one."""

    X: DeviceFeatures
    units: Units
    first: int
    basis: np.ndarray | None = None

    __array_ufunc__ = None  # so that NumPy leaves `array @ self` to this class

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.first + self.X.shape[1]

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        right = right if self.basis is None else self.basis @ right
        return self.X.product(right[self.first :], units=self.units) + right[: self.first].sum(axis=0)

    def __rmatmul__(self, left: Any) -> Any:
        """Over the rows of all processes; or for a sparse `left`, of this one."""
        if not isinstance(left, np.ndarray):
            size, left = max(_BLOCK_ENTRIES // self.shape[1], 1), left.tocsc()
            return sum(left[:, at : at + size] @ self[at : at + size] for at in range(0, self.shape[0], size))
        by_column = self.X.transposed_product(left.T, self.units).T
        total = np.hstack([*[self.X.layout.peers.sum(left.sum(axis=1, keepdims=True))] * self.first, by_column])
        return total if self.basis is None else total @ self.basis

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        columns = (self.X.rows(rows) - self.units[0]) * self.units[1]
        terms = np.hstack([np.ones((len(columns), self.first)), columns])
        return terms if self.basis is None else terms @ self.basis

    def toarray(self) -> np.ndarray:
        return self[:]

    def gram(self, mass: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return self.X.gram(mass, self.units, None)[1 - self.first :, 1 - self.first :]
        return self.X.gram(mass, self.units, np.pad(self.basis, ((1 - self.first, 0), (0, 0))))

    def turned(self, basis: np.ndarray) -> "InPlace":
        return replace(self, basis=basis if self.basis is None else self.basis @ basis)
