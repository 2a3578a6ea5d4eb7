"""What a report says in words: the likely cause of a failure, and what limits a verdict."""

import numpy as np
from numpy.typing import ArrayLike

from jaxlogit.verify.comparisons import COTANGENT, DIFFERENCES, PLAIN_CALL, Comparison
from jaxlogit.verify.report import GradientReport
from jaxlogit.verify.rounding import Scales


def hint(report: GradientReport, reverse: ArrayLike, other: ArrayLike, tolerance: ArrayLike, rounding: bool) -> str:
    """Explain the worst entry, given the entries that its method compared, and whether it fails by rounding alone."""
    worst = report.worst
    if not np.isfinite([worst.reverse, worst.other]).all():
        return "A value is not finite: look for overflow, or for a `where` whose unused branch has no derivative."
    if rounding:
        return f"The gradient is right in float64, but not in {report.dtype}: look for cancellation or underflow."
    if worst.method == PLAIN_CALL:
        return "fn has another value when it is differentiated: look at the value that a custom rule returns."
    if worst.method == COTANGENT:
        return "The gradient is right only for the cotangent 1: does a custom backward pass multiply by its cotangent?"
    hints = []
    if any(method.startswith(DIFFERENCES) and entry.excess > 1 for method, entry in report.entries.items()):
        hints.append(
            "Autodiff disagrees with the cost itself: look for a kink (abs, maximum), a custom derivative or a "
            "stop_gradient."
        )
    else:
        hints.append(f"Finite differences agree with reverse mode, so suspect the {worst.method}.")
    if worst.other == 0:
        hints.append("It gives 0 there: is a term missing?")
    elif worst.reverse == 0:
        hints.append("Reverse mode gives 0 there: is a term missing?")
    elif np.size(reverse) > 1:
        ratio = worst.reverse / worst.other
        allowed = np.multiply(tolerance, 1 + abs(ratio)) + 1e-4 * np.abs(reverse)
        if np.all(np.abs(np.subtract(reverse, np.multiply(ratio, other))) <= allowed):
            cause = (
                ": is a sign flipped?" if ratio < 0 else "." if 0.4 < ratio < 2.5 else ": is a mean taken for a sum?"
            )
            hints.append(f"Every entry differs by the factor {ratio:.5g}{cause}")
    return " ".join(hints)


def notes_on(compared: dict[str, list[Comparison]], scales: Scales, names: list[str]) -> list[str]:
    """Say which leaves failed, and where the comparisons had little to go on."""
    failed = sorted({c.leaf for comparisons in compared.values() for c in comparisons if c.failed})
    zeros = [name for name, zero, x in zip(names, scales.is_zero, scales.point, strict=True) if zero and len(x)]
    notes = []
    if len(failed) > 1:
        notes.append(f"Leaves that failed: {some([names[leaf] for leaf in failed], 10)}.")
    if not failed and all(scales.is_zero):
        notes.append("Only zeros were compared: the gradient is 0 here, up to rounding. Check at another point too.")
    elif zeros:
        notes.append(f"Reverse mode gives 0, up to rounding, for all of {some(zeros)}.")
    if not failed and not all(scales.is_zero):
        derivatives = [c.entry for c in compared[DIFFERENCES]]
        if all(2 * entry.tolerance > abs(entry.reverse) for entry in derivatives):
            notes.append("Finite differences confirm little: the gradient is too small to show above fn's rounding.")
    if (dtype := scales.evaluation.value.runs_in) != np.float64:
        notes.append(f"Part of fn runs only in {dtype}, which makes finite differences coarser.")
    return notes


def some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
