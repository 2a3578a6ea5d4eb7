"""Arrays that JAX can share, and matrix products at full precision: by default a GPU would round them to TF32."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier

from jaxlogit.tracing import namespace

Buffer = Any  # an array that crosses `jit`: JAX's inside, and often NumPy's outside

_ALIGNMENT = 64  # the CPU backend shares a buffer that starts on such a boundary, and copies any other slowly
_NARROW = 64  # columns, up to which transposing the scores would take longer than the slower product


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def padded(column: np.ndarray, capacity: int) -> np.ndarray:
    """Pad the array to `capacity` rows with copies of its first, which unlike zeros is sure to be a valid label."""
    longer = aligned_zeros((capacity, *column.shape[1:]), column.dtype)
    longer[: len(column)], longer[len(column) :] = column, column[0]
    return longer


def matmul(left: Buffer, right: Buffer) -> Buffer:
    return left @ right if namespace(left, right) is np else jnp.matmul(left, right, precision="highest")


def lane_matmul(left: Array, right: Array) -> Array:
    """Multiply like `matmul`, where an operand may be a vector until `vmap` stacks it.

    A CPU never rounds, so it need not be asked for full precision.
    """
    return jax.lax.platform_dependent(left, right, cpu=partial(jnp.matmul, precision="default"), default=matmul)


def dot(left: Buffer, vector: Buffer) -> Buffer:
    """Return `left @ vector`, without asking for the `highest` precision, for which the CPU has only a slow kernel."""
    if namespace(left, vector) is np:
        return np.einsum("...i,i->...", left, vector)  # BLAS would leave threads spinning on the cores that XLA needs
    if left.dtype == jnp.float64:
        return jnp.matmul(left, vector, precision="default")  # only float32 is ever rounded
    return jnp.sum(left * jax.lax.expand_dims(vector, range(left.ndim - 1)), axis=-1)


def dot_from_left(vector: Buffer, rows: Buffer) -> Buffer:
    """Return `vector @ rows` for a few long rows. XLA reduces over so short an axis slowly."""
    if namespace(vector, rows) is np:
        return np.einsum("i,ij->j", vector, rows)
    return sum((vector[at] * rows[at] for at in range(1, len(rows))), vector[0] * rows[0])


def take(array: Buffer, index: Buffer) -> Buffer:
    """Return `array[index]` for indices known to be in range. Indexing would copy short integers to widen them."""
    if namespace(array, index) is np:
        return array[index]
    layout = jax.lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + array.ndim - 1)), (0,), (0,))
    return jax.lax.gather(array, index[..., None], layout, (1, *array.shape[1:]), mode="promise_in_bounds")


@jax.custom_jvp
def block_matmul(block: Array, coef: Array) -> Array:
    """Return `(block @ coef).T`.

    The barriers, here and in the derivative, stop XLA from transposing the whole block.
    """
    if block.shape[1] <= _NARROW:
        return _by_class(block, coef)
    return optimization_barrier(optimization_barrier(matmul(block, coef)).T)


def _by_class(block: Array, coef: Array) -> Array:
    by_class, contract_columns = optimization_barrier(coef.T), (((1,), (1,)), ((), ()))
    return optimization_barrier(jax.lax.dot_general(by_class, block, contract_columns, precision="highest"))


@partial(block_matmul.defjvp, symbolic_zeros=True)
def _block_matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (block, coef), (block_tangent, coef_tangent), parts = primals, tangents, []
    if not isinstance(block_tangent, SymbolicZero):
        parts.append(matmul(block_tangent, coef).T)
    if not isinstance(coef_tangent, SymbolicZero):
        parts.append(_by_class(block, coef_tangent))
    return block_matmul(block, coef), sum(parts[1:], parts[0])
