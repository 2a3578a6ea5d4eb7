"""Finite differences that find their own step, and know their own error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RATIO = 2.7  # between steps; with a power of two, rounding errors would repeat and pass for agreement
_MARGIN = 10  # on the differences' estimate of their own error
_LONGEST = 0.1  # step, as a share of the distance over which the function may change altogether
_SHORTEST = 0.85  # step, as a power of the precision: in float64, it still moves an entry by 200 roundings


class Estimate(NamedTuple):
    """An Estimate holds a derivative and a bound on its error.

    At a kink, the bound reaches one jump past the slope on either side.
    """

    slope: float
    error: float
    kink: bool = False


def differentiate(
    change: Callable[[float], float], *, expected: float, scale: float, accuracy: float, noise: float, eps: float
) -> Estimate:
    """Estimate the derivative at t = 0 of `change`, which is f(t) − f(0), where t = 1 is a long step.

    The values of f carry the rounding error `noise`, from arithmetic of precision `eps`. The shortest step that gives
    the slope to `accuracy` · `scale` comes first, as it crosses the fewest kinks. If the central difference
    (f(h) − f(−h)) / 2h there is the `expected` slope, that is no accident, and the search is spared.
    """
    target, shortest = accuracy * scale, eps**_SHORTEST
    step = max(4 * noise / target, shortest) if 4 * noise < _LONGEST * target else _LONGEST
    for attempt in (step, step / 20):
        slope, error = (change(attempt) - change(-attempt)) / (2 * attempt), target + noise / attempt
        if abs(slope - expected) <= error:
            return Estimate(slope, error)
        if step == _LONGEST and noise / attempt > 1e-5 * scale:
            break  # a shorter step would agree with anything
    return _extrapolate(change, noise, eps, shortest)


def one_sided(change: Callable[[float], float], probe: float) -> Callable[[float], float]:
    """Mirror `change` if the step `probe` leaves its domain, so that central differences become one-sided ones."""
    sides = [side for side in (1, -1) if math.isfinite(change(side * probe))]
    if len(sides) != 1:
        return change
    return lambda step: math.copysign(1, step) * sides[0] * change(sides[0] * abs(step))


def differentiate_coarsely(change: Callable[[float], float], *, noise: float) -> Estimate:
    """Estimate the derivative of `change` at 0 in half precision, where only the two longest steps show anything."""
    steps = np.array([_LONGEST, _LONGEST / _RATIO])
    above, below = (np.array([change(sign * step) for step in steps]) for sign in (1, -1))
    central, gaps = (above - below) / (2 * steps), (above + below) / steps
    jump = gaps[1] + (gaps[1] - gaps[0]) / (_RATIO - 1)
    return Estimate(float(central[1]), float(abs(central[1] - central[0]) + abs(jump) / 2 + noise / steps[1]))


def _extrapolate(change: Callable[[float], float], noise: float, eps: float, shortest: float) -> Estimate:
    """Combine shrinking steps by Richardson's rule, and take the estimate that agrees best with its neighbours."""
    best = Estimate(math.nan, math.inf)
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
        blur = (noise + eps * (abs(above[2]) + abs(below[2]))) / steps[2]
        doubt, jump = _MARGIN * (np.abs(np.diff(refined)).max() + abs(gaps[1] - gaps[0]) + blur), abs(gaps[1])
        if (error := doubt + 1.5 * jump) < best.error:
            # Along a smooth function, the error falls with the step until it meets the rounding.
            best = Estimate(float(refined[1]), float(error), bool(jump > doubt or error > 1e3 * _MARGIN * blur > 0))
    return best._replace(kink=best.kink and not is_flat)
