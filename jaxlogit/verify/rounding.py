"""How far rounding can move each entry of a gradient, measured on the function itself."""

import math

import numpy as np

from jaxlogit.verify.evaluation import Evaluation, Leaves, Program
from jaxlogit.verify.objective import random_weights
from jaxlogit.verify.widening import epsilon

_SAMPLES = 6  # of the rounding error


def is_half(dtype: np.dtype) -> bool:
    return epsilon(dtype) > epsilon(np.float32)


def relative_tolerance(dtype: np.dtype) -> float:
    """How far a gradient may be off, at its natural scale: even in float64, its constants are rounded to `dtype`."""
    return min((2 if is_half(dtype) else 50) * epsilon(dtype), 0.05)


class Scales:
    """The value and the float64 gradient at a point, with the sizes that steps and tolerances are measured in.

    `units` holds how far each entry may move before the function changes altogether. `terms` holds the size of the
    terms that add up to each entry of the gradient, which is its rounding error divided by the precision. `noise` is
    the rounding error of the value.
    """

    def __init__(self, evaluation: Evaluation, point: Leaves) -> None:
        self.evaluation, self.point = evaluation, point
        self.value = float(evaluation.value.run(point)[0][0])
        self.gradient = evaluation.gradient.run(point)
        self.sizes = [_finite(np.abs(leaf)) for leaf in self.gradient]
        lengths = [_finite(np.abs(leaf)) for leaf in point]
        self._height = float(_finite(abs(self.value)))
        extent = self._height + sum(map(np.dot, self.sizes, lengths)) or math.inf
        # Only float64 leaves enough lengths of step to search. Otherwise the leaf's own size has to serve.
        usual = [1 if evaluation.value.runs_in == np.float64 or not x.any() else max(x.mean(), 0.01) for x in lengths]
        self.units = [
            np.maximum(x, np.minimum(u, extent / g)) for x, u, g in zip(lengths, usual, self.sizes, strict=True)
        ]
        self._largest = max((g * unit).max(initial=0) for g, unit in zip(self.sizes, self.units, strict=True))

        eps = epsilon(evaluation.value.runs_in)
        hidden = min(
            1, (self._height + self._largest) / eps**0.4
        )  # a small value is often a difference of terms near 1
        self.noise = 3 * float(self._noise(evaluation.value)[0][0]) + eps / 2 * max(self._height, hidden)

        eps = epsilon(evaluation.gradient.runs_in)
        self.terms = [noise / eps for noise in self._noise(evaluation.gradient)]
        unseen = self.noise if evaluation.value.runs_in == np.float64 else 0  # in the value, over a whole unit
        self.is_zero = [
            bool(np.all(np.abs(g) <= min(50 * eps, 0.05) * terms + unseen / unit))
            for g, terms, unit in zip(self.gradient, self.terms, self.units, strict=True)
        ]

    def scale(self, dtype: np.dtype) -> list[np.ndarray]:
        """Each entry's natural scale: its size, and that of its terms as far as they cost at most half the digits."""
        if all(self.is_zero):
            return list(map(np.add, self.sizes, self.terms))
        limit = _half_the_digits(dtype) * (self._height + self._largest) / relative_tolerance(dtype)
        return [g + np.minimum(t, limit / u) for g, t, u in zip(self.sizes, self.terms, self.units, strict=True)]

    def overall_tolerance(self, dtype: np.dtype) -> list[np.ndarray]:
        """Half the digits of the whole gradient's largest entry, in the units of each entry."""
        return [_half_the_digits(dtype) * self._largest / unit for unit in self.units]

    def sensitivity(self, distance: float) -> tuple[list[np.ndarray], list[float]]:
        """How far a relative move of the point moves the gradient: by entry, and by leaf along its signs.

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

    def _noise(self, program: Program) -> list[np.ndarray]:
        """The standard deviation of a program's rounding errors, from second differences too short to show curvature.

        The line of points starts beside the point itself, which may lie on a kink.
        """
        rng, length = np.random.default_rng(0), epsilon(program.runs_in) ** 0.75
        steps = [length * random_weights(rng, unit.shape) * unit for unit in self.units]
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
