"""Putting checked data on the device, in as few bytes and as few distinct shapes as will do."""

import gc
import math
import threading
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Dense, Design, Sparse, aligned_zeros, pack
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.devices.kernels import standardized
from jaxlogit.fitting.features import SparseFeatures
from jaxlogit.fitting.scaling import Scaling, robust_scaling
from jaxlogit.solver.plan import SMALL, Shape
from jaxlogit.solver.problem import Problem, Rows


def padded_shape(data: Data) -> Shape:
    """The shape that the solver is compiled for. Dense padding is never read, so it can be generous."""
    (n, p), scores = data.X.shape, math.prod(data.labels.score_shape)
    if data.X.spread:
        return Shape(data.n_rows, p + 1, scores, is_sharded=bool(data.axes))
    if isinstance(data.X, SparseFeatures):
        return Shape(rounded_up(n, 256), p + 1, scores, rounded_up(data.X.matrix.nnz, 4096))
    if p > max(n, 512):
        return Shape(rounded_up(n, 16), p + 1, scores)
    size = (p + 1) * scores  # a short table is one block, whose padding a Hessian has to pay for
    rows = max(2 * _floor_power_of_two(n - 1), min(4096, _floor_power_of_two(min(2**18 // size, 2**24 // size**2))))
    if rows * p > 2**22:
        rows = -(-n // max(rows // 16, 1)) * max(rows // 16, 1)
    return Shape(rows, p + 1, scores)


def is_small(data: Data) -> bool:
    return data.n_rows * math.prod(data.theta_shape) <= SMALL


def float32_suffices(data: Data, tol: float | None, polish: bool = True) -> bool:
    """Rounding X and the products moves the optimum a little, and the cost there only by the square of that."""
    wide_on_device = bool(data.X.spread) and not np.can_cast(data.X.dtype, np.float32)
    is_slight = is_small(data) and (polish or data.n_rows * math.prod(data.theta_shape) <= SMALL // 8)
    return not (is_slight or wide_on_device or (tol is not None and tol < 1e-9))


def require_writable_rows(data: Data, count: int, remedy: str) -> None:
    """A batch of a sparse X's rows is written out in full."""
    if isinstance(data.X, SparseFeatures) and not data.X.can_write(count, data.X.shape[1]):
        raise ValueError(f"A batch of {count:,} sparse rows of {data.X.shape[1]:,} columns is too large. {remedy}")


class Stock:
    """One copy of X on the device, for problems that differ in their penalty or their weights."""

    def __init__(self, data: Data, scaling: Scaling | None = None, *, pad: bool = True) -> None:
        self.scaling = robust_scaling(data) if scaling is None else scaling
        self.shape = padded_shape(data) if pad else padded_shape(data)._replace(rows=data.n_rows)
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
            problem = _problem(data, scaling, self._kept[2], self.shape)
        # A CPU shares the host's columns with each call, in less time than it takes to place them.
        return problem if data.device is None and platform(data) == "cpu" else _placed(problem, data)


def _placed(arrays: Any, data: Data) -> Any:
    if data.axes or (is_small(data) and data.device is None):
        return arrays  # the rows of a sharded fit are in place, and the rest is small
    return jax.device_put(arrays, data.device)


def _problem(data: Data, scaling: Scaling, X: Design, shape: Shape) -> Problem:
    small = is_small(data)
    targets, weight = data.labels.targets, None if data.weight is None else data.weight / scaling.unit
    if small and not data.labels.score_shape:
        targets = targets.astype(np.float64)  # so that fractions share the compiled code, as weights do next
    if small and weight is None:
        weight = np.ones(len(targets))
    spread = data.X.spread
    place = spread.place if spread else lambda column: padded(column, shape.rows)
    rows = Rows(X, *(None if column is None else place(column) for column in (targets, weight, data.offset)))
    n_rows = np.int32(spread.n_rows // spread.n_shards if spread else len(targets))
    ridge = scaling.ridge(data)
    origin = scaling.centre, np.where(scaling.scale > 0, scaling.scale, 1)
    return Problem(rows, n_rows, ridge, np.float64(data.fit_intercept), origin, block_rows(shape, data), axes=data.axes)


def design(data: Data, scaling: Scaling, dtype: np.dtype, capacity: int) -> Design:
    source, (centre, scale, _) = data.X, scaling
    if isinstance(source, SparseFeatures):
        return _sparse_design(source, scaling, dtype, capacity)
    # Rounding to float32 first, or centring after a product, would wipe out a timestamp or a column in extreme units.
    risky = (np.abs(centre) * scale > 16) | _is_extreme(scale)
    standardize_here = source.dtype.itemsize > 1 and bool(risky.any())  # bytes have too few digits to lose any
    if source.spread:
        in_place = Dense(source.accelerated, centre.astype(dtype), scale.astype(dtype))
        if not (standardize_here and platform(data) == "cpu"):  # only a CPU centres after some products
            return in_place
        copied = source.spread.map(lambda shard: standardized(in_place._replace(values=shard)), in_place.values)
        return Dense(copied, np.zeros_like(in_place.centre), np.ones_like(in_place.scale))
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
    shape = shape._replace(rows=shape.rows // (data.X.spread.n_shards if data.X.spread else 1))
    row_entries = shape.terms + 8 * shape.scores
    if platform(data) != "cpu":
        return -(-shape.rows // -(-shape.rows * row_entries // 2**30))
    cached = min(_floor_power_of_two(1_700_000 // row_entries), 16384)
    worth_the_sum = min(_floor_power_of_two(4 * shape.scores), 1024)  # each block adds a gradient to the total
    return min(max(cached, worth_the_sum), max(shape.rows // 8, 512), shape.rows)


def platform(data: Data) -> str:
    """The kind of device that the fit runs on."""
    place = data.X.spread.sharding if data.X.spread else data.device
    device = next(iter(place.device_set)) if place else jax.config.jax_default_device or jax.default_backend()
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
