"""A scalar function's value and derivatives in float64, at any point."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.verify.staging import Function, compiled, dtypes_in, staged, trace
from jaxlogit.verify.widening import Dtypes, coarsest, widen

Leaves = Sequence[np.ndarray]  # a flat float64 vector for each checked leaf


class Program(NamedTuple):
    """A function of flat float64 leaves, with the coarsest dtype that it is written in and that it runs in."""

    run: Callable[[Leaves], list[np.ndarray]]
    written_in: np.dtype
    runs_in: np.dtype


class Evaluation:
    """The programs that a check runs. `as_written` is the gradient at `point` in the caller's own dtypes."""

    def __init__(self, function: Function, leaves: Sequence[Array]) -> None:
        def pull_back(cotangent: Array, *leaves: Array) -> list[Array]:
            value, backward = jax.vjp(lambda *leaves: function(*leaves)[0], *leaves)
            return [value, *backward(jnp.asarray(cotangent, value.dtype))]

        # The cotangent is an argument, so that the whole backward pass is widened, and none of it taken for constant.
        arguments = [jnp.ones((), np.float64 if any(x.dtype == np.float64 for x in leaves) else np.float32), *leaves]
        traced = staged(pull_back, arguments)
        self._function, self._leaves = function, leaves
        self.point = _flat(leaves)
        self.gradient_function: Function = lambda *leaves: traced(arguments[0], *leaves)[1:]
        self.as_written = _flat(compiled(traced, arguments)(*arguments)[1:])
        self.value = _in_float64(function, leaves)
        self.pull_back = _in_float64(traced, arguments)  # from [cotangent, *point] to [value, *gradient]
        run = self.pull_back.run
        self.gradient = self.pull_back._replace(run=lambda point: run([np.ones(1), *point])[1:])
        self.dtype = coarsest([self.value.written_in, self.gradient.written_in])

    @cached_property
    def forward(self) -> Program:
        """The derivative by forward mode, as a function of the point's leaves followed by the direction's."""
        count = len(self._leaves)
        return _in_float64(lambda *x: jax.jvp(self._function, x[:count], x[count:])[1], [*self._leaves] * 2)


def _in_float64(function: Function, example: Sequence[Array]) -> Program:
    shapes, narrow = [leaf.shape for leaf in example], [leaf.dtype for leaf in example]
    dtypes, point = Dtypes(), _flat(example)
    widened = widen(function, [jax.typeof(leaf) for leaf in example], dtypes)

    def run_wide(leaves: Leaves) -> list[np.ndarray]:
        with jax.enable_x64(True):
            return _flat(program(*map(np.reshape, leaves, shapes)))

    def run_as_written(leaves: Leaves) -> list[np.ndarray]:
        return _flat(program(*map(np.asarray, map(np.reshape, leaves, shapes), narrow)))

    try:
        with jax.enable_x64(True):
            program = compiled(widened, [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes])
        run_wide(point)
        return Program(run_wide, coarsest(dtypes.written | dtypes.kept), coarsest(dtypes.kept))
    except Exception:  # a mutable array or a foreign primitive; a fault of the function's own comes again
        program = compiled(function, example)
    dtype = coarsest([*dtypes.written, *dtypes_in(trace(function, example)), *(y.dtype for y in program(*example))])
    return Program(run_as_written, dtype, dtype)


def _flat(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(array, np.float64).ravel() for array in arrays]
