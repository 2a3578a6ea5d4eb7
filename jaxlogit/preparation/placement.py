"""Putting checked data on the device, in as few bytes and as few distinct shapes as will do."""

import gc
import math
import threading
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxlogit.design import Buffer, Dense, Design, Sparse, aligned_zeros, pack, padded
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.devices.kernels import standardized
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.preparation.scaling import Scaling, robust_scaling
from jaxlogit.solver.plan import SMALL, Shape
from jaxlogit.solver.problem import Problem, Rows, Tile

_TILE_ENTRIES = 2**22  # a pass over that many takes ten times as long as a call from Python
_TILE_BLOCK_ROWS = 512  # XLA would share a larger one out among threads that are busy already
_LEAST_TILE_ROWS = 4096  # each tile has a Gram matrix of its own, to be added to the others
_ORDINARY_SCORE = 64  # float32 rounds an offset of that size no more than it does a product
_COMMON_WIDTHS = 16, 40  # of short tables, whose padding takes less time than Python's share of a step


def padded_shape(data: Data) -> Shape:
    """Give the shape of the solver's arrays. Rows of padding are never read, so they can be generous."""
    return _padded_shape(data)._replace(is_accelerated=_is_accelerated(data))


def _is_accelerated(data: Data) -> bool:
    return platform(data) != "cpu"


