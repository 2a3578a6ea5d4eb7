"""Writing a solver once, for a plain call and for one under `jit`, `vmap` or `grad`.

In a plain call its small algebra is NumPy's and Python runs its loops, so nothing compiles, and a fallback costs
nothing until it is used. Under a trace they are JAX's. Scalars must be NumPy's, as `~True` is −2 in Python.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxlogit.threads import require_unforked

_NUMPY_TYPES = np.ndarray, np.generic


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Tell whether a JAX transformation is under way. Arguments would not tell: a closure can hold the traced value."""
    return get_opaque_trace_state() != _UNTRACED


def is_traced(values: Any) -> bool:
    """Tell whether `values` is, or holds, a traced array, whose values are unknown."""
    return is_tracing() and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*arrays: Any) -> Any:
    """Return `numpy`, or `jax.numpy` if one of the arrays is JAX's. On the host, every `jnp` call would compile."""
    for array in arrays:
        if not isinstance(array, _NUMPY_TYPES) and isinstance(array, jax.Array):  # the first test is the quicker
            return jnp
    return np


def clip(array: Any, lower: Any, upper: Any) -> Any:
    """Clip the array to the bounds.

    NumPy's own `clip` takes longer to check its arguments than to clip a short array.
    """
    xp = namespace(array, lower, upper)
    return xp.minimum(xp.maximum(array, lower), upper)


@contextmanager
def in_float64(debuggable: bool = False) -> Iterator[None]:
    """Enter the settings of a plain call, whatever the caller's are.

    It leaves the caller's mesh, on which even one process's own sums would be shared. The solvers handle NaN and
    overflow themselves, so NumPy and JAX are silent about them. If `debuggable`, as for the caller's own optimizer,
    JAX's debugging options still hold.
    """
    require_unforked()
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        nullcontext() if debuggable else jax.debug_nans(False),
        nullcontext() if debuggable else jax.disable_jit(False),
        nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
        np.errstate(all="ignore"),
    ):
        yield


def while_loop[T](going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """Apply `step` for as long as `going` holds."""
    if is_tracing():
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def cond[T](holds: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Call one of two functions."""
    if isinstance(holds, Tracer):
        return jax.lax.cond(holds, if_true, if_false)
    return if_true() if holds else if_false()


def select(holds: Any, if_true: Any, if_false: Any) -> Any:
    """Choose one of two pytrees by a scalar."""
    if isinstance(holds, Tracer):
        return jax.tree.map(partial(jnp.where, holds), if_true, if_false)
    return if_true if holds else if_false


def map_stacked(function: Callable[[Any], Any], array: Any) -> Any:
    """Apply `function` along the first axis, one entry at a time, and stack the results."""
    if is_tracing():
        return jax.lax.map(function, array)
    return jax.tree.map(lambda *parts: namespace(*parts).stack(parts), *map(function, array))


def put(array: Any, index: Any, values: Any) -> Any:
    """Set those entries. A NumPy array is changed in place, so the caller must own it."""
    if not isinstance(array, np.ndarray):
        return array.at[index].set(values)
    array[index] = values
    return array


def largest(values: Any, count: int) -> Any:
    """Give the positions of that many of the largest values."""
    if isinstance(values, np.ndarray):
        return np.sort(np.argpartition(-values, count - 1)[:count])
    return jax.lax.top_k(values.astype(np.float32), count)[1]  # float32 has the fast kernel
