"""Where the rows of a table lie: on which devices, and in which processes."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxlogit.tracing import in_float64


class Peers(NamedTuple):
    """Peers are the processes that share a table's rows.

    All of them must make the same calls in the same order, and all get the same answers.
    """

    are_several: bool = False

    @property
    def place(self) -> int:
        """The place is this process's position in the list that `gather` returns."""
        return jax.process_index() if self.are_several else 0

    def gather(self, value: Any) -> list[Any]:
        """Return each process's value, in the order of the processes."""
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
        """Wrap checks of a process's own rows, so that if one fails all raise its error, and none is left waiting."""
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


class Spread(NamedTuple):
    """A Spread says how the rows are laid out over devices.

    This process's own rows are those of its devices, in their order in the whole array.
    """

    sharding: Any  # for any array with that first axis
    n_rows: int  # in all processes

    @staticmethod
    def of(X: jax.Array) -> "Spread":
        sharding, shard_shape = X.sharding, X.sharding.shard_shape(X.shape)
        if len(sharding.device_set) == 1:
            return Spread(X.addressable_data(0).sharding, len(X))
        if shard_shape[1] != X.shape[1] or not isinstance(sharding, NamedSharding):
            raise ValueError("X's columns are sharded. Shard only its rows, as PartitionSpec(axis, None) does.")
        spread = Spread(NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0])), len(X))
        if spread.peers.are_several:
            holders = {(_start(index), device.process_index) for device, index in spread._places().items()}
            if len(holders) > spread.n_shards or len({process for _, process in holders}) < jax.process_count():
                raise ValueError("Each process must hold rows of X, and no row may be in two. Use jl.shard_rows.")
        return spread

    @property
    def axes(self) -> tuple[str, ...]:
        """The rows are sharded over these axes of the mesh."""
        names = self.sharding.spec[0] if len(self.sharding.device_set) > 1 else ()
        return (names,) if isinstance(names, str) else tuple(names)

    @property
    def n_shards(self) -> int:
        return self.n_rows // self.sharding.shard_shape((self.n_rows,))[0] if self.axes else 1

    @property
    def platform(self) -> str:
        return next(iter(self.sharding.device_set)).platform

    @property
    def peers(self) -> Peers:
        return Peers(not self.sharding.is_fully_addressable)

    @property
    def everywhere(self) -> Any:
        """This sharding puts a whole copy on every device, as parameters need."""
        return NamedSharding(self.sharding.mesh, PartitionSpec()) if self.axes else self.sharding

    @property
    def n_own(self) -> int:
        return len(self._own_starts()) * (self.n_rows // self.n_shards)

    def shards(self, array: Any) -> list[jax.Array]:
        """Return this process's shards of the array in order, without replicas."""
        by_start = {_start(shard.index): shard.data for shard in array.addressable_shards}
        return [by_start[start] for start in sorted(by_start)]

    def own(self, column: Any) -> Any:
        """Return this process's rows of an array that has either just those rows, or all rows."""
        if not self.peers.are_several or np.shape(column)[:1] != (self.n_rows,):
            return column
        if isinstance(column, jax.Array) and not column.is_fully_addressable:
            with in_float64():
                return np.concatenate(self.shards(jax.device_put(column, self.sharding)))
        rows = np.add.outer(self._own_starts(), np.arange(self.n_rows // self.n_shards)).ravel()
        return column.iloc[rows] if hasattr(column, "iloc") else np.asarray(column)[rows]

    def place(self, own: np.ndarray) -> jax.Array:
        """Build the sharded array from this process's rows, reversing `own`. Call it with 64-bit types enabled."""
        parts = dict(zip(starts := self._own_starts(), np.split(own, len(starts)), strict=True))
        shape = (self.n_rows, *own.shape[1:])
        return jax.make_array_from_callback(shape, self.sharding, lambda index: parts[_start(index)])

    def map(self, function: Callable[[jax.Array], jax.Array], X: jax.Array) -> jax.Array:
        """Apply a function that keeps the rows to each shard of X. Call it with 64-bit types enabled."""
        # A result without columns would land on the first device.
        parts = [jax.device_put(function(shard.data), shard.device) for shard in X.addressable_shards]
        return jax.make_array_from_single_device_arrays((self.n_rows, *parts[0].shape[1:]), self.sharding, parts)

    def _places(self) -> Any:
        return self.sharding.devices_indices_map((self.n_rows,))

    def _own_starts(self) -> list[int]:
        devices = self.sharding.addressable_devices
        return sorted({_start(index) for device, index in self._places().items() if device in devices})


def _start(index: Any) -> int:
    return index[0].start or 0
