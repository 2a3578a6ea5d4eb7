"""Telling a concrete call from one under `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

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
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
