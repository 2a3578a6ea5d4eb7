"""Leaving out the empty columns of a sparse X, as hashed features have. The solver's vectors would be mostly those."""

from typing import NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.model import Params
from jaxlogit.preparation.answers import PathSegment

_LEAST_COLUMNS = 2048  # fewer empty ones cost less than leaving them out


class Narrowing(NamedTuple):
    columns: np.ndarray  # those that stay

    @staticmethod
    def find(data: Data) -> "Narrowing | None":
        """None where that would save little. A column goes only if the penalty is sure to hold its weight at 0."""
        if not isinstance(data.X, SparseFeatures) or (p := data.X.shape[1]) < 2 * _LEAST_COLUMNS:
            return None
        matrix, stays = data.X.matrix, data.penalty.is_unpenalised | (data.penalty.nearest_zero != 0)
        if matrix.nnz > 20 * p:  # the vectors are then a small part of a step
            return None
        stays[matrix.indices if matrix.format == "csr" else np.diff(matrix.indptr) > 0] = True
        # Some empty ones fill it up to one of a few sizes, so that similar fits share compiled code.
        count = int(stays.sum())
        step = max(1 << count.bit_length() >> 2, _LEAST_COLUMNS)
        if (size := -(-(count + 1) // step) * step) > 0.7 * p:
            return None
        stays[np.flatnonzero(~stays)[: size - count]] = True
        return Narrowing(np.flatnonzero(stays))

    def narrow(self, params: Params | None) -> Params | None:
        return None if params is None else Params(params.coef[self.columns], params.intercept)

    def widen(self, segment: PathSegment) -> PathSegment:
        aliased, separating = (None if named is None else self.columns[named] for named in segment[-2:])
        return segment._replace(columns=self.columns[segment.columns], aliased=aliased, separating=separating)
