"""Naming the columns that separate the classes."""

import numpy as np

from jaxlogit.diagnostics.aliasing import Aliasing
from jaxlogit.solver.problem import centred
from jaxlogit.solver.solution import Solution


def runaway_columns(solution: Solution, aliasing: Aliasing | None) -> np.ndarray:
    """The columns whose coefficients the cost no longer holds in place, the most prominent first."""
    perfect = solution.is_perfect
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
