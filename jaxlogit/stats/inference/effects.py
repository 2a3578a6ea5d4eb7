"""Probabilities and their averages, each with its gradient in phi, for the delta method."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.features import Features, SparseFeatures
from jaxlogit.preparation.evaluation import log_probabilities, score_curvature
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.estimates import Change
from jaxlogit.stats.inference.optimum import Optimum

_BLOCK_ENTRIES = 2**22  # 32 MB
_TELLING_ROWS = 64  # in which most columns show that they hold more than 0 and 1


class Averages(NamedTuple):
    names: tuple[Any, ...]
    values: np.ndarray  # (names, K)
    gradients: np.ndarray  # (names, K, phi.size)
    is_derivative: np.ndarray


def by_column(optimum: Optimum, columns: np.ndarray, names: tuple[Any, ...]) -> Averages:
    """Return the average marginal effect of each of `columns`.

    A column of 0 and 1 has the mean difference between the two, and any other the mean derivative.
    """
    to_raw = optimum.likelihood.terms.to_raw[1:] @ np.eye(optimum.phi.shape[1])
    values, gradients = (part[columns] for part in _average_slopes(optimum, to_raw))
    is_derivative = np.ones(len(columns), bool)
    for at, x in _binary_columns(optimum, columns):
        difference, gradients[at] = _average_difference(optimum, to_raw[columns[at]], x)
        values[at], is_derivative[at] = np.where(np.isnan(values[at]), np.nan, difference), False
    return Averages(names, values, gradients, is_derivative)


def _binary_columns(optimum: Optimum, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the position among `columns`, and the values, of each column that holds both 0 and 1 and nothing else."""
    (matrix, _, from_raw), peers = optimum.likelihood.terms, optimum.likelihood.data.peers
    from_terms = from_raw @ (np.arange(from_raw.shape[1])[:, None] == 1 + columns)

    def strays(x: np.ndarray) -> np.ndarray:
        return peers.sum(np.sum(np.abs(x * (1 - x)) > 1e-9, axis=0))

    first = matrix[: min(_TELLING_ROWS, matrix.shape[0])] @ from_terms
    for at in np.flatnonzero((strays(first) == 0) & from_terms.any(axis=0)):
        if not strays(x := matrix @ from_terms[:, [at]]).any() and peers.max(x.max()) + peers.max(-x.min()) > 0.5:
            yield int(at), np.rint(x[:, 0])


