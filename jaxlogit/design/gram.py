"""Gram matrices Σ mass · t tᵀ of dense rows t, in NumPy or in JAX. `Sparse.gram` is the one for short sparse rows.

They are symmetric, so they are formed as vertical strips that begin at the diagonal, which add up over blocks of rows.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise, starmap
from operator import iadd

import jax
import numpy as np

from jaxlogit.design.kernels import Buffer, matmul
from jaxlogit.tracing import namespace

_STRIP = 192  # narrower products lose more in efficiency than symmetry saves
_MOST_STRIPS = 6  # each is a kernel to compile, and six skip five sixths of what symmetry can


def gram_strips(roots: Buffer) -> list[Buffer]:
    """Form the Gram matrix `rootsᵀ roots`, as vertical strips that begin at the diagonal."""
    if isinstance(roots, np.ndarray):
        return [roots.T @ roots]  # BLAS knows of the symmetry
    width = roots.shape[1]
    count = max(min(width // _STRIP, _MOST_STRIPS), 1)
    edges = [width * i // count // 64 * 64 for i in range(count)] + [width]
    contract_rows = (((0,), (0,)), ((), ()))
    return [
        jax.lax.dot_general(roots[:, left:], roots[:, left:right], contract_rows, precision="highest")
        for left, right in pairwise(edges)
    ]


def class_strips(terms: list[Buffer], masses: Buffer) -> list[Buffer]:
    """Form the blocks Σ masses[k, l] · tₖ tₗᵀ, from each of m classes' rows and symmetric masses (m, m, n)."""
    xp, m = namespace(masses, *terms), len(terms)
    if m == 1 and xp is np and masses.min() >= 0:
        return gram_strips(np.sqrt(masses[0].T) * terms[0])
    weighted = (xp.concatenate([masses[j, k][None] * terms[j].T for j in range(k, m)]) for k in range(m))
    return list(map(matmul, weighted, terms))


def summed_gram(blocks: Iterable[tuple[list[np.ndarray], np.ndarray]]) -> np.ndarray:
    """Add up `class_strips` over blocks of rows, on the host."""
    return symmetric(reduce(lambda total, part: list(map(iadd, total, part)), starmap(class_strips, blocks)))


def symmetric(strips: list[Buffer]) -> Buffer:
    """Assemble a symmetric matrix from its strips. A first axis may stack several."""
    if len(strips) == 1:
        return strips[0]
    width, xp, stack = strips[0].shape[-2], namespace(*strips), [(0, 0)] * (strips[0].ndim - 2)
    lower = xp.concatenate([xp.pad(s, [*stack, (width - s.shape[-2], 0), (0, 0)]) for s in strips], axis=-1)
    return xp.where(xp.broadcast_to(xp.tri(width, dtype=bool), lower.shape), lower, lower.mT)


def pairs(count: int, gap: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index pairs with i + gap ≤ j < count, and a symmetric table of their positions."""
    first, second = np.triu_indices(count, gap)
    table = np.zeros((count, count), np.int32)
    table[first, second] = table[second, first] = np.arange(len(first))
    return first, second, table


def pair_products(terms: Buffer) -> Buffer:
    """Multiply each row's pairs of terms. Then masses times these are Gram matrices, for all lanes of a `vmap`."""
    left, right, _ = pairs(terms.shape[1])
    return (terms.T[left] * terms.T[right]).T


def from_pairs(sums: Buffer, classes: np.ndarray, width: int) -> Buffer:
    """Lay out sums of `pair_products` as a matrix, whose block (k, l) comes from the row `classes[k, l]`."""
    return sums[:, pairs(width)[2]][classes].transpose(0, 2, 1, 3).reshape(len(classes) * width, -1)
