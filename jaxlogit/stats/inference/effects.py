"""Probabilities and their averages, each with its gradient in phi, for the delta method."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxlogit.fitting.features import Features, SparseFeatures
from jaxlogit.fitting.probabilities import score_curvature
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.estimates import Change
from jaxlogit.stats.inference.optimum import Optimum


def average_slopes(optimum: Optimum) -> tuple[np.ndarray, np.ndarray]:
    """The mean derivative of each class's probability by each column, (p, K); and the gradients, (p, K, phi.size)."""
    likelihood, p, (m, d) = optimum.likelihood, np.exp(optimum.logs), optimum.phi.shape
    others, share = likelihood.others, likelihood.data.weights() / likelihood.data.labels.totals.sum()
    to_raw = likelihood.terms.to_raw[1:] @ np.eye(d)
    coef, spread = to_raw @ optimum.phi.T, score_curvature(optimum.logs)[:, others]
    mean, bends = likelihood.data.peers.sum(spread @ share), np.empty((len(p), m, m, d))
    for at, other in enumerate(others):  # how that spread changes with each score
        change = spread * ((np.arange(len(p)) == other)[:, None] - p[other])[:, None] - p[:, None] * spread[others, at]
        bends[:, :, at] = ((change * share).reshape(-1, len(share)) @ likelihood.terms.matrix).reshape(len(p), m, d)
    gradients = np.einsum("km,jd->jkmd", mean, to_raw) + np.einsum("jl,klmd->jkmd", coef, bends)
    if optimum.null is not None:  # such a column cannot change while the others stay
        coef[optimum.null[1:].any(axis=1)] = np.nan
    return coef @ mean.T, gradients.reshape(len(coef), len(p), m * d)


def average_changes(optimum: Optimum, changes: Iterable[Change]) -> tuple[tuple[Any, ...], np.ndarray, np.ndarray]:
    """Their names, and the same two arrays for them."""
    data, found = optimum.likelihood.data, {}
    for name, low, high, width in changes:
        factor = data.weights() / data.labels.totals.sum() / width
        below, above = (_summed_probabilities(optimum, X, data.offset, factor) for X in (low, high))
        found[name] = above - below
    stacked = np.reshape(list(found.values()), (-1, len(optimum.logs), 1 + optimum.phi.size))
    return tuple(found), stacked[..., 0], stacked[..., 1:]


def _summed_probabilities(optimum: Optimum, X: Features, offset: Any, factor: np.ndarray) -> np.ndarray:
    """Σ factor · p over those rows for each class, and then its gradient: (K, 1 + phi.size)."""
    likelihood = optimum.likelihood
    total = np.zeros((len(optimum.logs), 1 + optimum.phi.size))
    for rows, terms, logs in _blocks(optimum, X, offset, 2**22):
        by_score = score_curvature(logs)[:, likelihood.others] * factor[rows]
        total[:, 0] += np.exp(logs) @ factor[rows]
        total[:, 1:] += (by_score.reshape(-1, logs.shape[1]) @ terms).reshape(len(logs), -1)
    return total


def log_odds(optimum: Optimum, covariance: Covariance, X: Features, offset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of each class against the rest, and their standard errors: (n, K) each, or (n, 1) for the event."""
    from scipy.special import logsumexp

    others, n_classes = optimum.likelihood.others, len(optimum.logs)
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
    """Rows of the caller's X, as terms, and their log-probabilities: NaN where the data do not determine them."""
    from scipy.sparse import csr_array, hstack

    for rows, block in X.blocks(max(entries // (1 + X.shape[1]), 1)):
        ones = np.ones((block.shape[0], 1))
        raw = hstack([csr_array(ones), block], "csr") if isinstance(X, SparseFeatures) else np.hstack([ones, block])
        terms = raw @ optimum.likelihood.terms.to_raw
        logs = optimum.likelihood.logs(optimum.phi, terms, None if offset is None else offset[rows])
        if optimum.null is not None:
            logs[:, np.any(np.abs(raw @ optimum.null) > 1e-8 * (abs(raw) @ np.abs(optimum.null)), axis=1)] = np.nan
        yield rows, terms, logs
