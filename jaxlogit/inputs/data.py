"""The checked arguments of a fit."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlogit.inputs.devices.peers import ALONE, Peers
from jaxlogit.inputs.features import Features
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.regularization import Regularization


@dataclass(frozen=True)
class Data:
    X: Features
    labels: Labels
    weight: np.ndarray | None
    offset: np.ndarray | None
    penalty: Regularization
    fit_intercept: bool
    device: Any  # where results go, if X is a JAX array
    peers: Peers = ALONE  # the processes with other rows. The totals of the labels are of all
    has_optimum: bool = False  # whether the exact check has ruled separation out

    def at(self, alpha: float) -> "Data":
        return replace(self, penalty=self.penalty._replace(alpha=float(alpha)))

    def with_l1_ratio(self, l1_ratio: float) -> "Data":
        return replace(self, penalty=self.penalty._replace(l1_ratio=l1_ratio))

    def weights(self) -> np.ndarray:
        return np.ones(self.X.shape[0]) if self.weight is None else self.weight

    def of(self, columns: np.ndarray) -> "Data":
        return replace(self, X=self.X.take(columns=columns), penalty=self.penalty.of(columns))

    def on(self, rows: np.ndarray) -> "Data":
        weight, offset = (None if column is None else column[rows] for column in (self.weight, self.offset))
        labels = self.labels._replace(targets=self.labels.targets[rows])
        labels = self._counted(labels, np.ones(len(rows)) if weight is None else weight)
        return replace(self, X=self.X.take(rows), labels=labels, weight=weight, offset=offset)

    def reweighted(self, weight: np.ndarray) -> "Data":
        return replace(self, weight=weight, labels=self._counted(self.labels, weight))

    def _counted(self, labels: Labels, weight: np.ndarray) -> Labels:
        return labels._replace(totals=self.peers.sum(labels.reweighted(weight).totals))

    def refuse_overflow(self) -> NoReturn:
        self.X.require_finite()
        raise ValueError("The cost overflows float64. Rescale X, sample_weight or offset, whichever is extreme.")

    @property
    def theta_shape(self) -> tuple[int, ...]:
        return (1 + self.X.shape[1], *self.labels.score_shape)

    @property
    def n_counted_rows(self) -> int:
        """Those with some weight, in all processes."""
        return self.peers.sum(self.X.shape[0] if self.weight is None else int(np.count_nonzero(self.weight)))

    @property
    def n_rows(self) -> int:
        """In all processes."""
        return self.X.shape[0] if self.X.spread is None else self.X.spread.n_rows

    @property
    def axes(self) -> tuple[str, ...]:
        """Of the mesh that the rows are sharded over."""
        return () if self.X.spread is None else self.X.spread.axes

    def deliver(self, results: Any) -> Any:
        """In the caller's kind of array. Call it outside the 64-bit scope, to get the caller's float type."""

        def place(array: Any) -> Any:  # unlike `device_put`, it needs no word with the other processes
            return jax.make_array_from_callback(np.shape(array), self.device, np.asarray(array).__getitem__)

        would_round = self.X.dtype.itemsize == 8 and not jax.config.jax_enable_x64
        return results if self.device is None or would_round else jax.tree.map(place, results)

    def require_one_device(self, job: str) -> None:
        if self.axes:
            raise ValueError(f"{job} needs X on one device, but its rows are sharded. Gather them, or use a sample.")

    @property
    def can_separate(self) -> Any:
        """Whether some direction escapes the penalty: a free column, or the intercept of a class without rows."""
        is_free = self.penalty.is_unpenalised.any() | (self.fit_intercept & ~self.labels.totals.all())
        return is_free & (not self.has_optimum)

    @property
    def tolerance(self) -> float:
        """The promised distance from the optimal cost, relative to it."""
        return 1e-6 if self.X.dtype.kind in "fV" and self.X.dtype.itemsize <= 4 else 1e-8
