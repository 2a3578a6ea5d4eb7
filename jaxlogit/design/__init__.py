"""X as a linear map. Every product with X is made here, so this package owns matmul precision."""

from jaxlogit.design.dense import Dense
from jaxlogit.design.products import Matrix, dot, gram, matmul, product

__all__ = ["Dense", "Matrix", "dot", "gram", "matmul", "product"]
