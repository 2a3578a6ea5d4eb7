"""A dense matrix whose columns are standardised as they are read."""

from typing import NamedTuple

from jax import Array


class Dense(NamedTuple):
    """The matrix `(values - centre) * scale`, of which only a block of rows exists at a time.

    `values` may have any real dtype. The dtype of `scale` is that of the products.
    """

    values: Array  # (n, p)
    centre: Array  # (p,)
    scale: Array  # (p,)

    def standardized(self) -> Array:
        return (self.values.astype(self.scale.dtype) - self.centre[None]) * self.scale[None]
