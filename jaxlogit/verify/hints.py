"""What a report says in words: the likely cause of a failure, and what limits a verdict."""

import numpy as np
from numpy.typing import ArrayLike

from jaxlogit.verify.comparisons import COTANGENT, DIFFERENCES, NO_LEAF, PLAIN_CALL, WIDENED, Comparison
from jaxlogit.verify.report import GradientReport
from jaxlogit.verify.rounding import Scales
from jaxlogit.verify.widening import is_half

ONLY_ZEROS = "Only zeros were compared: the gradient is 0 here, up to rounding. Check at another point too."
TOO_SMALL = "Finite differences confirm little: the gradient is too small to show above fn's rounding."


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def hint(report: GradientReport, reverse: ArrayLike, other: ArrayLike, tolerance: ArrayLike) -> str:
    """Explain the worst entry, given the entries that its method compared."""
    worst = report.worst
    if not np.isfinite([worst.reverse, worst.other]).all():
        return "A value is not finite: look for overflow, or for a `where` whose unused branch has no derivative."
    if worst.method == WIDENED:
        return f"The gradient is right in float64, but not in {report.dtype}: look for cancellation or underflow."
    if worst.method == PLAIN_CALL:
        return "fn has another value when it is differentiated: look at the value that a custom rule returns."
    if worst.method == COTANGENT:
        return "The gradient is right only for the cotangent 1: does a custom backward pass multiply by its cotangent?"
    hints = []
    if report.entries[DIFFERENCES].excess > 1:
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
    failed = {c.leaf for comparisons in compared.values() for c in comparisons if c.failed}
    failed_names = [names[leaf] for leaf in sorted(failed - {NO_LEAF})]
    zeros = [name for name, zero, x in zip(names, scales.is_zero, scales.point, strict=True) if zero and len(x)]
    notes = []
    if len(failed_names) > 1:
        notes.append(f"Leaves that failed: {abbreviate(failed_names, 10)}.")
    if not failed and all(scales.is_zero):
        notes.append(ONLY_ZEROS)
    elif zeros:
        notes.append(f"Reverse mode gives 0, up to rounding, for all of {abbreviate(zeros)}.")
    if not failed and not all(scales.is_zero):
        derivatives = [c.entry for c in compared[DIFFERENCES]]
        if all(2 * entry.tolerance > abs(entry.reverse) for entry in derivatives):
            notes.append(TOO_SMALL)
    evaluation = scales.evaluation
    if scales.signs_differ:
        notes.append(f"A decomposition picks other signs in {evaluation.dtype}, so only float64 was differenced.")
    if (dtype := evaluation.value.runs_in) != np.float64:
        notes.append(f"Part of fn runs only in {dtype}, which makes finite differences coarser.")
    elif coarse := [name for name, held_to in zip(names, evaluation.leaf_dtypes, strict=True) if is_half(held_to)]:
        notes.append(f"Constants rounded to {evaluation.dtype} could hide a small error in {abbreviate(coarse)}.")
    return notes


def abbreviate(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
