"""The caller's batches, checked."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.features import Features, SparseFeatures, read_features
from jaxlogit.inputs.labels import Labels, declared_order, read_labels
from jaxlogit.inputs.reading import read_weight, require_same_row_order

_PIECE_ROWS = 2**16  # so that a huge batch is converted a part at a time
_MOST_MAPPED = 2**24  # entries of a memmap that are read before their pages are let go


class Piece(NamedTuple):
    """A Piece holds consecutive rows of one batch."""

    X: Features  # the whole batch's
    rows: slice
    labels: Labels  # with the batch's own classes
    weight: np.ndarray | None
    order: list[Any] | None

    def values(self, rows: Any) -> Any:
        """Return those rows of the batch's X, dense or sparse."""
        return self.X.matrix[rows] if isinstance(self.X, SparseFeatures) else self.X.rows(rows)


class Source:
    """A Source reads and checks the caller's batches, afresh for each pass."""

    def __init__(self, batches: Any, classes: Any, n_classes: Any, count: Callable[[int], Any]) -> None:
        if not callable(batches) and (isinstance(batches, Iterator) or not isinstance(batches, Iterable)):
            raise ValueError(
                "batches must be a function that yields (X, y) afresh for each pass, but is a "
                f"{type(batches).__name__}. Pass a generator function itself, without calling it."
            )
        self.batches, self.classes, self.n_classes, self.count = batches, classes, n_classes, count
        self.like: Features | None = None  # the first batch's columns
        self.is_sparse, self.dtype = False, np.dtype(bool)

    def read(self, check_values: bool = False) -> Iterator[Piece]:
        """Yield the pieces of one pass. Each piece must be used up before the next is asked for."""
        unreleased = 0
        for number, batch in enumerate(self.batches() if callable(self.batches) else self.batches):
            with _in_batch(number):
                X, y, weight = self._unpack(batch)
                if check_values:
                    X.require_finite()
            for start in range(0, X.shape[0], _PIECE_ROWS):
                rows = slice(start, min(start + _PIECE_ROWS, X.shape[0]))
                if not start:
                    with _in_batch(number):
                        labels = read_labels(y, X.shape[0], weight, self.classes, self.n_classes, is_part=True)
                    order = declared_order(y, labels, self.classes is not None or self.n_classes is not None)
                part, own = labels._replace(targets=labels.targets[rows]), None if weight is None else weight[rows]
                if X.shape[0] > _PIECE_ROWS:
                    part = part.reweighted(np.ones(len(part.targets)) if own is None else own)
                yield Piece(X, rows, part, own, order)
                if (unreleased := unreleased + len(part.targets) * X.shape[1]) > _MOST_MAPPED:
                    unreleased = 0
                    for array in batch:
                        _release(array)
            self.count(1)

    def _unpack(self, batch: Any) -> tuple[Features, Any, np.ndarray | None]:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
            raise ValueError(f"a batch must be (X, y) or (X, y, weight), but this is a {type(batch).__name__}.")
        X, y, weight = batch[0], batch[1], batch[2] if len(batch) == 3 else None
        require_same_row_order(X, y=y, weight=weight)
        features = read_features(X, self.like.names if self.like else None)
        if isinstance(features, SparseFeatures):
            features = replace(features, matrix=features.matrix.tocsr())
        if self.like is None:
            self.like = replace(Features.unread(features.shape, features.dtype), names=features.names)
            self.is_sparse = isinstance(features, SparseFeatures)
        if features.shape[1] != self.like.shape[1]:
            raise ValueError(f"X has {features.shape[1]} columns, but the first batch had {self.like.shape[1]}.")
        if isinstance(features, SparseFeatures) != self.is_sparse:
            raise ValueError("X is sparse in some batches and dense in others. Use one form for all.")
        if not features.shape[0] and len(y):
            raise ValueError(f"X has no rows, but y has {len(y)}.")
        self.dtype = np.result_type(self.dtype, np.float32 if features.dtype.kind == "V" else features.dtype)
        return features, y, read_weight(weight, features.shape[0])


@contextmanager
def _in_batch(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In batch {number}: {error}") from None


def _release(array: Any) -> None:
    """Release the pages of a memmap.

    Pages that have been read would count as the process's memory for as long as the file is mapped.
    """
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):  # "c" has private changes
        base: Any = array
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            base.madvise(mmap.MADV_DONTNEED)
