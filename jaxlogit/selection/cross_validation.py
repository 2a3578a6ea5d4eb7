"""`jl.cross_validate`."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.execution.jobs import Count, run_in_threads
from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import default
from jaxlogit.fitting.fit import require_concrete
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.inputs.data import Data, read_l1_ratio, read_weight_kind
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.reading import read_data
from jaxlogit.selection.approximate import Approximation
from jaxlogit.selection.folds import Split, read_splits
from jaxlogit.selection.grid import Grid, read_grid
from jaxlogit.selection.path import warn_of_failures, warn_of_folds
from jaxlogit.selection.results import CrossValidation, Path
from jaxlogit.selection.scoring import METRICS, HeldOut, Metric
from jaxlogit.selection.solver import PathSolver
from jaxlogit.status import Status

_MOST_EXTENSIONS = 4  # of a default grid whose least alpha is the best


def cross_validate(
    X: Any,
    y: Any,
    *,
    folds: Any = 5,
    groups: Any = None,
    seed: int = 0,
    scoring: str = "log_loss",
    alphas: Any = None,
    l1_ratio: Any = 0.0,
    n_alphas: int = 100,
    min_ratio: float | None = None,
    sample_weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    bounds: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> CrossValidation:
    """Choose alpha by the score on held-out rows, and refit. Arguments not listed here are as for `jl.fit_path`.

    Args:
        folds: A number of stratified, shuffled folds; (n,) fold labels; (train, test) pairs of row positions or
            masks; a scikit-learn splitter; or "alo", to approximate leave-one-out from the fits to all rows.
        groups: (n,) labels. Rows with the same one stay in the same fold.
        seed: Seeds the shuffle.
        scoring: "log_loss" or "brier", where less is better; "accuracy" or "auc", where more is.
        l1_ratio: One value, or a list to choose from. By default each has its own alphas.
        weight_kind: What `sample_weight` means, which "alo" alone needs: "frequency", "trials" or "sampling".

    Each fold scales alpha by its share of the weight, so that alpha means the same as in the refit.

    >>> X = [[x] for x in range(20)]
    >>> cv = jl.cross_validate(X, [x + 8 * (x % 2) > 13 for x in range(20)], l1_ratio=1.0, n_alphas=10)
    >>> cv.alpha <= cv.alpha_1se, cv.fit.predict([[0], [19]]).tolist()
    (True, [False, True])
    """
    require_concrete("jl.cross_validate")
    if not isinstance(scoring, str) or scoring not in METRICS:
        raise ValueError(f"scoring must be one of {listing(METRICS)}, but is {scoring!r}.")
    ratios = [read_l1_ratio(ratio) for ratio in (l1_ratio if np.ndim(l1_ratio) else [l1_ratio])]
    if not ratios:
        raise ValueError("l1_ratio is empty. Give one value, or a list of values to choose from.")
    tol, budget = read_budget(tol, max_steps, default.MAX_STEPS, history=False)
    data = read_data(
        X,
        y,
        sample_weight=sample_weight,
        offset=offset,
        fit_intercept=fit_intercept,
        penalty_factor=penalty_factor,
        bounds=bounds,
        classes=classes,
        n_classes=n_classes,
    )
    data.peers.refuse("jl.cross_validate")
    metric, is_approximate = METRICS[scoring], isinstance(folds, str) and folds == "alo"
    if is_approximate:
        data.require_one_device("folds='alo'")
        _require_approximable(groups, metric)
        weight_kind = read_weight_kind(weight_kind, data)
    data = replace(data, weight=data.weights())  # so that the refit shares the folds' compiled code
    splits = [] if is_approximate else read_splits(folds, groups, seed, data, X, y)
    fold_weights, missing = _inspect(data, splits, metric, scoring) if splits else (np.zeros(0), {})
    tasks = [data.with_l1_ratio(ratio) for ratio in ratios]
    grids = [read_grid(task, alphas, n_alphas, min_ratio) for task in tasks]
    for extensions_left in reversed(range(1 + _MOST_EXTENSIONS * (alphas is None and min_ratio is None))):
        table = np.array([grid.alphas for grid in grids])
        solver = PathSolver.prepare(data.with_l1_ratio(max(ratios)), table, tol, budget, always_rotate=is_approximate)
        n_fits = table.size if is_approximate else table.size * np.count_nonzero(fold_weights) + table.shape[1]
        with progress_bar(progress, n_fits, "jl.cross_validate") as count, solver.cache:
            if is_approximate:
                found = _by_approximation(solver, tasks, grids, metric, weight_kind, count)
            else:
                found = _by_folds(solver, tasks, grids, metric, splits, fold_weights, count)
            losses = metric.sign * found.scores
            row, best, simplest = _choose(table, losses, found.std_err)
            if not (extensions_left and _is_still_falling(table[row], losses[row], best, found.std_err[row, best])):
                refit = partial(solver.path, tasks[row], grids[row])
                path = found.paths[row] if found.paths else run_in_threads([refit], count)[0]
                break
        grids[row] = grids[row].extended()
    warn_of_failures(path, data)
    usable = np.flatnonzero(fold_weights)
    complete = [fold for fold in usable if fold not in missing]
    is_news = Status.SEPARATED not in path.status
    warn_of_folds(found.fold_status[..., complete * is_news], found.fold_status[..., usable], " See .fold_status.")
    rows = slice(None) if np.ndim(l1_ratio) else 0
    return CrossValidation(
        scoring=scoring,
        l1_ratios=np.array(ratios),
        alphas=table[rows],
        scores=found.scores[rows],
        std_err=found.std_err[rows],
        fold_scores=found.fold_scores[rows],
        fold_status=found.fold_status[rows],
        missing_classes=missing,
        test_rows=[split.test for split in splits],
        path=path,
        index=best,
        index_1se=simplest,
    )


class _Scored(NamedTuple):
    """A _Scored holds held-out scores, in arrays indexed by l1_ratio, alpha and, for the `fold_` ones, fold."""

    scores: np.ndarray
    std_err: np.ndarray
    fold_scores: np.ndarray
    fold_status: np.ndarray
    paths: list[Path]  # on all rows, for every l1_ratio or for none


def _by_folds(
    solver: PathSolver,
    tasks: list[Data],
    grids: list[Grid],
    metric: Metric,
    splits: list[Split],
    fold_weights: np.ndarray,
    count: Count,
) -> _Scored:
    shape, usable = (len(grids), len(grids[0].alphas), len(splits)), np.flatnonzero(fold_weights)
    fold_scores, fold_status = np.full(shape, np.nan), np.full(shape, int(Status.INVALID_INPUT))
    places = [(row, fold) for row in range(len(tasks)) for fold in usable]
    jobs: list[Any] = [
        partial(solver.score, tasks[row].penalty.l1_ratio, grids[row], splits[fold], metric) for row, fold in places
    ]
    results = run_in_threads(
        jobs + [partial(solver.path, tasks[0], grids[0])] * (len(tasks) == 1), count, bool(solver.data.axes)
    )
    for (row, fold), result in zip(places, results, strict=False):
        fold_scores[row, :, fold], fold_status[row, :, fold] = result
    pooled = _pooled(fold_scores[..., usable], fold_weights[usable])
    return _Scored(*pooled, fold_scores, fold_status, results[len(places) :])


def _by_approximation(
    solver: PathSolver, tasks: list[Data], grids: list[Grid], metric: Metric, weight_kind: str | None, count: Count
) -> _Scored:
    watchers = [Approximation(solver.data.with_l1_ratio(task.penalty.l1_ratio), weight_kind, metric) for task in tasks]
    paths = [
        solver.path(task, grid, count, watcher) for task, grid, watcher in zip(tasks, grids, watchers, strict=True)
    ]
    results = [np.array(watcher.results)[np.argsort(grid.order)] for watcher, grid in zip(watchers, grids, strict=True)]
    scores, std_err = np.moveaxis(np.array(results), -1, 0)
    if np.isnan(scores).all():
        raise ValueError(f"folds='alo' needs an optimum, but {paths[0][0].status.message}. Or use a number of folds.")
    return _Scored(scores, std_err, np.zeros((*scores.shape, 0)), np.zeros((*scores.shape, 0), int), paths)


def _require_approximable(groups: Any, metric: Metric) -> None:
    if groups is not None:
        raise ValueError(
            "folds='alo' leaves out single rows, so it cannot keep groups together. Use a number of folds."
        )
    if metric.by_class is None:
        raise ValueError("The AUC of leave-one-out scores is biased low. Use another scoring, or a number of folds.")


def _inspect(
    data: Data, splits: list[Split], metric: Metric, scoring: str
) -> tuple[np.ndarray, dict[int, tuple[Hashable, ...]]]:
    """Return each fold's test weight, or 0 if it cannot be scored, and the classes that folds cannot train on."""
    weights, missing = np.zeros(len(splits)), {}
    for fold, split in enumerate(splits):
        totals = split.training_data(data).labels.totals
        held_out = HeldOut(data, split.test, totals, metric)
        weights[fold] = held_out.weight * (np.count_nonzero(totals) > 1 and held_out.can_be_scored())
        if len(lost := data.labels.classes[(totals == 0) & (data.labels.totals > 0)]):
            missing[fold] = tuple(lost.tolist())
    needs = f"two classes to train on, and {'two' if scoring == 'auc' else 'a row'} to test on"
    if not weights.any():
        raise ValueError(f"No fold can be scored by {scoring}: each needs {needs}. Use other folds.")
    if scored := [fold for fold in missing if weights[fold]]:
        lost_anywhere = listing(dict.fromkeys(label for fold in scored for label in missing[fold]))
        message = (
            f"There is no training row of a class ({lost_anywhere}) in {_folds(scored)}, so it is not scored there."
        )
        warnings.warn(f"{message} See .missing_classes.", stacklevel=3)
    if not weights.all():
        skipped = _folds(np.flatnonzero(weights == 0).tolist())
        warnings.warn(f"The scores leave out {skipped}: a fold needs {needs}.", stacklevel=3)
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
