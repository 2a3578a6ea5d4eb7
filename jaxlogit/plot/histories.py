"""How optimizers approach the optimum."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from jaxlogit.plot.canvas import N_COLOURS, axes, legend, legend_width

_MOST_MARKED_STEPS = 40
_MOST_RISE = 1e3  # over the start: a run that diverges leaves the picture


def convergence(fits: Any, *, by: str = "cost", optimum: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot each run's cost above the optimum, or its gradient's norm, at each step.

    Args:
        fits: A dict from names to results of `jl.fit` or `jl.minimize` with `history=True`; or one such result.
        by: "cost" or "gradient_norm".
        optimum: The optimal cost. By default it is the least that any of them reached.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> ax = convergence({"SGD": jl.fit(X, y, optimizer=optax.sgd(0.1), history=True)})
    >>> ax.get_yscale()
    'log'
    """
    if by not in ("cost", "gradient_norm"):
        raise ValueError(f"by must be 'cost' or 'gradient_norm', but is {by!r}.")
    runs = fits if isinstance(fits, Mapping) else {"": fits}
    if not runs or any(getattr(run, "history", None) is None or np.ndim(run.steps) for run in runs.values()):
        raise ValueError("This plot takes a dict from names to single fits, each made with history=True.")
    series = [np.asarray(getattr(run.history, by), np.float64)[: int(run.steps) + 1] for run in runs.values()]
    label = "norm of the gradient"
    if by == "cost":
        is_known = optimum is not None or any(run.converged for run in runs.values())
        least = min(np.nanmin(costs) for costs in series) if optimum is None else optimum
        # Where rounding hides the excess, a run is drawn at the level of that rounding.
        series = [np.maximum(costs - least, 1e-16 * abs(least) or 1e-300) for costs in series]
        label = "cost above the optimum" if is_known else "cost above the least one reached"
    top = _MOST_RISE * max(values[0] for values in series)
    ax, is_own, lines = axes(ax, 5.8 + legend_width(runs)), ax is None, []
    for number, values in enumerate(series):
        marker = "." if len(values) <= _MOST_MARKED_STEPS else None
        style = ("-", "--", ":")[number // N_COLOURS % 3]
        lines += ax.plot(np.minimum(values, 10 * top), marker=marker, linestyle=style)
    ax.set(xlabel="step", ylabel=label, yscale="log")
    if ax.get_ylim()[1] > top > 0:
        ax.set_ylim(top=top)
    if (longest := max(map(len, series))) > max(10 * min(map(len, series)), 50):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(0, 1.2 * longest)
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if isinstance(fits, Mapping):
        legend(ax, lines, runs, beside=is_own)
    return ax
