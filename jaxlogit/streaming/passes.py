"""Passes over a stream. While the device works on one block, the host reads the next."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.design import Dense
from jaxlogit.design.dense import centres_last
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import read_features
from jaxlogit.inputs.labels import Census, Labels, require_few_classes
from jaxlogit.inputs.penalty import Regularization
from jaxlogit.inputs.reading import require_few_parameters
from jaxlogit.preparation.placement import block_rows, design
from jaxlogit.preparation.scaling import Scaling
from jaxlogit.solver.plan import Shape
from jaxlogit.solver.problem import Problem, Rows, Streamed, Tile
from jaxlogit.streaming.blocks import IN_USE, Block, recut
from jaxlogit.streaming.fingerprint import Checksum, fingerprint
from jaxlogit.streaming.reservoir import Reservoir
from jaxlogit.streaming.source import Piece, Source

_ROWS_TO_JUDGE = 2**20  # after which labels that look like an identifier are refused, without reading on


class Stream(NamedTuple):
    """A Stream holds what the first pass finds: the classes, a sample of the rows and a checksum."""

    source: Source
    census: Census
    labels: Labels  # the classes and their totals
    n_counted_rows: int
    sample: Data
    is_complete: bool  # whether the sample has all rows
    checksum: Checksum

    def problem(self, sample: Problem, scaling: Scaling, trusts_sample: bool) -> Streamed:
        """Give the problem on all rows that corresponds to that one on the sample."""

        def read(work: Callable[[Problem], Any]) -> Iterator[Any]:
            return self._pass(lambda block: work(self._tile(block, sample, scaling)))

        own = {field.name: getattr(sample, field.name) for field in fields(sample)}
        own |= {"n_rows": np.int64(self.n_counted_rows), "tile": Tile(sample.capacity, sample.block)}
        return Streamed(**own, read=read, stand_in=sample if trusts_sample else None)

    def verify(self) -> None:
        """Make one pass, which only checks that the rows are those of the first."""
        deque(self._pass(lambda block: None), 0)

    def _pass(self, work: Callable[[Block], Any]) -> Iterator[Any]:
        def targets(piece: Piece) -> np.ndarray:
            try:
                return self.census.targets(piece.labels, self.labels.classes)
            except ValueError as error:
                raise ValueError(f"The batches differ from one pass to the next: {error}") from None

        checksum = Checksum()
        for block, (result, own) in _ahead(
            recut(self.source.read(), targets), lambda b: (work(b), fingerprint(b.X, b.tags, b.n_rows))
        ):
            checksum = checksum.plus(block.n_rows, own)
            yield result
        checksum.require_same(self.checksum)

    def _tile(self, block: Block, like: Problem, scaling: Scaling) -> Problem:
        data, dtype, entries = self.sample, like.dtype, getattr(block.X, "nnz", None)
        shape = Shape(len(block.y), len(like.ridge), math.prod(data.labels.score_shape), entries)
        X: Any = Dense(block.X, scaling.centre.astype(dtype), scaling.scale.astype(dtype))
        if entries is not None or centres_last(block_rows(shape, data), X.values.shape[1]):
            X = design(replace(data, X=read_features(block.X)), scaling, dtype, shape)
        rows = Rows(X, block.y, block.weight if scaling.unit == 1 else block.weight / scaling.unit, None)
        return replace(like, rows=rows, n_rows=np.int32(block.n_rows), block=block_rows(shape, data), tile=None)


def survey(source: Source, read_penalty: Callable[[Any], Regularization], fit_intercept: bool) -> Stream:
    """Make the first pass, which counts the classes and draws a sample.

    The penalty is checked as soon as the columns are known.
    """
    census, checksum, penalties = Census(), Checksum(), list[Regularization]()
    reservoir = Reservoir(census)

    def pieces() -> Iterator[Piece]:
        for piece in source.read():
            if not penalties:
                penalties.append(read_penalty(piece.X))
            census.add(piece.labels, piece.order, len(piece.labels.targets))
            require_few_classes(len(census.totals), max(census.n_rows, _ROWS_TO_JUDGE))
            yield piece

    def work(block: Block) -> Any:
        return reservoir.boosts(block), fingerprint(block.X, block.tags, block.n_rows)

    for block, (boosts, own) in _ahead(recut(pieces(), reservoir.encode), work):
        values = (
            block.X[: block.n_rows][~np.isfinite(boosts[: block.n_rows])]
            if isinstance(block.X, np.ndarray)
            else block.X.data
        )
        if not np.isfinite(values).all():
            deque(source.read(check_values=True), 0)  # which names the batch and the row
            raise ValueError("X has a missing or infinite value. Drop such rows, or fill the values in.")
        checksum = checksum.plus(block.n_rows, own)
        reservoir.add(block, boosts)
    if source.like is None or not census.n_rows:
        raise ValueError("batches() gave no rows. A fit needs rows of at least two classes.")
    require_few_parameters(source.like.shape[1], labels := census.labels())
    X, sampled, weight = reservoir.sample(labels)
    features = replace(read_features(X.astype(source.dtype, copy=False)), names=source.like.names)
    sample = Data(features, sampled, weight, None, penalties[0], fit_intercept, None)
    return Stream(source, census, labels, int(reservoir.counts.sum()), sample, reservoir.is_complete, checksum)


def _ahead(blocks: Iterable[Block], work: Callable[[Block], Any]) -> Iterator[tuple[Block, Any]]:
    """Yield each block with its result on the host, which is awaited only once later blocks are under way."""
    under_way: deque[tuple[Block, Any]] = deque()
    for block in chain(blocks, [None] * IN_USE):
        if block is not None:
            placed = block._replace(X=jax.device_put(block.X)) if isinstance(block.X, np.ndarray) else block
            under_way.append((block, work(placed)))
        if under_way and (block is None or len(under_way) > IN_USE):
            done, result = under_way.popleft()
            yield done, jax.tree.map(np.asarray, result)
