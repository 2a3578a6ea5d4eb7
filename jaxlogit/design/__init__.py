"""X as a linear map. Every product with X is made here, so this package owns matmul precision."""

from jaxlogit.design.dense import Buffer, Dense
from jaxlogit.design.products import Matrix, dot, gram_strips, matmul, product, symmetric

__all__ = ["Buffer", "Dense", "Matrix", "dot", "gram_strips", "matmul", "product", "symmetric"]
