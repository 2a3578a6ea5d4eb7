"""The training rows with one variable changed, for marginal effects."""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.inputs.features import Features, SparseFeatures
from jaxlogit.stats.inference.estimates import Change

_STACKED_ROWS = 2**20
_FEW_LEVELS = 10  # up to twice this, the matrix may be dense, and each level has its own

Encode = Callable[[pd.Series], Features]  # from the variable's new values, for one or more copies of the rows


def changes_of(column: pd.Series, levels: list[Any] | None, encode: Encode) -> Iterator[Change]:
    """Yield the changes of one variable, each as X at two of its values.

    A factor goes from its first level to each other one, a 0/1 number from 0 to 1, and another by a small step.
    """

    def at(values: list[Any]) -> Iterator[Features]:
        """Yield X with the variable at each value. Encoding takes time for every level, so one call serves many."""
        n = len(column)
        for some in batched(
            values,
            max(min(_STACKED_ROWS // n, len(values) // _FEW_LEVELS), 1),
        ):
            X = encode(pd.Series(some, dtype=column.dtype).repeat(n))
            yield from (X.take(slice(start, start + n)) for start in range(0, X.shape[0], n))

    if levels is None and column.dtype.kind not in "iufMm":
        levels = column.dropna().drop_duplicates().sort_values().tolist()
    if levels is not None:
        first = next(tables := at(levels))
        for level, table in zip(levels[1:], tables, strict=True):
            yield Change(f"{column.name}: {level} - {levels[0]}", first, table)
    elif column.dtype.kind in "iuf" and set(column.dropna().unique()) == {0, 1}:
        yield Change(column.name, *at([0, 1]))
    else:
        yield _small_step(column, encode)


def _small_step(column: pd.Series, encode: Encode) -> Change:
    def step(size: float) -> Change:
        reach = size * np.where(column != 0, np.minimum(column.std(), column.abs()), column.std())
        low, high = ((column + side * reach).clip(least, most) for side in (-1, 1))  # a spline ends there
        return Change(column.name, encode(low), encode(high), np.where(high > low, high - low, 1))

    if column.dtype.kind in "iuf":
        least, most = column.min(), column.max()
        change, shuffled = step(1e-5), column.copy()
        shuffled[column.notna()] = np.random.default_rng(0).permutation(column.dropna().to_numpy())
        slopes, coarser = _slopes(change), _slopes(step(4e-5))
        # A threshold has no slope, but its column still changes when the rows swap their values.
        swaps = (Change("", encode(column), encode(other)) for other in (shuffled, 0 * column + least))
        has_threshold = (slopes == 0).any() and any(_slopes(swap)[slopes == 0].any() for swap in swaps)
        if np.allclose(slopes, coarser, rtol=1e-2, atol=0) and not has_threshold:
            return change
    raise ValueError(
        f"The formula has no derivative in {column.name!r}, as with a threshold or a date. "
        "Compute that term as a column of the frame, or name the other variables in terms=."
    )


def _slopes(change: Change) -> np.ndarray:
    """Return for each column of X the sum over the rows of its absolute slope, or of its absolute difference."""
    low, high = (X.matrix if isinstance(X, SparseFeatures) else X.rows(slice(None)) for X in (change.low, change.high))
    return np.broadcast_to(1 / (1 if change.width is None else change.width), low.shape[0]) @ abs(high - low)
