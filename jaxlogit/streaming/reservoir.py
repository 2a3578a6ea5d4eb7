"""A weighted random sample of a stream whose length is unknown, and whose rows may come in any order."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.inputs.labels import Census, Labels
from jaxlogit.preparation.scaling import SAMPLE_ROWS, evenly_spread, rough_units
from jaxlogit.streaming.blocks import Block
from jaxlogit.streaming.source import Piece

MOST_ROWS, _MOST_ENTRIES = 2**18, 2**24  # 128 MB in float64
_ORDINARY = 20  # spreads from a column's centre: a row that lies further out is more likely to be drawn


class _Rows(NamedTuple):
    X: Any
    code: np.ndarray
    weight: np.ndarray
    boost: np.ndarray  # of an outlier's chance
    luck: np.ndarray  # a row stays while this is under its stratum's rate


class Reservoir:
    """A Reservoir draws a weighted random sample of a stream, stratified by class.

    A class's part of the sample goes by the root of its count. Rates only fall, so no row is dropped too soon.

    Until the classes are known, a row's label is a code: 2 or more for a class, and else its share of the event.
    """

    def __init__(self, census: Census) -> None:
        self.census, self.random = census, np.random.default_rng(0)
        self.codes: dict[Hashable, int] = {}
        self.counts, self.totals, self.rates = np.zeros(2), np.zeros(2), np.full(2, np.inf)  # by stratum
        self.parts: list[_Rows] = []
        self.units: tuple[np.ndarray, np.ndarray] | None = None
        self.n_rows = self.n_entries = self.n_held = 0

    @property
    def is_complete(self) -> bool:
        """A reservoir is complete if it holds every row that has some weight."""
        return bool(np.isinf(self.rates).all())

    def encode(self, piece: Piece) -> np.ndarray:
        targets, classes, _ = piece.labels
        if targets.dtype.kind == "f":
            return (
                targets if targets.ndim == 1 else self.census.targets(piece.labels, np.array(self.census.order, object))
            )
        codes = [self.codes.setdefault(label, 2 + len(self.codes)) for label in classes.tolist()]
        return np.array(codes or [0], np.float64).take(targets)

    def boosts(self, block: Block) -> Any:
        """Score how far out each row lies, to raise an outlier's chance of being drawn.

        A sample that missed the outliers would start the fit far from the optimum. The first rows set the scale.
        """
        if hasattr(block.X, "tocsr"):
            return np.ones(block.n_rows)
        if self.units is None:
            rows = np.asarray(block.X)[(evenly_spread(SAMPLE_ROWS) * block.n_rows).astype(np.intp)]
            with np.errstate(all="ignore"):
                self.units = rough_units(rows, centring=True)
        return _boosts(block.X, *self.units)

    def add(self, block: Block, boosts: np.ndarray) -> None:
        n, extra = block.n_rows, np.fmax(np.fmin(boosts[: block.n_rows], len(block.y)), 1) - 1
        # Outliers that are common, as a missing-value code is, must leave room for the other rows.
        boosts = 1 + extra * min(1, len(block.y) / (extra.sum() + 1))
        code, weight, stratum = block.y[:n], block.weight[:n], _strata(block.y[:n])
        self.n_rows += n
        self.n_entries += code.size + (2 * block.X.nnz if hasattr(block.X, "nnz") else n * block.X.shape[1])
        size = max(min(MOST_ROWS, _MOST_ENTRIES * self.n_rows // self.n_entries), 16)
        self._count(stratum, weight, size)
        with np.errstate(all="ignore"):
            luck = self.random.random(n) / (weight * boosts)
        kept = np.flatnonzero(luck < self.rates.take(stratum))
        self.parts.append(_Rows(*(array[kept] for array in (block.X, code, weight, boosts, luck))))
        self.n_held += len(kept)
        if self.n_held > 1.5 * size:
            self._thin(most=int(1.2 * size))

    def sample(self, whole: Labels) -> tuple[Any, Labels, np.ndarray]:
        """Return the sample's X, labels and weights.

        The labels have the classes of the whole, and the weights make its sums estimate those of the whole.
        """
        self._thin(most=self.n_held)
        (X, code, weight, boost, _), self.parts = self.parts[0], []
        targets, stratum = code, _strata(code)
        if code.ndim == 1:
            index_of = {label: at for at, label in enumerate(whole.classes.tolist())}
            classes = np.array([0, 0, *(index_of.get(label, 0) for label in self.codes)], np.int32)[stratum]
            targets = np.where(stratum > 1, classes, code) if "fractions" in self.census.forms else classes
        weight = np.maximum(weight, 1 / (self.rates[stratum] * boost))
        return X, whole._replace(targets=targets).reweighted(weight), weight

    def _count(self, stratum: np.ndarray, weight: np.ndarray, size: int) -> None:
        new = 0, 2 + len(self.codes) - len(self.rates)
        self.rates = np.pad(self.rates, new, constant_values=np.inf)
        self.counts = np.pad(self.counts, new) + np.bincount(stratum, weight > 0, len(self.rates))
        self.totals = np.pad(self.totals, new) + np.bincount(stratum, weight, len(self.rates))
        if self.counts.sum() > size:
            roots = np.sqrt(self.counts)
            with np.errstate(invalid="ignore"):
                self.rates = np.fmin(self.rates, size * roots / roots.sum() / self.totals)

    def _thin(self, most: int) -> None:
        from scipy.sparse import issparse, vstack

        def closeness(part: _Rows) -> np.ndarray:
            return part.luck / self.rates[_strata(part.code)]

        if self.n_held > most and not self.is_complete:  # outliers can have taken more than the rates allowed for
            self.rates *= min(np.partition(np.concatenate(list(map(closeness, self.parts))), most)[most], 1)
        for at, part in enumerate(self.parts):
            kept = np.flatnonzero(closeness(part) < 1)
            self.parts[at] = _Rows(*(array[kept] for array in part))
        X, *others = zip(*self.parts, strict=True)
        self.parts = [_Rows(vstack(X, "csr") if issparse(X[0]) else np.concatenate(X), *map(np.concatenate, others))]
        self.n_held = len(self.parts[0].luck)


def _strata(code: np.ndarray) -> np.ndarray:
    return code.astype(np.intp) if code.ndim == 1 else np.zeros(len(code), np.intp)


@jax.jit
def _boosts(X: Array, centre: Array, spread: Array) -> Array:
    """Return each row's scaled distance from the centre, which is not finite if the row is not."""
    squares = jnp.sum(((X - centre[None]) * (1 / spread)[None]) ** 2, axis=1)
    return jnp.sqrt(squares / (X.shape[1] + _ORDINARY**2))
