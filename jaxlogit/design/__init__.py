"""X as a linear map. Every compiled product with X is made here, so this package owns matmul precision."""

from jaxlogit.design.dense import Dense, Shared
from jaxlogit.design.gram import class_strips, from_pairs, gram_strips, pair_products, pairs, summed_gram, symmetric
from jaxlogit.design.kernels import (
    Buffer,
    aligned_zeros,
    dot,
    dot_from_left,
    lane_matmul,
    matmul,
    padded,
    take,
)
from jaxlogit.design.products import Design, Matrix, product
from jaxlogit.design.sparse import Sparse, pack, summed_in_own_type

__all__ = [
    "Buffer",
    "Dense",
    "Design",
    "Matrix",
    "Shared",
    "Sparse",
    "aligned_zeros",
    "class_strips",
    "dot",
    "dot_from_left",
    "from_pairs",
    "gram_strips",
    "lane_matmul",
    "matmul",
    "pack",
    "padded",
    "pair_products",
    "pairs",
    "product",
    "summed_gram",
    "summed_in_own_type",
    "symmetric",
    "take",
]
