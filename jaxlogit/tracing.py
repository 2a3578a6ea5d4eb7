"""Telling a concrete call from one under `jit`, `vmap` or `grad`."""

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a transformation is under way. Arguments would not tell: a closure can hold the traced value."""
    return get_opaque_trace_state() != _UNTRACED
