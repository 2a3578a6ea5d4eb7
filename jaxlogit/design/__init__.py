"""X as a linear map. Every product with X is made here, so this package owns matmul precision."""

from jaxlogit.design.buffers import Buffer, aligned_zeros, padded
from jaxlogit.design.chunks import pack, summed_in_own_type
from jaxlogit.design.dense import Dense, Shared
from jaxlogit.design.kernels import dot, dot_from_left, gram_strips, lane_matmul, matmul, symmetric, take
from jaxlogit.design.products import Design, Matrix, product
from jaxlogit.design.sparse import Sparse

__all__ = [
    "Buffer",
    "Dense",
    "Design",
    "Matrix",
    "Shared",
    "Sparse",
    "aligned_zeros",
    "dot",
    "dot_from_left",
    "gram_strips",
    "lane_matmul",
    "matmul",
    "pack",
    "padded",
    "product",
    "summed_in_own_type",
    "symmetric",
    "take",
]
