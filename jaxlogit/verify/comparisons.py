"""Reverse mode against finite differences, forward mode, itself, and a reference."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxlogit.verify.differences import Estimate, differentiate, differentiate_coarsely
from jaxlogit.verify.directions import Direction, random_directions, sample_entries, steepest_directions
from jaxlogit.verify.evaluation import Leaves
from jaxlogit.verify.layout import Layout
from jaxlogit.verify.report import Entry
from jaxlogit.verify.rounding import Scales, is_half, relative_tolerance
from jaxlogit.verify.widening import coarsest, epsilon

FORWARD, DIFFERENCES, REFERENCE = "forward mode", "finite differences", "reference"
PLAIN_CALL, COTANGENT = "a plain call", "another cotangent"
_ENOUGH = 10  # failing entries, after which a sample is not worth finishing, once each leaf has had its turn
_NARROWED = 3  # directions, at most


class Comparison(NamedTuple):
    """A derivative by two methods, with its natural scale. `unexplained` is their difference over the other's error."""

    entry: Entry
    scale: float
    leaf: int
    is_entry: bool
    unexplained: float = 0.0
    kink: bool = False

    @property
    def failed(self) -> bool:
        return self.entry.excess > 1

    @property
    def error(self) -> float:
        difference = self.entry.difference
        return difference and float(np.divide(difference, max(self.scale, abs(self.entry.reverse))))


