"""`jl.cross_validate`."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import default
from jaxlogit.fitting.fit import require_concrete
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.fitting.multilabel import read_multilabel
from jaxlogit.inputs.arrays import read_flag
from jaxlogit.inputs.data import Data, read_weight_kind
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.penalty import read_l1_ratio
from jaxlogit.inputs.reading import data_options, read_data
from jaxlogit.selection.folds import read_splits
from jaxlogit.selection.grid import read_grid
from jaxlogit.selection.leave_one_out import require_single_rows
from jaxlogit.selection.path import warn_of_failures, warn_of_folds
from jaxlogit.selection.per_label import PerLabel, can_walk_together
from jaxlogit.selection.scoring import Metric, read_scoring
from jaxlogit.selection.search import Search, score_together
from jaxlogit.status import Status


def cross_validate(
    X: Any,
    y: Any,
    *,
    folds: Any = 5,
    groups: Any = None,
    seed: Any = 0,
    scoring: str | None = None,
    alphas: Any = None,
    l1_ratio: Any = 0.0,
    n_alphas: int = 100,
    min_ratio: float | None = None,
    sample_weight: Any = None,
    weight_kind: str | None = None,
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
    """Choose alpha by the score on held-out rows, and refit. Arguments not listed here are as for `jl.fit_path`.

    Args:
        folds: A number of stratified, shuffled folds; (n,) fold labels; (train, test) pairs of row positions or
            masks; a scikit-learn splitter; or "alo", to approximate leave-one-out from the fits to all rows.
        groups: (n,) labels. Rows with the same one stay in the same fold.
        seed: Seeds the shuffle.
        scoring: "log_loss", "brier" or the fit's own "loss", where less is better; "accuracy" or "auc", where more is.
            By default "log_loss", or "loss" if that is no likelihood.
        l1_ratio: One value, or a list to choose from. By default each has its own alphas.
        multilabel: Whether to choose for each column of y, on the same folds, and give a `PerLabel`.
        weight_kind: What `sample_weight` means, which "alo" alone needs: "frequency", "trials" or "sampling".

    Each fold scales alpha by its share of the weight, so that alpha means the same as in the refit.

    >>> X = [[x] for x in range(20)]
    >>> cv = jl.cross_validate(X, [x + 8 * (x % 2) > 13 for x in range(20)], l1_ratio=1.0, n_alphas=10)
    >>> cv.alpha <= cv.alpha_1se, cv.fit.predict([[0], [19]]).tolist()
    (True, [False, True])
    """
    require_concrete("jl.cross_validate")
    ratios = [read_l1_ratio(ratio) for ratio in (l1_ratio if np.ndim(l1_ratio) else [l1_ratio])]
    if not ratios:
        raise ValueError("l1_ratio is empty. Give one value, or a list of values to choose from.")
    tol, budget = read_budget(tol, max_steps, default.MAX_STEPS, history=False)
    options = data_options(locals()) | {"l1_ratio": max(ratios)}
    labels, names = (
        read_multilabel(X, y, options) if read_flag(multilabel, "multilabel") else ([read_data(X, y, **options)], ())
    )
    data = labels[0]
    data.peers.refuse("jl.cross_validate")
    scoring, metric = read_scoring(scoring, data)
    if is_approximate := isinstance(folds, str) and folds == "alo":
        _require_approximable(data, groups, metric)
        weight_kind = read_weight_kind(weight_kind, data)
    splits = [] if is_approximate else read_splits(folds, groups, seed, _stratified(labels), X, y)
    can_extend, searches = alphas is None and min_ratio is None, []
    for data in labels:
        grids = [read_grid(data.with_l1_ratio(ratio), alphas, n_alphas, min_ratio, len(labels)) for ratio in ratios]
        searches.append(Search(data, ratios, grids, splits, scoring, metric, weight_kind, tol, budget))
    with progress_bar(progress, sum(search.n_fits for search in searches), "jl.cross_validate") as count:
        known = (
            score_together(searches, count)
            if splits and ratios == [0] and can_walk_together(labels)
            else [None] * len(labels)
        )
        results = [search.finish(own, can_extend, count) for search, own in zip(searches, known, strict=True)]
    for result, search in zip(results, searches, strict=True):
        warn_of_failures(result.path, search.data)
        usable = np.flatnonzero(search.fold_weights)
        complete = [fold for fold in usable if fold not in search.missing] * (
            Status.SEPARATED not in result.path.status
        )
        warn_of_folds(result.fold_status[..., complete], result.fold_status[..., usable], " See .fold_status.")
    if not np.ndim(l1_ratio):
        by_ratio = "alphas", "scores", "std_err", "fold_scores", "fold_status"
        results = [replace(result, **{name: getattr(result, name)[0] for name in by_ratio}) for result in results]
    return PerLabel(tuple(names), tuple(results)) if multilabel else results[0]


def _stratified(labels: list[Data]) -> Data:
    """Give data whose classes the folds should share out: with several labels, the rarest that each row has."""
    if len(labels) == 1:
        return labels[0]
    rarest = np.full(labels[0].n_rows, len(labels))
    for at in np.argsort([-data.labels.totals[1] for data in labels]):
        rarest[labels[at].labels.likeliest() == 1] = at
    classes = Labels(rarest, np.arange(len(labels) + 1), None).reweighted(labels[0].weights())
    return replace(labels[0].observed, labels=classes)


def _require_approximable(data: Data, groups: Any, metric: Metric) -> None:
    data.require_one_device("folds='alo'")
    require_single_rows(data)
    if groups is not None:
        raise ValueError(
            "folds='alo' leaves out single rows, so it cannot keep groups together. Use a number of folds."
        )
    if metric.by_class is None:
        raise ValueError("The AUC of leave-one-out scores is biased low. Use another scoring, or a number of folds.")
