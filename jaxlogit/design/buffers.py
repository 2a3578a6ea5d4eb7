"""Host arrays that JAX can use without a copy."""

import math
from typing import Any

import numpy as np

Buffer = Any  # an array that crosses `jit`: JAX's inside, and often NumPy's outside

_ALIGNMENT = 64  # the CPU backend shares a buffer that starts on such a boundary, and copies any other slowly


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def padded(column: np.ndarray, capacity: int) -> np.ndarray:
    """Lengthen it with copies of its first row, which unlike zeros is sure to be a valid label."""
    longer = aligned_zeros((capacity, *column.shape[1:]), column.dtype)
    longer[: len(column)], longer[len(column) :] = column, column[0]
    return longer
