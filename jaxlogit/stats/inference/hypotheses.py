"""Hypotheses that some of a table's terms are 0, and the Wald statistic of any contrasts."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.stats.inference.estimates import Estimates, rows_of, spelled_as_in


class Hypothesis(NamedTuple):
    terms: np.ndarray  # the positions of those that it drops
    contrasts: np.ndarray  # of the estimates: all are 0 if the model can do without those terms


def dropping(terms: np.ndarray, is_aliased: np.ndarray, null: np.ndarray | None, n_classes: int) -> Hypothesis:
    """Build the hypothesis that the model can do without `terms`.

    `null` has the directions that aliasing leaves free, by term. `n_classes` counts the classes with estimates.
    """
    from scipy.linalg import null_space

    contrasts = (terms[:, None] == np.arange(len(is_aliased))).astype(float)
    if null is not None and len(terms):  # an aliased column that stays can stand in for some of them
        contrasts = null_space(null[terms].T / (np.abs(null[terms]).max(axis=0)[:, None] + 1e-300), 1e-9).T @ contrasts
    return Hypothesis(terms, np.kron(np.eye(n_classes), contrasts * ~is_aliased))


def containing(table: Estimates, terms: Any, factors: dict[str, frozenset[Any]]) -> np.ndarray:
    """Return the positions of the columns of every interaction that contains one of those terms of a formula."""
    asked = [factors[term] for term in spelled_as_in(table.groups, terms) if term in factors]
    return rows_of([term for term in factors if any(part < factors[term] for part in asked)], table.terms, table.groups)


def wald_statistic(gap: np.ndarray, covariance: np.ndarray) -> float:
    """Return gapᵀ covariance⁻¹ gap."""
    scale = np.sqrt(np.diagonal(covariance)) + 1e-300
    if np.linalg.matrix_rank(correlation := covariance / scale / scale[:, None], 1e-13, hermitian=True) < len(gap):
        raise ValueError("The contrasts are not independent, or there are too few clusters to test so many.")
    return gap / scale @ np.linalg.solve(correlation, gap / scale)
