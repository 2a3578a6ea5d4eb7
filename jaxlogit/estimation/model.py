"""An unpenalised model with a reference class, and Firth's penalty on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.costs import targets, total_loss
from jaxlogit.design import Buffer, class_strips, from_pairs, matmul, pair_products, symmetric
from jaxlogit.linalg import cholesky
from jaxlogit.model import Params, scores
from jaxlogit.row_loss import RowLoss, coupled_hessian, exact_row_hessians, row_curvature, row_hessians

_MOST_PAIRS = 2**23  # in all rows together
_REACH = 5  # a score so far from 0 has a fortieth of the curvature


class Model(NamedTuple):
    """A Model holds the arrays from which compiled solvers compute the likelihood.

    Its parameters `phi` are flat: the weights of all terms, for each class but the reference in turn.
    """

    terms: Buffer  # (n, d)
    y: Buffer
    weight: Buffer
    offset: Buffer
    coding: Buffer  # (classes − 1, scores): 1 where a row of phi belongs
    loss: RowLoss
    pins: Buffer | None = None  # a curvature for the directions that the cost ignores
    products: Buffer | None = None  # of each row's pairs of terms, (n, pairs)

    @property
    def suits_pairs(self) -> bool:
        return self.terms.size * self.terms.shape[1] <= 2 * _MOST_PAIRS

    def with_products(self) -> "Model":
        """Precompute the products of each row's pairs of terms, unless there are too many.

        Then the information is one matrix product, which serves all the lanes of a `vmap`.
        """
        if not self.suits_pairs:
            return self
        return self._replace(products=jax.lax.optimization_barrier(pair_products(self.terms)))

    def params(self, phi: Array) -> Params:
        table = phi.reshape(len(self.coding), -1)
        return Params(table[0] if len(table) == 1 else matmul(table.T, self.coding), 0.0)

    def information(self, phi: Array, weight: Array) -> Array:
        """Return the observed information at `phi`, for rows of those weights."""
        s, (n, d), m = scores(self.params(phi), self.terms, offset=self.offset), self.terms.shape, len(self.coding)
        y = targets(self.y, s, m == 1)
        if self.loss.couples_rows:
            return coupled_hessian(self.loss, s, y, weight, self.terms)
        if self.loss.is_logistic:
            diagonal, p = row_curvature(self.loss, s, y)
            by_class = (diagonal.T, None) if p is None else (matmul(self.coding, part.T) for part in (diagonal, p))
            masses = weight[None, None] * row_hessians(*by_class)
        else:
            by_score = exact_row_hessians(self.loss, s, y)
            masses = weight[None, None] * jnp.einsum("ak,bl,kln->abn", self.coding, self.coding, by_score)
        if self.products is None:
            return symmetric(class_strips([self.terms] * m, masses))
        return from_pairs(masses.reshape(m * m, n) @ self.products, np.arange(m * m).reshape(m, m), d)

    def safe_share(self, phi: Array, step: Array) -> Array:
        """Return the fraction of the step that can be taken without reaching scores where all curvature has vanished.

        A score may move by a few units and by its own size, so that an outlier's can double at each step.
        """
        s, move = (jnp.abs(scores(self.params(point), self.terms)) for point in (phi, step))
        return 1 / jnp.maximum(jnp.max(move / (_REACH + s)), 1)

    def cost(self, phi: Array, firth: bool, weight: Array | None = None) -> Array:
        """Return the loss; under `firth`, less half the log-determinant of the information at `weight`."""
        misfit = total_loss(self.loss, self.params(phi), self.terms, self.y, self.weight, self.offset)
        if not firth:
            return misfit
        return misfit - _log_determinant(self.information(phi, self.weight if weight is None else weight)) / 2

    def expand(self, phi: Array, firth: bool) -> tuple[Array, Array, Array]:
        """Return the cost, its gradient, and a positive definite matrix that is near its Hessian."""
        value, (grad, by_weight) = jax.value_and_grad(self.cost, (0, 2))(phi, firth, self.weight)
        # Firth's penalty acts like more weight on each row, in step with its leverage: −2 · weight · by_weight.
        curvature = self.information(
            phi, self.weight * (1 - (1 + 1 / len(self.coding)) * by_weight) if firth else self.weight
        )
        return value, grad, curvature if self.pins is None else curvature + self.pins


@jax.custom_jvp
def _log_determinant(matrix: Array) -> Array:
    return 2 * jnp.sum(jnp.log(cholesky(matrix).pivots))


@_log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The trace of I⁻¹ dI, which takes a fraction of the time of differentiating the factorisation.
    return _log_determinant(primals[0]), jnp.sum(cholesky(primals[0]).divide(jnp.eye(len(primals[0]))) * tangents[0])
