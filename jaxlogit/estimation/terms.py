"""A float64 copy of X in good units, or X itself where it lies on devices, with the intercept as a column."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.design import summed_gram, symmetric
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import DeviceFeatures, SparseFeatures
from jaxlogit.inputs.features.device import Units
from jaxlogit.linalg import inverse_factor
from jaxlogit.preparation.scaling import Scaling, robust_scaling
from jaxlogit.threads import chunks

_FETCHED_ENTRIES = 2**22  # 32 MB
MOST_COEFFICIENTS = 6000  # their Hessian takes 288 MB
WELL_CONDITIONED = 1e-6  # the least share of a column that the earlier ones do not explain, squared
_BLOCK_ENTRIES = 2**18  # 2 MB, so that a weighted block stays in the cache
_MOST_DOWNLOADED = 2**20  # entries on one accelerator, of which the host makes shorter work


class Terms(NamedTuple):
    """A Terms holds the standardised design matrix, and the maps between its columns and the caller's.

    Rows (1, x) times `to_raw` are rows of `matrix`, and `to_raw` takes weights on its columns to the caller's.
    """

    matrix: Any  # (n, d)
    to_raw: Any  # (1 + p, d)
    from_raw: Any  # (d, 1 + p)

    def blocks(self, width: int = 1) -> list[slice]:
        n, d = self.matrix.shape
        return chunks(0, n, max(_BLOCK_ENTRIES // max(d * width, 1), min(4 * d, 2048), 16))

    def gram(self, masses: np.ndarray) -> np.ndarray:
        """Form Σ mass · t tᵀ over the rows t, for masses (n,), or as a block for each entry of a table (m, m, n)."""
        masses = masses if masses.ndim == 3 else masses[None, None]
        m, matrix = len(masses), self.matrix
        if isinstance(matrix, np.ndarray):
            return summed_gram(([matrix[rows]] * m, masses[..., rows]) for rows in self.blocks(m))

        def block(mass: np.ndarray) -> np.ndarray:
            if isinstance(matrix, InPlace):
                return matrix.gram(mass)
            return (matrix.T @ matrix.multiply(mass[:, None]).tocsr()).toarray()

        return symmetric([np.vstack([block(mass) for mass in masses[k, k:]]) for k in range(m)])

    def squares(self) -> np.ndarray:
        """Return each column's sum of squares."""
        if isinstance(self.matrix, InPlace):
            return np.diagonal(self.gram(np.ones(self.matrix.shape[0])))
        is_dense = isinstance(self.matrix, np.ndarray)
        return np.einsum("nd,nd->d", self.matrix, self.matrix) if is_dense else (self.matrix**2).sum(axis=0)

    def is_well_conditioned(self, weight: np.ndarray) -> bool:
        return inverse_factor(self.gram(weight))[1] > WELL_CONDITIONED

    def orthogonalized(self, share: np.ndarray) -> "Terms":
        gram = self.gram(share)
        inverse = inverse_factor(gram + 1e-13 * np.diag(np.diagonal(gram)))[0]
        matrix = self.matrix.turned(inverse) if isinstance(self.matrix, InPlace) else self.matrix @ inverse
        return Terms(matrix, self.to_raw @ inverse, np.linalg.inv(inverse) @ self.from_raw)


def read_terms(data: Data, columns: np.ndarray, scaling: Scaling | None = None) -> Terms:
    """Build the standardised terms from those columns alone, and the intercept if there is one."""
    (n, p), first = data.X.shape, int(data.fit_intercept)
    part = data if len(columns) == p else data.of(columns)
    scaling, kept = scaling or robust_scaling(part.at(0)), np.concatenate([np.zeros(first, np.intp), 1 + columns])
    if isinstance(part.X, SparseFeatures):
        return _sparse_terms(part.X, scaling, kept, 1 + p)
    matrix: Any
    if isinstance(part.X, DeviceFeatures) and (part.X.layout.axes or n * p > _MOST_DOWNLOADED):
        matrix = InPlace(part.X, scaling[:2], first)
    else:
        matrix = np.empty((n, len(kept)))

    def copy(rows: slice) -> None:
        matrix[rows, :first] = 1
        np.multiply(part.X.rows(rows) - scaling.centre, scaling.scale, out=matrix[rows, first:])

    if isinstance(matrix, np.ndarray):
        part.X.map_chunks(copy)
    to_raw, from_raw, own = np.zeros((1 + p, len(kept))), np.zeros((len(kept), 1 + p)), np.arange(len(kept))
    to_raw[kept, own] = np.concatenate([np.ones(first), scaling.scale])
    from_raw[own, kept] = 1 / to_raw[kept, own]
    to_raw[0, first:], from_raw[:first, 1 + columns] = -scaling.centre * scaling.scale, scaling.centre
    return Terms(matrix, to_raw, from_raw)


def _sparse_terms(X: SparseFeatures, scaling: Scaling, kept: np.ndarray, n_raw: int) -> Terms:
    from scipy.sparse import csr_array, hstack

    first, own = len(kept) - X.shape[1], np.arange(len(kept))
    scale, centre = np.concatenate([np.ones(first), scaling.scale]), np.concatenate([np.zeros(first), scaling.centre])
    to_raw = csr_array((np.r_[scale, -centre * scale], (np.r_[kept, 0 * own], np.r_[own, own])), (n_raw, len(kept)))
    from_raw = csr_array((np.r_[1 / scale, centre], (np.r_[own, 0 * own], np.r_[kept, kept])), (len(kept), n_raw))
    to_raw.eliminate_zeros()
    raw = hstack([csr_array(np.ones((X.shape[0], first))), X.by_row], "csr", np.float64)
    return Terms(raw @ to_raw[kept], to_raw, from_raw)


@dataclass(frozen=True)
class InPlace:
    """An InPlace acts as the matrix of terms for an X that stays on its devices.

    Its rows are the standardised (1, x), without the 1 unless `first` is 1, and times `basis` if there is one.
    """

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
        """Return `left @ self`, summed over the rows of all processes; or for a sparse `left`, of this one alone."""
        if not isinstance(left, np.ndarray):
            size, left = max(_FETCHED_ENTRIES // self.shape[1], 1), left.tocsc()
            return sum(left[:, at : at + size] @ self[at : at + size] for at in range(0, self.shape[0], size))
        by_column = self.X.transposed_product(left.T, self.units).T
        total = np.hstack([*[self.X.layout.peers.sum(left.sum(axis=1, keepdims=True))] * self.first, by_column])
        return total if self.basis is None else total @ self.basis

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        terms = Scaling(*self.units, 1.0).terms(self.X.rows(rows))[:, 1 - self.first :]
        return terms if self.basis is None else terms @ self.basis

    def toarray(self) -> np.ndarray:
        return self[:]

    def gram(self, mass: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return self.X.gram(mass, self.units, None)[1 - self.first :, 1 - self.first :]
        return self.X.gram(mass, self.units, np.pad(self.basis, ((1 - self.first, 0), (0, 0))))

    def turned(self, basis: np.ndarray) -> "InPlace":
        return replace(self, basis=basis if self.basis is None else self.basis @ basis)
