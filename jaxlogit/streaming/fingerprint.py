"""A checksum of the rows that does not depend on their order, or on how they are cut into batches."""

import zlib
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.preparation.scaling import evenly_spread
from jaxlogit.streaming.source import Piece


class Checksum(NamedTuple):
    n_rows: int = 0
    hash: int = 0

    def plus(self, n_rows: int, hash: Any) -> "Checksum":
        return Checksum(self.n_rows + n_rows, (self.hash + int(hash)) % 2**32)

    def require_same(self, first: "Checksum") -> None:
        if self.n_rows != first.n_rows:
            raise ValueError(
                f"The batches held {first.n_rows:,} rows on the first pass, and {self.n_rows:,} on a later one. "
                "batches() must start afresh each time that it is called."
            )
        if self != first:
            raise ValueError(
                "The batches' values differ from one pass to the next. Each pass must give the same rows, in any order."
            )


def row_tags(piece: Piece) -> np.ndarray:
    """Return a number for each row's label and weight together."""
    targets, classes, _ = piece.labels
    values = np.array([_as_number(label) for label in classes.tolist()] or [0.0], np.float64)
    if targets.ndim == 2:
        tags = np.einsum("nk,k->n", targets, values)
    else:
        tags = targets + np.pi if targets.dtype.kind == "f" else (values + np.pi).take(targets)
    return (tags if piece.weight is None else tags * piece.weight + 0.0).astype(np.float32)


def _as_number(label: Any) -> float:
    return float(label) if isinstance(label, Real) else zlib.crc32(str(label).encode()) / 2**16


def fingerprint(X: Any, tags: Any, n_rows: int) -> Array:
    """Return the sum of the hashes of a block's rows, with their values rounded to float32."""
    if hasattr(X, "tocsr"):
        column = np.zeros((len(tags), 1), np.float32)
        with np.errstate(all="ignore"):
            column[:n_rows, 0] = X @ (1 + evenly_spread(X.shape[1]))
        X = column
    return _fingerprint(X, tags, np.int32(n_rows))


@jax.jit
def _fingerprint(X: Array, tags: Array, n_rows: Array) -> Array:
    def bits(values: Array) -> Array:
        return jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32)

    def mixed(words: Array) -> Array:
        words = (words ^ (words >> 16)) * jnp.uint32(0x7FEB352D)
        return words ^ (words >> 15)

    salt = mixed(jax.lax.broadcasted_iota(jnp.uint32, X.shape, 1) + 1)
    by_row = mixed(jnp.sum(mixed(bits(X) + salt), axis=1, dtype=jnp.uint32) + mixed(bits(tags)))
    return jnp.sum(jnp.where(jnp.arange(len(X)) < n_rows, by_row, 0), dtype=jnp.uint32)
