"""Coefficients and held-out scores against alpha, which falls from left to right."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxlogit.inputs.arrays import read_floats
from jaxlogit.inputs.features import listing
from jaxlogit.plot.canvas import AS_TEXT, GREY, N_COLOURS, axes, legend, legend_width, require_type, shortened
from jaxlogit.selection.results import CrossValidation, Path

_MOST_CURVES = 2000  # the smaller ones would be hidden beneath these


def path(path: Path | CrossValidation, *, of_class: Any = None, scale: Any = None, ax: Axes | None = None) -> Axes:
    """Plot each coefficient along a path. The ten with the most area under them get a colour and a name.

    After cross-validation those that the chosen fit uses come first, by their size there, and only they are named.

    Args:
        path: From `jl.fit_path`; or from `jl.cross_validate`, whose choices of alpha are then marked.
        of_class: With K classes, the one to show. By default all are.
        scale: (p,) multipliers for the coefficients. The columns' standard deviations make raw units comparable.

    >>> ax = path(jl.fit_path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1_ratio=1.0))
    >>> ax.get_legend().get_texts()[0].get_text()
    'x0'
    """
    require_type(path, Path | CrossValidation, "the result of jl.fit_path or jl.cross_validate")
    points = path.path if isinstance(path, CrossValidation) else path
    order, classes, coef = np.argsort(-points.alphas), points.classes.tolist(), np.atleast_3d(np.asarray(points.coef))
    names = points[0].terms[-coef.shape[1] :]
    if of_class is not None:
        if of_class not in classes[-coef.shape[2] :]:
            raise ValueError(f"of_class must be one of {listing(classes[-coef.shape[2] :])}, but is {of_class!r}.")
        coef = coef[..., [classes[-coef.shape[2] :].index(of_class)]]
    if scale is not None:
        by_name = hasattr(scale, "loc") and points.feature_names
        coef = coef * read_floats(scale.loc[list(names)] if by_name else scale, "scale", (len(names),))[:, None]
    n_scores, curves = coef.shape[2], coef.reshape(len(coef), -1)
    areas = np.abs(curves).sum(axis=0)
    chosen = np.abs(curves[path.index]) if isinstance(path, CrossValidation) else np.zeros_like(areas)
    ranked = np.lexsort((-areas, -chosen))[: min(np.count_nonzero(areas), _MOST_CURVES)]
    named, others = np.split(ranked, [min(np.count_nonzero(chosen) or N_COLOURS, N_COLOURS)])
    alphas = points.alphas[order]
    labels = [f"{names[at // n_scores]}{f' [{classes[at % n_scores]}]' * (n_scores > 1)}" for at in named]

    ax = axes(ax, 5.8 + legend_width([*labels, "alpha_1se"]))
    ax.axhline(0, color="black", linewidth=0.6)
    handles: list[Any] = [
        ax.plot(alphas, curves[order, at], marker="." if len(alphas) < 8 else None)[0] for at in named
    ]
    if len(others):
        segments = [np.column_stack([alphas, curves[order, at]]) for at in others]
        handles.append(ax.add_collection(LineCollection(segments, colors="0.75", linewidths=0.6, zorder=1)))
        labels.append(f"{np.count_nonzero(areas) - len(named):,} more")
    if isinstance(path, CrossValidation):
        handles, labels = [*handles, *_mark_choices(ax, path)], [*labels, "alpha", "alpha_1se"]
    _alpha_axis(ax, alphas)
    whose = "" if of_class is None else f" for {shortened([of_class])[0]}"
    ax.set_ylabel(f"{'scaled ' * (scale is not None)}coefficient{whose}", **AS_TEXT)
    if handles:
        makes_room = ax.figure.get_constrained_layout()
        legend(ax, handles, labels, beside=makes_room, loc="upper left")
    return ax


def cross_validation(cv: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """Plot the held-out score with a band of one standard error, for each l1_ratio, and the two choices of alpha.

    >>> X = [[x] for x in range(20)]
    >>> cross_validation(jl.cross_validate(X, [x + 8 * (x % 2) > 13 for x in range(20)])).get_ylabel()
    'held-out log loss'
    """
    require_type(cv, CrossValidation, "the result of jl.cross_validate")
    ax, handles = axes(ax), []
    for alphas, scores, errors in zip(*map(np.atleast_2d, (cv.alphas, cv.scores, cv.std_err)), strict=True):
        alphas, scores, errors = (values[np.argsort(-alphas)] for values in (alphas, scores, errors))
        handles += ax.plot(alphas, scores, marker="." if len(alphas) <= 30 else None)
        ax.fill_between(
            alphas, scores - errors, scores + errors, color=handles[-1].get_color(), alpha=0.15, linewidth=0
        )
    labels, counts = [f"l1_ratio = {ratio:g}" for ratio in cv.l1_ratios], cv.path.n_nonzero
    if len(labels) > 1:
        labels[cv.l1_ratios.tolist().index(cv.l1_ratio)] += ", the best"
    for name, at in (("alpha", cv.index), ("alpha_1se", cv.index_1se)):
        labels.append(f"{name} = {cv.path.alphas[at]:.3g}, {counts[at]:,} column{'s' * int(counts[at] != 1)}")
    legend(ax, [*handles, *_mark_choices(ax, cv)], labels)
    _alpha_axis(ax, np.ravel(cv.alphas))
    metric = {"log_loss": "log loss", "auc": "AUC", "brier": "Brier score"}.get(cv.scoring, cv.scoring)
    ax.set_ylabel(f"held-out {metric}")
    return ax


def _mark_choices(ax: Axes, cv: CrossValidation) -> list[Any]:
    return [ax.axvline(cv.alpha, color="0.3", linestyle="--"), ax.axvline(cv.alpha_1se, color=GREY, linestyle=":")]


def _alpha_axis(ax: Axes, alphas: np.ndarray) -> None:
    if alphas.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min(initial=max(alphas.max(), 1)))
    ax.autoscale_view()
    ax.xaxis.set_inverted(True)
    ax.set_xlabel("alpha")
