"""The likely cause of a failed check."""

import numpy as np
from numpy.typing import ArrayLike

from jaxlogit.verify.comparisons import DIFFERENCES
from jaxlogit.verify.report import GradientReport


def hint(report: GradientReport, reverse: ArrayLike, other: ArrayLike, tolerance: ArrayLike, rounding: bool) -> str:
    """Explain the worst entry, given the entries that its method compared, and whether it fails by rounding alone."""
    worst = report.worst
    if not np.isfinite([worst.reverse, worst.other]).all():
        return "A value is not finite: look for overflow, or for a `where` whose unused branch has no derivative."
    if rounding:
        return f"The gradient is right in float64, but not in {report.dtype}: look for cancellation or underflow."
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
