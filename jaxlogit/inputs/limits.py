"""The sizes past which a job is refused, before anything large is made."""

import numpy as np

MOST_PARAMETERS = 2**25  # the solver keeps about forty float64 arrays of that size
MOST_ROWS = 2**31 - 1  # in one process, which counts them in 32 bits
MOST_SPARE_CLASSES = 2**14  # past this, there must be as many rows as classes
MOST_COUNT = 2**53  # of observations, past which float64 skips whole numbers


def require_few_rows(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise ValueError(f"X has {n_rows:,} rows, and the limit is {MOST_ROWS:,}. Use jl.fit_stream, or a sample.")


def require_memory(n_bytes: int, purpose: str, remedy: str) -> None:
    """Ask the system for that much. It refuses what it could never supply, and pages that are not touched are free."""
    try:
        np.empty(n_bytes, np.uint8)
    except (MemoryError, ValueError):
        raise ValueError(f"{purpose} needs {n_bytes / 1e9:,.1f} GB, which is more than there is. {remedy}") from None
