"""Finite differences that find their own step, and know their own error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LEVELS = 10
_RATIO = 2.7  # between steps; with a power of two, rounding errors would repeat and pass for agreement


class Estimate(NamedTuple):
    slope: float
    error: float
    curvature: float


def differentiate(along: Callable[[float], float], point: float, value: float, eps: float) -> Estimate:
    """The derivative of `along` at `point`, where it equals `value`, from central differences over shrinking steps.

    Neighbouring steps are combined by Richardson's rule, and the estimate that agrees best with its neighbours wins.
    """
    steps = _first_step(along, point, value, eps) / _RATIO ** np.arange(_LEVELS)
    above, below = (np.array([along(point + sign * step) for step in steps]) for sign in (1, -1))
    with np.errstate(all="ignore"):
        central = (above - below) / (2 * steps)
        refined = central[1:] + np.diff(central) / (_RATIO**2 - 1)
        rounding = eps * (np.abs(above) + np.abs(below) + abs(point) * np.abs(central)) / steps
        changes = np.abs(np.diff(refined))
        errors = np.nan_to_num(np.maximum(changes[:-1], changes[1:]) + rounding[2:-1], nan=np.inf)
        best = int(errors.argmin())
        curvature = abs(above[best] + below[best] - 2 * value) / steps[best] ** 2
    return Estimate(float(refined[best + 1]), float(errors[best]), float(curvature))


def _first_step(along: Callable[[float], float], point: float, value: float, eps: float) -> float:
    """A step that changes the cost by far more than its rounding but by little of its size, in whatever units."""
    step = 0.01 * max(abs(point), 1)
    size = abs(value) or 1
    least, most = eps**0.4 * size, 0.02 * size
    shortest = 1e3 * eps * abs(point)
    shorter_change = 0.0
    for _ in range(16):
        change = abs(along(point + step) - value) + abs(along(point - step) - value)
        if not math.isfinite(change) or change > most:
            step = max(step / 10, shortest)
            least = shorter_change = 0  # never grow again, or the search could swing across the window for ever
        elif change < 3 * shorter_change and shorter_change > 100 * eps * size:
            return step / 10  # the cost levels out, so a longer step shows no more of its slope
        elif change < least and step < 1e12 * max(abs(point), 1):
            step, shorter_change = 10 * step, change
        else:
            break
    return step
