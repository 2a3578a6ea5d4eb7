"""The processes that hold the rows. Each checks its own, and they exchange small summaries."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.tracing import in_float64


class Peers(NamedTuple):
    """All of them must make the same calls in the same order, and all get the same answers."""

    are_several: bool = False

    @property
    def place(self) -> int:
        """This process's, in what is gathered."""
        return jax.process_index() if self.are_several else 0

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, in their order."""
        if not self.are_several:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        message = pickle.dumps(value)
        with in_float64():
            longest = int(process_allgather(np.int64(len(message))).max())
            size = max(1 << longest.bit_length(), 4096)  # each size is compiled once
            messages = process_allgather(np.frombuffer(message.ljust(size), np.uint8))
        return [pickle.loads(row.tobytes()) for row in messages]

    def sum(self, value: Any) -> Any:
        first, *others = self.gather(value)
        return sum(others, first)

    def max(self, value: Any) -> Any:
        return np.max(self.gather(value), axis=0)

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(self.gather(rows)) if self.are_several else rows

    @contextmanager
    def together(self) -> Iterator[None]:
        """For checks of a process's own rows. If one fails all raise its error, and none is left waiting."""
        try:
            yield
        except ValueError as error:
            if not self.are_several:
                raise
            messages = self.gather(str(error))
        else:
            messages = self.gather(None)
        for process, message in enumerate(messages):
            if message is not None:
                raise ValueError(f"Among the rows of process {process}: {message}")

    def refuse(self, job: str) -> None:
        if self.are_several:
            raise ValueError(f"{job} needs all rows in one process, but those of X are spread over several.")


ALONE = Peers()
