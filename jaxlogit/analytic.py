"""The derivatives of `jl.cost`, derived by hand. They exist to check autodiff, and share no code with the cost.

Below, xᵢ = (1, xᵢ) includes the intercept, and pᵢ is the predicted probability f(sᵢ), or the vector softmax(sᵢ).
"""

from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def gradient(
    params: Any,
    X: ArrayLike,
    y: ArrayLike,
    *,
    alpha: ArrayLike = 0.0,
    l1_ratio: ArrayLike = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
) -> Any:
    """Return the gradient of `jl.cost`, as `Params`.

    ∇ = Σᵢ weightᵢ (pᵢ − yᵢ) xᵢ + alpha · penalty_factor · (l1_ratio · sign(w) + (1 − l1_ratio) · w).

    >>> g = jl.analytic.gradient(jl.Params(jnp.zeros(1), 0.0), jnp.array([[2.0]]), jnp.array([1]))
    >>> g.coef.tolist(), float(g.intercept)
    ([-1.0], -0.5)
    """
    coef, rows = jnp.asarray(params.coef), _rows_with_ones(params, X)
    p, not_p = _probabilities(params, rows, offset)
    y = jnp.asarray(y)
    if coef.ndim == 2 and y.shape != p.shape:
        y = jax.nn.one_hot(y.reshape(-1).astype(jnp.int32), coef.shape[1])
    y = y.reshape(p.shape).astype(p.dtype)
    residual = (1 - y) * p - y * not_p  # p − y, without cancellation where both are near 1
    total = _einsum("i,ij,i...->j...", _or_ones(sample_weight, len(rows), p), rows, residual)
    slope = l1_ratio * jnp.sign(coef) + (1 - l1_ratio) * coef
    penalty = alpha * _einsum("j,j...->j...", _or_ones(penalty_factor, len(coef), p), slope)
    return params._replace(coef=total[1:] + penalty, intercept=total[0])


def hessian(
    params: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 0.0,
    l1_ratio: ArrayLike = 0.0,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
) -> Array:
    """Return the Hessian of `jl.cost`. It does not depend on y.

    H = Σᵢ weightᵢ pᵢ (1 − pᵢ) xᵢ xᵢᵀ + alpha · (1 − l1_ratio) · diag(0, penalty_factor).

    The shape is (p + 1, p + 1), intercept first. With K classes, diag(pᵢ) − pᵢ pᵢᵀ stands for pᵢ (1 − pᵢ), the shape
    is ((p + 1) K, (p + 1) K), and the order is that of `jnp.vstack([intercept, coef]).ravel()`.

    >>> jl.analytic.hessian(jl.Params(jnp.zeros(1), 0.0), jnp.array([[2.0]]), jnp.array([1])).tolist()
    [[0.25, 0.5], [0.5, 1.0]]
    """
    rows = _rows_with_ones(params, X)
    p, not_p = (values.reshape(len(rows), -1) for values in _probabilities(params, rows, offset))
    n_scores, width = p.shape[1], rows.shape[1]
    covariance = p[:, :, None] * jnp.where(jnp.eye(n_scores, dtype=bool)[None], not_p[:, None, :], -p[:, None, :])
    total = _einsum("i,ij,ikl,im->jkml", _or_ones(sample_weight, len(rows), p), rows, covariance, rows)
    ridge = alpha * (1 - l1_ratio) * jnp.pad(_or_ones(penalty_factor, width - 1, p), (1, 0))
    return total.reshape(width * n_scores, -1) + jnp.diag(jnp.repeat(ridge, n_scores))


def ordinal_gradient(coef: ArrayLike, thresholds: ArrayLike, X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Return the gradient of Σ `jl.losses.ordinal`, with respect to the weights and to the thresholds.

    For a row of level k, let a = f(tₖ − x·w) and b = f(tₖ₋₁ − x·w), with 1 and 0 past the ends. It adds (1 − a − b) x
    to the first, −a (1 − a) / (a − b) for tₖ, and b (1 − b) / (a − b) for tₖ₋₁.

    >>> [part.tolist() for part in jl.analytic.ordinal_gradient([0.0], [0.0], [[2.0]], [1])]
    [[-1.0], [0.5]]
    """
    (X, y), ends = map(jnp.asarray, (X, y)), jnp.pad(jnp.asarray(thresholds), 1, constant_values=(-jnp.inf, jnp.inf))
    s = _einsum("ij,j->i", X, jnp.asarray(coef))
    a, b = (1 / (1 + jnp.exp(s - ends[y + side])) for side in (1, 0))
    by_end = jnp.zeros_like(ends).at[y + 1].add(-a * (1 - a) / (a - b)).at[y].add(b * (1 - b) / (a - b))
    return _einsum("i,ij->j", 1 - a - b, X), by_end[1:-1]


def conditional_gradient(coef: ArrayLike, X: ArrayLike, y: ArrayLike, strata: Any) -> Array:
    """Return the gradient of Σ `jl.losses.conditional`, by listing every choice of events. That suits small strata.

    ∇ = Σᵢ (πᵢ − yᵢ) xᵢ, where πᵢ is the chance that row i is among its stratum's k events, given that there are k.

    >>> jl.analytic.conditional_gradient([0.0], [[3.0], [1.0]], [1, 0], ["a", "a"]).tolist()
    [-1.0]
    """
    X, events, strata = jnp.asarray(X), np.asarray(y), np.asarray(strata)
    s, residual = _einsum("ij,j->i", X, jnp.asarray(coef)), -jnp.asarray(events, X.dtype)
    for label in np.unique(strata):
        rows = np.flatnonzero(strata == label)
        choices = jnp.array([np.isin(rows, own) for own in combinations(rows, int(events[rows].sum()))], X.dtype)
        chances = jax.nn.softmax(_einsum("ci,i->c", choices, s[rows]))
        residual = residual.at[rows].add(_einsum("c,ci->i", chances, choices))
    return _einsum("i,ij->j", residual, X)


def _rows_with_ones(params: Any, X: ArrayLike) -> Array:
    X = jnp.atleast_2d(jnp.asarray(X))
    dtype = jnp.result_type(X.dtype, jnp.asarray(params.coef).dtype, jnp.float32)
    return jnp.pad(X.astype(dtype), ((0, 0), (1, 0)), constant_values=1)


def _probabilities(params: Any, rows: Array, offset: ArrayLike | None) -> tuple[Array, Array]:
    """Return p and 1 − p, each accurate when it is tiny."""
    coef = jnp.asarray(params.coef, rows.dtype)
    intercept = jnp.broadcast_to(jnp.asarray(params.intercept, rows.dtype), (1, *coef.shape[1:]))
    s = _einsum("ij,j...->i...", rows, jnp.concatenate([intercept, coef]))
    s = s if offset is None else s + jnp.asarray(offset)
    if coef.ndim == 1:
        return 1 / (1 + jnp.exp(-s)), 1 / (1 + jnp.exp(s))
    odds = jnp.exp(s - s.max(axis=1, keepdims=True))
    p = odds / odds.sum(axis=1, keepdims=True)
    return p, _einsum("il,lk->ik", p, 1 - jnp.eye(coef.shape[1], dtype=p.dtype))


def _or_ones(values: ArrayLike | None, length: int, like: Array) -> Array:
    return jnp.ones(length, like.dtype) if values is None else jnp.asarray(values, like.dtype).reshape(length)


def _einsum(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")
