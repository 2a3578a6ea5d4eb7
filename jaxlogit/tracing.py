"""Telling a plain call from one under `jit`, `vmap` or `grad`, and the settings under which it computes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxlogit.threads import require_unforked

_NUMPY_TYPES = np.ndarray, np.generic
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a transformation is under way. Arguments would not tell: a closure can hold the traced value."""
    return get_opaque_trace_state() != _UNTRACED


def is_traced(values: Any) -> bool:
    """Whether it is, or holds, an array whose values are unknown."""
    return is_tracing() and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's. On the host, every `jnp` call would compile."""
    for array in arrays:
        if not isinstance(array, _NUMPY_TYPES) and isinstance(array, jax.Array):  # the first test is the quicker
            return jnp
    return np


def clip(array: Any, lower: Any, upper: Any) -> Any:
    """NumPy's own takes longer to check its arguments than to clip a short array."""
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
