"""The search for one label's alpha: scoring a grid on held-out rows, and choosing from it."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.execution.jobs import Count, run_in_threads
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.selection.approximate import Approximation
from jaxlogit.selection.folds import Split
from jaxlogit.selection.grid import Grid
from jaxlogit.selection.per_label import walk_together
from jaxlogit.selection.results import CrossValidation, Path
from jaxlogit.selection.scoring import Metric
from jaxlogit.selection.solver import PathSolver, collect
from jaxlogit.status import Status

_MOST_EXTENSIONS = 4  # of a default grid whose least alpha is the best


class _Scored(NamedTuple):
    """A _Scored holds held-out scores, in arrays indexed by l1_ratio, alpha and, for the `fold_` ones, fold."""

    scores: np.ndarray
    std_err: np.ndarray
    fold_scores: np.ndarray
    fold_status: np.ndarray
    paths: list[Path]  # on all rows, for every l1_ratio or for none


@dataclass
class Search:
    """A Search chooses among the alphas of a grid for each l1_ratio. Without `splits` it approximates leave-one-out."""

    data: Data
    ratios: list[float]
    grids: list[Grid]
    splits: list[Split]
    scoring: str
    metric: Metric
    weight_kind: str | None
    tol: float | None
    max_steps: int

    def __post_init__(self) -> None:
        self.data = replace(self.data, weight=self.data.weights())  # so that the refit shares the folds' compiled code
        self.fold_weights, self.missing = _inspect(self.data, self.splits, self.metric, self.scoring)

    @property
    def n_fits(self) -> int:
        per_alpha = len(self.ratios) * max(int(np.count_nonzero(self.fold_weights)), 1) + bool(self.splits)
        return per_alpha * len(self.grids[0].alphas)

    def finish(self, known: _Scored | None, can_extend: bool, count: Count) -> CrossValidation:
        """Score the grids, unless that is `known`, and go on to lower alphas while the least is the best."""
        grids, tasks = self.grids, [self.data.with_l1_ratio(ratio) for ratio in self.ratios]
        for extensions_left in reversed(range(1 + _MOST_EXTENSIONS * can_extend)):
            table, widest = np.array([grid.alphas for grid in grids]), self.data.with_l1_ratio(max(self.ratios))
            solver = PathSolver.prepare(widest, table, self.tol, self.max_steps, always_rotate=not self.splits)
            with solver.cache:
                found = known or (self._by_folds if self.splits else self._by_approximation)(solver, tasks, count)
                losses = self.metric.sign * found.scores
                row, best, simplest = _choose(table, losses, found.std_err)
                if not (extensions_left and _is_still_falling(table[row], losses[row], best, found.std_err[row, best])):
                    refit = partial(solver.path, tasks[row], grids[row])
                    path = found.paths[row] if found.paths else run_in_threads([refit], count)[0]
                    break
            grids[row], known = grids[row].extended(), None
        test_rows = [split.test for split in self.splits]
        return CrossValidation(
            self.scoring, np.array(self.ratios), table, *found[:4], self.missing, test_rows, path, best, simplest
        )

    def pooled(self, results: dict[tuple[int, int], tuple[Any, Any]], paths: list[Path]) -> _Scored:
        """Pool the scores and statuses of each l1_ratio and fold."""
        shape, usable = (
            (len(self.grids), len(self.grids[0].alphas), len(self.splits)),
            np.flatnonzero(self.fold_weights),
        )
        fold_scores, fold_status = np.full(shape, np.nan), np.full(shape, int(Status.INVALID_INPUT))
        for (row, fold), result in results.items():
            fold_scores[row, :, fold], fold_status[row, :, fold] = result
        return _Scored(*_pooled(fold_scores[..., usable], self.fold_weights[usable]), fold_scores, fold_status, paths)

    def _by_folds(self, solver: PathSolver, tasks: list[Data], count: Count) -> _Scored:
        places = [(row, int(fold)) for row in range(len(tasks)) for fold in np.flatnonzero(self.fold_weights)]
        jobs: list[Any] = [
            partial(solver.score, self.ratios[row], self.grids[row], self.splits[fold], self.metric)
            for row, fold in places
        ]
        jobs += [partial(solver.path, tasks[0], self.grids[0])] * (len(tasks) == 1)
        results = run_in_threads(jobs, count, bool(solver.data.axes))
        return self.pooled(dict(zip(places, results, strict=False)), results[len(places) :])

    def _by_approximation(self, solver: PathSolver, tasks: list[Data], count: Count) -> _Scored:
        paths, results = [], []
        for task, grid in zip(tasks, self.grids, strict=True):
            watcher = Approximation(solver.data.with_l1_ratio(task.penalty.l1_ratio), self.weight_kind, self.metric)
            paths.append(solver.path(task, grid, count, watcher))
            results.append(np.array(watcher.results)[np.argsort(grid.order)])
        scores, std_err = np.moveaxis(np.array(results), -1, 0)
        if np.isnan(scores).all():
            raise ValueError(
                f"folds='alo' needs an optimum, but {paths[0][0].status.message}. Or use a number of folds."
            )
        return _Scored(scores, std_err, np.zeros((*scores.shape, 0)), np.zeros((*scores.shape, 0), int), paths)


def score_together(searches: list[Search], count: Count) -> list[Any]:
    """Score the one grid of each label's search, with the labels' fits in batches."""
    first, alphas = searches[0], np.array([search.grids[0].descending for search in searches])
    results: list[dict[tuple[int, int], Any]] = [{} for _ in searches]
    for fold, split in enumerate(first.splits):
        usable = [at for at, search in enumerate(searches) if search.fold_weights[fold]]
        shared, share = split.training_data(first.data), split.share(first.data)
        training = [replace(searches[at].data.reweighted(shared.weights()), penalty=shared.penalty) for at in usable]
        if not usable:
            continue
        segments = walk_together(training, share * alphas[usable], first.tol, first.max_steps, count)
        for at, segment in zip(usable, segments, strict=True):
            scores, as_given = (
                split.held_out(searches[at].data, first.metric).score(segment),
                np.argsort(searches[at].grids[0].order),
            )
            results[at][0, fold] = scores[as_given], segment.status[as_given]
    whole = walk_together([search.data for search in searches], alphas, first.tol, first.max_steps, count)
    return [
        search.pooled(own, [collect(search.data, search.grids[0], [segment])])
        for search, own, segment in zip(searches, results, whole, strict=True)
    ]


def _inspect(
    data: Data, splits: list[Split], metric: Metric, scoring: str
) -> tuple[np.ndarray, dict[int, tuple[Hashable, ...]]]:
    """Return each fold's test weight, or 0 if it cannot be scored, and the classes that folds cannot train on."""
    weights, missing, labels = np.zeros(len(splits)), {}, data.observed.labels
    least = 2 if data.origins is None else len(labels.classes)
    for fold, split in enumerate(splits):
        totals, held_out = split.trained_totals(data), split.held_out(data, metric)
        weights[fold] = held_out.weight * (np.count_nonzero(totals) >= least and held_out.can_be_scored())
        if len(lost := labels.classes[(totals == 0) & (labels.totals > 0)]):
            missing[fold] = tuple(lost.tolist())
    needs = (
        f"{'two' if least == 2 else 'all'} classes to train on, and {'two' if scoring == 'auc' else 'a row'} to test on"
    )
    if splits and not weights.any():
        raise ValueError(f"No fold can be scored by {scoring}: each needs {needs}. Use other folds.")
    if scored := [fold for fold in missing if weights[fold]]:
        lost_anywhere = listing(dict.fromkeys(label for fold in scored for label in missing[fold]))
        message = (
            f"There is no training row of a class ({lost_anywhere}) in {_folds(scored)}, so it is not scored there."
        )
        warnings.warn(f"{message} See .missing_classes.", stacklevel=5)
    if not weights.all():
        skipped = _folds(np.flatnonzero(weights == 0).tolist())
        warnings.warn(f"The scores leave out {skipped}: a fold needs {needs}.", stacklevel=5)
    return weights, missing


