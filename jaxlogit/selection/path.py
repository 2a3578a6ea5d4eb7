"""`jl.fit_path`."""

import warnings
from typing import Any

import numpy as np

from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import default
from jaxlogit.fitting.fit import require_concrete, separation_message
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.fitting.multilabel import read_multilabel
from jaxlogit.inputs.arrays import read_flag
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.reading import data_options, read_data
from jaxlogit.selection.grid import read_grid
from jaxlogit.selection.per_label import PerLabel, can_walk_together, walk_together
from jaxlogit.selection.results import Path
from jaxlogit.selection.solver import PathSolver, collect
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
    penalty_groups: Any = None,
    prior_mean: Any = None,
    standardize: bool = False,
    bounds: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    loss: Any = None,
    ordinal: bool = False,
    strata: Any = None,
    multilabel: bool = False,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Fit at many alphas, each starting from the one before. Arguments not listed here are as for `jl.fit`.

    Args:
        alphas: Any order, which the result keeps. By default they fall in equal ratios, from the least alpha at which
            every penalised weight is 0; or for L2, from where all are small.
        n_alphas: The length of that default.
        min_ratio: Its last alpha over its first. With L1 it is usually 1e-4, or 1e-2 for no more rows than columns.
        multilabel: Whether to give a path for each column of y, in a `PerLabel`.
        max_steps: The budget for each alpha.
        progress: Whether to show a bar. By default only long jobs do, on a terminal or in a notebook.

    A point that is no optimum has a status that says why, and gives a warning.

    >>> path = jl.fit_path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1_ratio=1.0, n_alphas=5)
    >>> float(path.alphas[0]), float(path.coef[0, 0]), bool(path.converged.all())
    (1.0, 0.0, True)
    """
    require_concrete("jl.fit_path")
    tol, budget = read_budget(tol, max_steps, default.MAX_STEPS, history=False)
    options = data_options(locals())
    labels, names = (
        read_multilabel(X, y, options) if read_flag(multilabel, "multilabel") else ([read_data(X, y, **options)], ())
    )
    grids = [read_grid(data, alphas, n_alphas, min_ratio, len(labels)) for data in labels]
    with progress_bar(progress, len(grids) * len(grids[0].alphas), "jl.fit_path") as count:
        if can_walk_together(labels):
            segments = walk_together(labels, np.array([grid.descending for grid in grids]), tol, budget, count)
            paths = [collect(data, grid, [own]) for data, grid, own in zip(labels, grids, segments, strict=True)]
        else:
            paths = []
            for data, grid in zip(labels, grids, strict=True):
                with (solver := PathSolver.prepare(data, grid.alphas, tol, budget)).cache:
                    paths.append(solver.path(data, grid, count))
    for path, data in zip(paths, labels, strict=True):
        warn_of_failures(path, data)
    return PerLabel(tuple(names), tuple(paths)) if multilabel else paths[0]


def warn_of_failures(path: Path, data: Data) -> None:
    for status in set(map(Status, path.status)) - {Status.CONVERGED}:
        at = np.flatnonzero(path.status == status)
        where = f"At {len(at):,} of {len(path):,} alphas ({listing(float(f'{a:.4g}') for a in path.alphas[at][:3])}"
        where += ", ...)" if len(at) > 3 else ")"
        if status is Status.SEPARATED:
            warnings.warn(f"{where}: {separation_message(path[int(at[0])], data)}", SeparationWarning, stacklevel=3)
        else:
            warnings.warn(f"{where}, {status.message}.", ConvergenceWarning, stacklevel=3)


def warn_of_folds(separation_is_news: np.ndarray, status: np.ndarray, advice: str = "") -> None:
    """Warn of the folds' fits that were separated or did not converge.

    Both arrays hold statuses: of the fits where separation deserves a warning, and of all.
    """
    if n_separated := np.sum(separation_is_news == Status.SEPARATED):
        message = f"In {n_separated:,} of the folds' fits {Status.SEPARATED.message}.{advice}"
        warnings.warn(message, SeparationWarning, stacklevel=3)
    for failure in set(map(Status, status.ravel())) - {Status.CONVERGED, Status.SEPARATED}:
        message = f"In {np.sum(status == failure):,} of the folds' fits {failure.message}.{advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
