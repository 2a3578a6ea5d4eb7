"""Telling a concrete call from one under `jit`, `vmap` or `grad`."""

from typing import Any

import jax


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is traced, or `jit` is staging the call although its arguments are constants."""
    leaves = [*jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, list) and len(node) > 64), jax.device_put(0)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
