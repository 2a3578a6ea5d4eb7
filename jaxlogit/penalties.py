"""Penalties on the weights. The intercept is never penalised."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxlogit.tracing import namespace


def l1(coef: Array) -> Array:
    """Return |w| for each weight. Its derivative at 0 is taken as 0, where that of `abs` would be 1."""
    return namespace(coef).sign(coef) * coef


def l2(coef: Array) -> Array:
    """Return w² / 2 for each weight."""
    return coef**2 / 2


def elastic_net(coef: Any, l1_ratio: ArrayLike = 0.0, penalty_factor: ArrayLike | None = None) -> Array:
    """Return Σⱼ penalty_factorⱼ · (l1_ratio · |wⱼ| + (1 − l1_ratio) · wⱼ² / 2), summed over the classes too."""
    xp = namespace(coef, l1_ratio, penalty_factor)
    coef = coef.astype(xp.result_type(coef.dtype, xp.float32))
    terms = l1_ratio * l1(coef) + (1 - l1_ratio) * l2(coef)
    by_column = terms if coef.ndim == 1 else xp.sum(terms, axis=1)
    if penalty_factor is None:
        return xp.sum(by_column)
    penalty_factor = xp.asarray(penalty_factor)
    if penalty_factor.shape != by_column.shape:
        raise ValueError(f"penalty_factor has shape {penalty_factor.shape}; expected {by_column.shape}.")
    return xp.sum(penalty_factor * by_column)
