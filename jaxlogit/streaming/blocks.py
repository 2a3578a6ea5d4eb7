"""Batches of any size, recut into blocks of one size, so that all share compiled code."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.design import aligned_zeros, padded
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.preparation.placement import rounded_up
from jaxlogit.streaming.fingerprint import row_tags
from jaxlogit.streaming.source import Piece

_ENTRIES = 2**21  # 16 MB in float64, which outweighs a call from Python
_MOST_ROWS = 2**17  # of a narrow X, whose labels and weights take most of the room
IN_USE = 2  # a dense block stays as it is until this many more have been asked for

_Columns = tuple[np.ndarray, np.ndarray, np.ndarray]


class Block(NamedTuple):
    """A Block holds consecutive rows of a stream. Rows past `n_rows` are padding, which a sparse X lacks."""

    X: Any
    y: np.ndarray
    weight: np.ndarray
    tags: np.ndarray
    n_rows: int


def recut(pieces: Iterable[Piece], targets: Callable[[Piece], np.ndarray]) -> Iterator[Block]:
    """Recut the pieces into blocks.

    `targets` must give one dtype for all pieces. X is kept in float32 for as long as that is exact.
    """

    def by_row(piece: Piece) -> _Columns:
        weight = np.ones(len(piece.labels.targets)) if piece.weight is None else piece.weight
        return targets(piece), weight, row_tags(piece)

    if (first := next(pieces := iter(pieces), None)) is not None:
        cut = _sparse_blocks if isinstance(first.X, SparseFeatures) else _dense_blocks
        yield from cut((piece, by_row(piece)) for piece in chain([first], pieces))


def _dense_blocks(pieces: Iterable[tuple[Piece, _Columns]]) -> Iterator[Block]:
    block, size = None, 0
    for piece, columns in pieces:
        dtype = np.float32 if np.can_cast(piece.X.dtype, np.float32) else np.float64
        if block is None or not np.can_cast(dtype, block.X.dtype):
            if block and size:
                yield block._replace(n_rows=size)
            buffers = cycle([_blank(piece.X.shape[1], columns, dtype) for _ in range(IN_USE + 1)])
            block, size = next(buffers), 0
        done, length = 0, len(columns[0])
        while count := min(length - done, len(block.y) - size):
            first = piece.rows.start + done
            block.X[size : size + count] = piece.values(slice(first, first + count))
            for buffer, column in zip(block[1:4], columns, strict=True):
                buffer[size : size + count] = column[done : done + count]
            done, size = done + count, size + count
            if size == len(block.y):
                yield block._replace(n_rows=size)
                block, size = next(buffers), 0
    if block and size:
        yield block._replace(n_rows=size)


def _sparse_blocks(pieces: Iterable[tuple[Piece, _Columns]]) -> Iterator[Block]:
    parts, size = [], 0
    for piece, (y, weight, tags) in pieces:
        parts.append(Block(piece.values(piece.rows), y.copy(), weight.copy(), tags, len(y)))
        if (size := size + parts[-1].X.nnz + len(y) * _ENTRIES // _MOST_ROWS) >= _ENTRIES:
            yield _joined(parts)
            parts, size = [], 0
    if parts:
        yield _joined(parts)


def _blank(n_columns: int, columns: _Columns, dtype: Any) -> Block:
    capacity = min(max(1 << (_ENTRIES // (n_columns + columns[0][0].size)).bit_length() >> 1, 16), _MOST_ROWS)
    y, weight, tags = (padded(column[:1], capacity) for column in columns)
    return Block(aligned_zeros((capacity, n_columns), dtype), y, weight, tags, 0)


def _joined(parts: list[Block]) -> Block:
    from scipy.sparse import vstack

    X = vstack([part.X for part in parts], "csr")
    columns = zip(*(part[1:4] for part in parts), strict=True)
    y, weight, tags = (padded(np.concatenate(column), rounded_up(X.shape[0], 4096)) for column in columns)
    return Block(X, y, weight, tags, X.shape[0])