class Comparer:
    """The comparisons at one point. Each method returns all that it made, whether they passed or not."""

    def __init__(self, scales: Scales, layout: Layout) -> None:
        self.scales, self._layout, self._evaluation = scales, layout, scales.evaluation
        self._scale = scales.scale(self._evaluation.dtype)
        self._relative = relative_tolerance(self._evaluation.dtype)

    def with_differences(self, max_entries: int) -> list[Comparison]:
        entries = sample_entries(self.scales.gradient, max_entries)
        is_sample = len(entries) < sum(map(len, self.scales.point))
        comparisons = self._search(DIFFERENCES, self._differences, entries, is_sample)
        if self._evaluation.value.runs_in != np.float64:  # the change from a single entry may drown in the rounding
            for direction in steepest_directions(self.scales.units, self.scales.gradient):
                comparisons.append(self._compare(DIFFERENCES, self._differences, direction, "along the gradient"))
        # The jumps of several kinks can cancel in one direction, while the slopes that autodiff picks there do not.
        jump = max((c.entry.tolerance for c in comparisons if c.kink), default=0)
        return [c._replace(entry=c.entry._replace(tolerance=jump)) if c.kink else c for c in comparisons]

    def with_forward_mode(self) -> list[Comparison]:
        program, point = self._evaluation.forward, self.scales.point
        zeros = [np.zeros_like(leaf) for leaf in point]

        def forward(direction: Direction, expected: float, scale: float) -> Estimate:
            slope = float(program.run([*point, *direction.added_to(zeros, 1)])[0][0])
            # Its terms cancel in another order than in reverse mode, and only the value's own rounding bounds them.
            rounding = self.scales.noise / self._reach(direction) + relative_tolerance(program.runs_in) * scale
            return Estimate(slope, 100 * rounding if program.runs_in == np.float64 else rounding)

        return self._search(FORWARD, forward, sample_entries(self.scales.gradient, 0), True)

    def with_gradient_as_written(self) -> list[Comparison]:
        """The entry that suffers most from the caller's dtypes, if that is more than a stable formula would."""
        dtype, written = self._evaluation.dtype, self._evaluation.as_written
        tolerance = [
            self._relative * s + t for s, t in zip(self._scale, self.scales.overall_tolerance(dtype), strict=True)
        ]
        if all(self.scales.is_zero):  # there are no digits to lose, so any finite result will do
            tolerance = [np.full_like(t, np.inf) for t in tolerance]
        if self._worst_entry(DIFFERENCES, written, self.scales.gradient, tolerance).failed:
            by_entry, _ = self.scales.sensitivity(4 * epsilon(dtype))
            tolerance = [t + 2 * moved for t, moved in zip(tolerance, by_entry, strict=True)]
        worst = self._worst_entry(DIFFERENCES, written, self.scales.gradient, tolerance)
        return [worst] if worst.failed else []

    def with_itself(self) -> list[Comparison]:
        """Two faults of a custom rule that leave this gradient right: a wrong value, and a misused cotangent."""
        scales, program = self.scales, self._evaluation.pull_back
        value, *gradient = program.run([np.array([-0.5]), *scales.point])
        size = scales.noise / epsilon(self._evaluation.value.runs_in)
        entry = Entry(PLAIN_CALL, "the value", float(value[0]), scales.value, float(4 * self._relative * size))
        # Halving is exact, but for underflow.
        floor = scales.overall_tolerance(program.runs_in)
        tolerance = [self._relative * scale + least for scale, least in zip(self._scale, floor, strict=True)]
        linearity = self._worst_entry(COTANGENT, scales.gradient, [-2 * leaf for leaf in gradient], tolerance)
        return [Comparison(entry, size, 0, False), linearity]

    def with_reference(self, reference: Leaves, dtype: np.dtype) -> tuple[list[Comparison], list[np.ndarray]]:
        """The worst of all entries, and each leaf as a whole. The second result is the tolerance of every entry."""
        dtype, written = coarsest([dtype, self._evaluation.dtype]), self._evaluation.as_written
        # The reference has rounding errors of its own, from a formula and an order of summation that are unknown.
        relative = min(4 * relative_tolerance(dtype), 0.03)
        underflow = float(np.finfo(np.float64 if dtype == np.float64 else np.float32).tiny) / epsilon(dtype)
        by_entry, by_leaf = self.scales.sensitivity((1.5 if is_half(dtype) else 4) * epsilon(dtype))
        comparisons, tolerances = [], []
        for leaf, scale in enumerate(self.scales.scale(dtype)):
            wide = self.scales.gradient[leaf]
            rounding = np.nan_to_num(written[leaf] - wide, posinf=0, neginf=0)
            is_zero = self.scales.is_zero[leaf]  # then both gradients are rounding alone, and need not be alike
            moved = 2 * by_entry[leaf] + (10 if is_zero else 2) * np.abs(rounding) + underflow
            # In half precision, any entry may meet a kink. Sums over the leaf then tell what single entries cannot.
            tolerances.append(relative * scale + (moved.max(initial=0) if is_half(dtype) else moved))
            if is_half(dtype) and len(wide) > 1 and not is_zero:
                signs, size = np.sign(wide), float(self.scales.sizes[leaf].sum() + np.linalg.norm(scale))
                tolerance = relative * size + 2 * (by_leaf[leaf] + abs(rounding @ signs)) + underflow
                path = f"{self._layout.names[leaf]}, summed with the gradient's signs"
                entry = Entry(REFERENCE, path, float(written[leaf] @ signs), float(reference[leaf] @ signs), tolerance)
                comparisons.append(Comparison(entry._replace(tolerance=float(tolerance)), size, leaf, False))
        return [self._worst_entry(REFERENCE, written, reference, tolerances), *comparisons], tolerances

    def _worst_entry(self, method: str, reverse: Leaves, other: Leaves, tolerance: Leaves) -> Comparison:
        worst = []
        for leaf, (a, b, allowed) in enumerate(zip(reverse, other, tolerance, strict=True)):
            if len(a):
                i = int(np.argmax(np.where(a - b == 0, 0, np.abs(a - b) / allowed)))  # NaN counts as the largest
                entry = Entry(method, self._layout.path(leaf, i), float(a[i]), float(b[i]), float(allowed[i]))
                worst.append(Comparison(entry, float(self._scale[leaf][i]), leaf, True))
        return max(worst, key=lambda comparison: comparison.entry.excess)

    def _reach(self, direction: Direction) -> float:
        """The step along a direction at which the first entry has moved by its unit."""
        return float(np.min(direction.part(self.scales.units) / np.abs(direction.weights)))

    def _differences(self, direction: Direction, expected: float, scale: float) -> Estimate:
        program, reach = self._evaluation.value, self._reach(direction)
        eps, noise = epsilon(program.runs_in), self.scales.noise

        def change(step: float) -> float:
            return float(program.run(direction.added_to(self.scales.point, step * reach))[0][0]) - self.scales.value

        if is_half(program.runs_in):
            slope, error, kink = differentiate_coarsely(change, noise=noise)
        else:
            # Far finer than half precision calls for, so that one wrong entry stands out in a direction of a million.
            accuracy = max(min(self._relative, 1e-6), eps**0.6)
            slope, error, kink = differentiate(
                change, expected=expected * reach, scale=scale * reach, accuracy=accuracy, noise=noise, eps=eps
            )
        return Estimate(slope / reach, error / reach, kink)

    def _compare(
        self, method: str, measure: Callable[..., Estimate], direction: Direction, how: str = "in a random direction"
    ) -> Comparison:
        leaf, name = direction.leaf, self._layout.names[direction.leaf]
        reverse = float(direction.part(self.scales.gradient) @ direction.weights)
        scale = float(np.hypot.reduce(np.abs(direction.part(self._scale) * direction.weights)))
        slope, error, kink = measure(direction, reverse, scale)
        path = self._layout.path(leaf, direction.start) if direction.is_entry else f"{name}, {how}"
        entry = Entry(method, path, reverse, slope, self._relative * scale + (error if error < math.inf else 0))
        return Comparison(entry, scale, leaf, direction.is_entry, entry._replace(tolerance=error).excess, kink)

    def _search(
        self, method: str, measure: Callable[..., Estimate], entries: Iterable[Direction], is_sample: bool
    ) -> list[Comparison]:
        """Compare the entries. If they are a sample, compare random directions too, and bisect those that differ."""
        compare = partial(self._compare, method, measure)

        def narrow(direction: Direction) -> Comparison:
            while not direction.is_entry:
                direction = max(direction.halves(), key=lambda half: compare(half).unexplained)
            return compare(Direction.of_entry(direction.leaf, direction.start))

        comparisons, failures = [], 0
        for entry in entries:
            comparisons.append(compare(entry))
            failures += comparisons[-1].failed and not comparisons[-1].kink
            if is_sample and failures >= _ENOUGH and len(comparisons) >= len(self._scale):
                return comparisons
        if not is_sample:
            return comparisons
        suspects: list[tuple[Comparison, Direction]] = []
        for direction in random_directions(self.scales.units, self._scale):
            comparisons.append(compare(direction))
            if comparisons[-1].unexplained > 1 and not comparisons[-1].kink:
                suspects.append((comparisons[-1], direction))
                suspects = sorted(suspects, key=lambda suspect: -suspect[0].entry.excess)[:_NARROWED]
        for _, direction in suspects:
            if not failures:
                comparisons.append(narrow(direction))
                failures += comparisons[-1].failed
        return comparisons
