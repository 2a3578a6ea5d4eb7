"""The checked arguments of a fit: its rows, its loss and penalty, and what its weights mean."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from jaxlogit.inputs.arrays import MOST_COUNT
from jaxlogit.inputs.devices.spread import ALONE, Peers
from jaxlogit.inputs.features import Features
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.penalty import Regularization
from jaxlogit.losses import Loss
from jaxlogit.row_loss import LOGISTIC, RowLoss

if TYPE_CHECKING:
    from jaxlogit.inputs.recoding import Recoding

_KINDS = "'frequency' (repeated rows), 'trials' (binomial counts) or 'sampling' (survey weights)"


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
    has_exact_values: bool = False  # if so, a column that differs from others by float32's rounding is not aliased
    loss: RowLoss = LOGISTIC
    link: Loss | None = None  # the caller's loss, if it has probabilities of its own
    recoding: "Recoding | None" = None  # if these are not the rows or the weights that the caller sees

    @property
    def observed(self) -> "Data":
        """These are the data as the caller gave them."""
        return self if self.recoding is None else self.recoding.observed

    @property
    def origins(self) -> np.ndarray | None:
        """The origins give the caller's row for each row, if an ordinal or conditional model has recoded them."""
        return None if self.recoding is None else self.recoding.origins

    def standardized(self) -> "Data":
        """Put the penalty on each weight times its column's weighted standard deviation, or 1 if that is 0."""
        weight = self.weights()
        spread, size = (self.X.sums_of_squares(weight, about_mean) for about_mean in (True, False))
        if not np.isfinite(size).all():
            self.refuse_overflow()
        deviations = np.sqrt(spread / self.labels.totals.sum())
        return replace(self, penalty=self.penalty._replace(deviations=np.where(spread > 1e-28 * size, deviations, 1)))

    def refuse_recoding(self, job: str, prior_too: bool = False) -> None:
        if self.origins is not None or (prior_too and self.recoding):
            raise ValueError(f"{job} does not take ordinal=True or strata{', nor prior_mean' * prior_too}.")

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
        loss = " Or the loss is not finite at some scores." * (not self.loss.is_likelihood)
        raise ValueError(f"The cost overflows float64. Rescale X, sample_weight or offset, whichever is extreme.{loss}")

    @property
    def theta_shape(self) -> tuple[int, ...]:
        return (1 + self.X.shape[1], *self.labels.score_shape)

    @property
    def n_counted_rows(self) -> int:
        """The counted rows are those with a nonzero weight, in all processes."""
        return self.peers.sum(self.X.shape[0] if self.weight is None else int(np.count_nonzero(self.weight)))

    @property
    def mean_weight(self) -> float:
        """The mean is over the counted rows."""
        return float(self.labels.totals.sum() / self.n_counted_rows)

    @property
    def n_rows(self) -> int:
        """This count includes the rows of all processes."""
        return self.X.shape[0] if self.X.spread is None else self.X.spread.n_rows

    @property
    def axes(self) -> tuple[str, ...]:
        """The rows are sharded over these axes of the mesh."""
        return () if self.X.spread is None else self.X.spread.axes

    def deliver(self, results: Any) -> Any:
        """Return the results in the caller's kind of array.

        Call it outside the 64-bit scope, to get the caller's float type.
        """

        def place(array: Any) -> Any:  # unlike `device_put`, it needs no word with the other processes
            return jax.make_array_from_callback(np.shape(array), self.device, np.asarray(array).__getitem__)

        would_round = self.X.dtype.itemsize == 8 and not jax.config.jax_enable_x64
        return results if self.device is None or would_round else jax.tree.map(place, results)

    def require_one_device(self, job: str) -> None:
        if self.axes:
            raise ValueError(f"{job} needs X on one device, but its rows are sharded. Gather them, or use a sample.")

    @property
    def can_separate(self) -> Any:
        """Separation is possible if it has not been ruled out, and some direction escapes the penalty.

        That is an unpenalised column, or the intercept of a class without rows.
        """
        is_free = self.penalty.is_unpenalised.any() | (self.fit_intercept & ~self.labels.totals.all())
        return is_free & (not self.has_optimum)

    @property
    def tolerance(self) -> float:
        """The tolerance is the promised distance from the optimal cost, relative to that cost."""
        return 1e-6 if self.X.dtype.kind in "fV" and self.X.dtype.itemsize <= 4 else 1e-8


def read_weight_kind(kind: Any, data: Data) -> str | None:
    """Check `kind` against the weights and return it, or return None if there are no weights."""
    if kind is not None and not (isinstance(kind, str) and kind in ("frequency", "trials", "sampling")):
        raise ValueError(f"weight_kind must be {_KINDS}, but is {kind!r}.")
    if data.weight is None:
        return None
    if kind is None:
        raise ValueError(f"With sample_weight, say what the weights mean: weight_kind is {_KINDS}.")
    with data.peers.together():
        if kind != "sampling" and (broken := np.abs(data.weight - np.rint(data.weight)) > 1e-6).any():
            raise ValueError(
                f"weight_kind={kind!r} needs whole numbers, but sample_weight has {data.weight[broken.argmax()]:g} in "
                f"row {broken.argmax()}. For weights that are no counts, use weight_kind='sampling'."
            )
    if kind != "sampling" and (count := data.labels.totals.sum()) > MOST_COUNT:
        raise ValueError(
            f"sample_weight counts {count:.3g} observations, and the limit is {MOST_COUNT:.3g}. "
            "For weights that are no counts, use weight_kind='sampling'."
        )
    return kind


def by_outcome(data: Data, kind: str | None) -> tuple[Data, np.ndarray]:
    """Return data of the same cost whose rows each hold identical observations, and the row that each came from.

    A row of trials becomes a row for each class that it holds, and a row of no weight is left out.
    """
    rows = np.flatnonzero(data.weights())
    if kind != "trials" or data.labels.targets.dtype.kind != "f":
        return (data if len(rows) == data.X.shape[0] else data.on(rows)), rows
    counts = data.labels.shares(rows) * data.weights()[rows, None]
    at, classes = np.nonzero(counts)
    labels = Labels(classes.astype(np.int32), data.labels.classes, data.labels.totals)
    return replace(data.on(rows[at]), labels=labels, weight=counts[at, classes]), rows[at]


def observation_weights(data: Data, kind: str | None) -> np.ndarray:
    """Return, for each row, the weight of one of its observations."""
    return np.minimum(data.weights(), 1) if kind in ("frequency", "trials") else data.weights()
