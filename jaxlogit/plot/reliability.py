"""Predicted probabilities against observed shares."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxlogit.inputs.arrays import read_count, read_floats
from jaxlogit.inputs.reading import require_same_row_order
from jaxlogit.plot.canvas import AS_TEXT, GREY, N_COLOURS, axes, legend, shortened
from jaxlogit.plot.predictions import classes_of, observed_shares, probabilities

_Z = 1.959963984540054  # for 95% intervals
_MOST_CURVES = N_COLOURS // 2


def calibration(
    model: Any, X: Any, y: Any, *, bins: int = 10, sample_weight: Any = None, offset: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the observed share against the mean probability, in bins of equal weight, with Wilson's 95% intervals.

    Up to five classes get a curve each. With more, the one curve is for each row's likeliest class.

    Args:
        model: A fit, a table or a scikit-learn classifier.
        X, y: Rows and their labels, best those that the fit has not seen.
        sample_weight: (n,) weights. The intervals take them for counts of rows.

    >>> X, y = [[0], [0], [0], [1], [1], [1]], [0, 0, 1, 0, 1, 1]
    >>> calibration(jl.fit(X, y), X, y).lines[1].get_xydata().round(3).tolist()
    [[0.333, 0.333], [0.667, 0.667]]
    """
    classes, bins = classes_of(model), read_count(bins, "bins", 1)
    p, shares = probabilities(model, X, offset), observed_shares(model, X, y)
    require_same_row_order(X, sample_weight=sample_weight)
    weight = read_floats(1 if sample_weight is None else sample_weight, "sample_weight", (len(p),), non_negative=True)
    if not (counted := (weight > 0) & np.isfinite(p).all(axis=1)).any():  # a formula gives NaN for an incomplete row
        raise ValueError("No row has both a prediction and a positive sample_weight.")
    p, shares, weight, names = p[counted], shares[counted], weight[counted], shortened(classes)
    if len(classes) == 2:
        p, shares, names = p[:, 1:], shares[:, 1:], names[1:]
    elif len(classes) > _MOST_CURVES:
        likeliest, names = p.argmax(axis=1, keepdims=True), ["the likeliest class"]
        p, shares = (np.take_along_axis(table, likeliest, axis=1) for table in (p, shares))
    ax, lines = axes(ax, 4.8, 4.6), []
    diagonal = ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, scalex=False, scaley=False)
    top = max(ax.get_xlim()[1] / 1.04 if len(ax.lines) > len(diagonal) else 0, 1e-9)
    for column in range(p.shape[1]):
        predicted, observed, counts = _binned(p[:, column], shares[:, column], weight, bins)
        lower, upper = _wilson(observed, counts)
        lines += ax.plot(predicted, observed, marker="o", markersize=4)
        ax.vlines(predicted, lower, upper, color=lines[-1].get_color(), linewidth=1)
        top = max(top, predicted.max(), upper.max())
    limits = np.array([-0.03, 1.04]) * (1 if top > 0.7 else top)  # a rare event needs a closer look
    ax.set(xlim=limits, ylim=limits, aspect="equal", ylabel="observed share")
    ax.set_xlabel("predicted probability" + f" of {names[0]}" * (len(names) == 1), **AS_TEXT)
    if len(names) > 1:
        legend(ax, lines, names)
    return ax


def _binned(p: np.ndarray, share: np.ndarray, weight: np.ndarray, bins: int) -> tuple[np.ndarray, ...]:
    """Return each bin's mean probability, observed share and weight. Equal probabilities stay in one bin."""
    edges = np.quantile(p, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    index = np.searchsorted(edges, p)
    counts, predicted, observed = (np.bincount(index, weight * values) for values in (1, p, share))
    used = counts > 0
    return predicted[used] / counts[used], observed[used] / counts[used], counts[used]


def _wilson(share: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * np.sqrt(share * (1 - share) * count + _Z**2 / 4) / (count + _Z**2)
    return centre - margin, centre + margin
