"""Finite differences that find their own step, and know their own error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RATIO = 2.7  # between steps; with a power of two, rounding errors would repeat and pass for agreement
_MARGIN = 10  # on the differences' estimate of their own error
_LONGEST = 0.1  # step, as a share of the distance over which the function may change altogether


class Estimate(NamedTuple):
    """A derivative, with a bound on its error. At a kink, the bound covers the slopes on both sides."""

    slope: float
    error: float
    kink: bool = False


def differentiate(
    change: Callable[[float], float], *, expected: float, scale: float, accuracy: float, noise: float, eps: float
) -> Estimate:
    """The derivative at t = 0 of `change`, which is f(t) − f(0), where t = 1 is a long way.

    The values of f carry the rounding error `noise`, from arithmetic of precision `eps`. The shortest step that gives
    the slope to `accuracy` · `scale` comes first, as it crosses the fewest kinks. If the central difference
    (f(h) − f(−h)) / 2h there is the `expected` slope, that is no accident, and the search is spared.
    """
    target, shortest = accuracy * scale, eps**0.85
    step = max(4 * noise / target, shortest) if 4 * noise < _LONGEST * target else _LONGEST
    for attempt in (step, step / 20):
        slope, error = (change(attempt) - change(-attempt)) / (2 * attempt), target + noise / attempt
        if abs(slope - expected) <= error:
            return Estimate(slope, error)
        if step == _LONGEST and noise / attempt > 1e-5 * scale:
            break  # a shorter step would agree with anything
    return _extrapolate(change, noise, eps, shortest)


def differentiate_coarsely(change: Callable[[float], float], *, noise: float) -> Estimate:
    """The same derivative in half precision, where only the two longest steps show anything."""
    steps = np.array([_LONGEST, _LONGEST / _RATIO])
    above, below = (np.array([change(sign * step) for step in steps]) for sign in (1, -1))
    central, gaps = (above - below) / (2 * steps), (above + below) / steps
    jump = gaps[1] + (gaps[1] - gaps[0]) / (_RATIO - 1)
    return Estimate(float(central[1]), float(abs(central[1] - central[0]) + abs(jump) / 2 + noise / steps[1]))


def _extrapolate(change: Callable[[float], float], noise: float, eps: float, shortest: float) -> Estimate:
    """Combine shrinking steps by Richardson's rule, and take the estimate that agrees best with its neighbours."""
    best, best_rounding = Estimate(math.nan, math.inf), 0.0
    rows: list[tuple[float, float, float]] = []
    step, is_flat = _LONGEST, False
    while step > shortest and _MARGIN * noise / step < best.error:
        rows.append((step, change(step), change(-step)))
        step /= _RATIO
        if rows[-1][1:] == (0, 0):  # as for log(1 + e⁻³⁰), small changes may be lost in a term of size 1
            noise, is_flat = max(noise, 4 * eps), True
        if len(rows) < 4:
            continue
        steps, above, below = np.array(rows[-4:]).T
        central = (above - below) / (2 * steps)
        refined = central[1:] + np.diff(central) / (_RATIO**2 - 1)
        # The right slope less the left one is J + a·h + b·h³ + ..., where J is 0 unless there is a kink.
        gaps = (above + below) / steps
        for power in (1, 3):
            gaps = gaps[1:] + np.diff(gaps) / (_RATIO**power - 1)
        rounding = (noise + eps * (abs(above[2]) + abs(below[2]))) / steps[2]
        error = _MARGIN * (np.abs(np.diff(refined)).max() + np.abs(gaps).max() + rounding)
        if error < best.error:
            best, best_rounding = Estimate(float(refined[1]), float(error)), rounding
    # Along a smooth function, the error falls with the step until it meets the rounding.
    return best._replace(kink=not is_flat and bool(best.error > 1e3 * _MARGIN * best_rounding > 0))
