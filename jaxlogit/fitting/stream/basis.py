"""For a stream with nearly collinear columns, coordinates in which its Hessian keeps its digits."""

from typing import NamedTuple

import numpy as np

from jaxlogit.fitting.aliasing import near_combinations
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.features import SparseFeatures
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.solver.piecemeal import Sums


class Basis(NamedTuple):
    """theta = matrix @ u. It swaps each such column for the part of it that the others do not explain.

    The ridge is then no sum over the coordinates, and so joins the smooth part of the cost.
    """

    matrix: np.ndarray
    ridge: np.ndarray  # for each term of theta

    @staticmethod
    def find(sample: Data, scaling: Scaling) -> "Basis | None":
        if not sample.penalty.is_smooth or isinstance(sample.X, SparseFeatures):
            return None
        terms, rests = near_combinations(sample, scaling)
        matrix = np.eye(sample.theta_shape[0])
        matrix[:, terms] = rests
        return Basis(matrix, np.concatenate([[0], scaling.ridge(sample)[1:]])) if len(terms) else None

    def penalty(self, u: np.ndarray) -> float:
        return float(np.sum(self.ridge * (self.matrix @ u).T ** 2) / 2)

    def with_penalty(self, sums: Sums, u: np.ndarray) -> Sums:
        pull = self.matrix.T @ (self.ridge * (self.matrix @ u).T).T
        hessian = np.kron(self.matrix.T * self.ridge @ self.matrix, np.eye(u.size // len(u)))
        curvature = None if sums.curvature is None else sums.curvature + hessian
        return sums._replace(value=sums.value + self.penalty(u), grad=sums.grad + pull.ravel(), curvature=curvature)
