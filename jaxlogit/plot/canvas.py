"""Axes, legends and the caller's names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or "$" in a name would start a formula
GREY = "0.6"
N_COLOURS = 10

_LONGEST_NAME = 40


def axes(ax: Axes | None, width: float = 6.4, height: float = 4.4) -> Axes:
    if ax is not None and not isinstance(ax, Axes):
        raise ValueError(f"ax must be one Matplotlib Axes, but is a {type(ax).__name__}.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    return ax


def require_type(value: Any, kinds: Any, expected: str) -> None:
    if not isinstance(value, kinds):
        raise ValueError(f"This plot takes {expected}, but got a {type(value).__name__}.")


def shortened(names: Iterable[Any]) -> list[str]:
    """Cut the middle out of long names, as a dummy's level is at its end. Those that would be alike stay whole."""
    whole, half = [" ".join(str(name).split()) for name in names], _LONGEST_NAME // 2
    short = [name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}" for name in whole]
    counts = Counter(short)
    return [brief if counts[brief] == 1 else name for brief, name in zip(short, whole, strict=True)]


def legend(ax: Axes, handles: Sequence[Any], names: Iterable[Any], *, beside: bool = False, loc: str = "best") -> None:
    """Draw a legend `beside` the axes, or else at `loc` within them."""
    place: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False} if beside else {"loc": loc}
    )
    box = ax.legend(handles, ["-"] * len(handles), fontsize="small", **place)
    for text, name in zip(box.get_texts(), shortened(names), strict=True):
        text.set(text=name, **AS_TEXT)  # afterwards, as Matplotlib may hide a name that starts with "_"


def legend_width(names: Iterable[Any]) -> float:
    """Estimate the width of a legend of these names, in inches."""
    return 0.6 + 0.07 * max(map(len, shortened(names)), default=0)
