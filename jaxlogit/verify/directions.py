"""The directions along which derivatives are compared: single entries, and random ones that cover a leaf."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from jaxlogit.verify.evaluation import Leaves
from jaxlogit.verify.objective import random_weights


class Direction(NamedTuple):
    """A Direction is a vector that is 0 except in a run of entries of one leaf."""

    leaf: int
    start: int
    weights: np.ndarray

    @classmethod
    def of_entry(cls, leaf: int, index: int) -> "Direction":
        return cls(leaf, int(index), np.ones(1))

    @property
    def is_entry(self) -> bool:
        return len(self.weights) == 1

    def part(self, leaves: Leaves) -> np.ndarray:
        return leaves[self.leaf][self.start : self.start + len(self.weights)]

    def halves(self) -> list["Direction"]:
        middle = len(self.weights) // 2
        return [
            Direction(self.leaf, self.start, self.weights[:middle]),
            Direction(self.leaf, self.start + middle, self.weights[middle:]),
        ]

    @contextmanager
    def added_to(self, leaves: Leaves, step: float) -> Iterator[Leaves]:
        """Move the leaves in place for a while, as a copy of a large leaf costs far more than most functions of it."""
        part = self.part(leaves)
        before = part.copy()
        part += step * self.weights
        try:
            yield leaves
        finally:
            part[:] = before


def sample_entries(gradient: Leaves, most: int) -> list[Direction]:
    """Return every entry, or about `most` of them: each leaf's largest, and a seeded sample.

    The leaves take turns, and each gives its largest entries first.
    """
    total, rng = sum(map(len, gradient)), np.random.default_rng(0)
    share = max(most // len(gradient), 1)
    n_largest = (share + 1) // 2
    by_leaf = []
    for leaf, values in enumerate(gradient):
        indices = np.arange(len(values))
        if total > most and len(values) > share:
            others, largest = np.split(np.argpartition(np.abs(values), -n_largest), [-n_largest])  # NaN sorts last
            indices = np.append(largest, rng.choice(others, share - n_largest, replace=False))
        by_leaf.append([Direction.of_entry(leaf, i) for i in indices[np.argsort(np.abs(values[indices]))[::-1]]])
    return [entry for turn in zip_longest(*by_leaf) for entry in turn if entry is not None]


def steepest_directions(units: Leaves, gradient: Leaves) -> Iterator[Direction]:
    """Yield for each leaf the direction along which the function changes most for the length of the step."""
    for leaf, (unit, slopes) in enumerate(zip(units, gradient, strict=True)):
        if len(unit) > 1:
            yield Direction(leaf, 0, np.copysign(unit, slopes))


def random_directions(units: Leaves, scales: Leaves) -> Iterator[Direction]:
    """Yield two directions per leaf: one moves its entries alike, and one gives them equal shares in the slope."""
    rng = np.random.default_rng(1)
    for leaf, (unit, scale) in enumerate(zip(units, scales, strict=True)):
        if len(unit) > 1:
            yield Direction(leaf, 0, random_weights(rng, unit.shape) * unit)
            shares = scale * unit
            if shares.any():
                least = max(shares[shares > 0].min(), 1e-8 * shares.max())
                yield Direction(leaf, 0, random_weights(rng, unit.shape) * unit * least / np.maximum(shares, least))