def _average_difference(optimum: Optimum, direction: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean change in each class's probability as the column x goes from 0 to 1, and its gradient.

    Setting x to v adds (v − x) times its coefficients to the scores, and as much of its direction to the terms.
    """
    likelihood, (m, d) = optimum.likelihood, optimum.phi.shape
    share, peers = likelihood.data.weights() / likelihood.data.labels.totals.sum(), likelihood.data.peers
    coef = np.insert(optimum.phi @ direction, likelihood.reference, 0)

    def mean_at(value: int) -> tuple[np.ndarray, np.ndarray]:
        logs = log_probabilities(optimum.logs + coef[:, None] * (value - x))
        by_score = (score_curvature(logs)[:, likelihood.others] * share).reshape(-1, len(x))
        gradient = by_score @ likelihood.terms.matrix + np.outer(peers.sum(by_score @ (value - x)), direction)
        return peers.sum(np.exp(logs) @ share), gradient.reshape(len(logs), m * d)

    (low, low_gradient), (high, high_gradient) = mean_at(0), mean_at(1)
    return high - low, high_gradient - low_gradient


def _average_slopes(optimum: Optimum, to_raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean derivative of each class's probability by each column, and the gradients of those means.

    Their shapes are (p, K) and (p, K, phi.size).
    """
    likelihood, p, (m, d) = optimum.likelihood, np.exp(optimum.logs), optimum.phi.shape
    others, share = likelihood.others, likelihood.data.weights() / likelihood.data.labels.totals.sum()
    coef, spread = to_raw @ optimum.phi.T, score_curvature(optimum.logs)[:, others]
    mean, bends = likelihood.data.peers.sum(spread @ share), np.empty((len(p), m, m, d))
    for at, other in enumerate(others):  # how that spread changes with each score
        change = spread * ((np.arange(len(p)) == other)[:, None] - p[other])[:, None] - p[:, None] * spread[others, at]
        bends[:, :, at] = ((change * share).reshape(-1, len(share)) @ likelihood.terms.matrix).reshape(len(p), m, d)
    gradients = np.einsum("km,jd->jkmd", mean, to_raw) + np.einsum("jl,klmd->jkmd", coef, bends)
    if optimum.null is not None:  # such a column cannot change while the others stay
        coef[optimum.null[1:].any(axis=1)] = np.nan
    return coef @ mean.T, gradients.reshape(len(coef), len(p), m * d)


def by_variable(optimum: Optimum, changes: Iterable[Change]) -> Averages:
    data, found, is_derivative = optimum.likelihood.data, {}, {}
    for name, low, high, width in changes:
        factor = data.weights() / data.labels.totals.sum() / (1 if width is None else width)
        below, above = (_summed_probabilities(optimum, X, data.offset, factor) for X in (low, high))
        found[name], is_derivative[name] = above - below, width is not None
    stacked = np.reshape(list(found.values()), (-1, len(optimum.logs), 1 + optimum.phi.size))
    return Averages(tuple(found), stacked[..., 0], stacked[..., 1:], np.array([*is_derivative.values()], bool))


def _summed_probabilities(optimum: Optimum, X: Features, offset: Any, factor: np.ndarray) -> np.ndarray:
    """Return, for each class, Σ factor · p over the rows of X followed by its gradient: (K, 1 + phi.size)."""
    likelihood = optimum.likelihood
    total = np.zeros((len(optimum.logs), 1 + optimum.phi.size))
    for rows, terms, logs in _blocks(optimum, X, offset, _BLOCK_ENTRIES):
        by_score = score_curvature(logs)[:, likelihood.others] * factor[rows]
        total[:, 0] += np.exp(logs) @ factor[rows]
        total[:, 1:] += (by_score.reshape(-1, logs.shape[1]) @ terms).reshape(len(logs), -1)
    return total


def log_odds(optimum: Optimum, covariance: Covariance, X: Features, offset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds of each class against the rest, and their standard errors.

    Both are (n, K), or (n, 1) for the event of two classes.
    """
    from scipy.special import logsumexp

    others, n_classes = optimum.likelihood.others, len(optimum.phi) + 1
    classes = range(n_classes) if n_classes > 2 else [1]
    odds, errors = np.empty((2, X.shape[0], len(classes)))
    for rows, terms, logs in _blocks(optimum, X, offset, 2**20 // max(len(others), 1)):
        terms = terms if isinstance(terms, np.ndarray) else terms.toarray()
        for at, own in enumerate(classes):
            rest = np.where((np.arange(n_classes) == own)[:, None], -np.inf, logs)
            odds[rows, at] = logs[own] - (total := logsumexp(rest, axis=0))
            by_score = ((others == own)[:, None] - np.exp(rest[others] - total)).T
            contrasts = (by_score[:, :, None] * terms[:, None]).reshape(len(terms), -1)
            unknown = False if optimum.cone is None else optimum.cone.moves(contrasts).any(axis=1)
            errors[rows, at] = np.where(unknown | np.isnan(total), np.nan, covariance.std_err(contrasts))
    return odds, errors


def _blocks(optimum: Optimum, X: Features, offset: Any, entries: int) -> Iterator[tuple[slice, Any, np.ndarray]]:
    """Yield each block of the caller's X as its slice, its terms and its log-probabilities.

    These are NaN where the data do not determine them.
    """
    from scipy.sparse import csr_array, hstack

    for rows, block in X.blocks(max(entries // (1 + X.shape[1]), 1)):
        ones = np.ones((block.shape[0], 1))
        raw = hstack([csr_array(ones), block], "csr") if isinstance(X, SparseFeatures) else np.hstack([ones, block])
        terms = raw @ optimum.likelihood.terms.to_raw
        logs = optimum.likelihood.logs(optimum.phi, terms, None if offset is None else offset[rows])
        if optimum.null is not None:
            logs[:, np.any(np.abs(raw @ optimum.null) > 1e-8 * (abs(raw) @ np.abs(optimum.null)), axis=1)] = np.nan
        yield rows, terms, logs
