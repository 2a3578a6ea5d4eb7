"""Matrix products at full precision: by default a GPU would round float32 operands to TF32."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.typing import ArrayLike

from jaxlogit.design.dense import Dense

Matrix = ArrayLike | Dense

_PANEL = 256  # narrower products lose more in efficiency than symmetry saves
_MOST_PANELS = 6


def matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def dot(left: Array, vector: Array) -> Array:
    """`left @ vector`. As a sum of products it is exact on a GPU, and on a CPU avoids a slow kernel for `highest`."""
    return jnp.sum(left * jax.lax.expand_dims(vector, range(left.ndim - 1)), axis=-1)


def product(X: Matrix, coef: Array) -> Array:
    """`X @ coef` for X of shape (n, p), or one row, and coef of shape (p,) or (p, K)."""
    if isinstance(X, Dense):
        return _block_product(X.standardized(), coef.astype(X.scale.dtype)).astype(coef.dtype)
    X = jnp.asarray(X)
    if X.ndim == 0 or coef.ndim not in (1, 2) or X.shape[-1] != coef.shape[0]:
        raise ValueError(f"X has shape {X.shape} and coef {coef.shape}; expected (n, p), and (p,) or (p, K).")
    dtype = jnp.result_type(X.dtype, coef.dtype, jnp.float32)
    return matmul(X.astype(dtype), coef.astype(dtype))


def _block_product(block: Array, coef: Array) -> Array:
    if coef.ndim == 1:
        return dot(block, coef)
    # The barriers keep the class axis first, here and in the gradient. Otherwise XLA transposes the whole block.
    by_class = jax.lax.dot_general(optimization_barrier(coef.T), block, (((1,), (1,)), ((), ())), precision="highest")
    return optimization_barrier(by_class).T


def gram(rows: Array) -> Array:
    """`rowsᵀ rows`. A wide one is formed in panels, below the diagonal only, and mirrored."""
    width = rows.shape[1]
    count = min(width // _PANEL, _MOST_PANELS)
    if count < 2:
        return jax.lax.dot_general(rows, rows, (((0,), (0,)), ((), ())), precision="highest")
    edges = [width * i // count for i in range(1, count)]
    panels = jnp.split(rows, edges, axis=1)
    below = [[matmul(panels[i].T, panels[j]) for j in range(i + 1)] for i in range(count)]
    return jnp.block([[below[i][j] if j <= i else below[j][i].T for j in range(count)] for i in range(count)])
