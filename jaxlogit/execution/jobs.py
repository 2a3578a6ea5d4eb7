"""Long jobs: loops that are compiled whole and pause for progress and Ctrl-C, and several such jobs on threads."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from jaxlogit.execution.progress import announce, listening
from jaxlogit.inputs.data import Data
from jaxlogit.optim.loop import Job
from jaxlogit.preparation.placement import padded_shape
from jaxlogit.solver import passes

TURN = 0.4  # seconds
Count = Callable[[int], Any]

N_THREADS = min(os.cpu_count() or 1, 4)  # each holds its own working set and Hessian


def compiled(function: Callable[..., Any], data: Data, *static: str) -> Callable[..., Any]:
    sharding = data.X.spread.sharding if data.X.spread and data.axes else None
    return passes.compiled(function, static, sharding, padded_shape(data).size)


class Turns:
    """A Turns sizes each turn, a run of steps between two pauses, by the time that the last one took.

    Where a turn ends never changes a result.
    """

    def __init__(self, step_time: float, unit: float = 1.0) -> None:
        """Take `step_time` as a first guess at a step's time, in nanoseconds. Costs are announced times `unit`."""
        self.length, self.unit, self.steps = max(1e9 * TURN / max(step_time, 1), 1), unit, 0

    def start(self) -> np.int32:
        """Start timing a turn, and return the step at which to pause."""
        self.started = time.perf_counter()
        self.pause_at = np.int32(min(self.steps + int(self.length), 2**31 - 1))
        return self.pause_at

    def paused(self, steps: Any, cost: Any) -> bool:
        """Wait for the turn to end, and tell whether it was cut short."""
        taken, self.steps = int(steps) - self.steps, int(steps)
        if taken and jax.process_count() == 1:  # several processes have to pause at the same steps
            self.length = min(max(taken * TURN / (time.perf_counter() - self.started + 1e-9), 1), 16 * self.length)
        announce(taken, self.unit * float(cost))
        return bool(self.steps == self.pause_at)


def in_turns(build: Callable[..., Job]) -> Callable[..., Any]:
    """Return a compiled `build(...).run()` that pauses between turns.

    It takes a `Data` or None, a `Turns`, and then the arguments of `build`, of which those given by keyword are static.
    """

    def begin(args: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        return build(*args, **dict(options)).begin()

    def turn(carry: Any, pause_at: Any, args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, Any]:
        job = build(*args, **dict(options))
        return (carry := job.advance(carry, pause_at)), job.result(carry)

    def run(data: Data | None, turns: Turns, *args: Any, **options: Any) -> Any:
        compiled_begin, compiled_turn = (
            compiled(part, data, "options") if data else jax.jit(part, static_argnames="options")
            for part in (begin, turn)
        )
        carry = compiled_begin(args, tuple(options.items()))
        while True:
            carry, result = compiled_turn(carry, turns.start(), args, tuple(options.items()))
            if not turns.paused(result.steps, result.cost):
                return result

    return run


def run_in_threads[T](jobs: Sequence[Callable[[Count], T]], count: Count, in_turn: bool = False) -> list[T]:
    """Run the jobs on a pool of threads, and return their results in order.

    Each job reports its finished fits to the function that it is given, which also ends it after Ctrl-C.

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
