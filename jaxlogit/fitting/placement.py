"""Putting checked data on the device, in as few bytes and as few distinct shapes as will do."""

import gc
import math
import threading
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Dense, Design, Sparse, aligned_zeros, pack
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.features import SparseFeatures
from jaxlogit.fitting.scaling import Scaling, robust_scaling
from jaxlogit.solver.plan import SMALL, Shape
from jaxlogit.solver.problem import Problem, Rows


def padded_shape(data: Data) -> Shape:
    """The shape that the solver is compiled for. Dense padding is never read, so it can be generous."""
    (n, p), scores = data.X.shape, math.prod(data.labels.score_shape)
    if data.X.accelerated is not None:
        return Shape(n, p + 1, scores)
    if isinstance(data.X, SparseFeatures):
        return Shape(rounded_up(n, 256), p + 1, scores, rounded_up(data.X.matrix.nnz, 4096))
    if p > max(n, 512):
        return Shape(rounded_up(n, 16), p + 1, scores)
    rows = max(2 * _floor_power_of_two(n - 1), min(4096, _floor_power_of_two(2**18 // ((p + 1) * scores))))
    if rows * p > 2**22:
        rows = -(-n // max(rows // 16, 1)) * max(rows // 16, 1)
    return Shape(rows, p + 1, scores)


def is_small(data: Data) -> bool:
    return data.X.shape[0] * math.prod(data.theta_shape) <= SMALL


def float32_suffices(data: Data, tol: float | None) -> bool:
    """Rounding X and the products moves the optimum a little, and the cost there only by the square of that."""
    wide_on_device = data.X.accelerated is not None and not np.can_cast(data.X.dtype, np.float32)
    return not (is_small(data) or wide_on_device or (tol is not None and tol < 1e-9))


def require_writable_rows(data: Data, count: int, remedy: str) -> None:
    """A batch of a sparse X's rows is written out in full."""
    if isinstance(data.X, SparseFeatures) and not data.X.can_write(count, data.X.shape[1]):
        raise ValueError(f"A batch of {count:,} sparse rows of {data.X.shape[1]:,} columns is too large. {remedy}")


class Stock:
    """One copy of X on the device, for problems that differ in their penalty or their weights."""

    def __init__(self, data: Data, scaling: Scaling | None = None, *, pad: bool = True) -> None:
        self.scaling = robust_scaling(data) if scaling is None else scaling
        self.shape = padded_shape(data) if pad else padded_shape(data)._replace(rows=data.X.shape[0])
        self._kept: tuple[type, Scaling, Design] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> "Stock":
        return self

    def __exit__(self, *_: Any) -> None:
        is_large, self._kept = self.shape.rows * self.shape.size > SMALL, None
        if is_large:
            gc.collect(0)  # JAX lets go of a shared NumPy buffer only at a collection, or at its own next call

    @property
    def dtype(self) -> type | None:
        """Of the latest problem's products."""
        return None if self._kept is None else self._kept[0]

    def problem(self, data: Data, dtype: type, scaling: Scaling | None = None) -> Problem:
        """With products in `dtype`. Call it with 64-bit types enabled."""
        scaling = self.scaling if scaling is None else scaling
        with self._lock:
            if self._kept is None or self._kept[0] is not dtype or self._kept[1] is not scaling:
                self._kept = None  # frees the old copy first
                self._kept = dtype, scaling, _placed(design(data, scaling, np.dtype(dtype), self.shape.rows), data)
            return _placed(_problem(data, scaling, self._kept[2], self.shape), data)


def _placed(arrays: Any, data: Data) -> Any:
    return arrays if is_small(data) and data.device is None else jax.device_put(arrays, data.device)


def _problem(data: Data, scaling: Scaling, X: Design, shape: Shape) -> Problem:
    small = is_small(data)
    targets, weight = data.labels.targets, None if data.weight is None else data.weight / scaling.unit
    if small and not data.labels.score_shape:
        targets = targets.astype(np.float64)  # so that fractions share the compiled code, as weights do next
    if small and weight is None:
        weight = np.ones(len(targets))
    weight, offset = (None if column is None else padded(column, shape.rows) for column in (weight, data.offset))
    rows = Rows(X, padded(targets, shape.rows), weight, offset)
    ridge = scaling.ridge(data)
    origin = scaling.centre, np.where(scaling.scale > 0, scaling.scale, 1)
    return Problem(rows, np.int32(len(targets)), ridge, np.float64(data.fit_intercept), origin, block_rows(shape, data))


def design(data: Data, scaling: Scaling, dtype: np.dtype, capacity: int) -> Design:
    source, (centre, scale, _) = data.X, scaling
    if isinstance(source, SparseFeatures):
        return _sparse_design(source, scaling, dtype, capacity)
    if source.accelerated is not None:
        return Dense(source.accelerated, centre.astype(dtype), scale.astype(dtype))
    # Rounding to float32 first, or centring after a product, would wipe out a timestamp or a column in extreme units.
    risky = (np.abs(centre) * scale > 16) | _is_extreme(scale)
    standardize_here = source.dtype.itemsize > 1 and bool(risky.any())  # bytes have too few digits to lose any
    narrow = np.can_cast(source.dtype, dtype) and not is_small(data) and not standardize_here
    stored = source.dtype.newbyteorder("=") if narrow else dtype
    values = aligned_zeros((capacity, source.shape[1]), stored)

    def copy(chunk: slice) -> bool:
        with np.errstate(all="ignore"):
            values[chunk] = (source.rows(chunk) - centre) * scale if standardize_here else source.rows(chunk)
        return source.dtype.kind in "biu" or bool(np.isfinite(values[chunk]).all())

    if not all(source.map_chunks(copy)):
        source.require_finite()  # if it is, float32 overflowed, and the solver will report that
    if standardize_here:
        centre, scale = np.zeros_like(centre), np.ones_like(scale)
    return Dense(values, centre.astype(dtype), scale.astype(dtype))


def _sparse_design(source: SparseFeatures, scaling: Scaling, dtype: np.dtype, capacity: int) -> Sparse:
    from scipy.sparse import csr_array, diags_array

    source.require_finite()
    by_row, by_column, scale = source.by_row, source.by_column, scaling.scale
    source.forget_transpose()
    if scaling.centre.any() or _is_extreme(scale).any():  # only columns that are mostly filled have a centre
        shift = csr_array(np.ones((source.shape[0], 1))) @ csr_array(scaling.centre[None])
        by_row = ((by_row - shift) @ diags_array(scale)).tocsr()
        by_column, scale = by_row.tocsc(), np.ones_like(scale)

    def packed(matrix: Any, n_rows: int) -> Any:
        with np.errstate(over="ignore"):  # the solver reports it
            return pack(matrix, dtype, n_rows, lambda n_chunks: rounded_up(n_chunks, 1024))

    return Sparse(packed(by_row, capacity), packed(by_column.T, source.shape[1]), scale.astype(dtype))


def _is_extreme(scale: np.ndarray) -> np.ndarray:
    return np.abs(np.frexp(scale)[1]) > 40


def block_rows(shape: Shape, data: Data) -> int:
    """Rows per block: what a CPU's cache holds, or enough to keep an accelerator busy."""
    if shape.entries is not None:
        return shape.rows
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


def padded(column: np.ndarray, capacity: int) -> np.ndarray:
    """With copies of its first row, which unlike zeros is sure to be a valid label."""
    longer = aligned_zeros((capacity, *column.shape[1:]), column.dtype)
    longer[: len(column)], longer[len(column) :] = column, column[0]
    return longer


def rounded_up(count: int, least: int) -> int:
    """To a multiple of `least`, and to one of eight sizes in each doubling; or more, where time outweighs compiling."""
    step = max(_floor_power_of_two(count) // (8 if count < 2**17 else 32), least)
    return max(-(-count // step), 1) * step


def _floor_power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
