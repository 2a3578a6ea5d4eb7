"""Putting checked data on the device, in as few bytes and as few distinct shapes as will do."""

import math

import jax
import numpy as np

from jaxlogit.design import Dense
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.solver.plan import SMALL, Shape
from jaxlogit.solver.problem import Problem, Rows

_ALIGNMENT = 64  # the CPU backend shares a buffer that starts on such a boundary, and copies any other slowly


def padded_shape(data: Data) -> Shape:
    """The shape that the solver is compiled for. Padding is never read, so row counts can be rounded up freely."""
    (n, p), scores = data.X.shape, math.prod(data.labels.score_shape)
    if data.X.accelerated is not None:
        return Shape(n, p + 1, scores)
    rows = max(2 * _floor_power_of_two(n - 1), min(4096, _floor_power_of_two(2**18 // ((p + 1) * scores))))
    if rows * p > 2**22:
        rows = -(-n // max(rows // 16, 1)) * max(rows // 16, 1)
    return Shape(rows, p + 1, scores)


def is_small(data: Data) -> bool:
    return data.X.shape[0] * math.prod(data.theta_shape) <= SMALL


def place(data: Data, scaling: Scaling, dtype: type, *, pad: bool = True) -> Problem:
    """The problem, with products in `dtype`. Call it with 64-bit types enabled."""
    shape = padded_shape(data) if pad else padded_shape(data)._replace(rows=data.X.shape[0])
    small = is_small(data)
    targets, weight = data.labels.targets, None if data.weight is None else data.weight / scaling.unit
    if small and not data.labels.score_shape:
        targets = targets.astype(np.float64)  # so that fractions share the compiled code, as weights do next
    if small and weight is None:
        weight = np.ones(len(targets))
    y = _padded(targets, shape.rows)
    if y.ndim == 2:
        y[len(targets) :, 0] = 1  # a row of zeros is no valid label
    weight, offset = (None if column is None else _padded(column, shape.rows) for column in (weight, data.offset))
    rows = Rows(_design(data, scaling, np.dtype(dtype), shape.rows), y, weight, offset)
    ridge = scaling.ridge(data)
    origin = scaling.centre, np.where(scaling.scale > 0, scaling.scale, 1)
    problem = Problem(rows, np.int32(len(targets)), ridge, np.float64(data.fit_intercept), origin, _block(shape, data))
    return problem if small and data.device is None else jax.device_put(problem, data.device)


def _design(data: Data, scaling: Scaling, dtype: np.dtype, capacity: int) -> Dense:
    source, (centre, scale, _) = data.X, scaling
    if source.accelerated is not None:
        return Dense(source.accelerated, centre.astype(dtype), scale.astype(dtype))
    exact = np.can_cast(source.dtype, dtype)
    stored = source.dtype.newbyteorder("=") if exact and not is_small(data) else dtype
    # Rounding to float32 first would wipe out a column such as a timestamp, or one in extreme units.
    risky = (np.abs(centre) * scale > 16) | (np.abs(np.frexp(scale)[1]) > 60)
    standardize_here = not exact and bool(risky.any())
    values = _aligned_zeros((capacity, source.shape[1]), stored)

    def copy(chunk: slice) -> bool:
        with np.errstate(all="ignore"):
            values[chunk] = (source.rows(chunk) - centre) * scale if standardize_here else source.rows(chunk)
        return source.dtype.kind in "biu" or bool(np.isfinite(values[chunk]).all())

    if not all(source.map_chunks(copy)):
        source.require_finite()  # if it is, float32 overflowed, and the solver will report that
    if standardize_here:
        centre, scale = np.zeros_like(centre), np.ones_like(scale)
    return Dense(values, centre.astype(dtype), scale.astype(dtype))


def _block(shape: Shape, data: Data) -> int:
    """Rows per block: what a CPU's cache holds, or enough to keep an accelerator busy."""
    row_entries = shape.terms + 8 * shape.scores
    if platform(data) != "cpu":
        return -(-shape.rows // -(-shape.rows * row_entries // 2**30))
    cached = min(_floor_power_of_two(1_700_000 // row_entries), 16384)
    worth_the_sum = min(_floor_power_of_two(4 * shape.scores), 1024)  # each block adds a gradient to the total
    return min(max(cached, worth_the_sum), max(shape.rows // 8, 512), shape.rows)


def platform(data: Data) -> str:
    """The kind of device that the fit runs on."""
    device = data.device or jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device)


def _padded(column: np.ndarray, capacity: int) -> np.ndarray:
    padded = _aligned_zeros((capacity, *column.shape[1:]), column.dtype)
    padded[: len(column)] = column
    return padded


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def _floor_power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
