"""The loss of each row as a function of its scores.

A loss takes scores, (n,) or (n, K), and targets that are probabilities in that shape. It returns (n,) numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.model import log_sigmoids, log_softmax

__all__ = ["Loss", "cloglog", "conditional", "cross_entropy", "ordinal", "probit"]

GAP = 1 - 2**-20  # the target that marks the difference between two thresholds
_LEAST_GAP = 1e-9
_IMPOSSIBLE = -1e30  # a log-probability, which unlike −∞ leaves derivatives finite


def cross_entropy(scores: Array, targets: Array) -> Array:
    """Return −y log f(s) − (1 − y) log(1 − f(s)) for each row, or with K classes −Σₖ yₖ log softmax(s)ₖ.

    >>> round(float(jl.losses.cross_entropy(jnp.zeros(1), jnp.ones(1))[0]), 4)  # log 2
    0.6931
    """
    if scores.ndim < 2:
        log_f, log_one_minus_f = log_sigmoids(scores)
        return -(targets * log_f + (1 - targets) * log_one_minus_f)
    return -jnp.sum(targets.T * log_softmax(scores.T), axis=0).T


@dataclass(frozen=True)
class Loss:
    """A Loss has a link of its own: `probabilities(scores)` gives the event's probability, (n,), or each class's.

    If `value(scores, targets)` is minus the logarithm of those, it is a likelihood, whose table has classical errors.

    >>> round(float(jl.losses.probit.probabilities(jnp.array([1.96]))[0]), 3)
    0.975
    """

    value: Callable[[Array, Array], Array]
    probabilities: Callable[[Array], Array]

    def __call__(self, scores: Array, targets: Array) -> Array:
        return self.value(scores, targets)


@dataclass(frozen=True)
class _Link:
    """A _Link defines a likelihood for two classes, by log F(s) and log(1 − F(s))."""

    logs: Callable[[Array], tuple[Array, Array]]

    def value(self, scores: Array, targets: Array) -> Array:
        if jnp.ndim(scores) > 1:
            raise ValueError("The probit and cloglog losses are for two classes.")
        log_event, log_other = self.logs(jnp.asarray(scores))
        return -(targets * log_event + (1 - targets) * log_other)

    def probabilities(self, scores: Array) -> Array:
        return jnp.exp(self.logs(jnp.asarray(scores))[0])


def _normal_logs(s: Array) -> tuple[Array, Array]:
    """Return log Φ(s) and log Φ(−s), whose derivatives are accurate in both tails too."""
    size, far = jnp.where(s >= 0, s, -s), 20.0 if s.dtype == np.float64 else 6.0
    tail = jax.lax.erfc(size * math.sqrt(0.5)) / 2
    beyond = jnp.where(size > far, size, far)
    # Mills's ratio has the asymptotic series (1 − 1 / s² + 3 / s⁴ − ...) / s.
    series, inverse_square = jnp.ones_like(s), beyond**-2
    for odd in range(13, 0, -2):
        series = 1 - odd * inverse_square * series
    log_density = -(beyond**2 + math.log(2 * math.pi)) / 2
    small = jnp.where(size > far, log_density, 0) + jnp.log(jnp.where(size > far, series / beyond, tail))
    large = jnp.log1p(-tail)
    return jnp.where(s >= 0, large, small), jnp.where(s >= 0, small, large)


def _extreme_value_logs(s: Array) -> tuple[Array, Array]:
    """Return log(1 − exp(−eˢ)) and −eˢ."""
    rate, is_rare = jnp.exp(jnp.minimum(s, 0.8 * math.log(jnp.finfo(s.dtype).max))), s < -3
    low = jnp.where(is_rare, rate, 0)
    series = s - low / 2 + low**2 / 24 - low**4 / 2880 + low**6 / 181440
    return jnp.where(is_rare, series, jnp.log1p(-jnp.exp(-jnp.where(is_rare, 1, jnp.minimum(rate, 1e3))))), -rate


probit, cloglog = (Loss(link.value, link.probabilities) for link in map(_Link, (_normal_logs, _extreme_value_logs)))
LINKS = {"probit": probit, "cloglog": cloglog}


def ordinal(scores: Array, thresholds: Array, y: Array) -> Array:
    """Return −log(f(tₖ − s) − f(tₖ₋₁ − s)) for each row, whose level y = k is from 0 to K − 1.

    That difference is the product f(tₖ − s) · f(s − tₖ₋₁) · (1 − exp(tₖ₋₁ − tₖ)). So the loss is that of two rows of
    a logistic regression, and of the gap between two thresholds, which is how the solver sees it.

    >>> jnp.exp(-jl.losses.ordinal(jnp.zeros(3), jnp.log(jnp.array([1 / 3, 3])), jnp.arange(3))).round(3).tolist()
    [0.25, 0.5, 0.25]
    """
    (scores, thresholds, y), top = map(jnp.asarray, (scores, thresholds, y)), len(thresholds)
    above, below = thresholds[jnp.minimum(y, top - 1)], thresholds[jnp.maximum(y - 1, 0)]
    parts = (scores - above, 0, y < top), (scores - below, 1, y > 0), (above - below, GAP, (y > 0) & (y < top))
    total = sum(jnp.where(counts, ordinal_parts(s, jnp.full_like(s, target)), 0) for s, target, counts in parts)
    return jnp.where((y >= 0) & (y <= top) & jnp.all(jnp.diff(thresholds) > 0), total, jnp.nan)


def ordinal_parts(scores: Array, targets: Array) -> Array:
    """Return the cross-entropy, or −log(1 − e⁻ˢ) where the target is `GAP`.

    Under a tiny gap the second goes on as a parabola, so that a trial step which swaps two thresholds stays finite.
    """
    is_gap = targets == GAP
    gap = jnp.where(is_gap & (scores > _LEAST_GAP), scores, _LEAST_GAP)
    short = jnp.where(is_gap & (scores <= _LEAST_GAP), 1 - scores / _LEAST_GAP, 0)
    barrier = jnp.log1p(1 / jnp.expm1(jnp.minimum(gap, 1.0)))
    barrier = jnp.where(gap < 1, barrier, -jnp.log1p(-jnp.exp(-jnp.where(gap < 1, 1, gap))))
    return jnp.where(is_gap, barrier + short + short**2 / 2, cross_entropy(scores, targets))


def conditional(scores: Array, y: Any, strata: Any) -> Array:
    """Return minus the exact conditional log-likelihood of each stratum, in its first row, and 0 in its other rows.

    It is log Σ exp(the scores of k of its rows) − (the scores of its k events), where the sum is over all choices of
    k rows. y, of 0 and 1, and the labels in `strata` cannot be traced.

    >>> round(float(jl.losses.conditional(jnp.zeros(4), [1, 1, 0, 0], ["a"] * 4).sum()), 4)  # log 6
    1.7918
    """
    return conditional_parts(strata_tables(np.asarray(y), np.unique(strata, return_inverse=True)[1]), scores, y)


def strata_tables(y: np.ndarray, strata: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """Lay out the rows of the strata, which are numbered from 0, as tables with a column for each stratum.

    Strata of like size share a table. With the signs of its scores turned, a stratum's other rows can stand for its
    events, so none needs more than half of its rows chosen.
    """
    sizes, events = np.bincount(strata), np.bincount(strata, y).astype(int)
    chosen, order = np.minimum(events, sizes - events), np.argsort(strata, kind="stable")
    starts = np.cumsum(sizes) - sizes
    tables: list[tuple[np.ndarray, ...]] = []
    kinds = np.frexp(np.maximum(sizes, 8) - 1)[1] // 2 * 2 + (chosen > 1)
    for kind in np.unique(kinds[chosen > 0]):
        own = np.flatnonzero((kinds == kind) & (chosen > 0))
        place = np.arange(sizes[own].max())[:, None]
        rows = order[starts[own] + np.minimum(place, sizes[own] - 1)].astype(np.int32)
        signs = np.where(place < sizes[own], np.where(chosen[own] < events[own], -1, 1), 0).astype(np.int8)
        tables.append((rows, signs, np.arange(1, chosen[own].max() + 1)[:, None] == chosen[own]))
    return tables


def conditional_parts(tables: list[tuple[Any, ...]], scores: Array, targets: Array) -> Array:
    """Evaluate `conditional` on the strata that `strata_tables` has laid out."""
    scores, targets = jnp.asarray(scores), jnp.asarray(targets)
    losses = jnp.zeros_like(scores)
    for rows, signs, is_wanted in tables:
        s, is_event = signs.astype(scores.dtype) * scores[rows], jnp.where(targets[rows] > 0, signs > 0, signs < 0)
        s = jnp.where(signs == 0, _IMPOSSIBLE, s)
        if len(is_wanted) == 1:
            own = -jnp.sum(jnp.where(is_event, log_softmax(s), 0), axis=0)
        else:
            sums = _log_subset_sums(s, len(is_wanted))
            own = jnp.sum(jnp.where(is_wanted, sums, 0), axis=0) - jnp.sum(jnp.where(is_event, s, 0), axis=0)
        losses = losses.at[rows[0]].set(own, unique_indices=True)
    return losses


def _log_subset_sums(s: Array, most: int) -> Array:
    """Return log Σ exp(the sum of k of a column's entries), for k from 1 to `most`, by adding one entry at a time."""

    def add(sums: Array, entry: Array) -> tuple[Array, None]:
        with_it = jnp.pad(sums[:-1], ((1, 0), (0, 0))) + entry[None]
        lead = with_it - sums
        # `logaddexp` has derivatives that do not add up to 1 where both are impossible.
        return jnp.where(lead >= 0, with_it, sums) + jnp.log1p(jnp.exp(jnp.where(lead >= 0, -lead, lead))), None

    return jax.lax.scan(add, jnp.full((most, s.shape[1]), _IMPOSSIBLE, s.dtype), s)[0]
