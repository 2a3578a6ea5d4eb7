"""Control flow that Python runs in a plain call, and that becomes `jax.lax`'s under a trace.

With `tracing.namespace`, it lets each solver be written once. On the host its small algebra is NumPy's and compiles
nothing, and a fallback costs nothing until it is used. Scalars must be NumPy's, as `~True` is −2 in Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxlogit.tracing import is_tracing, namespace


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
