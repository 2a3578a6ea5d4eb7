"""The predicted probability against one variable."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxlogit.inputs.features import listing
from jaxlogit.plot.canvas import AS_TEXT, axes, legend, require_type, shortened
from jaxlogit.stats.inference.table import Table

_N_POINTS = 40
_MOST_CURVES = 20


def effect(table: Table, variable: Any, *, by: Any = None, at: Any = None, ax: Axes | None = None) -> Axes:
    """Plot `table.predictions` across a variable's range or levels, with intervals. This is how to read a spline.

    Args:
        table: From `jl.infer` or `jaxlogit.formula.logit`.
        variable: A column of the data, which may enter the model through transforms and interactions.
        by: A variable whose groups each get a curve. So does each of K classes.
        at: Values for other variables, such as {"dose": 10}. The rest keep their own, and are averaged over.

    >>> effect(jl.infer(np.arange(40)[:, None], np.arange(40) % 3 > 0), "x0").get_ylabel()
    'probability of True, with 95% intervals'
    """
    require_type(table, Table, "the result of jl.infer or logit, without a penalty")
    if variable in (at or ()) or variable in np.atleast_1d(by).tolist():
        raise ValueError(f"{variable!r} is on the horizontal axis, so leave it out of at and by.")
    variables = table._means("jl.plot.effect", None).variables
    if (levels := variables.levels_of(variable)) is None:
        seen = np.unique(variables.values(variable))
        # Whole numbers and dates may have no values in between.
        points = (
            np.linspace(seen[0], seen[-1], _N_POINTS)
            if seen.dtype.kind == "f"
            else seen[np.unique(np.linspace(0, len(seen) - 1, _N_POINTS).round().astype(int))]
        )
    found = table.predictions({variable: levels or points, **(at or {})}, by)
    n_points, classes = len(levels or points), found.classes.tolist()
    estimate, lower, upper = (
        np.reshape(getattr(found, name), (n_points, -1)) for name in ("estimate", "lower", "upper")
    )
    others = [(name, values) for name, values in found.grid.items() if name != str(variable)]
    names = [
        ", ".join([f"{name} = {values[line]}" for name, values in others] + [str(label)] * (len(classes) > 1))
        for line in range(len(found.terms) // n_points)
        for label in classes
    ]
    if len(names) > _MOST_CURVES:
        raise ValueError(f"That would be {len(names):,} curves, and the limit is {_MOST_CURVES}: {listing(names)}.")
    ax, handles = axes(ax), []
    for curve in range(len(names)):
        if levels:
            places = np.arange(n_points) + 0.5 * ((curve + 0.5) / len(names) - 0.5)
            handles += ax.plot(places, estimate[:, curve], "o")
            ax.vlines(places, lower[:, curve], upper[:, curve], color=handles[-1].get_color())
        else:
            handles += ax.plot(points, estimate[:, curve])
            ax.fill_between(points, lower[:, curve], upper[:, curve], color=handles[-1].get_color(), alpha=0.15, lw=0)
    if levels:
        ax.set_xticks(range(n_points), shortened(levels), **AS_TEXT)
        ax.set_xlim(-0.6, n_points - 0.4)
    if any(names):
        legend(ax, handles, names)
    whose = "" if len(classes) > 1 else f" of {shortened(classes)[0]}"
    ax.set_xlabel(shortened([variable])[0], **AS_TEXT)
    ax.set_ylabel(f"probability{whose}, with {100 * found.level:g}% intervals", **AS_TEXT)
    return ax
