"""The model: scores, the soft classifier and the hard one.

With two classes `coef` is (p,) and a row has one score. With K classes `coef` is (p, K) and a row has K.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.design import Matrix, product
from jaxlogit.tracing import namespace


class Params(NamedTuple):
    """Params holds the weights w and the intercept b: shapes (p,) and () for two classes, (p, K) and (K,) for more.

    >>> params = jl.Params(coef=jnp.array([2.0, -1.0]), intercept=0.5)
    """

    coef: Any
    intercept: Any


def scores(params: Params, X: Matrix, *, offset: ArrayLike | None = None) -> Array:
    """Return the scores s = x·w + b + offset of the rows of X (n, p): shape (n,), or (n, K), as for `offset`.

    >>> jl.scores(jl.Params(jnp.array([2.0, -1.0]), 0.5), jnp.array([[1.0, 1.0], [0.0, 3.0]])).tolist()
    [1.5, -2.5]
    """
    coef = jnp.asarray(params.coef)
    s = product(X, coef)
    if jnp.shape(params.intercept) not in ((), (1,), coef.shape[1:]):
        raise ValueError(f"intercept has shape {jnp.shape(params.intercept)}; expected {coef.shape[1:]}.")
    s = s + jnp.broadcast_to(jnp.squeeze(jnp.asarray(params.intercept)), s.shape)
    if offset is None:
        return s
    offset = jnp.asarray(offset)
    if offset.shape not in ((), s.shape):
        raise ValueError(f"offset has shape {offset.shape}, but the scores have shape {s.shape}.")
    return s + offset


def sigmoid(s: ArrayLike) -> Array:
    """Apply the logistic function f(s) = 1 / (1 + e⁻ˢ), element by element.

    >>> float(jl.sigmoid(0.0)), float(jax.grad(jl.sigmoid)(0.0))
    (0.5, 0.25)
    """
    s = jnp.asarray(s)
    small = _exp_minus_abs(s)
    return jnp.where(s >= 0, 1, small) / (1 + small)


def log_sigmoids(s: Array) -> tuple[Array, Array]:
    """Return log f(s) and log(1 − f(s)), which is log f(−s)."""
    xp = namespace(s)
    shared = xp.log1p(_exp_minus_abs(s))
    return xp.where(s >= 0, 0, s) - shared, xp.where(s >= 0, -s, 0) - shared


def _exp_minus_abs(s: Array) -> Array:
    # Each formula above has a form for s ≥ 0 and one for s < 0, in which nothing overflows or cancels. All their parts
    # must switch on the same test: `abs` and `maximum` break the tie differently, which ruins the gradient at s = 0.
    xp = namespace(s)
    return xp.exp(xp.where(s >= 0, -s, s))


def log_softmax(s: Array) -> Array:
    """Return log(eˢᵏ / Σⱼ eˢʲ), with the classes along the first axis: a CPU can then work on many rows at once."""
    # The top score's term is exactly 1. Leaving it to log1p keeps the other terms, however small, and their gradients.
    is_top = jax.lax.broadcasted_iota(jnp.int32, s.shape, 0) == jax.lax.argmax(s, 0, jnp.int32)[None]
    below_top = jnp.where(is_top, 0, s - jnp.sum(jnp.where(is_top, s, 0), axis=0, keepdims=True))
    return below_top - jnp.log1p(jnp.sum(jnp.where(is_top, 0, jnp.exp(below_top)), axis=0, keepdims=True))


def level_logs(excess: Any) -> Any:
    """Return the log-probabilities of K ordered levels, from x·w less each of K − 1 thresholds, along the first axis.

    P(y = k) = f(x·w − tₖ₋₁) · f(tₖ − x·w) · (1 − exp(tₖ₋₁ − tₖ)), in which nothing cancels.
    """
    xp, (above, below) = namespace(excess), log_sigmoids(excess)
    gaps = xp.log(-xp.expm1(excess[1:] - excess[:-1]))
    return xp.concatenate([below[:1], above[:-1] + below[1:] + gaps, above[-1:]])


def is_binary(params: Params) -> bool:
    return jnp.asarray(params.coef).ndim == 1


def predict_proba(params: Params, X: Matrix, *, offset: ArrayLike | None = None) -> Array:
    """Return the soft classifier's P(y = 1) = f(s), shape (n,); or the softmax of K scores, shape (n, K).

    >>> jl.predict_proba(jl.Params(jnp.array([1.0]), -2.0), jnp.array([[2.0]])).tolist()
    [0.5]
    """
    s = scores(params, X, offset=offset)
    return sigmoid(s) if is_binary(params) else jnp.exp(log_softmax(s.T)).T


def predict(params: Params, X: Matrix, *, offset: ArrayLike | None = None) -> Array:
    """Return the hard classifier's labels, (n,) integers: 1 where s ≥ 0 and 0 elsewhere, or the top score's class.

    >>> jl.predict(jl.Params(jnp.array([1.0]), -2.0), jnp.array([[1.0], [2.0], [3.0]])).tolist()
    [0, 1, 1]
    """
    s = scores(params, X, offset=offset)
    return (s >= 0 if is_binary(params) else jnp.argmax(s, axis=-1)).astype(jnp.int32)
