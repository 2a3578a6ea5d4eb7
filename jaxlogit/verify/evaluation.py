"""A scalar function's value and derivatives in float64, at any point."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit.verify.objective import gradient_of
from jaxlogit.verify.staging import Function, compiled, dtypes_in, trace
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
        self._function, self._leaves = function, leaves
        self.gradient_function = gradient_of(function, leaves)
        self.point = _flat(leaves)
        self.as_written = _flat(compiled(self.gradient_function, leaves)(*leaves))
        self.value = _in_float64(function, leaves)
        self.gradient = _in_float64(self.gradient_function, leaves)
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
