"""Parts of printed results."""

from typing import Any

import numpy as np

from jaxlogit.status import Status


def aligned(table: list[list[str]]) -> list[str]:
    """Indented lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]


def tally(statuses: Any) -> str:
    """How many fits ended in each way."""
    found, counts = np.unique(statuses, return_counts=True)
    return ", ".join(f"{count:,} {Status(status).name}" for status, count in zip(found, counts, strict=True))
