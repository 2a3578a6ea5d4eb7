"""A progress bar, for people and not for logs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_DELAY = 1.0  # seconds, so that quick jobs show nothing


@contextmanager
def progress_bar(progress: Any, total: int, label: str) -> Iterator[Callable[[int], Any]]:
    """Gives the function that counts finished fits. `progress=None` shows a bar on a terminal or in a notebook."""
    if not isinstance(progress, bool | np.bool_ | None):
        raise ValueError(f"progress must be True, False or None, but is {progress!r}.")
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=label, unit="fit", delay=0 if progress else _DELAY, leave=bool(progress)) as bar:
        yield bar.update
