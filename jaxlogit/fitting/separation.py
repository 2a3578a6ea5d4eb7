"""Naming the columns that separate the classes, and noticing separation that a partial Hessian cannot."""

import numpy as np

from jaxlogit.fitting.data import Data
from jaxlogit.fitting.scaling import Scaling
from jaxlogit.model import Params
from jaxlogit.solver.problem import centred
from jaxlogit.solver.solve import Solution
from jaxlogit.solver.stopping import PERFECT_FIT


def runaway_columns(solution: Solution) -> np.ndarray:
    """The columns whose coefficients the cost no longer holds in place, the most prominent first."""
    if solution.value <= PERFECT_FIT:
        size = np.abs(centred(solution.theta)).reshape(len(solution.theta), -1).max(axis=1)[1:]
        named = size > 0
    else:
        probes = solution.probes.reshape(*solution.probes.shape[:2], -1)
        probes = probes if solution.theta.ndim == 1 else probes - probes.mean(axis=2, keepdims=True)
        size = np.mean(probes**2, axis=0).max(axis=1)
        named = ((size * solution.distance > 0.05) | (size > 1e-2 * size.max()))[1:]
        size = size[1:]
    order = np.argsort(-size, kind="stable")
    return order[named[order]]


def overlooked_separation(data: Data, scaling: Scaling, params: Params, negligible: float) -> np.ndarray | None:
    """The columns involved, if the classes fall into groups that no row confuses, or one column rules a class out."""
    from scipy.sparse.csgraph import connected_components
    from scipy.special import softmax

    n_classes = len(data.labels.classes)
    confusion, curvature = np.zeros((n_classes, n_classes)), np.zeros((data.X.shape[1], n_classes))
    reach = np.zeros(data.X.shape[1])
    for chunk in data.X.chunks():
        X = data.X.rows(chunk).astype(np.float64)
        s = X @ params.coef + params.intercept + (0 if data.offset is None else data.offset[chunk])
        p = softmax(np.column_stack([np.zeros(len(s)), s]) if s.ndim == 1 else s, axis=1)
        weight = np.ones((len(p), 1)) if data.weight is None else data.weight[chunk, None]
        squares = (weight > 0) * ((X - scaling.centre) * scaling.scale) ** 2
        confusion += (weight * p).T @ p
        curvature += squares.T @ (weight * p * (1 - p))
        reach = np.maximum(reach, squares.max(axis=0))
    free = (data.ridge == 0) & (reach > 0)
    if connected_components(confusion > negligible, directed=False)[0] > 1 and not data.ridge.any():
        return np.flatnonzero(free)
    columns = np.flatnonzero(free & (curvature.min(axis=1) <= negligible * np.minimum(reach, 1)))
    return columns if len(columns) else None
