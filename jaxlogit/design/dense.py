"""A dense matrix whose columns are standardised as they are read."""

from typing import Any, NamedTuple

from jax import Array

Buffer = Any  # an array that crosses `jit`: JAX's inside, and often NumPy's outside


class Dense(NamedTuple):
    """The matrix `(values - centre) * scale`, of which only a block of rows exists at a time.

    `values` may have any real dtype. The dtype of `scale` is that of the products.
    """

    values: Buffer  # (n, p)
    centre: Buffer  # (p,)
    scale: Buffer  # (p,)

    def standardized(self) -> Array:
        return (self.values.astype(self.scale.dtype) - self.centre[None]) * self.scale[None]
