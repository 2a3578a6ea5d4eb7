"""Reverse mode against finite differences, forward mode, itself, and a reference."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxlogit.verify.differences import Estimate, differentiate, differentiate_coarsely, one_sided
from jaxlogit.verify.directions import Direction, random_directions, sample_entries, steepest_directions
from jaxlogit.verify.evaluation import Leaves, writable_copy
from jaxlogit.verify.layout import Layout
from jaxlogit.verify.report import Entry
from jaxlogit.verify.rounding import Scales, relative_tolerance
from jaxlogit.verify.widening import coarsest, epsilon, is_half

FORWARD, DIFFERENCES, REFERENCE = "forward mode", "finite differences", "reference"
WIDENED, PLAIN_CALL, COTANGENT = "reverse mode in float64", "a plain call", "another cotangent"
NO_LEAF = -1  # in a comparison of values
_OTHER_COTANGENT = -64.0  # large enough to meet any clipping, and a power of two, which scales without rounding
_ACCURACY = 0.6  # of differences, as a power of the precision: a little short of the 2/3 that central ones can reach
_ENOUGH = 10  # failing entries, after which a sample is not worth finishing, once each leaf has had its turn
_NARROWED = 3  # directions, at most
_CANCELLING = 7  # times the widest tolerance at any kink, which makes about ten jumps
_WITNESSES = 16  # entries of a leaf that have a say in whether its slopes at kinks are wrong


class Comparison(NamedTuple):
    """A Comparison holds a derivative by two methods, with its natural scale.

    `unexplained` is their difference divided by the other method's error.
    """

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
        entry = self.entry  # where the gradient is 0, the tolerance is the only scale
        scale = max(self.scale, abs(entry.reverse), entry.tolerance)
        return entry.difference and float(np.divide(entry.difference, scale))


class Comparer:
    """A Comparer runs the comparisons at one point. Each method returns what it compared, passed or not."""

    def __init__(self, scales: Scales, layout: Layout) -> None:
        self.scales, self._layout, self._evaluation = scales, layout, scales.evaluation
        self._scale = scales.scale(self._evaluation.dtype)
        self._relative = list(map(relative_tolerance, self._evaluation.leaf_dtypes))

    def with_differences(self, max_entries: int) -> list[Comparison]:
        scales = self.scales
        entries = sample_entries(scales.gradient, max_entries)
        # From an edge, a direction leads out of the domain both ways.
        is_sample = len(entries) < sum(map(len, scales.point)) and not scales.on_edge
        comparisons = self._search(DIFFERENCES, self._differences, entries, is_sample)
        if self._evaluation.value.runs_in != np.float64 and not scales.on_edge:
            for direction in steepest_directions(scales.units, scales.gradient):  # one entry may drown in the rounding
                comparisons.append(self._compare(DIFFERENCES, self._differences, direction, "along the gradient"))
        return self._allow_for_cancelling_kinks(comparisons)

    def with_forward_mode(self) -> list[Comparison]:
        program, point = self._evaluation.forward, self.scales.point
        zeros = writable_copy([np.zeros(len(leaf)) for leaf in point])

        def forward(direction: Direction, expected: float, scale: float) -> Estimate:
            with direction.added_to(zeros, 1) as tangents:
                slope = float(program.run([*point, *tangents])[0][0])
            # Its terms cancel in another order than in reverse mode, and only the value's own rounding bounds them.
            error = self.scales.noise / self._reach(direction) + relative_tolerance(program.runs_in) * scale
            return Estimate(slope, 100 * error if program.runs_in == np.float64 else error)

        return self._search(FORWARD, forward, sample_entries(self.scales.gradient, 0), True)

    def with_gradient_as_written(self) -> Comparison:
        """Find the entry that suffers most from the caller's dtypes. It fails if a stable formula would do better."""
        scales, dtype, written = self.scales, self._evaluation.dtype, self._evaluation.as_written
        floor = scales.overall_tolerance(dtype)
        tolerance = [relative_tolerance(dtype) * scale + least for scale, least in zip(self._scale, floor, strict=True)]
        if all(scales.is_zero) or scales.signs_differ:  # there are no digits to compare, so any finite result will do
            tolerance = [np.full_like(t, np.inf) for t in tolerance]
        worst = self._worst_entry(WIDENED, written, scales.gradient, tolerance)
        if not worst.failed:
            return worst
        by_entry, _ = scales.sensitivity(4 * epsilon(dtype))
        tolerance = [t + 2 * moved for t, moved in zip(tolerance, by_entry, strict=True)]
        return self._worst_entry(WIDENED, written, scales.gradient, tolerance)

    def with_plain_call_and_another_cotangent(self) -> list[Comparison]:
        """Look for faults of a custom rule that leave this gradient right: in its value, and its use of a cotangent."""
        scales, program = self.scales, self._evaluation.pull_back
        value, *gradient = program.run([np.array([_OTHER_COTANGENT]), *scales.point])
        allowed = 4 * relative_tolerance(self._evaluation.dtype) * scales.value_scale
        entry = Entry(PLAIN_CALL, "the value", float(value[0]), scales.value, float(allowed))
        floor = scales.overall_tolerance(program.runs_in)  # for underflow
        tolerance = [r * scale + least for r, scale, least in zip(self._relative, self._scale, floor, strict=True)]
        rescaled = [leaf / _OTHER_COTANGENT for leaf in gradient]
        linearity = self._worst_entry(COTANGENT, scales.gradient, rescaled, tolerance)
        return [Comparison(entry, scales.value_scale, NO_LEAF, False), linearity]

    def with_reference(self, reference: Leaves, dtype: np.dtype) -> tuple[list[Comparison], list[np.ndarray]]:
        """Compare with the reference at the worst entry and, in half precision, on each leaf as a whole.

        The second result is the tolerance of every entry.
        """
        dtype, written = coarsest([dtype, self._evaluation.dtype]), self._evaluation.as_written
        # The reference has rounding errors of its own, from a formula and an order of summation that are unknown.
        relative = min(4 * relative_tolerance(dtype), 0.03)
        underflow = float(np.finfo(np.float64 if dtype == np.float64 else np.float32).tiny) / epsilon(dtype)
        by_entry, by_leaf = self.scales.sensitivity((1.5 if is_half(dtype) else 4) * epsilon(dtype))
        comparisons, tolerances = [], []
        for leaf, scale in enumerate(self.scales.scale(dtype)):
            wide = written[leaf] if self.scales.signs_differ else self.scales.gradient[leaf]
            lost = np.nan_to_num(written[leaf] - wide, posinf=0, neginf=0)
            is_zero = self.scales.is_zero[leaf]  # then both gradients are rounding alone, and need not be alike
            moved = 2 * by_entry[leaf] + (10 if is_zero else 2) * np.abs(lost) + underflow
            # In half precision, any entry may meet a kink. Sums over the leaf then tell what single entries cannot.
            tolerances.append(relative * scale + (moved.max(initial=0) if is_half(dtype) else moved))
            if is_half(dtype) and len(wide) > 1 and not is_zero:
                signs, size = np.sign(wide), float(self.scales.sizes[leaf].sum() + np.linalg.norm(scale))
                tolerance = float(relative * size + 2 * (by_leaf[leaf] + abs(lost @ signs)) + underflow)
                path = f"{self._layout.names[leaf]}, summed with the gradient's signs"
                entry = Entry(REFERENCE, path, float(written[leaf] @ signs), float(reference[leaf] @ signs), tolerance)
                comparisons.append(Comparison(entry, size, leaf, False))
        return [self._worst_entry(REFERENCE, written, reference, tolerances), *comparisons], tolerances

    def _allow_for_cancelling_kinks(self, comparisons: list[Comparison]) -> list[Comparison]:
        """Widen the tolerance at kinks, but for the leaves whose every entry there lies outside its one-sided slopes.

        The jumps of several kinks can cancel while the slopes that autodiff picks do not. In a right network, that
        happens to an entry in five.
        """

        def is_wrong(leaf: int) -> bool:
            more = (entry._replace(leaf=leaf) for entry in sample_entries([self.scales.gradient[leaf]], _WITNESSES))
            own = (c for c in kinks if c.leaf == leaf and c.is_entry)
            witnesses = chain(own, (self._compare(DIFFERENCES, self._differences, entry) for entry in more))
            return all(c.failed for c in witnesses if c.kink)

        kinks = [c for c in comparisons if c.kink]
        wrong = set(filter(is_wrong, {c.leaf for c in kinks if c.failed and c.is_entry}))
        wide = _CANCELLING * max((c.entry.tolerance for c in kinks), default=0)
        return [
            c._replace(entry=c.entry._replace(tolerance=wide)) if c.kink and c.leaf not in wrong else c
            for c in comparisons
        ]

    def _worst_entry(self, method: str, reverse: Leaves, other: Leaves, tolerance: Leaves) -> Comparison:
        worst = []
        for leaf, (a, b, allowed) in enumerate(zip(reverse, other, tolerance, strict=True)):
            if len(a):
                i = int(np.argmax(np.where(a - b == 0, 0, np.abs(a - b) / allowed)))  # NaN counts as the largest
                entry = Entry(method, self._layout.path(leaf, i), float(a[i]), float(b[i]), float(allowed[i]))
                worst.append(Comparison(entry, float(self._scale[leaf][i]), leaf, True))
        return max(worst, key=lambda comparison: comparison.entry.excess)

    def _reach(self, direction: Direction) -> float:
        """Return the step along a direction at which the first entry has moved by its unit."""
        return float(np.min(direction.part(self.scales.units) / np.abs(direction.weights)))

    def _differences(self, direction: Direction, expected: float, scale: float) -> Estimate:
        program, reach = self._evaluation.value, self._reach(direction)
        eps, noise = epsilon(program.runs_in), self.scales.noise

        def change(step: float) -> float:
            with direction.added_to(self.scales.point, step * reach) as moved:
                return self.scales.value_at(moved) - self.scales.value

        along = one_sided(change, self.scales.probe) if self.scales.on_edge else change
        if is_half(program.runs_in):
            slope, error, kink = differentiate_coarsely(along, noise=noise)
        else:
            # Far finer than half precision calls for, so that one wrong entry stands out in a direction of a million.
            accuracy = max(min(self._relative[direction.leaf], 1e-6), eps**_ACCURACY)
            slope, error, kink = differentiate(
                along, expected=expected * reach, scale=scale * reach, accuracy=accuracy, noise=noise, eps=eps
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
        entry = Entry(method, path, reverse, slope, self._relative[leaf] * scale + (error if error < math.inf else 0))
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
