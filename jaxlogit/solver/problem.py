"""The cost of a fit as a function of one array, evaluated a block of rows at a time, on all rows or on a sample."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.costs import counted_scores, targets, total_loss
from jaxlogit.design import Buffer, Dense, Design, Sparse, aligned_zeros, padded
from jaxlogit.model import Params, scores
from jaxlogit.penalties import elastic_net
from jaxlogit.row_loss import LOGISTIC, RowCurvature, RowLoss, row_curvature
from jaxlogit.tracing import is_tracing, namespace, while_loop

_MOST_RESCALINGS = 3  # each finds more rows that are certain to be drawn, and later ones find few
LEAST_GRAM_ROWS = 1280  # with fewer in a block, adding its Gram matrix to the total costs as much as forming it
_WRITTEN_ENTRIES = 2**20  # 4 MB in float32
_CACHED_ENTRIES, _LEAST_BLOCK_ROWS = 2**17, 32  # a larger block leaves a core's cache between its two products


class Sample(NamedTuple):
    """A Sample holds rows and factors. Sums over these rows, each times its factor, estimate sums over all rows."""

    rows: Buffer
    factor: Buffer


def draw(importance: Buffer, size: int) -> Sample:
    """Draw a systematic sample of at most `size` rows. A row whose share is over 1 / size is certain to be in it."""
    xp = namespace(importance)

    def rescale(last: tuple[Buffer, Buffer, Buffer, Buffer]) -> tuple[Buffer, Buffer, Buffer, Buffer]:
        # What the certain rows cannot use goes to the others.
        chance, n_certain, _, count = last
        room = xp.maximum(size - n_certain, 0)
        chance = xp.minimum(chance * xp.maximum(room / xp.maximum(xp.sum(chance) - n_certain, 1e-3), 1), 1)
        return chance, xp.count_nonzero(chance >= 1).astype(chance.dtype), n_certain, count + 1

    def going(last: tuple[Buffer, Buffer, Buffer, Buffer]) -> Buffer:
        return (last[1] > last[2]) & (last[3] < _MOST_RESCALINGS)

    chance = xp.minimum(importance * (size / xp.maximum(xp.sum(importance), 1e-30)), 1)
    n_certain = xp.count_nonzero(chance >= 1).astype(chance.dtype)
    chance = while_loop(going, rescale, (chance, n_certain, 0 * n_certain, np.int32(1)))[0]
    edges = xp.cumsum(chance, dtype=float)
    marks = xp.arange(size, dtype=edges.dtype) + 0.5
    index = xp.minimum(xp.searchsorted(edges, marks), len(edges) - 1)
    return Sample(index, xp.where((marks <= edges[-1]) & (chance[index] > 0), 1 / chance[index], 0))


class Rows(NamedTuple):
    """Rows hold everything that is known row by row."""

    X: Design
    y: Buffer
    weight: Buffer | None
    offset: Buffer | None

    def select(self, pick: Callable[[Array], Array]) -> "Rows":
        return Rows(self.X.rows(pick), *jax.tree.map(pick, self[1:]))

    def take(self, sample: Sample) -> "Rows":
        return self.select(lambda array: array.at[sample.rows].get(mode="promise_in_bounds")).times(sample.factor)

    def times(self, factor: Array) -> "Rows":
        """Return the same rows, with their weights multiplied by `factor`."""
        return self._replace(weight=factor if self.weight is None else factor * self.weight)

    def weights(self, dtype: Any) -> Array:
        return namespace(self.y).ones(len(self.y), dtype) if self.weight is None else self.weight.astype(dtype)


class Tile(NamedTuple):
    """A Tile gives the number of rows that a pass is compiled for, and the most rows in one of its blocks."""

    rows: int
    block: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A Problem holds the rows and the ridge that define a cost over `theta`.

    `theta` is the intercept stacked on the standardised columns' weights, (1 + p,) or (1 + p, K).

    The arrays may be longer than `n_rows`, so that fits of similar size share compiled code. Blocks past it are never
    read. A sparse X is one block. Inside a `shard_map` over `axes`, the rows are one device's, and totals are of all.

    With a `tile` the arrays are NumPy's, and all sizes of problem share the passes that are compiled for it.
    """

    rows: Rows
    n_rows: Buffer
    ridge: Buffer  # (1 + p,): each term's L2 strength; its dtype is that of theta and of every sum
    constant: Buffer  # what the intercept multiplies: 1, or 0 for a model without one
    origin: tuple[Buffer, Buffer]  # the centre and scale that led from the caller's columns to the standardised ones
    block: int = field(metadata={"static": True})
    is_binary: bool = field(default=False, metadata={"static": True})
    sample: Sample | None = None  # if given, the problem is on these rows alone, which are gathered block by block
    axes: tuple[str, ...] = field(default=(), metadata={"static": True})
    tile: Tile | None = field(default=None, metadata={"static": True})
    loss: RowLoss = LOGISTIC

    @property
    def dtype(self) -> np.dtype:
        """The dtype is that of the products with X."""
        return self.rows.X.scale.dtype

    @property
    def sharding(self) -> Any:
        return self.rows.y.sharding if self.axes else None

    @property
    def n_shards(self) -> int:
        if not self.axes:
            return 1
        return jax.lax.axis_size(self.axes) if is_tracing() else math.prod(map(self.sharding.mesh.shape.get, self.axes))

    @property
    def capacity(self) -> int:
        """The capacity is the number of rows that each device has room for."""
        length = len(self.rows.y if self.sample is None else self.sample.rows)
        return length // self.n_shards if self.axes and not is_tracing() else length

    @property
    def tiles(self) -> list["Problem"]:
        """The tiles are problems whose misfits add up to this one's.

        All have weights, so that they share compiled code.
        """
        return [self] if self.tile is None else self._tiles  # a kept [self] would be a cycle, and keep X alive

    @cached_property
    def _tiles(self) -> list["Problem"]:
        assert self.tile is not None
        size, (_, y, weight, offset) = self.tile.rows, self.rows
        block = self.block if self.sample else min(self.block, self.tile.block)
        if self.is_binary and self.tile.block < size and not self.sample:  # with K classes the arithmetic outweighs it
            block = min(block, max(_CACHED_ENTRIES >> len(self.ridge).bit_length(), _LEAST_BLOCK_ROWS))
        ones = padded(np.ones(1, self.dtype), size) if weight is None else None
        zeros = aligned_zeros((size,), self.dtype) if offset is None and self.is_binary else None

        def cut(start: int) -> Problem:
            rows = self.rows if size == len(y) else self.rows.select(lambda array: array[start : start + size])
            rows = Rows(*rows[:2], rows.weight if ones is None else ones, rows.offset if zeros is None else zeros)
            n_rows = self.n_rows if size == len(y) else np.int32(min(self.n_rows - start, size))
            return replace(self, rows=rows, n_rows=n_rows, block=block, tile=None)

        return [cut(start) for start in range(0, 1 if size == len(y) else self.n_rows, size)]

    @property
    def for_curvature(self) -> "Problem":
        """The curvature is measured on this problem's own rows, unless a subclass has a stand-in."""
        return self

    def across[T](self, values: T, reduce: Callable[..., T] = jax.lax.psum) -> T:
        """Reduce the values over the devices that hold the rows, by default to their sum."""
        return reduce(values, self.axes) if self.axes else values

    def share(self, size: int) -> int:
        """Return how many rows this device should give to a sample. The rows that matter may not be spread evenly."""
        return min(size, -(-2 * size // self.n_shards), self.capacity) if self.axes else size

    def weights(self, dtype: Any = None) -> Buffer:
        """Give every row's weight, with 0 for padding."""
        weights = self.rows.weights(dtype or self.ridge.dtype)
        if is_tracing():
            return jnp.where(jnp.arange(self.capacity) < self.n_rows, weights, 0)
        weights[self.n_rows :] = 0
        return weights

    def params(self, theta: Array) -> Params:
        dtype = self.rows.X.scale.dtype
        return Params(theta[1:].astype(dtype), (self.constant * theta[0]).astype(dtype))

    def cost(self, theta: Array) -> Array:
        """Evaluate `jl.cost`, except that the penalty ignores a shift across classes, as the softmax does.

        That shift is then no direction of descent, so nothing has to keep a step out of it. The optimum is unchanged,
        since an L2 penalty is least where the classes' weights add up to zero.
        """
        return self.total_misfit(theta) + self.penalty(centred(theta))

    def penalty(self, theta: Array) -> Array:
        return elastic_net(theta, penalty_factor=self.ridge)

    def total_misfit(self, theta: Array) -> Array:
        """Return the loss of all rows, differentiable in theta alone."""
        return _misfit(self, theta)

    def misfit_and_gradient(self, params: Params) -> tuple[Array, Params]:
        """Return the loss of all rows, and its gradient.

        Differentiating each block while it is in the cache reads X once, and keeps nothing for each row.
        """

        def of_block(rows: Rows) -> tuple[Array, Params]:
            return jax.value_and_grad(total_loss, 1)(self.loss, params, *rows)

        sums = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, self.ridge.dtype), (np.zeros(()), params))
        return self.total(of_block, sums)

    def by_term(self, grad: Params) -> Buffer:
        """Turn a gradient with respect to `params(theta)` into one with respect to theta."""
        return namespace(*grad).concatenate([self.constant * grad.intercept[None], grad.coef])

    def misfit(self, theta: Array, rows: Rows) -> Array:
        return total_loss(self.loss, self.params(theta), *rows)

    def terms(self, rows: Rows) -> Array:
        """Return the rows (1, x), standardised, in the dtype of the products."""
        X = rows.X.standardized()
        return jax.lax.pad(X, self.constant.astype(X.dtype), ((0, 0, 0), (1, 0, 0)))

    def curvature(self, theta: Array, rows: Rows) -> RowCurvature:
        """Return each row's Hessian in its own scores, in the dtype of the products.

        The diagonal has the rows' weights in it, and the coupling has not.
        """
        s = scores(self.params(theta), rows.X, offset=rows.offset).astype(self.dtype)
        s = counted_scores(self.loss, s, rows.weight)
        diagonal, coupling = row_curvature(self.loss, s, targets(rows.y, s, theta.ndim == 1))
        return RowCurvature(rows.weights(self.dtype)[:, None] * diagonal, coupling)

    def fold[T](self, combine: Callable[[T, Rows, Array], T], initial: T) -> T:
        """Apply `combine(carry, rows, first row's index)` to each block in turn."""

        def visit(index: Array, carry: T) -> T:
            return combine(carry, *self._block(index))

        if self.block == self.capacity:
            return visit(jnp.int32(0), initial)
        first = jnp.int32(0), initial
        return jax.lax.while_loop(
            lambda at: at[0] * self.block < self.n_rows, lambda at: (at[0] + 1, visit(*at)), first
        )[1]

    def _block(self, index: Array) -> tuple[Rows, Array]:
        # The last block steps back to fit the arrays. Rows that it repeats count for nothing, as padding does.
        start = jax.lax.min(index * self.block, jnp.int32(self.capacity - self.block))
        positions = start + jax.lax.iota(jnp.int32, self.block)
        counted = (positions >= index * self.block) & (positions < self.n_rows)

        def cut(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, self.block, allow_negative_indices=False)

        if self.sample is not None:
            rows = self.rows.take(jax.tree.map(cut, self.sample))
        else:
            rows = self.rows if self.block == self.capacity else self.rows.select(cut)
        return rows.times(counted.astype(self.dtype)), start

    def total[T](self, function: Callable[[Rows], T], like: T) -> T:
        """Sum `function(rows)` over the blocks, in the shapes and dtypes of `like`."""

        def add(carry: T, rows: Rows, _: Array) -> T:
            return jax.tree.map(lambda so_far, part: so_far + part.astype(so_far.dtype), carry, function(rows))

        return self.across(self.fold(add, jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), like)))

    def tabulate(self, function: Callable[[Rows], Array]) -> Array:
        """Put `function` of every block side by side along the last axis. It must give 0 for rows of no weight."""
        like = jax.eval_shape(lambda: function(self._block(jnp.int32(0))[0]))

        def fill(table: Array, rows: Rows, start: Array) -> Array:
            part = function(rows)
            if self.capacity % self.block:
                part += jax.lax.dynamic_slice_in_dim(table, start, self.block, axis=-1)
            return jax.lax.dynamic_update_slice_in_dim(table, part, start, table.ndim - 1, allow_negative_indices=False)

        return self.fold(fill, jnp.zeros((*like.shape[:-1], self.capacity), like.dtype))

    def on(self, sample: Sample | None) -> "Problem":
        """Return the problem on a sample of the rows."""
        if sample is None:
            return self
        if self.tile and isinstance(self.rows.X, Dense):
            return replace(self, rows=self.gathered(sample), n_rows=np.int32(len(sample.rows)))
        sampled = replace(self, sample=sample)
        return replace(sampled, n_rows=np.int32(sampled.capacity)).in_blocks_of(self.block)

    def gathered(self, sample: Sample) -> Rows:
        """Copy out a sample of dense rows. On the host they fill tiles of the same shape, so nothing new compiles."""
        if self.tile is None or is_tracing():
            return self.rows.take(sample)
        X: Any = self.rows.X
        (_, y, weight, offset), count = self.rows, len(sample.rows)
        capacity = -(-count // self.tile.rows) * self.tile.rows
        values = aligned_zeros((capacity, len(X.scale)), X.values.dtype)
        np.take(X.values, sample.rows, axis=0, out=values[:count], mode="clip")
        factor = aligned_zeros((capacity,), self.dtype)
        factor[:count] = sample.factor if weight is None else sample.factor * weight[sample.rows]
        y, offset = (None if column is None else padded(column[sample.rows], capacity) for column in (y, offset))
        return Rows(X._replace(values=values), y, factor, offset)

    def with_row_count(self, count: int) -> "Problem":
        """Suit the blocks to new rows, of which each device has that many."""
        counted = replace(self, n_rows=np.int32(count))
        return counted if self.tile and not is_tracing() else counted.in_blocks_of(self.block)

    def without(self, terms: Array) -> "Problem":
        """Leave out those terms, (1 + p,): their columns count for nothing, and a penalty holds their weights at 0."""
        scale, ridge = self.rows.X.scale, self.ridge
        X = self.rows.X._replace(scale=namespace(terms, scale).where(terms[1:], 0, scale))
        return replace(self, rows=self.rows._replace(X=X), ridge=namespace(terms, ridge).where(terms, 1, ridge))

    def unweighted(self) -> "Problem":
        return replace(self, rows=self.rows._replace(weight=None))

    def in_blocks_of(self, at_most: int) -> "Problem":
        """Cut the rows into equal blocks of `at_most` rows or fewer.

        The blocks of a sparse X are then written out in full, so they are kept small.
        """
        if self.loss.couples_rows:
            return self
        if isinstance(self.rows.X, Sparse):
            at_most = min(at_most, max(_WRITTEN_ENTRIES // len(self.ridge), LEAST_GRAM_ROWS))
        n_blocks = -(-self.capacity // at_most)
        return replace(self, block=-(-self.capacity // n_blocks))

    def raw_gradient_norm(self, grad: Array) -> Array:
        """Return the norm of the gradient with respect to the parameters of the columns as they were given."""
        grad, (centre, scale) = grad.reshape(len(grad), -1), self.origin
        by_column = grad[1:] / scale[:, None] + centre[:, None] * grad[:1]
        return ((by_column**2).sum() + (grad[0] ** 2).sum()) ** 0.5


@dataclass(frozen=True, kw_only=True)
class Streamed(Problem):
    """A Streamed problem reads its tiles afresh for each pass.

    Its `rows` are a sample, which may stand in for the curvature.
    """

    read: Callable[[Callable[[Problem], Any]], Iterator[Any]]  # gives what that function makes of each tile
    stand_in: Problem | None

    @property
    def for_curvature(self) -> Problem:
        return self if self.stand_in is None else self.stand_in

    def without(self, terms: Array) -> Problem:
        def read(work: Callable[[Problem], Any]) -> Iterator[Any]:
            return self.read(lambda tile: work(tile.without(terms)))

        return Problem.without(replace(self, read=read, stand_in=self.stand_in and self.stand_in.without(terms)), terms)


def centred(theta: Any) -> Any:
    """Remove the shift across classes that the softmax leaves free."""
    return theta if theta.ndim == 1 else theta - theta.mean(axis=1, keepdims=True)


@jax.custom_jvp
def _misfit(problem: Problem, theta: Array) -> Array:
    return problem.total(lambda rows: problem.misfit(theta, rows), jnp.zeros((), theta.dtype))


@_misfit.defjvp
def _misfit_jvp(primals: tuple[Problem, Array], tangents: tuple[Problem, Array]) -> tuple[Array, Array]:
    problem, theta = primals
    value, grad = problem.misfit_and_gradient(problem.params(theta))
    grad = problem.by_term(grad)
    return value, jnp.sum(grad * tangents[1])
