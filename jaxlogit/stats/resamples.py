"""Bootstrap resamples as weights, so that X is never copied."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_FEW = 2**15  # counts that stay in the cache


class Scheme(NamedTuple):
    """A Scheme says what is drawn with replacement: clusters, rows, or the observations that rows' weights count."""

    weight: np.ndarray | None
    clusters: np.ndarray | None  # each row's, numbered from 0
    are_counts: bool
    n_rows: int
    seed: int
    counts_clusters: bool = False  # whether a weight is the number of copies of a whole cluster, as of a stratum

    @property
    def n_units(self) -> int:
        if self.counts_clusters:
            return round(self._copies.sum())
        if self.clusters is not None:
            return int(self.clusters.max()) + 1
        return round(self.weight.sum()) if self.are_counts and self.weight is not None else self.n_rows

    @property
    def _copies(self) -> np.ndarray:
        assert self.clusters is not None
        return np.bincount(self.clusters, self.weight) / np.bincount(self.clusters)

    def drawer(self) -> Callable[[int], np.ndarray]:
        """Return a function that draws the weights of the next `count` resamples, (count, n).

        How the calls divide the resamples changes nothing.
        """
        random, n_units = np.random.default_rng(self.seed), self.n_units

        def draw(count: int) -> np.ndarray:
            if self.counts_clusters:
                return random.multinomial(n_units, self._copies / self._copies.sum(), count)[:, self.clusters]
            if self.are_counts and self.clusters is None and self.weight is not None:
                return random.multinomial(n_units, self.weight / self.weight.sum(), count)
            times = np.empty((count, n_units), np.uint8)  # no unit is ever drawn 256 times: the odds are under 1e-500
            for part in np.array_split(times, min(-(-times.size // _FEW), count)):
                picks = random.integers(n_units, size=part.shape) + n_units * np.arange(len(part))[:, None]
                part[:] = np.bincount(picks.ravel(), minlength=part.size).reshape(part.shape)
            times = times if self.clusters is None else times[:, self.clusters]
            return times if self.weight is None else times * self.weight

        return draw
