"""Penalties on the weights. The intercept is never penalised."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.tracing import namespace


def l1(coef: Array) -> Array:
    """Return |w| for each weight. Its derivative at 0 is taken as 0, where that of `abs` would be 1."""
    return namespace(coef).sign(coef) * coef


def l2(coef: Array) -> Array:
    """Return w² / 2 for each weight."""
    return coef**2 / 2


def elastic_net(
    coef: Any, l1_ratio: ArrayLike = 0.0, penalty_factor: ArrayLike | None = None, groups: np.ndarray | None = None
) -> Array:
    """Return Σⱼ penalty_factorⱼ · (l1_ratio · |wⱼ| + (1 − l1_ratio) · wⱼ² / 2), summed over the classes too.

    With `groups`, which numbers each column's from 0, the L1 term is `group_lasso`.
    """
    if groups is not None:
        ridge = elastic_net(coef, 0.0, penalty_factor)
        weighted = coef if penalty_factor is None else (coef.T * namespace(coef).asarray(penalty_factor)).T
        return l1_ratio * group_lasso(weighted, groups) + (1 - l1_ratio) * ridge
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


def group_lasso(coef: Any, groups: np.ndarray) -> Array:
    """Return Σ √(columns in g) · ‖w_g‖₂ over the groups g, each of which spans the classes."""
    xp, sizes = namespace(coef), np.bincount(groups)[groups]
    squares = group_sums(own := (coef**2).reshape(len(coef), -1).sum(axis=1), groups)
    return xp.sum(own * xp.sqrt(sizes.astype(own.dtype) / xp.where(squares > 0, squares, 1)))


def group_sums(values: Any, groups: Any) -> Any:
    """Return for each entry the total of its group. The groups are numbers under the length of `values`."""
    if (xp := namespace(values, groups)) is np:
        return np.bincount(groups, values)[groups]
    return xp.zeros_like(values).at[groups].add(values, mode="promise_in_bounds")[groups]


def renumbered(groups: Any) -> Any:
    """Number the same groups so that `group_sums` can take them."""
    xp = namespace(groups)
    return xp.searchsorted(xp.sort(groups), groups).astype(np.int32)
