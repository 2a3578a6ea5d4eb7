"""`X @ coef` for every kind of X."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.design.dense import Dense
from jaxlogit.design.kernels import matmul
from jaxlogit.design.sparse import Sparse, pack, summed_in_own_type

Design = Dense | Sparse
Matrix = ArrayLike | Design  # or a SciPy sparse matrix


def product(X: Matrix, coef: Array) -> Array:
    """Return `X @ coef` for X of shape (n, p), or one row, and coef of shape (p,) or (p, K)."""
    if isinstance(X, Design):
        return X.times(coef)
    table = X.reshape(-1, X.shape[-1]).tocsr() if hasattr(X, "tocsr") else jnp.asarray(X)  # type: ignore[union-attr]
    if table.ndim == 0 or coef.ndim not in (1, 2) or table.shape[-1] != coef.shape[0]:
        raise ValueError(f"X has shape {table.shape} and coef {coef.shape}; expected (n, p), and (p,) or (p, K).")
    dtype = jnp.result_type(table.dtype, coef.dtype, jnp.float32)
    if isinstance(table, Array):
        return matmul(table.astype(dtype), coef.astype(dtype))
    chunks = pack(summed_in_own_type(table), dtype, table.shape[0])
    return chunks.times(coef.astype(dtype)).reshape(jnp.shape(X)[:-1] + coef.shape[1:])
