"""How well a table's model fits its rows: residuals, influence, collinearity and predictive performance."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.extras import require
from jaxlogit.inputs.data import observation_weights
from jaxlogit.inputs.features import listing, read_features
from jaxlogit.inputs.penalty import read_regularization
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.selection.leave_one_out import LeaveOneOut
from jaxlogit.selection.scoring import METRICS

_RESIDUALS = "deviance", "pearson", "response"
_N_BINS = 10


class RowIndex(NamedTuple):
    """A RowIndex says which of the caller's rows a table was fitted to."""

    positions: np.ndarray
    n_rows: int
    index: Any = None  # of a pandas frame, at those positions

    @staticmethod
    def of(frame: Any, positions: np.ndarray, n_rows: int) -> "RowIndex":
        return RowIndex(positions, n_rows, frame.index[positions] if hasattr(frame, "iloc") else None)

    @property
    def labels(self) -> np.ndarray:
        return self.positions if self.index is None else np.asarray(self.index)

    def label(self, values: np.ndarray, columns: Any = None) -> Any:
        """Give values by the frame's index. If it has none, give a row for each of the caller's, with NaN in others."""
        if self.index is not None:
            pd = require("pandas", "An index")
            return pd.Series(values, self.index) if values.ndim == 1 else pd.DataFrame(values, self.index, columns)
        whole = np.full((self.n_rows, *values.shape[1:]), np.nan)
        whole[self.positions] = values
        return whole


def residuals(kind: Any, p: np.ndarray, shares: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return residuals as R's `glm` has them, from probabilities and observed shares, (n, K) each."""
    from scipy.special import rel_entr

    if kind not in _RESIDUALS:
        raise ValueError(f"kind must be one of {listing(_RESIDUALS)}, but is {kind!r}.")
    gap, is_binary = shares - p, p.shape[1] == 2
    if kind == "deviance":
        size = np.sqrt(2 * weight * np.maximum(rel_entr(shares, p).sum(axis=1), 0))
        return np.sign(gap[:, 1]) * size if is_binary else size
    if kind == "pearson":
        variance = p * p[:, ::-1] if is_binary else p
        gap = gap * np.sqrt(weight[:, None] / np.where(gap == 0, 1, variance))
    return gap[:, 1] if is_binary else gap


def influence(likelihood: Likelihood, phi: np.ndarray, weight_kind: str | None) -> dict[str, np.ndarray]:
    """Return each row's leverage and Cook's distance, which do not depend on the basis of the terms."""
    X = read_features(likelihood.terms.matrix[:])
    data = replace(likelihood.data, X=X, penalty=read_regularization(X), fit_intercept=False, recoding=None)
    coef = phi[0] if len(phi) == 1 else np.insert(phi, likelihood.reference, 0, axis=0).T
    approximation = LeaveOneOut(data, Answer(Params(coef, 0 * coef[0])))
    omitted = observation_weights(data, None if weight_kind == "trials" else weight_kind)
    parts = [(own.leverage, own.distance) for own in approximation.omissions(omitted, with_steps=True)]
    leverage, distance = np.concatenate(parts, axis=1)
    return {"leverage": leverage, "distance": distance}


def inflation(covariance: np.ndarray, groups: list[np.ndarray]) -> list[float]:
    """Return the generalised variance inflation factor of each group of estimates (Fox and Monette, 1992)."""
    scale = np.sqrt(np.diagonal(covariance))
    correlation = covariance / scale / scale[:, None]
    inverse = np.linalg.inv(correlation)
    blocks = (np.ix_(own, own) for own in groups)
    return [float(np.linalg.det(correlation[at] @ inverse[at])) if at[0].size else np.nan for at in blocks]


class Performance(NamedTuple):
    """A Performance holds measures of how well probabilities predict labels.

    `calibration_error` is the mean gap between predicted and observed shares, in ten bins of equal weight.
    """

    auc: float
    brier: float
    log_loss: float
    calibration_error: float


def performance(p: np.ndarray, shares: np.ndarray, weight: np.ndarray) -> Performance:
    """Measure probabilities against observed shares, (n, K) each. With K classes, each is set against the rest."""
    weight, errors = weight / weight.sum(), []
    for own, seen in zip(p.T[-1 if p.shape[1] == 2 else 0 :], shares.T[-1 if p.shape[1] == 2 else 0 :], strict=True):
        rank = np.unique(own, return_inverse=True)[1]  # so that equal probabilities share a bin
        middles = np.cumsum(mass := np.bincount(rank, weight)) - mass / 2
        errors.append(np.abs(np.bincount((_N_BINS * middles[rank]).astype(int), weight * (own - seen))).sum())
    logs, mass = np.log(np.maximum(p.T, 1e-300))[:, None], shares.T * weight
    auc, brier, log_loss = (float(METRICS[name].measure(logs, mass)[0]) for name in Performance._fields[:3])
    return Performance(auc, brier, log_loss, float(np.mean(errors)))