def _folds(numbers: list[int]) -> str:
    return f"fold{'s' * (len(numbers) > 1)} {listing(numbers)}"


def _pooled(fold_scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean over folds and its standard error, as glmnet computes them."""
    mean = np.average(fold_scores, axis=-1, weights=weights)
    variance = np.average((fold_scores - mean[..., None]) ** 2, axis=-1, weights=weights)
    return mean, np.sqrt(variance / (len(weights) - 1 or np.nan))


def _is_still_falling(alphas: np.ndarray, losses: np.ndarray, best: int, std_err: float) -> bool:
    """Tell whether the least alpha is the best, and a lesser one promises more.

    Near the unpenalised fit, each tenfold fall in alpha gains a tenth as much as the one before.
    """
    if best < max(len(alphas) - 1, 1):
        return False
    last, before = np.diff(np.interp(np.log10(alphas[-1]) + np.arange(3), np.log10(alphas[::-1]), losses[::-1]))
    return bool(last > max(before, 1e-7) or last > max(std_err, 0.01 * abs(losses[best])))


def _choose(alphas: np.ndarray, losses: np.ndarray, std_err: np.ndarray) -> tuple[int, int, int]:
    """Return the row of the best l1_ratio, and the positions in it of two alphas.

    They are the largest with the best loss, and the largest within a standard error of that loss.
    """
    losses = np.where(np.isnan(losses), np.inf, losses)
    row = int(losses.min(axis=1).argmin())

    def largest_within(margin: float) -> int:
        return int(np.where(losses[row] <= losses[row].min() + margin + 1e-13, alphas[row], -1).argmax())

    best = largest_within(0)
    return row, best, largest_within(np.nan_to_num(std_err[row, best]))
