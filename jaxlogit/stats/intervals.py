"""Intervals from bootstrap estimates. A NaN is left out, and an infinite estimate counts as the extreme that it is."""

from typing import Any

import numpy as np

from jaxlogit.inputs.arrays import read_floats


def read_level(level: Any) -> float:
    value = float(read_floats(level, "level", ()))
    if not 0 < value < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {value:g}.")
    return value


def percentile(draws: np.ndarray, level: float) -> np.ndarray:
    return _quantiles(draws, np.multiply.outer([(1 - level) / 2, (1 + level) / 2], np.ones(draws.shape[1:])))


def bca(draws: np.ndarray, level: float, estimate: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
    """Return the ends of Efron's (1987) bias-corrected and accelerated interval."""
    from scipy.special import ndtr, ndtri

    count = np.maximum(np.sum(~np.isnan(draws), axis=0), 1)
    tied = np.isclose(draws, estimate, rtol=1e-7, atol=0)  # as at 0 under L1, or where few rows decide a term
    below = np.sum((draws < estimate) & ~tied, axis=0) + np.sum(tied, axis=0) / 2
    bias = ndtri(np.clip(below, 0.5, count - 0.5) / count)
    ends = np.add.outer(ndtri([(1 - level) / 2, (1 + level) / 2]), bias)
    return _quantiles(draws, ndtr(bias + ends / np.maximum(1 - acceleration * ends, 1e-12)))


def _quantiles(draws: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return each term's quantiles at its own `shares`, which `numpy.quantile` does not offer."""
    ordered, places = (
        np.sort(draws, axis=0),
        np.nan_to_num(shares) * np.maximum(np.sum(~np.isnan(draws), axis=0) - 1, 0),
    )
    low, high = (np.take_along_axis(ordered, side(places).astype(np.intp), axis=0) for side in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        between = low + places % 1 * (high - low)
    return np.where(np.isinf(low) & ((shares < 0.5) | np.isfinite(high)), low, np.where(np.isinf(high), high, between))
