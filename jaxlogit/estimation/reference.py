"""The likelihood as a function of `phi`: a row of weights on the terms for each class but the reference."""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.design import padded
from jaxlogit.estimation.model import Model
from jaxlogit.estimation.terms import MOST_COEFFICIENTS, Terms, read_terms
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features
from jaxlogit.model import Params
from jaxlogit.preparation.answers import stacked
from jaxlogit.preparation.evaluation import (
    class_logs,
    score_curvature,
    score_gradient,
    score_hessians,
    summed_loss,
)
from jaxlogit.preparation.placement import rounded_up
from jaxlogit.row_loss import coupled_hessian
from jaxlogit.tracing import in_float64

MOST_MODEL_ENTRIES = 2**26  # rows times terms times the square of the classes less one
_RULED_OUT = 1e3  # a score this far down has a probability of exactly 0

_coupled_hessian = jax.jit(coupled_hessian)


class Likelihood(NamedTuple):
    """A Likelihood holds the terms and labels of the rows with some weight. It shares no array with the caller."""

    terms: Terms
    data: Data  # without X
    others: np.ndarray  # the classes that have a row of phi
    whole: Data | None = None  # as the caller gave them, if X lies on devices

    def logs(self, phi: np.ndarray) -> np.ndarray:
        """Return the log-probabilities, (K, n)."""
        return class_logs(self.data, self._scores(phi).T.reshape(-1, self.terms.matrix.shape[0]))

    def _scores(self, phi: np.ndarray) -> np.ndarray:
        """Return the scores as a loss takes them: (n,), or (n, K)."""
        scores = self.terms.matrix @ phi.T
        scores = scores[:, 0] if len(phi) == 1 else np.insert(scores.T, self.reference, 0, axis=0).T
        return scores if self.data.offset is None else scores + self.data.offset

    @property
    def reference(self) -> int:
        return sum(range(len(self.others) + 1)) - int(self.others.sum())

    def cross_entropy(self, logs: np.ndarray) -> float:
        own = -np.einsum("kn,nk,n->", logs, self.data.labels.shares(slice(None)), self.data.weights())
        return float(self.data.peers.sum(own))

    def cost(self, phi: np.ndarray, logs: np.ndarray) -> float:
        """Return the loss at phi, whose log-probabilities are `logs`."""
        data = self.data
        if data.loss.is_logistic:
            return self.cross_entropy(logs)
        return float(data.peers.sum(summed_loss(data.loss, self._scores(phi), data.labels.targets, data.weights())))

    def residuals(self, phi: np.ndarray) -> np.ndarray:
        """Return the cost's gradient with respect to the scores of the classes in phi: (m, n)."""
        with in_float64():
            by_score = score_gradient(self.data, self._scores(phi))
        return by_score[None] if len(phi) == 1 else by_score.T[self.others]

    def curvature(self, phi: np.ndarray, logs: np.ndarray, expected: bool = False) -> np.ndarray:
        """Return each row's Hessian in the scores of the classes in phi, (m, m, n), or its mean under the model."""
        if self.data.loss.is_logistic:
            return score_curvature(logs[self.others])
        y = np.exp(logs[1] if len(phi) == 1 else logs.T) if expected else self.data.labels.targets
        hessians = score_hessians(self.data.loss, self._scores(phi), y)
        return hessians if len(phi) == 1 else hessians[np.ix_(self.others, self.others)]

    def information(self, phi: np.ndarray, logs: np.ndarray, expected: bool = False) -> np.ndarray:
        data = self.data
        if not data.loss.couples_rows:
            return self.terms.gram(self.curvature(phi, logs, expected) * data.weights())
        with in_float64():
            targets = data.labels.targets.astype(np.float64)
            return np.asarray(
                _coupled_hessian(data.loss, self._scores(phi), targets, data.weights(), self.terms.matrix)
            )

    def well_conditioned(self) -> "Likelihood":
        """Make the terms orthogonal, if they are so nearly collinear that a Gram matrix would lose its digits."""
        weight, (n, d) = self.data.weights(), self.terms.matrix.shape
        must_stay_sparse = hasattr(self.terms.matrix, "tocsr") and n * d > MOST_MODEL_ENTRIES
        if must_stay_sparse or self.terms.is_well_conditioned(weight):
            return self
        return self._replace(terms=self.terms.orthogonalized(weight / self.data.labels.totals.sum()))

    def ruling_out(self, impossible: np.ndarray) -> "Likelihood":
        """Return the limiting likelihood, in which the classes that `impossible` (K, n) marks have no probability."""
        shift = -_RULED_OUT * (impossible.T if len(impossible) > 2 else 1.0 * impossible[1] - impossible[0])
        offset = shift if self.data.offset is None else self.data.offset + shift
        return self._replace(data=replace(self.data, offset=offset))

    def to_phi(self, params: Params) -> np.ndarray:
        return (self.terms.from_raw @ against(params, self.others)).T

    def to_params(self, phi: np.ndarray) -> Params:
        raw = self.terms.to_raw @ phi.T
        if len(phi) == 1:
            return Params(raw[1:, 0], raw[0, 0])
        raw = np.insert(raw, self.reference, 0, axis=1)
        raw -= raw.mean(axis=1, keepdims=True)
        return Params(raw[1:], raw[0])

    def model(self, job: str) -> Model:
        """Return a dense, padded `Model` for the compiled solvers, which hold all rows at once."""
        (n, d), m, matrix, data = self.terms.matrix.shape, len(self.others), self.terms.matrix, self.data
        data.peers.refuse(job)
        require_model_size(n, d, m, job)
        rows, offset = (
            rounded_up(n, 128),
            np.zeros((n, *data.labels.score_shape)) if data.offset is None else data.offset,
        )
        columns = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), data.labels.targets, offset
        terms, y, offset = (padded(column, rows) for column in columns)
        weight, coding = (
            np.concatenate([data.weights(), np.zeros(rows - n)]),
            np.eye(m + 1)[self.others] if m > 1 else np.ones((1, 1)),
        )
        return Model(terms, y.astype(np.float64), weight, offset, coding, data.loss)


