"""How well a path predicts rows that it has not seen."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features, listing
from jaxlogit.model import Params, level_logs
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import class_logs, summed_loss
from jaxlogit.threads import chunks

_MOST_SCORES = 2**22  # held at once


class Metric(NamedTuple):
    """A Metric scores predictions against the labels.

    `by_class` takes log-probabilities (K, alphas, n) to what each row would score if it were of each class.
    """

    by_class: Callable[[np.ndarray], np.ndarray] | None  # None for the AUC, which is no mean over rows
    sign: int  # 1 if less is better
    is_own_loss: bool = False  # whether it is the mean of the fit's loss instead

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


def read_scoring(scoring: Any, data: Data) -> tuple[str, Metric]:
    """Choose the metric. The scores of a loss that is no likelihood need not be log-odds, so it scores itself."""
    scoring = ("log_loss" if data.loss.is_likelihood else "loss") if scoring is None else scoring
    if not isinstance(scoring, str) or scoring not in (*METRICS, "loss"):
        raise ValueError(f"scoring must be one of {listing([*METRICS, 'loss'])}, but is {scoring!r}.")
    if data.loss.couples_rows and scoring not in ("log_loss", "loss"):
        raise ValueError("With strata, scoring is 'log_loss': minus the conditional log-likelihood of a stratum.")
    own = METRICS["log_loss"]._replace(is_own_loss=not data.loss.is_likelihood)
    return scoring, METRICS.get(scoring, own)


class HeldOut:
    """A HeldOut scores test rows, without the classes that the training rows lack: no alpha could predict those."""

    def __init__(self, data: Data, rows: np.ndarray, trained_totals: np.ndarray, metric: Metric) -> None:
        self.data, data = data, data if data.origins is None else data.observed
        mass = data.labels.shares(rows).T * data.weights()[rows] * (trained_totals > 0)[:, None]
        self.weight, self.metric, self.X = float(mass.sum()), metric, data.X.take(rows)
        self.mass = mass / (self.weight or 1)
        self.offset = None if data.offset is None else data.offset[rows].T.reshape(-1, 1, len(rows))

    def can_be_scored(self) -> bool:
        return self.weight > 0 and bool(np.isfinite(self.metric.measure(np.zeros_like(self.mass)[:, None], self.mass)))

    def score(self, segment: Answer) -> np.ndarray:
        """Return the metric at each of the segment's alphas."""
        recoding, parts = self.data.recoding, []
        if recoding and recoding.n_thresholds:
            intercept = segment.params.intercept
            (coef, _), thresholds = recoding.decode(Params(segment.all_weights(len(recoding.shift)), intercept))
            segment = segment._replace(params=Params(coef, intercept), columns=None)
        for at, s in _scores(self.X, self.offset, segment, self.mass.size):
            if recoding and recoding.n_thresholds:
                parts.append(self.metric.measure(level_logs(s - thresholds[at].T[..., None]), self.mass))  # type: ignore[index]
            else:
                parts.append(self.metric.measure(class_logs(self.data, s), self.mass))
        return np.concatenate(parts)


class HeldOutLoss:
    """A HeldOutLoss scores test rows by the fit's own loss: its mean over the rows, or over the strata."""

    def __init__(self, data: Data, rows: np.ndarray, trained_totals: np.ndarray, _: Metric) -> None:
        if (
            data.recoding and data.recoding.units is not None
        ):  # the loss takes all rows, and those of training get no weight
            self.weights = data.weights() * np.isin(data.recoding.origins, rows)  # type: ignore[arg-type]
            self.data, self.weight = data, float(self.weights[np.diff(data.recoding.units, prepend=-1) > 0].sum())
        else:
            self.data = data.on(rows)
            self.weights = self.data.weights() * (trained_totals > 0)[self.data.labels.likeliest()]
            self.weight = float(self.weights.sum())

    def can_be_scored(self) -> bool:
        return self.weight > 0

    def score(self, segment: Answer) -> np.ndarray:
        data, totals = self.data, []
        offset = None if data.offset is None else data.offset.T.reshape(-1, 1, len(data.offset))
        for _, s in _scores(data.X, offset, segment, len(self.weights) * len(data.labels.classes)):
            rows = s.transpose(1, 2, 0).reshape(s.shape[1], -1, *data.labels.score_shape)
            totals += [summed_loss(data.loss, own, data.labels.targets, self.weights) for own in rows]
        return np.array(totals) / self.weight


def _scores(X: Features, offset: Any, segment: Answer, entries: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some of the segment's alphas at a time, with the rows' scores at them: (scores, alphas, rows)."""
    X = X if segment.columns is None else X.take(columns=segment.columns)
    n_scores = math.prod(segment.params.coef.shape[2:])
    for at in chunks(0, len(segment.status), max(_MOST_SCORES // entries, 1)):
        coef, intercept = (array[at] for array in segment.params)
        by_column = coef.reshape(len(coef), X.shape[1], n_scores).transpose(1, 2, 0)
        s = X.product(by_column.reshape(X.shape[1], intercept.size)).T + intercept.T.reshape(-1, 1)
        yield at, np.ascontiguousarray(s).reshape(n_scores, len(coef), -1) + (0 if offset is None else offset)
