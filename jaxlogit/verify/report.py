"""The result of a gradient check."""

from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """An Entry holds one derivative, by reverse mode and by another method. `path` names its entry or direction."""

    method: str
    path: str
    reverse: float
    other: float
    tolerance: float

    @property
    def difference(self) -> float:
        return abs(self.reverse - self.other)

    @property
    def excess(self) -> float:
        """The excess is the difference in units of the tolerance. Over 1 fails, as does anything not finite."""
        if self.difference == 0:
            return 0.0
        return (
            self.difference / self.tolerance if self.difference < float("inf") and self.tolerance > 0 else float("inf")
        )


@dataclass(frozen=True, repr=False)
class GradientReport:
    """A GradientReport is the result of `jl.check_gradient`. It is true if the check passed, and prints as a table.

    `entries` holds each method's worst entry, and `skipped` the reason for each method that could not run.
    `n_checked` entries were differenced one by one, and `n_directions` directions covered the rest. `notes` says
    what limits the verdict, such as a gradient that is all zeros.

    >>> report = jl.check_gradient(lambda w: jnp.sum(w**2), jnp.ones(2), reference=lambda w: 3 * w)
    >>> report.ok, report.worst.method
    (False, 'reference')
    """

    entries: dict[str, Entry]
    skipped: dict[str, str]
    errors: dict[str, float]  # by method: the largest difference from reverse mode, relative to the entry's scale
    dtype: str
    n_checked: int
    n_parameters: int
    hint: str = ""
    n_directions: int = 0
    notes: tuple[str, ...] = ()

    @property
    def worst(self) -> Entry:
        return max(self.entries.values(), key=lambda entry: entry.excess)

    @property
    def ok(self) -> bool:
        return self.worst.excess <= 1

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        count = "all" if self.n_checked == self.n_parameters else f"{self.n_checked:,} of"
        directions = f" and {self.n_directions:,} direction{'s' * (self.n_directions > 1)}" if self.n_directions else ""
        width = max(22, *(len(method) + 2 for method in [*self.entries, *self.skipped]))
        lines = [
            f"Gradient check {'passed' if self.ok else 'FAILED'}: "
            f"{count} {self.n_parameters:,} entries{directions}, {self.dtype}",
            f"  {'reverse mode against':<{width}}{'error':>9}{'of tolerance':>14}",
        ]
        for method, entry in self.entries.items():
            verdict = "ok" if entry.excess <= 1 else f"FAILED at {entry.path}"
            lines.append(f"  {method:<{width}}{self.errors[method]:>9.1e}{entry.excess:>14.2g}  {verdict}")
        lines += [f"  {method:<{width}}skipped: {reason}" for method, reason in self.skipped.items()]
        worst = self.worst
        lines.append(
            f"Worst entry: {worst.path} is {worst.reverse:.9g} by reverse mode and {worst.other:.9g} "
            f"by {worst.method} (tolerance {worst.tolerance:.1e})."
        )
        return "\n".join(filter(None, [*lines, self.hint, *self.notes]))