def require_model_size(n_rows: int, n_terms: int, n_others: int, job: str) -> None:
    if (size := n_rows * n_terms * n_others**2) > MOST_MODEL_ENTRIES or n_terms * n_others > MOST_COEFFICIENTS:
        raise ValueError(
            f"{job} needs {n_terms * n_others:,} coefficients and a table of {size:,} entries, and the limits are "
            f"{MOST_COEFFICIENTS:,} and {MOST_MODEL_ENTRIES:,}. Use fewer rows, columns or classes."
        )


def against(params: Params, others: np.ndarray) -> np.ndarray:
    """Return the intercept and weights of the classes `others`, less those of the remaining class: (1 + p, m)."""
    theta = stacked(params).astype(np.float64, copy=False)
    return theta[:, None] if theta.ndim == 1 else theta[:, others] - np.delete(theta, others, axis=1)


def read_likelihood(data: Data, columns: np.ndarray, reference: int = 0) -> Likelihood:
    """Build the likelihood from those columns, and from the rows that have a nonzero weight."""
    whole = replace(data, device=None, recoding=None) if data.X.spread else None
    if data.n_counted_rows < data.n_rows:
        data = data.on(np.flatnonzero(data.weights()))
    weight, offset, targets = copy(data.weight), copy(data.offset), copy(data.labels.targets)
    rest: Any = {"weight": weight, "offset": offset, "labels": data.labels._replace(targets=targets), "device": None}
    rest["recoding"] = None  # which holds the caller's X
    others = np.delete(np.arange(len(data.labels.classes)), reference)
    return Likelihood(
        read_terms(data, columns), replace(data, X=Features.unread(data.X.shape, data.X.dtype), **rest), others, whole
    )
