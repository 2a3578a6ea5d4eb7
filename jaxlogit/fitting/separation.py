"""Naming the columns that separate the classes, and noticing separation that a partial Hessian cannot."""

import numpy as np

from jaxlogit.fitting.aliasing import Aliasing
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.model import Params
from jaxlogit.solver.problem import centred
from jaxlogit.solver.solve import Solution
from jaxlogit.solver.stopping import PERFECT_FIT

_MOST_PROBABILITIES = 2**22  # held at once


def runaway_columns(solution: Solution, aliasing: Aliasing | None) -> np.ndarray:
    """The columns whose coefficients the cost no longer holds in place, the most prominent first."""
    perfect = solution.value <= PERFECT_FIT
    directions = np.array([centred(direction) for direction in ([solution.theta] if perfect else solution.probes)])
    directions = np.moveaxis(directions.reshape(*directions.shape[:2], -1), 1, 0)
    if aliasing is not None and not perfect:
        directions = aliasing.sparsest(directions)
    size = np.mean(directions**2, axis=1).max(axis=1)
    named = (
        size > 0
        if perfect
        else (size * min(solution.probed_distance, 1e-8 * solution.value) > 0.05) | (size > 1e-2 * size.max())
    )
    order = np.argsort(-size[1:], kind="stable")
    return order[named[1:][order]]


def overlooked_separation(data: Data, scaling: Scaling, params: Params, negligible: float) -> np.ndarray | None:
    """The columns involved, if the classes fall into groups that no row confuses, or one column rules a class out."""
    from scipy.sparse.csgraph import connected_components
    from scipy.special import softmax

    n_classes = len(data.labels.classes)
    confusion, curvature = np.zeros((n_classes, n_classes)), np.zeros((data.X.shape[1], n_classes))
    reach = np.zeros(data.X.shape[1])
    for rows, X in data.X.blocks(_MOST_PROBABILITIES // n_classes):
        s = X @ params.coef + params.intercept + (0 if data.offset is None else data.offset[rows])
        p = softmax(np.column_stack([np.zeros(len(s)), s]) if s.ndim == 1 else s, axis=1)
        weight = np.ones((len(p), 1)) if data.weight is None else data.weight[rows, None]
        is_dense = isinstance(X, np.ndarray)
        squares = ((X - scaling.centre if is_dense else X) * scaling.scale) ** 2 * (weight > 0)
        confusion += (weight * p).T @ p
        curvature += squares.T @ (weight * p * (1 - p))
        reach = np.maximum(reach, squares.max(axis=0) if is_dense else squares.max(axis=0).toarray().ravel())
    free = (data.penalty.is_unpenalised) & (reach > 0)
    if connected_components(confusion > negligible, directed=False)[0] > 1 and data.penalty.is_unpenalised.all():
        return np.flatnonzero(free)
    columns = np.flatnonzero(free & (curvature.min(axis=1) <= negligible * np.minimum(reach, 1)))
    return columns if len(columns) else None
