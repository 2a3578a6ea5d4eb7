"""Progress bars, for people and not for logs."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

_DELAY = 2.0  # seconds, so that quick jobs show nothing

Listener = Callable[[int, float], Any]
_listener: ContextVar[Listener] = ContextVar("listener", default=lambda steps, cost: None)


def announce(steps: int, cost: float) -> None:
    """Tell the listener how many steps a solver has just taken, and the cost reached. Solvers call it between turns."""
    _listener.get()(steps, cost)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress of this thread's solvers to `listener`, which may end them by raising an exception."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress_bar(progress: Any, total: int | None, label: str, unit: str = "fit") -> Iterator[Callable[..., Any]]:
    """Yield a function that counts finished work. `progress=None` shows long jobs on a terminal or in a notebook."""
    if not isinstance(progress, bool | np.bool_ | None):
        raise ValueError(f"progress must be True, False or None, but is {progress!r}.")
    started, done, bar = time.time(), 0, None

    def count(more: int, note: str = "") -> None:
        nonlocal done, bar
        if bar is None and (progress or (progress is None and time.time() - started > _DELAY and _is_watched())):
            from tqdm import tqdm

            # A notebook cannot take a line back.
            leave = bool(progress) or "ipykernel" in sys.modules
            width, height = shutil.get_terminal_size()  # tqdm would show nothing on a terminal without a size
            bar = tqdm(total=total, desc=label, unit=unit, leave=leave, miniters=0, ncols=width - 1, nrows=height)
            bar.n, bar.last_print_n, bar.start_t, bar.last_print_t = done, 0, started, started
        done += more
        if bar is not None and (more or note):
            bar.set_postfix_str(note, refresh=False)
            bar.update(more)

    try:
        count(0)
        yield count
    finally:
        if bar is not None:
            bar.close()


@contextmanager
def step_counter(progress: Any, label: str) -> Iterator[None]:
    """Show the steps and the cost of a single fit, which cannot know how many steps it will take."""
    with (
        progress_bar(progress, None, label, " steps") as count,
        listening(lambda steps, cost: count(steps, f"cost {cost:.10g}")),
    ):
        yield


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
