"""The paths of `LogisticRegressionCV`, one for each fold and l1_ratio."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxlogit.execution.jobs import Count, run_in_threads
from jaxlogit.execution.progress import progress_bar
from jaxlogit.inputs.data import Data
from jaxlogit.selection.folds import Split
from jaxlogit.selection.grid import Grid
from jaxlogit.selection.path import warn_of_folds
from jaxlogit.selection.results import Path
from jaxlogit.selection.solver import PathSolver
from jaxlogit.sklearn.parameters import read_progress, read_run
from jaxlogit.sklearn.scoring import by_own_metric, by_scorer, own_metric


def search(
    model: Any,
    scoring: Any,
    data: Data,
    splits: list[Split],
    ratios: list[float],
    grid: Grid,
    for_scorer: dict[str, Any],
) -> tuple[list[list[Path]], np.ndarray]:
    """Fit a path for each fold and l1_ratio, and return the paths and their scores, indexed in that order."""
    data, run = replace(data, weight=data.weights()), read_run(model)
    metric = own_metric(scoring, data)
    solver = PathSolver.prepare(data.with_l1_ratio(max(ratios)), grid.alphas, run.tol, run.max_steps)

    def solve(split: Split, ratio: float, count: Count) -> tuple[Path, np.ndarray | None]:
        path = solver.path(split.training_data(data).with_l1_ratio(ratio), grid, count)
        return path, metric and by_own_metric(metric, path, data, split.test)

    jobs = [partial(solve, split, ratio) for split in splits for ratio in ratios]
    with (
        progress_bar(read_progress(model), len(jobs) * len(grid.alphas), type(model).__name__) as count,
        solver.cache,
    ):
        paths, scores = zip(*run_in_threads(jobs, count, bool(data.axes)), strict=True)
    status = np.array([path.status for path in paths])
    warn_of_folds(status[:, grid.alphas == 0], status)
    if metric is None:  # on the caller's thread, which has scikit-learn's settings
        tests = [split.test for split in splits for _ in ratios]
        scores = tuple(map(partial(by_scorer, scoring, data, for_scorer), paths, tests))
    by_fold = [list(paths[start : start + len(ratios)]) for start in range(0, len(paths), len(ratios))]
    return by_fold, np.reshape(scores, (len(splits), len(ratios), -1))
