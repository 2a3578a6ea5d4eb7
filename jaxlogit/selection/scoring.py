"""How well a path predicts rows that it has not seen."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data
from jaxlogit.preparation.answers import PathSegment
from jaxlogit.preparation.evaluation import log_probabilities

_MOST_SCORES = 2**22  # held at once


class Metric(NamedTuple):
    """A Metric scores predictions against the labels.

    `by_class` takes log-probabilities (K, alphas, n) to what each row would score if it were of each class.
    """

    by_class: Callable[[np.ndarray], np.ndarray] | None  # None for the AUC, which is no mean over rows
    sign: int  # 1 if less is better

    def measure(self, log_p: np.ndarray, mass: np.ndarray) -> np.ndarray:
        """Return the metric at each alpha. `mass` is each row's weight in each class, (K, n), adding up to 1."""
        return _auc(log_p, mass) if self.by_class is None else np.einsum("kan,kn->a", self.by_class(log_p), mass)


def _brier(log_p: np.ndarray) -> np.ndarray:
    p = np.exp(log_p)
    total = 1 - 2 * p + np.sum(p**2, axis=0)
    return total / 2 if len(p) == 2 else total  # with two classes, the convention is to count the event alone


def _accuracy(log_p: np.ndarray) -> np.ndarray:
    predicted = log_p[1] >= log_p[0] if len(log_p) == 2 else log_p.argmax(axis=0)
    return predicted == np.arange(len(log_p))[:, None, None]


def _auc(log_p: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Return the AUC at each alpha. With K classes, it is the mean over each present class against the rest."""
    present = np.flatnonzero(mass.sum(axis=1))
    if len(present) < 2:
        return np.full(log_p.shape[1], np.nan)
    if len(log_p) == 2:
        return np.array([_area(odds, mass[1], mass[0]) for odds in log_p[1] - log_p[0]])
    return np.mean([[_area(row, mass[k], mass.sum(axis=0) - mass[k]) for row in log_p[k]] for k in present], axis=0)


def _area(rank: np.ndarray, events: np.ndarray, others: np.ndarray) -> float:
    """Return the chance that an event outranks a non-event, with ties counting half."""
    level = np.unique(rank, return_inverse=True)[1]
    events, others = np.bincount(level, events), np.bincount(level, others)
    return float(events @ (np.cumsum(others) - others / 2) / (events.sum() * others.sum()))


METRICS = {
    "log_loss": Metric(np.negative, 1),
    "accuracy": Metric(_accuracy, -1),
    "auc": Metric(None, -1),
    "brier": Metric(_brier, 1),
}


class HeldOut:
    """A HeldOut scores test rows, without the classes that the training rows lack: no alpha could predict those."""

    def __init__(self, data: Data, rows: np.ndarray, trained_totals: np.ndarray, metric: Metric) -> None:
        mass = data.labels.shares(rows).T * data.weights()[rows] * (trained_totals > 0)[:, None]
        self.weight, self.metric, self.X = float(mass.sum()), metric, data.X.take(rows)
        self.mass = mass / (self.weight or 1)
        self.offset = None if data.offset is None else data.offset[rows].T.reshape(-1, 1, len(rows))

    def can_be_scored(self) -> bool:
        return self.weight > 0 and bool(np.isfinite(self.metric.measure(np.zeros_like(self.mass)[:, None], self.mass)))

    def score(self, segment: PathSegment) -> np.ndarray:
        """Return the metric at each of the segment's alphas."""
        X = self.X if len(segment.columns) == self.X.shape[1] else self.X.take(columns=segment.columns)
        n_scores, size, parts = math.prod(segment.coef.shape[2:]), max(_MOST_SCORES // self.mass.size, 1), []
        for start in range(0, len(segment.status), size):
            coef, intercept = segment.coef[start : start + size], segment.intercept[start : start + size]
            by_column = coef.reshape(len(coef), X.shape[1], n_scores).transpose(1, 2, 0)
            s = X.product(by_column.reshape(X.shape[1], intercept.size)).T + intercept.T.reshape(-1, 1)
            s = np.ascontiguousarray(s).reshape(n_scores, len(coef), -1) + (0 if self.offset is None else self.offset)
            parts.append(self.metric.measure(log_probabilities(s), self.mass))
        return np.concatenate(parts)
