"""Odds ratios with their intervals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from jaxlogit.inputs.arrays import read_count
from jaxlogit.inputs.features import listing
from jaxlogit.plot.canvas import AS_TEXT, GREY, axes, legend_width, require_type, shortened
from jaxlogit.stats.bootstrap_result import Bootstrap
from jaxlogit.stats.inference.estimates import Estimates, rows_of

_REACH = np.log(1e12)  # past this an arrow stands for the rest of the way


def odds_ratios(table: Any, *, terms: Any = None, most: int = 40, ax: Axes | None = None) -> Axes:
    """Plot each term's odds ratio and its interval, on a logarithmic axis. An arrow marks what lies beyond the axis.

    Args:
        table: From `jl.infer`, `jaxlogit.formula.logit` or `jl.bootstrap`.
        terms: The names to show, in order. A formula's term stands for its columns. By default, those of
            `table.odds_ratios()`: with each factor's reference level, and without the intercept and splines.
        most: The number of lines. Of more, it shows those whose estimates are the most standard errors from 0.

    >>> table = jl.infer([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[30, 10, 20, 20], weight_kind="frequency")
    >>> odds_ratios(table).get_xlabel()
    'odds ratio for class 1, with 95% intervals'
    """
    require_type(table, Estimates | Bootstrap, "the result of jl.infer, logit or jl.bootstrap")
    (rows, terms), is_table = _rows(table, terms), isinstance(table, Estimates)
    estimate, lower, upper, errors = (
        np.ravel(
            np.insert(getattr(table, name, np.full_like(table.estimate, np.nan)), len(table.terms), reference, 0)[rows]
        )
        for name, reference in (("estimate", 0), ("lower", np.nan), ("upper", np.nan), ("std_err", np.nan))
    )
    classes = list(table.classes if is_table else table.fit.classes)[-len(estimate) // len(rows) :]
    names = [f"{term}{f' [{label}]' * (len(classes) > 1)}" for term in terms for label in classes]
    with np.errstate(all="ignore"):
        clarity = np.nan_to_num(np.abs(estimate) / np.where(np.isnan(errors), 1, errors), nan=-1)
    shown = np.sort(np.argsort(-clarity, kind="stable")[: read_count(most, "most", 1)])
    labels = shortened(names[at] for at in shown)
    ax = axes(ax, 5 + 1.15 * legend_width(labels), max(1.1 + 0.24 * len(shown), 2))
    _draw(ax, estimate[shown], lower[shown], upper[shown])
    ax.set_yticks(range(len(shown)), labels, **AS_TEXT)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    if table.fit.thresholds is not None:
        label = "odds ratio for a higher level"
    elif len(classes) == 1:
        label = f"odds ratio for class {shortened(classes)[0]}"
    else:
        label = f"odds ratio against {shortened([table.reference])[0] if is_table else 'the mean class'}"
    label += f", with {100 * table.level:g}% intervals" if hasattr(table, "level") else ""
    ax.set_xlabel(label, **AS_TEXT)
    if len(shown) < len(names):
        ax.set_title(f"The {len(shown):,} clearest of {len(names):,} estimates", fontsize="medium")
    return ax


def _rows(table: Any, terms: Any) -> tuple[np.ndarray, list[Any]]:
    """Return the positions of the terms to show, with −1 for a reference level, and their names."""
    if table.fit.link is not None:
        raise ValueError("With a link of its own, the estimates are no log-odds. Use jl.plot.effect.")
    if terms is None and isinstance(table, Estimates):
        found, position = table.odds_ratios(), {term: at for at, term in enumerate(table.terms)}
        pairs = list(zip(found.terms, found.is_reference.tolist(), strict=True))
        rows = np.array([-1 if is_reference else position[term] for term, is_reference in pairs], int)
        names = [f"{term}{' (reference)' * is_reference}" for term, is_reference in pairs]
    else:
        every = np.arange(len(table.terms) - len(table.fit.coef), len(table.terms))
        rows = every if terms is None else rows_of(terms, table.terms, getattr(table, "groups", {}))
        names = [table.terms[row] for row in rows]
    if not len(rows):
        raise ValueError(f"There is no term to show. The table has {listing(table.terms)}.")
    return rows, names


def _draw(ax: Axes, estimate: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    """Draw estimates and intervals as odds ratios, given their logarithms."""
    everything, places = np.concatenate([estimate, lower, upper]), np.arange(len(estimate))
    visible = np.append(everything[np.abs(everything) < _REACH], 0)
    margin = 0.06 * (np.ptp(visible) or 1)
    low, high = visible.min() - margin, visible.max() + margin
    ax.axvline(1, color=GREY, linewidth=0.8)
    ax.hlines(places, *np.exp(np.clip([lower, upper], low, high)))
    ax.plot(np.exp(np.where(np.abs(estimate) < _REACH, estimate, np.nan)), places, "o", color="C0", markersize=4)
    for edge, marker, beyond in (
        (low, "<", np.fmin(lower, estimate) < low),
        (high, ">", np.fmax(upper, estimate) > high),
    ):
        ax.plot(np.full(beyond.sum(), np.exp(edge)), places[beyond], marker, color="C0")
    for place in places[~np.isfinite(estimate)]:
        remark = "not identified" if np.isnan(estimate[place]) else "separates the classes"
        at_left = estimate[place] < 0
        style: dict[str, Any] = {
            "color": "0.4",
            "fontsize": "small",
            "va": "center",
            "ha": "left" if at_left else "right",
        }
        ax.text(0.06 if at_left else 0.94, place, remark, transform=ax.get_yaxis_transform(), **style)
    ax.set(xscale="log", xlim=np.exp([low - margin / 2, high + margin / 2]))
    decades = (high - low) / np.log(10)
    ax.xaxis.set_major_locator(
        MaxNLocator(6, steps=[1, 2, 5, 10]) if decades < 0.9 else LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
    )
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:.9g}" if decades < 0.9 else "{x:g}"))
    ax.grid(axis="y", color="0.93")
    ax.set_axisbelow(True)
