"""`jl.fit_path`."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.answers import Stretch
from jaxlogit.fitting.data import Data, read_data
from jaxlogit.fitting.features import listing
from jaxlogit.fitting.fit import require_concrete, separation_message
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.fitting.paths.grid import Grid, read_grid
from jaxlogit.fitting.paths.results import Path
from jaxlogit.fitting.paths.walk import counted, walk
from jaxlogit.fitting.placement import Stock
from jaxlogit.fitting.progress import progress_bar
from jaxlogit.fitting.result import to_fit
from jaxlogit.fitting.rotation import rotate
from jaxlogit.status import ConvergenceWarning, SeparationWarning, Status


def fit_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    l1_ratio: float = 0.0,
    n_alphas: int = 100,
    min_ratio: float | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    bounds: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Path:
    """`jl.fit` at many alphas, each starting from the one before. Arguments not listed here are as for `jl.fit`.

    Args:
        alphas: Any order, which the result keeps. By default they fall in equal ratios, from the least alpha at which
            every penalised weight is 0; or for L2, from where all are small.
        n_alphas: The length of that default.
        min_ratio: Its last alpha over its first. With L1 it is usually 1e-4, or 1e-2 for no more rows than columns.
        max_steps: The budget for each alpha.
        progress: Whether to show a bar. By default only long jobs do, on a terminal or in a notebook.

    A point that is no optimum has a status that says why, and gives a warning.

    >>> path = jl.fit_path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1_ratio=1.0, n_alphas=5)
    >>> float(path.alphas[0]), float(path.coef[0, 0]), bool(path.converged.all())
    (1.0, 0.0, True)
    """
    require_concrete("jl.fit_path")
    tol, budget = read_budget(tol, max_steps, default.MAX_STEPS, history=False)
    data = read_data(
        X,
        y,
        l1_ratio=l1_ratio,
        sample_weight=sample_weight,
        offset=offset,
        fit_intercept=fit_intercept,
        penalty_factor=penalty_factor,
        bounds=bounds,
        classes=classes,
        n_classes=n_classes,
    )
    grid = read_grid(data, alphas, n_alphas, min_ratio)
    with progress_bar(progress, len(grid.alphas), "jl.fit_path") as count:
        solved, turn_back = rotate(data, grid.alphas)
        with Stock(solved.at(grid.alphas.max())) as stock:
            stretches = walk(solved, stock, grid.descending, grid.start, tol, budget)
            path = collect(data, grid, map(turn_back, counted(stretches, count)))
    warn_of_failures(path, data)
    return path


def collect(data: Data, grid: Grid, stretches: Iterable[Stretch]) -> Path:
    order, done, length = grid.order, 0, len(grid.alphas)
    coef = np.zeros((length, data.X.shape[1], *data.labels.score_shape))
    intercept, cost = np.zeros((length, *data.labels.score_shape)), np.zeros(length)
    steps, status, details = np.zeros(length, int), np.zeros(length, int), np.empty(length, object)
    for stretch in stretches:
        at = order[done : done + len(stretch.status)]
        coef[at if len(stretch.columns) == data.X.shape[1] else np.ix_(at, stretch.columns)] = stretch.coef
        intercept[at], cost[at], steps[at], status[at] = stretch.intercept, stretch.cost, stretch.steps, stretch.status
        details[at] = to_fit(stretch.diagnosis(), data)
        done += len(at)
    if data.device is not None:
        coef, intercept = jax.device_put((coef, intercept), data.device)
    return Path(grid.alphas, coef, intercept, cost, steps, status, tuple(details))


def warn_of_failures(path: Path, data: Data) -> None:
    for status in set(map(Status, path.status)) - {Status.CONVERGED}:
        at = np.flatnonzero(path.status == status)
        where = f"At {len(at):,} of {len(path):,} alphas ({listing(float(f'{a:.4g}') for a in path.alphas[at][:3])}"
        where += ", ...)" if len(at) > 3 else ")"
        if status is Status.SEPARATED:
            warnings.warn(f"{where}: {separation_message(path[int(at[0])], data)}", SeparationWarning, stacklevel=3)
        else:
            warnings.warn(f"{where}, {status.message}.", ConvergenceWarning, stacklevel=3)
