"""Compiled code cannot be interrupted, so long runs go in turns. Between them come progress and Ctrl-C."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlogit.execution.compiling import compiled
from jaxlogit.execution.progress import announce
from jaxlogit.inputs.data import Data
from jaxlogit.optim.loop import Job

TURN = 0.4  # seconds


class Turns:
    """Sizes each turn by the time that the last one took. Where a turn ends never changes a result."""

    def __init__(self, step_time: float, unit: float = 1.0) -> None:
        """`step_time` is a first guess, in nanoseconds. Costs are announced times `unit`."""
        self.length, self.unit, self.steps = max(1e9 * TURN / max(step_time, 1), 1), unit, 0

    def start(self) -> np.int32:
        """The step at which to pause."""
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
    """A compiled `build(...).run()`. It takes a `Data` or None, a `Turns`, and then the arguments of `build`, of which
    those given by keyword are static.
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
