"""Compiled passes over the rows, which are most of what a plain fit compiles. The first is the cost and its gradient.

A pass is a pure function of a `Problem` and arrays; its keyword arguments are static. Under a trace it is simply
called. Otherwise it runs on each tile of rows in turn, or on every device at once, and gives NumPy arrays.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxlogit.design import Buffer, Dense
from jaxlogit.solver.problem import Problem, Rows, Sample, Streamed, centred
from jaxlogit.threads import map_in_threads
from jaxlogit.tracing import in_float64, is_tracing

_MOST_PROGRAMS = 128  # pairs of a function and a width, each of up to about 10 MB
# Tuning a Triton kernel for each product makes a GPU's first call ten times slower, and later calls no faster.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class ByRow(NamedTuple):
    """A ByRow marks a pass's arrays that have a row for each of a device's own, and so stay sharded."""

    arrays: Any


def summed[F: Callable[..., Any]](function: F) -> F:
    """Make a pass whose results are added up over the tiles."""

    @wraps(function)
    def run(problem: Problem, *arrays: Any, **static: Any) -> Any:
        if is_tracing():
            return function(problem, *arrays, **static)
        return _add(_on_tiles(function, problem, arrays, static))

    return run  # type: ignore[return-value]


def run_once(function: Callable[..., Any], problem: Problem, *arrays: Any) -> Any:
    """Compile and run any function of a problem that is a single tile."""
    (results,) = _on_tiles(function, problem, arrays, {})
    return results


class RowStatistics:
    """RowStatistics is a pass that gives a few numbers for each row, and serves several ends with one program.

    `function(problem, rows, ...)` has the rows along its last axis, and gives 0 for those of no weight. What `finish`
    makes of that is worked out a tile at a time in NumPy, or under a trace a block at a time.
    """

    def __init__(self, function: Callable[..., Buffer]) -> None:
        def tabulate(problem: Problem, *arrays: Any, **static: Any) -> Buffer:
            return problem.tabulate(lambda rows: function(problem, rows, *arrays, **static))

        tabulate.__name__ = function.__name__
        self._function, self._tabulate = function, tabulate

    def total(self, finish: Callable[[Buffer], Any], like: Any, problem: Problem, *arrays: Any, **static: Any) -> Any:
        if is_tracing():
            return problem.total(lambda rows: finish(self._function(problem, rows, *arrays, **static)), like)
        return _add(_on_tiles(self._tabulate, problem, arrays, static, finish))

    def tabulate(self, finish: Callable[[Buffer], Buffer], problem: Problem, *arrays: Any, **static: Any) -> Buffer:
        if is_tracing():
            return problem.tabulate(lambda rows: finish(self._function(problem, rows, *arrays, **static)))
        return np.concatenate(list(_on_tiles(self._tabulate, problem, arrays, static, finish)), axis=-1)


def _on_tiles(
    function: Callable[..., Any],
    problem: Problem,
    arrays: tuple[Any, ...],
    static: dict[str, Any],
    finish: Callable[[Any], Any] = lambda results: results,
) -> Iterable[Any]:
    """Run the compiled function on each tile. The results are in order, so that sums of them are reproducible."""
    program = compiled(function, tuple(static), problem.sharding, len(problem.ridge))

    def run(tile: Problem) -> Any:
        return finish(to_host(program(tile, *arrays, **static)))

    if isinstance(problem, Streamed):
        return map(finish, map(to_host, problem.read(lambda tile: program(tile, *arrays, **static))))
    if len(problem.tiles) == 1:
        return [run(problem.tiles[0])]
    return map_in_threads(in_float64()(run), problem.tiles)  # JAX's settings are each thread's own


def _add(parts: Iterable[Any]) -> Any:
    return reduce(lambda total, part: jax.tree.map(np.add, total, part), parts)


def compiled_on_device[F: Callable[..., Any]](function: F) -> F:
    """Compile the function whole if its first argument lies on a device, and leave its results there.

    Otherwise it runs in NumPy, and only the passes that it calls are compiled.
    """

    @wraps(function)
    def run(first: Any, *arrays: Any, **static: Any) -> Any:
        is_problem = isinstance(first, Problem)
        lead = first.ridge if is_problem else first[0] if isinstance(first, tuple) else first
        if (first.tile is not None if is_problem else isinstance(lead, np.ndarray)) or is_tracing():
            return function(first, *arrays, **static)
        program = compiled(function, tuple(static), first.sharding if is_problem else None, lead.shape)
        return program(first, *arrays, **static)

    return run  # type: ignore[return-value]


def to_host(results: Any) -> Any:
    """Turn a plain call's results into NumPy's arrays and scalars."""
    if isinstance(results, np.ndarray | np.generic) or is_tracing():
        return results
    leaves, structure = jax.tree.flatten(results)
    return jax.tree.unflatten(structure, [np.asarray(leaf)[()] for leaf in leaves])


@lru_cache(_MOST_PROGRAMS)
def compiled(
    function: Callable[..., Any], static: tuple[str, ...], sharding: NamedSharding | None, size: Any
) -> Callable[..., Any]:
    """Return the function under `jit`, from a cache.

    JAX keeps compiled code for as long as its function lives, so each `size` gets a function of its own.
    """
    own = wraps(function)(lambda *args, **keywords: function(*args, **keywords))
    return jax.jit(
        own if sharding is None else _on_each_device(function, static, sharding),
        static_argnames=static,
        compiler_options=_COMPILER_OPTIONS,
    )


def _on_each_device(function: Callable[..., Any], static: tuple[str, ...], rows: NamedSharding) -> Callable[..., Any]:
    """Wrap the function in `shard_map`.

    Each device works on its own rows, and `Problem.total` adds up across them. All else is the same on each.
    """

    def is_by_row(node: Any) -> bool:
        return isinstance(node, Rows | Sample | ByRow)

    def specs(node: Any) -> Any:
        if isinstance(node, Rows):
            return Rows(Dense(rows.spec, PartitionSpec(), PartitionSpec()), rows.spec, rows.spec, rows.spec)
        return rows.spec if is_by_row(node) else PartitionSpec()

    @wraps(function)
    def mapped(*args: Any, **keywords: Any) -> Any:
        arrays = inspect.signature(function).bind(*args, **keywords).arguments
        fixed, layout = {name: arrays.pop(name) for name in static if name in arrays}, list[Any]()

        def run(arrays: dict[str, Any]) -> tuple[list[Any], list[Any]]:
            nodes, structure = jax.tree.flatten(function(**arrays, **fixed), is_by_row)
            layout.append(structure)
            return [None if is_by_row(n) else n for n in nodes], [n if is_by_row(n) else None for n in nodes]

        given, returned = jax.tree.map(specs, arrays, is_leaf=is_by_row), (PartitionSpec(), rows.spec)
        shared, own = jax.shard_map(run, mesh=rows.mesh, in_specs=(given,), out_specs=returned, check_vma=False)(arrays)
        return layout[0].unflatten([a if b is None else b for a, b in zip(shared, own, strict=True)])

    return mapped


def cost_and_gradient(problem: Problem, theta: Buffer, centre: bool) -> tuple[Buffer, Buffer]:
    """Evaluate `problem.cost`. If `centre`, rounding leaves the gradient no part along a shift across classes."""
    return penalised(problem, theta, *misfit_and_gradient(problem, theta, centre))


def penalised(problem: Problem, theta: Buffer, misfit: Buffer, grad: Buffer) -> tuple[Buffer, Buffer]:
    """Add the ridge to the misfit and to its gradient."""
    pull = problem.ridge.reshape(-1, *[1] * (theta.ndim - 1)) * (weights := centred(theta))
    return misfit + (pull * weights).sum() / 2, grad + pull


def misfit_and_gradient(problem: Problem, theta: Buffer, centre: bool) -> tuple[Buffer, Buffer]:
    """Evaluate the loss alone."""
    value, grad = _misfit_and_gradient(problem, problem.params(centred(theta) if centre else theta))
    by_term = problem.by_term(grad)
    return value, centred(by_term) if centre else by_term


_misfit_and_gradient = summed(Problem.misfit_and_gradient)