def _padded_shape(data: Data) -> Shape:
    (n, p), scores = data.X.shape, math.prod(data.labels.score_shape)
    if data.X.spread:
        return Shape(data.n_rows, p + 1, scores, is_sharded=bool(data.axes))
    terms = 1 + _padded_width(n, p, scores)
    if data.loss.couples_rows:
        return Shape(rounded_up(n, 256), terms, scores, is_coupled=True)
    if isinstance(data.X, SparseFeatures):
        return Shape(rounded_up(n, 256), terms, scores, rounded_up(data.X.matrix.nnz, 4096))
    if p > max(n, 512):
        return Shape(rounded_up(n, 16), terms, scores)
    size = terms * scores  # a short table is one block, whose padding a Hessian has to pay for
    rows = max(2 * _floor_power_of_two(n - 1), min(4096, _floor_power_of_two(min(2**18 // size, 2**24 // size**2))))
    tile = _tile_rows(terms, scores)
    return Shape(rows if rows <= tile else -(-n // tile) * tile, terms, scores)


def planned_shape(data: Data) -> Shape:
    """Give the shape that a method is chosen for, which counts only the rows that a pass reads."""
    shape = padded_shape(data)
    is_blocked = shape.entries is None and not data.X.spread
    return shape._replace(rows=min(rounded_up(data.n_rows, 256), shape.rows)) if is_blocked else shape


def _padded_width(n_rows: int, n_columns: int, n_scores: int) -> int:
    for width in _COMMON_WIDTHS:
        if n_columns <= width and width * n_scores <= 64 and n_rows * (width * n_scores) ** 2 <= 2**23:
            return width
    step = max(min(_floor_power_of_two(n_columns) // 4, 8), _floor_power_of_two(n_columns) // 16, 1)
    return -(-n_columns // step) * step


def _tile_rows(terms: int, scores: int) -> int:
    return max(_floor_power_of_two(_TILE_ENTRIES // (terms + 4 * scores)), _LEAST_TILE_ROWS)


def is_small(data: Data) -> bool:
    return data.n_rows * math.prod(data.theta_shape) <= SMALL


def float32_suffices(data: Data, tol: float | None, polish: bool = True) -> bool:
    """Tell whether the fit should store X and take its products in float32.

    Rounding X and the products moves the optimum a little, and the cost there only by the square of that.
    """
    wide_on_device = bool(data.X.spread) and not np.can_cast(data.X.dtype, np.float32)
    is_slight = is_small(data) and (polish or data.n_rows * math.prod(data.theta_shape) <= SMALL // 8)
    return not (is_slight or wide_on_device or data.loss.couples_rows or (tol is not None and tol < 1e-9))


def require_writable_rows(data: Data, count: int, remedy: str) -> None:
    """Raise an error if a batch of `count` rows of a sparse X is too large to write out in full."""
    if isinstance(data.X, SparseFeatures) and not data.X.can_write(count, data.X.shape[1]):
        raise ValueError(f"A batch of {count:,} sparse rows of {data.X.shape[1]:,} columns is too large. {remedy}")


class DesignCache:
    """A DesignCache holds one copy of X, for problems that differ in their penalty or their weights.

    Its columns of padding are 0, and a penalty or a bound holds their weights at 0.
    """

    def __init__(
        self, data: Data, scaling: Scaling | None = None, *, pad_rows: bool = True, pad_columns: bool = True
    ) -> None:
        self.scaling = robust_scaling(data) if scaling is None else scaling
        shape = padded_shape(data)
        self.shape = shape._replace(
            rows=shape.rows if pad_rows else data.n_rows, terms=shape.terms if pad_columns else data.theta_shape[0]
        )
        self._kept: tuple[type, Design] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> "DesignCache":
        return self

    def __exit__(self, *_: Any) -> None:
        is_large, self._kept = self.shape.rows * self.shape.size > SMALL, None
        if is_large:
            gc.collect(0)  # JAX lets go of a shared NumPy buffer only at a collection, or at its own next call

    @property
    def dtype(self) -> type | None:
        """The dtype is that of the latest problem's products."""
        return None if self._kept is None else self._kept[0]

    def problem(self, data: Data, dtype: type) -> Problem:
        """Pose the problem with products in `dtype`. Call it with 64-bit types enabled."""
        with self._lock:
            if self._kept is None or self._kept[0] is not dtype:
                self._kept = None  # frees the old copy first
                self._kept = dtype, _placed(design(data, self.scaling, np.dtype(dtype), self.shape), data)
            problem = _problem(data, self.scaling, self._kept[1], self.shape)
        return replace(problem, rows=_placed(problem.rows, data))

    def pad(self, theta: Buffer) -> np.ndarray:
        return _widened(theta, self.shape.terms, 0)


def _is_on_host(data: Data) -> bool:
    """Tell whether the fit's arrays stay on the host.

    A CPU shares the host's arrays with each call, in less time than it takes to place them.
    """
    return not data.X.spread and platform(data) == "cpu" == jax.default_backend()


def _placed(arrays: Any, data: Data) -> Any:
    """Put the arrays on the fit's device, unless they stay on the host.

    The rows of a sharded fit are in place already.
    """
    return arrays if data.axes or _is_on_host(data) else jax.device_put(arrays, data.device)


def _widened(array: Buffer, length: int, fill: float) -> np.ndarray:
    wider = np.full((length, *array.shape[1:]), fill, array.dtype)
    wider[: len(array)] = array
    return wider


def _problem(data: Data, scaling: Scaling, X: Design, shape: Shape) -> Problem:
    dtype, spread, is_binary = X.scale.dtype, data.X.spread, not data.labels.score_shape
    targets, offset = data.labels.targets, data.offset
    weight = None if data.weight is None else (data.weight / scaling.unit).astype(dtype, copy=False)
    if is_small(data):  # so that fractions, and weights, share the compiled code
        targets = targets.astype(np.float64) if is_binary else targets
        weight = np.ones(len(targets), dtype) if weight is None else weight
    if offset is not None and not spread and np.abs(offset).max() <= _ORDINARY_SCORE:
        offset = offset.astype(dtype, copy=False)
    place = spread.place if spread else lambda column: padded(column, shape.rows)
    return Problem(
        Rows(X, *(None if column is None else place(column) for column in (targets, weight, offset))),
        n_rows=np.int32(spread.n_rows // spread.n_shards if spread else len(targets)),
        ridge=_widened(scaling.ridge(data), shape.terms, 1),
        constant=np.float64(data.fit_intercept),
        origin=(
            _widened(scaling.centre, shape.terms - 1, 0),
            _widened(np.where(scaling.scale > 0, scaling.scale, 1), shape.terms - 1, 1),
        ),
        block=block_rows(shape, data),
        is_binary=is_binary,
        axes=data.axes,
        tile=_tile(shape, data),
        loss=data.loss,
    )


def _tile(shape: Shape, data: Data) -> Tile | None:
    """Choose the size of the tiles of rows. Return None on a device, where all rows are one tile."""
    if not _is_on_host(data):
        return None
    rows = _tile_rows(shape.terms, shape.scores)
    if shape.entries is not None or shape.is_coupled or shape.rows % rows or shape.rows == rows:
        return Tile(shape.rows, shape.rows)
    return Tile(rows, max(_TILE_BLOCK_ROWS, _least_block_rows(shape)))


def design(data: Data, scaling: Scaling, dtype: np.dtype, shape: Shape) -> Design:
    """Copy X into that shape, unless it can be used where it lies."""
    source, (centre, scale, _) = data.X, scaling
    if isinstance(source, SparseFeatures):
        return _sparse_design(source, scaling, dtype, shape)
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
    values, p = aligned_zeros((shape.rows, shape.terms - 1), stored), source.shape[1]

    def copy(chunk: slice) -> bool:
        with np.errstate(all="ignore"):
            values[chunk, :p] = (source.rows(chunk) - centre) * scale if standardize_here else source.rows(chunk)
        return source.dtype.kind in "biu" or bool(np.isfinite(values[chunk]).all())

    if not all(source.map_chunks(copy)):
        source.require_finite()  # if it is, float32 overflowed, and the solver will report that
    if standardize_here:
        centre, scale = np.zeros_like(centre), np.ones_like(scale)
    return Dense(values, *(_widened(array.astype(dtype), shape.terms - 1, 0) for array in (centre, scale)))


def _sparse_design(source: SparseFeatures, scaling: Scaling, dtype: np.dtype, shape: Shape) -> Sparse:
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

    width = shape.terms - 1
    return Sparse(packed(by_row, shape.rows), packed(by_column.T, width), _widened(scale.astype(dtype), width, 0))


def _is_extreme(scale: np.ndarray) -> np.ndarray:
    return np.abs(np.frexp(scale)[1]) > 40


def block_rows(shape: Shape, data: Data) -> int:
    """Choose the number of rows per block: what a CPU's cache holds, or enough to keep an accelerator busy."""
    if shape.entries is not None or data.loss.couples_rows:
        return shape.rows
    shape = shape._replace(rows=shape.rows // (data.X.spread.n_shards if data.X.spread else 1))
    row_entries = shape.terms + 8 * shape.scores
    if platform(data) != "cpu":
        return -(-shape.rows // -(-shape.rows * row_entries // 2**30))
    cached = min(_floor_power_of_two(1_700_000 // row_entries), 16384)
    return min(max(cached, _least_block_rows(shape)), max(shape.rows // 8, 512), shape.rows)


def _least_block_rows(shape: Shape) -> int:
    """Return the fewest rows that make a block worth adding its gradient to the total."""
    return min(_floor_power_of_two(4 * shape.scores), 1024)


def platform(data: Data) -> str:
    """Return the kind of device that the fit runs on."""
    place = data.X.spread.sharding if data.X.spread else data.device
    device = next(iter(place.device_set)) if place else jax.config.jax_default_device or jax.default_backend()
    name = getattr(device, "platform", device)
    if name not in ("cpu", "gpu") and not _has_float64(name):
        raise ValueError(
            f"jaxlogit needs float64 for its sums and its test of convergence, and the {name} backend has none. "
            'Fit NumPy arrays under jax.default_device(jax.devices("cpu")[0]), or set JAX_PLATFORMS=cpu.'
        )
    return name


@cache
def _has_float64(backend: str) -> bool:
    try:
        with jax.enable_x64(True), jax.core.eval_context():
            return bool(jax.device_put(np.float64(1), jax.devices(backend)[0]) + 1e-12 > 1)
    except (RuntimeError, TypeError, ValueError):
        return False


def rounded_up(count: int, least: int) -> int:
    """Round `count` up to a multiple of `least`, and to one of eight sizes in each doubling.

    Large counts, where time outweighs compiling, have more sizes.
    """
    step = max(_floor_power_of_two(count) // (8 if count < 2**17 else 32), least)
    return max(-(-count // step), 1) * step


def _floor_power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
