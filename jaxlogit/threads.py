"""Work on many rows, in pieces that stay in a core's cache and on several threads; and what a fork does to threads."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

CHUNK_ENTRIES = 2**17  # 1 MB in float64
_N_THREADS = min(os.cpu_count() or 1, 16)  # more would only wait for the memory

_worker = threading.local()
_is_unsafe = _has_started = False


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_N_THREADS, initializer=partial(setattr, _worker, "is_in_pool", True))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
    """Apply `function` to each item on the pool of threads, and give the results in order.

    A thread of the pool does the work itself, as it could wait for ever for another.
    """
    if len(items) > 1 and not vars(_worker):
        with suppress(RuntimeError):  # pools take no work once the main thread has ended
            return _pool().map(function, items)
    return map(function, items)


def chunks(first: int, stop: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, stop)) for start in range(first, stop, size)]


def map_chunks[R](function: Callable[[slice], R], pieces: list[slice]) -> list[R]:
    """Apply `function` to each piece. If there are many, each thread takes a run of them."""
    size = len(pieces) if len(pieces) < 4 * min(_N_THREADS, 8) else -(-len(pieces) // _N_THREADS)
    runs = [pieces[run] for run in chunks(0, len(pieces), max(size, 1))]
    return [result for part in map_in_threads(lambda run: list(map(function, run)), runs) for result in part]


def _before_fork() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # asking in any public way would start them

    global _has_started
    _has_started = backends_are_initialized()


def _in_child() -> None:
    global _is_unsafe
    _is_unsafe = _has_started
    _pool.cache_clear()  # its threads stayed in the parent


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_unforked() -> None:
    """Raise an error if this process was forked from one that had used JAX.

    A forked child inherits JAX's locks without its threads, so any computation there would hang.
    """
    if _is_unsafe:
        raise RuntimeError(
            "This process was forked from one that had used JAX, so a fit would hang. Start workers with "
            "multiprocessing.get_context('spawn'), or run the fits under jax.vmap."
        )
