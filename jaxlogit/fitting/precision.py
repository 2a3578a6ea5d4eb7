"""The settings under which concrete calls compute."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import jax


@contextmanager
def in_float64() -> Iterator[None]:
    """With 64-bit types, and without the caller's mesh, on which even one process's own sums would be shared."""
    with jax.enable_x64(True), nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield
