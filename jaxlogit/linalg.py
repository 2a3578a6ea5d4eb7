"""Triangular factors and the aliased columns that they show, by NumPy on the host and otherwise by JAX."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxlogit.design import Buffer, lane_matmul
from jaxlogit.tracing import is_tracing, namespace

LARGEST_ON_HOST = 400  # the side of a matrix, past which compiled algebra repays its compilation
_LEAST_THREADED = 100  # BLAS keeps a smaller one to one thread by itself
_BLOCK = 64  # rows of a triangle, whose general solve takes about as long as a call
_BLAS_LOCK = threading.Lock()  # its number of threads is the whole process's

triangular_solve = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)


class Triangle(NamedTuple):
    """A Triangle holds the Cholesky factor L of L Lᵀ, as Lᵀ or as the inverse of that. A first axis may stack several.

    A product with the inverse is several times quicker than a triangular solve, which NumPy does not have at all.
    """

    upper: Buffer | None  # the transpose leaves L's columns contiguous, as LAPACK wants them
    inverse: Buffer | None = None

    @property
    def pivots(self) -> Buffer:
        """The pivots are the diagonal of L. They are NaN if the factorisation failed."""
        return 1 / self.inverse.diagonal() if self.upper is None else self.upper.diagonal()  # type: ignore[union-attr]

    def inverted(self) -> "Triangle":
        if self.upper is None:
            return self
        return Triangle(None, self.solve(jnp.eye(len(self.upper), dtype=self.upper.dtype)).mT)

    def solve(self, right: Buffer) -> Buffer:
        """Compute L⁻¹ right."""
        if self.upper is None:
            return product(self.inverse, right, transpose=True)
        return triangular_solve(self.upper.mT, right)

    def solve_transposed(self, right: Buffer) -> Buffer:
        """Compute L⁻ᵀ right."""
        if self.upper is None:
            return product(self.inverse, right, transpose=False)
        return triangular_solve(self.upper.mT, right, transpose_a=True)

    def divide(self, right: Buffer) -> Buffer:
        """Compute (L Lᵀ)⁻¹ right, for a matrix or a vector."""
        return self.solve_transposed(self.solve(right)) if right.ndim > 1 else self.divide(right[:, None])[:, 0]


def cholesky(matrix: Buffer) -> Triangle:
    """Return the Cholesky factor, which is NaN if the matrix is not positive definite."""
    if not isinstance(matrix, np.ndarray):
        return Triangle(jax.lax.linalg.cholesky(matrix, symmetrize_input=False).mT)
    try:
        with _one_blas_thread() if _LEAST_THREADED <= len(matrix) <= LARGEST_ON_HOST else nullcontext():
            _invert_in_place(upper := np.linalg.cholesky(matrix).T)
    except np.linalg.LinAlgError:
        return Triangle(None, np.full_like(matrix, np.nan))
    return Triangle(None, upper)


def solve_once(matrix: Buffer, right: Buffer) -> Buffer:
    """Solve for one vector, or give NaN if the matrix is not positive definite. On the host it spares an inverse."""
    if not isinstance(matrix, np.ndarray):
        return cholesky(matrix).divide(right)
    try:
        with _one_blas_thread() if len(matrix) >= _LEAST_THREADED else nullcontext():
            lower = np.linalg.cholesky(matrix)
            # Reversing the order of both axes makes the transpose lower triangular too.
            return _substitute(lower.T[::-1, ::-1], _substitute(lower, right)[::-1])[::-1]
    except np.linalg.LinAlgError:
        return np.full_like(right, np.nan)


def _substitute(lower: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve a lower triangular system, a block at a time."""
    solution = right.copy()
    for start in range(0, len(right), _BLOCK):
        own = slice(start, start + _BLOCK)
        solution[own] = np.linalg.solve(lower[own, own], right[own] - lower[own, :start] @ solution[:start])
    return solution


def scaled_cholesky(
    matrix: Buffer, floor: Any = 0.0, damping: Any = 0.0, cholesky: Callable[[Buffer], Triangle] = cholesky
) -> tuple[Buffer, Triangle]:
    """Find L Lᵀ = scale · matrix · scale + damping I, where `scale`, (width, 1), is (diagonal + floor)^-½."""
    scale = inverse_root(matrix.diagonal()[:, None] + floor)
    scaled = scale * matrix * scale.T
    if isinstance(scaled, np.ndarray):
        scaled.flat[:: len(scale) + 1] += damping  # a wide identity would take as long as the scaling
        return scale, cholesky(scaled)
    return scale, cholesky(scaled + damping * jnp.eye(len(scale), dtype=scale.dtype))


def inverse_root(curvature: Buffer) -> Buffer:
    """Return 1 / √curvature, or 1 where there is none."""
    xp = namespace(curvature)
    return 1 / xp.sqrt(xp.where(curvature > 0, curvature, 1))


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread.

    After a millisecond's work, BLAS's other threads would spin for a hundred on the cores that XLA needs.
    """
    with _BLAS_LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


_thread_pools = cache(ThreadpoolController)


def product(matrix: Buffer, right: Buffer, transpose: bool) -> Buffer:
    """Multiply `right` by the matrix or its transpose, where the matrix lies.

    The result is in the namespace of `right`.
    """
    if isinstance(matrix, np.ndarray) and isinstance(right, np.ndarray):
        return (matrix.mT if transpose else matrix) @ right
    result = _compiled_product(matrix, right, transpose)
    return result if is_tracing() else namespace(right).asarray(result)


@partial(jax.jit, static_argnums=2)
def _compiled_product(matrix: Buffer, right: Buffer, transpose: bool) -> Buffer:
    return lane_matmul(right.mT, matrix).mT if transpose else lane_matmul(matrix, right)


def placed_for_products(matrix: Any) -> Any:
    """Hand a large matrix to JAX, as NumPy's BLAS would leave threads spinning on the cores that XLA needs."""
    is_large = isinstance(matrix, np.ndarray) and matrix.size > LARGEST_ON_HOST**2
    return jax.device_put(matrix) if is_large and not is_tracing() else matrix


def inverse_factor(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """Find W with W Wᵀ = gram⁻¹, and the least pivot on a unit diagonal: 0 if it is not positive definite."""
    if not len(gram):
        return gram, 1.0
    scale, factor = scaled_cholesky(gram)
    return scale * factor.inverse, float(np.nan_to_num(factor.pivots.min()) ** 2)


def is_aliased(inverse: Buffer, floor: Buffer) -> Buffer:
    """Mark the columns of A that earlier ones explain to within their floors, from R⁻¹ with RᵀR = AᵀA + floor² I.

    Column j of R⁻¹ is (−combination, 1) over the size of column j's residual. The floors of the columns in that
    combination are part of the residual, and the column is aliased if they are most of it.
    """
    return ((floor[:, None] * inverse) ** 2).sum(axis=0) > 0.5


def _invert_in_place(upper: np.ndarray) -> None:
    """Invert an upper triangular matrix in place, by halves.

    SciPy has a routine, but is slow to import, and its BLAS threads fight with NumPy's.
    """
    if (half := len(upper) // 2) < 32:
        upper[:] = np.linalg.inv(upper)
        return
    _invert_in_place(first := upper[:half, :half])
    _invert_in_place(second := upper[half:, half:])
    upper[:half, half:] = -(first @ upper[:half, half:] @ second)
