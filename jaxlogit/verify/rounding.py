"""How far rounding can move each entry of a gradient, measured on the function itself."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.verify.evaluation import Evaluation, Leaves, Program, writable_copy
from jaxlogit.verify.objective import random_weights
from jaxlogit.verify.widening import epsilon, is_half

_SAMPLES = 6  # of the rounding error
# These two are powers of the precision.
_NOISE_STEP = 0.75  # long enough to change the last quarter of the digits, while its square is far below one rounding
_CANCELLED = 0.4  # the share of its digits that a small value is presumed to have lost to cancellation


def relative_tolerance(dtype: np.dtype) -> float:
    """Return how far a gradient may be off, relative to its natural scale.

    Even in float64, its constants are rounded to `dtype`.
    """
    return min((2 if is_half(dtype) else 50) * epsilon(dtype), 0.05)


class Scales:
    """A Scales holds the value and the float64 gradient at a point, and the sizes that set steps and tolerances.

    `units` holds how far each entry may move before the function changes altogether. `noise` is the rounding error of
    the value. `terms` holds the size of the terms that add up to each entry of the gradient, which is its rounding
    error divided by the precision. `is_zero` says of each leaf whether its gradient is rounding alone. The point is
    `on_edge` if a step of `probe` units can leave the function's domain.
    """

    def __init__(self, evaluation: Evaluation, point: Leaves) -> None:
        self.evaluation, self.point = evaluation, point
        self.value = self.value_at(point)
        self.gradient = evaluation.gradient.run(point)
        self.sizes = [_finite(np.abs(leaf)) for leaf in self.gradient]
        self._height = float(_finite(abs(self.value)))
        self.units = self._units()
        # This is the most that one entry changes the value over its unit.
        self._largest = max((g * unit).max(initial=0) for g, unit in zip(self.sizes, self.units, strict=True))

        eps = epsilon(evaluation.value.runs_in)
        self.probe = (_SAMPLES + 2) * eps**_NOISE_STEP
        self.on_edge, self._inward = self._find_the_inside()
        # Rounding that swallows short steps whole cannot be measured, and a small value is often a difference of
        # terms near 1. Half a rounding of the value, or of those terms, is therefore added to three deviations.
        hidden = min(1, (self._height + self._largest) / eps**_CANCELLED)
        self.noise = 3 * float(self._noise(evaluation.value)[0][0]) + eps / 2 * max(self._height, hidden)

        dtype = evaluation.gradient.runs_in
        self.terms = [noise / epsilon(dtype) for noise in self._noise(evaluation.gradient)]
        unseen = self.noise if evaluation.value.runs_in == np.float64 else 0  # in the value, over a whole unit
        self.is_zero = [
            bool(np.all(np.abs(g) <= relative_tolerance(dtype) * terms + unseen / unit))
            for g, terms, unit in zip(self.gradient, self.terms, self.units, strict=True)
        ]

    @property
    def value_scale(self) -> float:
        """The value's scale is the size of the terms that add up to it."""
        return self.noise / epsilon(self.evaluation.value.runs_in)

    @property
    def signs_differ(self) -> bool:
        """The signs differ if a decomposition picks others in float64 than as written, giving another function."""
        evaluation = self.evaluation
        allowed = relative_tolerance(evaluation.dtype) * self.value_scale
        return evaluation.value.record.picks_signs and abs(evaluation.value_as_written - self.value) > allowed

    def value_at(self, point: Leaves) -> float:
        return float(self.evaluation.value.run(point)[0][0])

    def nearby_point(self) -> Leaves:
        """Return a point close by that is off any kink or edge that this one lies on."""
        return writable_copy(list(map(np.add, self.point, self._steps(1e-3, self._inward))))

    def scale(self, dtype: np.dtype) -> list[np.ndarray]:
        """Return each entry's natural scale: its size, plus its terms' as far as they cost at most half the digits."""
        if all(self.is_zero):
            return list(map(np.add, self.sizes, self.terms))
        limit = _half_the_digits(dtype) * (self._height + self._largest) / relative_tolerance(dtype)
        return [g + np.minimum(t, limit / u) for g, t, u in zip(self.sizes, self.terms, self.units, strict=True)]

    def overall_tolerance(self, dtype: np.dtype) -> list[np.ndarray]:
        """Return a tolerance of half the digits of the whole gradient's largest entry, in the units of each entry."""
        return [_half_the_digits(dtype) * self._largest / unit for unit in self.units]

    def sensitivity(self, distance: float) -> tuple[list[np.ndarray], list[float]]:
        """Measure how far a relative move of the point moves the gradient: by entry, and by leaf along its signs.

        Rounding can put a ReLU or a maximum on the other side of its kink, which changes a term altogether.
        """
        rng = np.random.default_rng(0)
        by_entry, by_leaf = [np.zeros_like(leaf) for leaf in self.point], [0.0] * len(self.point)
        for _ in range(4):
            shifts = [distance * random_weights(rng, leaf.shape) * leaf for leaf in self.point]
            for move in (np.add, np.subtract):
                moved = self.evaluation.gradient.run(list(map(move, self.point, shifts)))
                for leaf, (here, there) in enumerate(zip(self.gradient, moved, strict=True)):
                    change = _finite(there - here)
                    by_entry[leaf] = np.maximum(by_entry[leaf], np.abs(change))
                    by_leaf[leaf] = max(by_leaf[leaf], abs(change @ np.sign(_finite(here))))
        return by_entry, by_leaf

    def _units(self) -> list[np.ndarray]:
        """Return each entry's unit of length for steps.

        That is its size, or more if the function changes little over that: up to 1 or the leaf's mean.
        """
        lengths = [_finite(np.abs(leaf)) for leaf in self.point]
        extent = self._height + sum(map(np.dot, self.sizes, lengths)) or math.inf
        # Only float64 leaves enough lengths of step to search. Otherwise the leaf's own size has to serve.
        is_wide = self.evaluation.value.runs_in == np.float64
        usual = [1 if is_wide or not x.any() else max(x.mean(), 0.01) for x in lengths]
        return [np.maximum(x, np.minimum(u, extent / g)) for x, u, g in zip(lengths, usual, self.sizes, strict=True)]

    @cached_property
    def _uneven_units(self) -> list[np.ndarray]:
        """Each unit is multiplied by a random share, so that a step along them breaks ties."""
        rng = np.random.default_rng(0)
        return [rng.uniform(0.1, 1, unit.shape) * unit for unit in self.units]

    def _steps(self, length: float, signs: Sequence[Any]) -> list[np.ndarray]:
        return [length * sign * unit for sign, unit in zip(signs, self._uneven_units, strict=True)]

    def _find_the_inside(self) -> tuple[bool, Sequence[Any]]:
        """Tell whether the point is on an edge of the domain, and give each leaf's signs for a step that stays in."""

        def is_inside(signs: Sequence[Any]) -> bool:
            return math.isfinite(self.value_at(list(map(np.add, self.point, self._steps(self.probe, signs)))))

        up, down = [1] * len(self.point), [-1] * len(self.point)
        if not math.isfinite(self.value) or (is_inside(up) and is_inside(down)):
            return False, up
        candidates: list[Sequence[Any]] = [up, down, [np.where(x > 0, -1, 1) for x in self.point]]  # as into [0, 1]
        return True, next(filter(is_inside, candidates), up)

    def _noise(self, program: Program) -> list[np.ndarray]:
        """Estimate the standard deviation of a program's rounding errors.

        It comes from second differences too short to show curvature.
        The line of points starts beside the point itself, which may lie on a kink.
        """
        steps = self._steps(epsilon(program.runs_in) ** _NOISE_STEP, self._inward)
        results: list[list[np.ndarray]] = []
        for count in range(1, _SAMPLES + 3):
            results = [
                *results[-2:],
                program.run([x + count * step for x, step in zip(self.point, steps, strict=True)]),
            ]
            if count == 1:
                norms = [np.zeros_like(leaf) for leaf in results[0]]
            elif count > 2:
                norms = [np.hypot(n, _finite((a - b) - (b - c))) for n, a, b, c in zip(norms, *results, strict=True)]
        return [norm / math.sqrt(6 * _SAMPLES) for norm in norms]  # 1² + 2² + 1² errors in each difference


def _half_the_digits(dtype: np.dtype) -> float:
    return 3 * math.sqrt(epsilon(dtype))


def _finite(values: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)
