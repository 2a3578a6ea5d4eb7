"""A scalar function's value and derivatives in float64, at any point."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.verify.staging import Function, compiled, dtypes_in, staged, trace
from jaxlogit.verify.widening import Record, coarsest, is_half, widen

Leaves = Sequence[np.ndarray]  # a flat float64 vector for each checked leaf


class Program(NamedTuple):
    """A Program holds a function of flat float64 leaves, and the coarsest dtypes it is written in and runs in."""

    run: Callable[[Leaves], list[np.ndarray]]
    written_in: np.dtype
    runs_in: np.dtype
    record: Record


class Evaluation:
    """An Evaluation holds the programs that a check runs.

    `as_written` is the gradient at `point` in the caller's own dtypes.
    `dtype` is the coarsest of those. `leaf_dtypes` says how exact each leaf of the float64 gradient is.
    """

    def __init__(self, function: Function, leaves: Sequence[Array]) -> None:
        def pull_back(cotangent: Array, *leaves: Array) -> list[Array]:
            value, backward = jax.vjp(lambda *leaves: function(*leaves)[0], *leaves)
            return [value, *backward(jnp.asarray(cotangent, value.dtype))]

        # The cotangent is an argument, so that the whole backward pass is widened, and none of it taken for constant.
        arguments = [jnp.ones((), np.float64 if any(x.dtype == np.float64 for x in leaves) else np.float32), *leaves]
        traced = staged(pull_back, arguments)
        self._function, self._leaves = function, leaves
        self.point = writable_copy(_flat(leaves))
        self.gradient_function: Function = lambda *leaves: traced(arguments[0], *leaves)[1:]
        value, *self.as_written = _flat(compiled(traced, arguments)(*arguments))
        self.value_as_written = float(value[0])
        self.value = _in_float64(function, leaves)
        self.pull_back = _in_float64(traced, arguments)  # from [cotangent, *point] to [value, *gradient]
        run = self.pull_back.run
        self.gradient = self.pull_back._replace(run=lambda point: run([np.ones(1), *point])[1:])
        self.dtype = coarsest([self.value.written_in, self.gradient.written_in])

        # A constant that fn shares with its derivative is rounded alike in both. One of a rule's own, such as the
        # 2 / √π of erf, is all that half precision leaves in a float64 gradient.
        finest = coarsest(
            [np.float32 if is_half(self.dtype) else self.dtype, self.value.runs_in, self.gradient.runs_in]
        )
        shared = frozenset().union(*self.value.record.constants)
        by_leaf = self.gradient.record.constants[1:] or [shared] * len(leaves)
        self.leaf_dtypes = [coarsest([finest, *(dtype for dtype, _ in own - shared)]) for own in by_leaf]

    @cached_property
    def forward(self) -> Program:
        """This program takes the point's leaves, then the direction's, and gives the derivative by forward mode."""
        count = len(self._leaves)
        return _in_float64(lambda *x: jax.jvp(self._function, x[:count], x[count:])[1], [*self._leaves] * 2)


def writable_copy(leaves: Leaves) -> list[np.ndarray]:
    """Copy the leaves to addresses that are multiples of 64, which JAX reads in place on a CPU."""
    copies = []
    for leaf in leaves:
        buffer = np.empty(len(leaf) + 8)
        copies.append(buffer[-buffer.ctypes.data % 64 // 8 :][: len(leaf)])
        copies[-1][:] = leaf
    return copies


def _in_float64(function: Function, example: Sequence[Array]) -> Program:
    shapes, narrow = [leaf.shape for leaf in example], [leaf.dtype for leaf in example]
    record, point = Record(), _flat(example)
    widened = widen(function, [jax.typeof(leaf) for leaf in example], record)

    def run_wide(leaves: Leaves) -> list[np.ndarray]:
        with jax.enable_x64(True):
            return _flat(program(*map(np.reshape, leaves, shapes)))

    def run_as_written(leaves: Leaves) -> list[np.ndarray]:
        return _flat(program(*map(np.asarray, map(np.reshape, leaves, shapes), narrow)))

    try:
        with jax.enable_x64(True):
            program = compiled(widened, [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes])
        run_wide(point)
        return Program(run_wide, coarsest(record.written | record.kept), coarsest(record.kept), record)
    except Exception:  # a mutable array or a foreign primitive; a fault of the function's own comes again
        program = compiled(function, example)
    dtype = coarsest([*record.written, *dtypes_in(trace(function, example)), *(y.dtype for y in program(*example))])
    return Program(run_as_written, dtype, dtype, Record())


def _flat(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(array, np.float64).ravel() for array in arrays]
