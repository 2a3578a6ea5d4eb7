"""Samples of rows, drawn in proportion to their importance."""

from typing import NamedTuple

import numpy as np

from jaxlogit.control import while_loop
from jaxlogit.design import Buffer
from jaxlogit.tracing import namespace

_MOST_RESCALINGS = 3  # each finds more rows that are certain to be drawn, and later ones find few


class Sample(NamedTuple):
    """Sums over these rows, each times its factor, estimate sums over all rows."""

    rows: Buffer
    factor: Buffer


def draw(importance: Buffer, size: int) -> Sample:
    """Draw a systematic sample of at most `size` rows. A row whose share is over 1 / size is certain to be in it."""
    xp = namespace(importance)

    def rescale(last: tuple[Buffer, Buffer, Buffer, Buffer]) -> tuple[Buffer, Buffer, Buffer, Buffer]:
        # What the certain rows cannot use goes to the others.
        chance, n_certain, _, count = last
        room = xp.maximum(size - n_certain, 0)
        chance = xp.minimum(chance * xp.maximum(room / xp.maximum(xp.sum(chance) - n_certain, 1e-3), 1), 1)
        return chance, xp.count_nonzero(chance >= 1).astype(chance.dtype), n_certain, count + 1

    def going(last: tuple[Buffer, Buffer, Buffer, Buffer]) -> Buffer:
        return (last[1] > last[2]) & (last[3] < _MOST_RESCALINGS)

    chance = xp.minimum(importance * (size / xp.maximum(xp.sum(importance), 1e-30)), 1)
    n_certain = xp.count_nonzero(chance >= 1).astype(chance.dtype)
    chance = while_loop(going, rescale, (chance, n_certain, 0 * n_certain, np.int32(1)))[0]
    edges = xp.cumsum(chance, dtype=float)
    marks = xp.arange(size, dtype=edges.dtype) + 0.5
    index = xp.minimum(xp.searchsorted(edges, marks), len(edges) - 1)
    return Sample(index, xp.where((marks <= edges[-1]) & (chance[index] > 0), 1 / chance[index], 0))
