"""Splitting the rows. A fold is a weight for each row, so X is never copied."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.arrays import read_count, read_seed, to_numpy
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.labels import read_ids
from jaxlogit.inputs.reading import read_row_ids, require_same_row_order
from jaxlogit.selection.scoring import HeldOut, HeldOutLoss, Metric

_FORMS = (
    "folds must be a number, 'alo', a label for each row, a list of (train, test) pairs, or a splitter such as KFold(5)"
)


class Split(NamedTuple):
    train: np.ndarray | None  # None for all rows but the test rows; a row that is listed twice counts twice
    test: np.ndarray

    def counts(self, data: Data) -> np.ndarray:
        """Count how often each of the caller's rows is trained on."""
        n = data.observed.X.shape[0]
        return 1 - np.bincount(self.test, minlength=n) if self.train is None else np.bincount(self.train, minlength=n)

    def training_data(self, data: Data) -> Data:
        counts, observed = self.counts(data), data.observed
        training = data.reweighted((counts if data.origins is None else counts[data.origins]) * data.weights())
        if data.penalty.deviations is None:
            return training
        own = observed.reweighted(counts * observed.weights()).standardized().penalty.deviations
        thresholds = data.penalty.deviations[: data.X.shape[1] - observed.X.shape[1]]
        return replace(training, penalty=data.penalty._replace(deviations=np.r_[thresholds, own]))

    def trained_totals(self, data: Data) -> np.ndarray:
        """Return the weight of each of the caller's classes among the training rows."""
        return data.observed.labels.reweighted(self.counts(data) * data.observed.weights()).totals

    def share(self, data: Data) -> float:
        """Return the training rows' share of the weight."""
        return float(np.average(self.counts(data), weights=data.observed.weights()))

    def held_out(self, data: Data, metric: Metric) -> HeldOut | HeldOutLoss:
        is_own = metric.is_own_loss or data.loss.couples_rows
        return (HeldOutLoss if is_own else HeldOut)(data, self.test, self.trained_totals(data), metric)


def read_splits(folds: Any, groups: Any, seed: Any, data: Data, X: Any, y: Any) -> list[Split]:
    """Read the folds, which are of the caller's rows. By default they keep any strata whole."""
    strata = data.recoding and data.recoding.strata
    if strata is None:
        return _read_splits(folds, groups, seed, data.observed, X, y)
    is_dealt = groups is None and isinstance(folds, Real)
    splits = _read_splits(folds, strata if is_dealt else groups, seed, data.observed, X, y)
    assert data.recoding and data.recoding.units is not None
    firsts = np.searchsorted(data.recoding.units, data.recoding.units)
    for number, split in enumerate(splits):
        counts = (split.counts(data) - np.bincount(split.test, minlength=data.observed.X.shape[0]))[data.origins]
        if (counts != counts[firsts]).any():
            raise ValueError(f"Fold {number} splits a stratum. Pass a number of folds, or keep each stratum in one.")
    return splits


def _read_splits(folds: Any, groups: Any, seed: Any, data: Data, X: Any, y: Any) -> list[Split]:
    n = data.X.shape[0]
    require_same_row_order(X, groups=groups, folds=folds)
    if isinstance(folds, str | type | None):
        raise ValueError(f"{_FORMS}, but is {folds!r}.")
    if isinstance(folds, Real):
        units = np.arange(n) if groups is None else read_row_ids(groups, "groups", X, data)
        return _dealt(data, units, read_count(folds, "folds", 2), read_seed(seed), groups is not None)
    if hasattr(folds, "split"):
        folds = folds.split(X, y, **({} if groups is None else {"groups": groups}))
    elif groups is not None:
        raise ValueError("groups cannot be used with ready-made folds. Pass a number of folds, or leave groups out.")
    entries = folds if hasattr(folds, "dtype") else list(folds)
    if len(entries) and isinstance(next(iter(entries)), str | Real | np.generic):
        ids = read_ids(entries, "folds", n)
        always_trained = np.ravel(entries)[ids.argmin()] == -1
        splits = [Split(None, np.flatnonzero(ids == fold)) for fold in range(int(always_trained), ids.max() + 1)]
    else:
        splits = [_read_split(pair, number, n) for number, pair in enumerate(entries)]
    if not splits:
        raise ValueError("folds is empty. A generator of splits can be used only once.")
    return splits


def _dealt(data: Data, units: np.ndarray, count: int, seed: int, grouped: bool) -> list[Split]:
    """Shuffle the rows or groups, sort them by class and rough size, and deal them out in turn."""
    rows = np.flatnonzero(data.weights())
    units = np.unique(units[rows], return_inverse=True)[1] if grouped else np.arange(len(rows))
    sizes = np.bincount(units)
    if len(sizes) < count:
        raise ValueError(f"{count:,} folds need as many {'groups' if grouped else 'rows'}, but there are {len(sizes)}.")
    # A group goes by the rarest class in it, since that is the one that could be missed.
    by_rarity, rarest = np.argsort(np.argsort(data.labels.totals)), np.full(len(sizes), len(data.labels.totals))
    np.minimum.at(rarest, units, by_rarity[data.labels.likeliest()[rows]])
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.lexsort((np.frexp(sizes[order])[1], rarest[order]))]
    fold_of_unit = np.empty(len(sizes), np.intp)
    fold_of_unit[order] = np.arange(len(sizes)) % count
    fold_of_row = fold_of_unit[units]
    return [Split(None, rows[fold_of_row == fold]) for fold in range(count)]


def _read_split(pair: Any, number: int, n: int) -> Split:
    sides = list(pair) if isinstance(pair, Iterable) else []
    if len(sides) != 2:
        raise ValueError(f"{_FORMS}, but its entry {number} is no pair. Put even a single pair in a list.")
    train, test = (_read_rows(side, f"Split {number}", n) for side in sides)
    if len(shared := test[np.isin(test, train, kind="table")]):
        raise ValueError(f"Split {number} has row {shared[0]} in both its training and its test rows.")
    return Split(train, test)


def _read_rows(side: Any, name: str, n: int) -> np.ndarray:
    rows = to_numpy(side, name)
    if rows.dtype == bool and rows.shape == (n,):
        rows = np.flatnonzero(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n:
        raise ValueError(f"{name} must give some rows on each side, as positions from 0 to {n - 1} or as a mask.")
    return rows.astype(np.intp, copy=False)
