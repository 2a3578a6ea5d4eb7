"""How badly parameters fit data: likelihood, cross-entropy, and the penalised cost that a fit minimises.

With two classes, y is (n,) and holds 0, 1 or fractions between them. With K classes it is (n,) and holds 0 to K − 1,
or (n, K) and holds class probabilities. Any other label, a negative weight or a NaN makes the result NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.design import Matrix
from jaxlogit.model import Params, is_binary, predict, scores
from jaxlogit.penalties import elastic_net
from jaxlogit.row_loss import LOGISTIC, RowLoss

ROW_SUM_TOLERANCE = 1e-3  # class probabilities rounded to four decimals, or to float16, still add up to 1 within this


def cross_entropy(
    params: Params, X: Matrix, y: ArrayLike, *, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
) -> Array:
    """Return C = −Σᵢ weightᵢ · [yᵢ log f(sᵢ) + (1 − yᵢ) log(1 − f(sᵢ))], or −Σᵢ weightᵢ Σₖ yᵢₖ log softmax(sᵢ)ₖ.

    A sum over the rows of X (n, p), not a mean. `sample_weight` is (n,); `offset` has the shape of the scores.

    >>> round(float(jl.cross_entropy(jl.Params(jnp.zeros(1), 0.0), jnp.ones((2, 1)), jnp.array([0, 1]))), 4)  # 2 log 2
    1.3863
    """
    return total_loss(LOGISTIC, params, X, y, sample_weight, offset)


def total_loss(
    loss: RowLoss,
    params: Params,
    X: Matrix,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
) -> Array:
    """Return Σᵢ weightᵢ · loss(sᵢ, yᵢ)."""
    s, binary = scores(params, X, offset=offset), is_binary(params)
    y = targets(y, s, binary)
    rows = s.shape if binary else s.shape[:-1]  # X may be one row, or have several leading axes
    s, y = (array.reshape(-1, *s.shape[len(rows) :]) for array in (s, y))
    by_row = loss(counted_scores(loss, s, sample_weight), y)
    if jnp.shape(by_row) != s.shape[:1]:
        raise ValueError(
            f"The loss must give one number for each row, shape {s.shape[:1]}, but gives {jnp.shape(by_row)}."
        )
    return _weighted_sum(by_row.reshape(rows), sample_weight)


def counted_scores(loss: RowLoss, s: Array, weight: ArrayLike | None) -> Array:
    """Set the scores of the rows without weight to 0, if the loss is one that could overflow at an outlier."""
    if loss.is_logistic or weight is None or jnp.size(weight) != len(s):
        return s
    return jnp.where(jnp.reshape(jnp.asarray(weight), (-1,) + (1,) * (s.ndim - 1)) == 0, 0, s)


def log_likelihood(
    params: Params, X: Matrix, y: ArrayLike, *, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
) -> Array:
    """Return the logarithm of the likelihood, a scalar: minus the cross-entropy, with the same arguments.

    >>> round(float(jl.log_likelihood(jl.Params(jnp.zeros(1), 0.0), jnp.ones((2, 1)), jnp.array([0, 1]))), 4)
    -1.3863
    """
    return -cross_entropy(params, X, y, sample_weight=sample_weight, offset=offset)


def likelihood(
    params: Params, X: Matrix, y: ArrayLike, *, sample_weight: ArrayLike | None = None, offset: ArrayLike | None = None
) -> Array:
    """Return ∏ᵢ f(sᵢ)^yᵢ (1 − f(sᵢ))^(1 − yᵢ), a scalar. It underflows to 0 on more than some hundred rows.

    >>> round(float(jl.likelihood(jl.Params(jnp.zeros(1), 0.0), jnp.ones((2, 1)), jnp.array([0, 1]))), 4)
    0.25
    """
    return jnp.exp(log_likelihood(params, X, y, sample_weight=sample_weight, offset=offset))


def cost(
    params: Params,
    X: Matrix,
    y: ArrayLike,
    *,
    alpha: ArrayLike = 0.0,
    l1_ratio: ArrayLike = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    penalty_groups: Any = None,
    prior_mean: ArrayLike | None = None,
    loss: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """Return C + alpha · Σⱼ penalty_factorⱼ · (l1_ratio · |wⱼ| + (1 − l1_ratio) · wⱼ² / 2).

    C is the cross-entropy, or the sum of another `loss`, and `penalty_factor` is (p,). The penalty is on w less any
    `prior_mean`. With labels in `penalty_groups`, (p,), its L1 term is the group lasso's.

    >>> params, X, y = jl.Params(jnp.array([3.0]), 0.0), jnp.zeros((2, 1)), jnp.array([0, 1])
    >>> round(float(jl.cost(params, X, y, alpha=2.0)), 4)  # 2 log 2 + 2 · 3² / 2
    10.3863
    """
    misfit = total_loss(LOGISTIC if loss is None else RowLoss(loss), params, X, y, sample_weight, offset)
    coef = jnp.asarray(params.coef) if prior_mean is None else jnp.asarray(params.coef) - jnp.asarray(prior_mean)
    groups = None if penalty_groups is None else np.unique(penalty_groups, return_inverse=True)[1]
    return misfit + alpha * elastic_net(coef, l1_ratio, penalty_factor, groups)


def perceptron_cost(params: Params, X: Matrix, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> Array:
    """Return Σᵢ weightᵢ · (ŷᵢ − yᵢ) · sᵢ, with ŷ the hard prediction.

    Its gradient is the cross-entropy's with ŷ for f(s).
    """
    s = scores(params, X)
    errors = targets(predict(params, X), s, is_binary(params)) - targets(y, s, is_binary(params))
    return _weighted_sum(errors * s if is_binary(params) else jnp.sum(errors * s, axis=-1), sample_weight)


def targets(y: ArrayLike, s: Array, binary: bool) -> Array:
    """Return the labels as probabilities in the shape of the scores, with NaN for any that is out of range."""
    y = jnp.asarray(y)
    if not binary and y.shape == s.shape:
        y = y.astype(s.dtype)
        valid = (y >= 0) & (jnp.abs(jnp.sum(y, axis=-1, keepdims=True) - 1) <= ROW_SUM_TOLERANCE)
        return jnp.where(valid, y, jnp.nan)
    y = _one_per_row(y, s.shape if binary else s.shape[:-1], "y").astype(s.dtype)
    if binary:
        return jnp.where((y >= 0) & (y <= 1), y, jnp.nan)
    valid = (y >= 0) & (y < s.shape[-1]) & (y == jnp.floor(y))
    one_hot = y[..., None] == jax.lax.broadcasted_iota(s.dtype, s.shape, s.ndim - 1)
    return jnp.where(valid[..., None], one_hot.astype(s.dtype), jnp.nan)


def _weighted_sum(by_row: Array, sample_weight: ArrayLike | None) -> Array:
    if sample_weight is None:
        return jnp.sum(by_row)
    weight = _one_per_row(jnp.asarray(sample_weight), by_row.shape, "sample_weight").astype(by_row.dtype)
    return jnp.sum(jnp.where(weight >= 0, weight, jnp.nan) * by_row)


def _one_per_row(values: Array, shape: tuple[int, ...], name: str) -> Array:
    # Left to broadcasting, a column vector would silently make an (n, n) sum.
    if values.shape not in (shape, (*shape, 1)):
        raise ValueError(f"{name} has shape {values.shape}; expected one value for each row of X, shape {shape}.")
    return values.reshape(shape)
