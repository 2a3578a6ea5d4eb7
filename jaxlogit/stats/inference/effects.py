"""Marginal effects and intervals for predictions, by the delta method."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.features import Features
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.estimates import Change
from jaxlogit.stats.inference.predictor import Predictor

_TELLING_ROWS = 64  # in which most columns show that they hold more than 0 and 1


class Averages(NamedTuple):
    names: tuple[Any, ...]
    values: np.ndarray  # (names, K)
    gradients: np.ndarray  # (names, K, weights.size)
    is_derivative: np.ndarray


def by_column(predictor: Predictor, columns: np.ndarray, names: tuple[Any, ...]) -> Averages:
    """Return the average marginal effect of each of `columns`.

    A column of 0 and 1 has the mean difference between the two, and any other the mean derivative.
    """
    to_raw = predictor.likelihood.terms.to_raw[1:] @ np.eye(predictor.weights.shape[1])
    indices, is_derivative = predictor.own_indices(), np.ones(len(columns), bool)
    values, gradients = (part[columns] for part in _average_slopes(predictor, indices, to_raw))
    for at, x in _binary_columns(predictor, columns):
        difference, gradients[at] = _average_difference(predictor, indices, to_raw[columns[at]], x)
        values[at], is_derivative[at] = np.where(np.isnan(values[at]), np.nan, difference), False
    return Averages(names, values, gradients, is_derivative)


def _binary_columns(predictor: Predictor, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the position among `columns`, and the values, of each column that holds both 0 and 1 and nothing else."""
    (matrix, _, from_raw), peers = predictor.likelihood.terms, predictor.likelihood.data.peers
    from_terms = from_raw @ (np.arange(from_raw.shape[1])[:, None] == 1 + columns)

    def strays(x: np.ndarray) -> np.ndarray:
        return peers.sum(np.sum(np.abs(x * (1 - x)) > 1e-9, axis=0))

    first = matrix[: min(_TELLING_ROWS, matrix.shape[0])] @ from_terms
    for at in np.flatnonzero((strays(first) == 0) & from_terms.any(axis=0)):
        if not strays(x := matrix @ from_terms[:, [at]]).any() and peers.max(x.max()) + peers.max(-x.min()) > 0.5:
            yield int(at), np.rint(x[:, 0])


def _average_difference(
    predictor: Predictor, indices: np.ndarray, direction: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean change in each class's probability as the column x goes from 0 to 1, and its gradient.

    Setting x to v adds (v − x) times its coefficients to the indices, and as much of its direction to the terms.
    """
    likelihood, share, coef = predictor.likelihood, predictor.shares, predictor.weights @ direction

    def mean_at(value: int) -> tuple[np.ndarray, np.ndarray]:
        p, by_index = predictor.expand(indices + coef[:, None] * (value - x))
        by_index, total = (by_index * share).reshape(-1, len(x)), likelihood.data.peers.sum
        gradient = by_index @ likelihood.terms.matrix + np.outer(total(by_index @ (value - x)), direction)
        return total(p @ share), gradient.reshape(len(p), -1)

    (low, low_gradient), (high, high_gradient) = mean_at(0), mean_at(1)
    return high - low, high_gradient - low_gradient


def _average_slopes(predictor: Predictor, indices: np.ndarray, to_raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean derivative of each class's probability by each column, and the gradients of those means.

    Their shapes are (p, K) and (p, K, weights.size).
    """
    likelihood, share, (m, d) = predictor.likelihood, predictor.shares, predictor.weights.shape
    coef, mean, bends = to_raw @ predictor.weights.T, np.empty((m + 1, m)), np.empty((m + 1, m, m, d))
    for at, direction in enumerate(np.eye(m)):
        slopes, by_index = predictor.expand(indices, direction=direction)
        mean[:, at] = likelihood.data.peers.sum(slopes @ share)
        bends[:, at] = ((by_index * share).reshape(-1, len(share)) @ likelihood.terms.matrix).reshape(m + 1, m, d)
    gradients = np.einsum("km,jd->jkmd", mean, to_raw) + np.einsum("jl,klmd->jkmd", coef, bends)
    if predictor.null is not None:  # such a column cannot change while the others stay
        coef[predictor.null[1:].any(axis=1)] = np.nan
    if predictor.cone is not None:
        coef[predictor.moves(to_raw).any(axis=1)] = np.nan
    return coef @ mean.T, gradients.reshape(len(coef), m + 1, m * d)


def by_variable(predictor: Predictor, changes: Iterable[Change]) -> Averages:
    found, is_derivative, rows = {}, {}, np.arange(len(predictor.shares))
    for name, low, high, width in changes:
        below, above = (
            predictor.total(X, rows, predictor.shares / (1 if width is None else width)) for X in (low, high)
        )
        found[name], is_derivative[name] = above - below, width is not None
    stacked = np.reshape(list(found.values()), (-1, len(predictor.weights) + 1, 1 + predictor.weights.size))
    return Averages(tuple(found), stacked[..., 0], stacked[..., 1:], np.array([*is_derivative.values()], bool))


def log_odds(predictor: Predictor, covariance: Covariance, X: Features, offset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds of each class against the rest, and their standard errors.

    Both are (n, K), or (n, 1) for the event of two classes.
    """
    n_classes = len(predictor.weights) + 1
    classes = range(n_classes) if n_classes > 2 or predictor.outcome.is_ordinal else [1]
    odds, errors = np.empty((2, X.shape[0], len(classes)))
    for rows, terms, is_unknown in predictor.blocks(X):
        terms = terms if isinstance(terms, np.ndarray) else terms.toarray()
        values, by_index = predictor.expand(
            predictor.indices(terms, None if offset is None else offset[rows]), "log_odds"
        )
        for at, own in enumerate(classes):
            contrasts = (by_index[own].T[:, :, None] * terms[:, None]).reshape(len(terms), -1)
            is_open = is_unknown | (predictor.cone is not None and predictor.cone.moves(contrasts).any(axis=1))
            odds[rows, at] = values[own]
            errors[rows, at] = np.where(is_open, np.nan, covariance.std_err(predictor.in_phi(contrasts)))
    return odds, errors
