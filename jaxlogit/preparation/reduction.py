"""Equivalent problems with fewer columns.

A sparse X can do without its empty columns, as hashed features have. An L2 penalty keeps the weights in the span of
the rows, so a wide table can be turned into a square one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import SparseFeatures, read_features
from jaxlogit.inputs.penalty import Regularization
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer

_LEAST_COLUMNS = 2048  # fewer empty ones cost less than leaving them out
_MOST_ENTRIES = 2**26  # of X: the rotation takes three float64 copies
_ROWS_PER_FIT = 100  # rotating takes as long as one fit to the wide table for this many rows


class Narrowing(NamedTuple):
    """A Narrowing leaves the empty columns out of a sparse X, and puts them back into the answers."""

    columns: np.ndarray  # those that stay

    @staticmethod
    def find(data: Data) -> "Narrowing | None":
        """Choose the columns to keep, or return None where leaving out the empty ones would save little.

        A column goes only if the penalty is sure to hold its weight at 0.
        """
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

    def widen(self, fits: Answer) -> Answer:
        return fits.renumbered(self.columns)._replace(columns=self.columns[fits.used])


def rotate(data: Data, alphas: np.ndarray, always: bool = False) -> tuple[Data, Callable[[Answer], Answer]]:
    """Rotate a wide ridge problem into its row space, and return it with a function that turns several fits back.

    Where that would not pay, both change nothing. It pays for enough alphas, or `always` where the wide table itself is
    of no use.
    """
    (n, p), penalty = data.X.shape, data.penalty
    turned, kept = np.flatnonzero(penalty.factors), np.flatnonzero(penalty.factors == 0)
    is_ridge = penalty.l1_ratio == 0 and not penalty.is_bounded.any() and alphas.all()
    pays = len(turned) > max(2 * n, 256) and n * p <= _MOST_ENTRIES and (always or 1 + n / _ROWS_PER_FIT < alphas.size)
    stays = data.axes or (data.X.spread and not always)  # the host rotates, and a GPU is quicker without that
    stays = stays or (penalty.deviations is not None and not always)  # each fold has deviations of its own
    if not (is_ridge and pays) or isinstance(data.X, SparseFeatures) or stays:
        return data, lambda fits: fits
    data.X.require_finite()
    X = data.X.rows(slice(0, n)).astype(np.float64, copy=False)
    centre = data.fit_intercept * X[np.argmax(data.weights())]
    # Householder's method keeps small columns accurate beside huge ones only if the huge ones come first.
    turned = turned[np.argsort(-(np.abs(X - centre).max(axis=0)[turned] / np.sqrt(penalty.l2_factors[turned])))]
    scale = penalty.l2_factors[turned] ** -0.5
    axes, triangle = np.linalg.qr(((X[:, turned] - centre[turned]) * scale).T)

    def turn_back(fits: Answer) -> Answer:
        square = fits.all_weights(len(kept) + n)
        coef = np.zeros((len(square), p, *square.shape[2:]))
        coef[:, kept] = square[:, : len(kept)]
        coef[:, turned] = np.einsum("pr,ar...->ap...", axes * scale[:, None], square[:, len(kept) :], optimize=True)
        intercept = fits.params.intercept - np.tensordot(centre[turned], coef[:, turned], (0, 1))
        return fits.renumbered(kept)._replace(params=Params(coef, intercept), columns=None)

    factors, endless = np.repeat([0.0, 1.0], [len(kept), n]), np.full(len(kept) + n, np.inf)
    square_X = read_features(np.hstack([X[:, kept], triangle.T]))
    return replace(data, X=square_X, penalty=Regularization(penalty.alpha, 0.0, factors, -endless, endless)), turn_back
