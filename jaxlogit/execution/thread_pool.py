"""Running several jobs at once. One path, or one batch of small fits, seldom keeps more than one core busy."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxlogit.execution.progress import listening

Count = Callable[[int], Any]

N_THREADS = min(os.cpu_count() or 1, 4)  # each holds its own working set and Hessian


def run_in_threads[T](jobs: Sequence[Callable[[Count], T]], count: Count, in_turn: bool = False) -> list[T]:
    """Each job reports its finished fits to the function that it is given, which also ends it after Ctrl-C.

    Jobs on sharded rows must run `in_turn`: devices that began them in different orders would wait for each other.
    """
    abandoned, lock, device = threading.Event(), threading.Lock(), jax.config.jax_default_device

    def count_or_stop(n_fits: int) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt
        with lock:
            count(n_fits)

    def run(job: Callable[[Count], T]) -> T:
        # The caller's choice of device holds only in the caller's thread.
        with jax.default_device(device), listening(lambda steps, cost: count_or_stop(0)):
            return job(count_or_stop)

    pool = ThreadPoolExecutor(1 if in_turn else N_THREADS)
    try:
        return [_result(future) for future in [pool.submit(run, job) for job in jobs]]
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _result[T](future: Future[T]) -> T:
    while not future.done():
        wait([future], timeout=0.1)  # on some systems Ctrl-C cannot end a wait
    return future.result()
