"""What a model of two columns predicts over their plane."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D

from jaxlogit.inputs.features import read_features
from jaxlogit.inputs.frames import read_frame
from jaxlogit.plot.canvas import AS_TEXT, N_COLOURS, axes, legend, legend_width, shortened
from jaxlogit.plot.predictions import classes_of, observed_shares, probabilities

_GRID = 300
_MOST_POINTS = 3000
_TINT = 0.55  # of a certain class's colour, so that its points stand out


def decision_boundary(model: Any, X: Any, y: Any, *, offset: Any = None, ax: Axes | None = None) -> Axes:
    """Plot the rows as points, the boundaries between the predicted classes, and the probability as a shade.

    Args:
        model: A fit, a perceptron, a formula's table or a scikit-learn classifier, of two columns.
        X, y: (n, 2) and (n,). Of more than 3,000 rows, a random 3,000 are drawn.
        offset: One value for the whole plane, if the fit had an offset.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 0, 1]
    >>> decision_boundary(jl.fit(X, y, alpha=0.1), X, y).get_xlabel()
    'x0'
    """
    classes = classes_of(model)
    if len(shape := np.shape(X)) != 2 or shape[1] != 2 or not shape[0]:
        raise ValueError(f"X has shape {shape}, but this plot needs rows of two columns, and a model of those alone.")
    (features := read_features(X)).require_finite()
    rows = np.random.default_rng(0).permutation(shape[0])[:_MOST_POINTS]
    points, labels = features.rows(rows).astype(np.float64), observed_shares(model, X, y)[rows].argmax(axis=1)
    margins = 0.06 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    low, high = points.min(axis=0) - margins, points.max(axis=0) + margins
    across, up = np.meshgrid(*np.linspace(low, high, _GRID).T)
    columns = across.ravel(), up.ravel()
    grid = frame.refilled(columns) if (frame := read_frame(X)) else np.column_stack(columns)
    p = probabilities(model, grid, offset).reshape(_GRID, _GRID, -1)

    palette = colormaps["tab10" if len(classes) <= N_COLOURS else "tab20"]
    colours, names = palette(np.arange(len(classes)) % palette.N)[:, :3], shortened(classes)
    is_own, ax = ax is None, axes(ax, 6.4 if len(classes) == 2 else 5.4 + legend_width(names), 4.8)
    certainty = np.nan_to_num(p.max(axis=2, keepdims=True) * len(classes) - 1) / (len(classes) - 1)
    shade = np.clip(1 - _TINT * certainty * (1 - colours[p.argmax(axis=2)]), 0, 1)
    ax.imshow(shade, origin="lower", extent=(low[0], high[0], low[1], high[1]), aspect="auto", interpolation="bilinear")
    second = np.partition(p, -2, axis=2)[..., -2]
    for index in np.unique(p.argmax(axis=2))[1:]:
        lead = p[..., index] - np.where(p.argmax(axis=2) == index, second, p.max(axis=2))
        ax.contour(across, up, lead, [0], colors="black", linewidths=1)
    size = float(np.clip(8000 / len(points), 5, 24))
    ax.scatter(points[:, 0], points[:, 1], c=colours[labels], s=size, edgecolors="white", linewidths=size / 50)
    x_name, y_name = shortened(features.names or ("x0", "x1"))
    ax.set_xlabel(x_name, **AS_TEXT)
    ax.set_ylabel(y_name, **AS_TEXT)
    if len(classes) <= palette.N:
        handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours]
        legend(ax, handles, names, beside=is_own and len(classes) > 2)
    if len(classes) == 2 and hasattr(model, "predict_proba"):
        first, last = 1 - _TINT * (1 - colours)
        scale = ScalarMappable(Normalize(0, 1), LinearSegmentedColormap.from_list("", [first, "white", last]))
        ax.figure.colorbar(scale, ax=ax).set_label(f"probability of {names[1]}", **AS_TEXT)
    return ax
