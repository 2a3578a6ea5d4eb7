"""The checked arguments of a fit: its rows, its penalty and bounds, and what its weights mean."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.inputs.arrays import MOST_COUNT, as_numbers, read_floats, to_numpy
from jaxlogit.inputs.devices.spread import ALONE, Peers
from jaxlogit.inputs.features import Features, listing
from jaxlogit.inputs.labels import Labels
from jaxlogit.tracing import namespace

_KINDS = "'frequency' (repeated rows), 'trials' (binomial counts) or 'sampling' (survey weights)"


class Regularization(NamedTuple):
    """A Regularization holds a fit's penalty and bounds. Each array has an entry for each column."""

    alpha: float
    l1_ratio: float
    factors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def ridge(self) -> np.ndarray:
        return self.alpha * (1 - self.l1_ratio) * self.factors

    @property
    def is_bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    @property
    def is_unpenalised(self) -> np.ndarray:
        return self.alpha * self.factors == 0

    @property
    def is_smooth(self) -> bool:
        """The cost is smooth if it has no L1 term and no bounds."""
        return bool(self.l1_ratio == 0 or self.is_unpenalised.all()) and not self.is_bounded.any()

    @property
    def nearest_zero(self) -> np.ndarray:
        return np.clip(0.0, self.lower, self.upper)

    def centred(self, coef: Buffer) -> Buffer:
        """Remove any shift common to all classes, the last axis, as far as the penalty and the bounds leave it free."""
        xp, by_mean = namespace(coef), self.is_unpenalised | (self.l1_ratio == 0)
        # A median of a whole path takes a sort, so the host works it out only for the lasso.
        median = xp.median(coef, axis=-1) if xp is not np or self.l1_ratio == 1 else 0
        shift = xp.where(by_mean, coef.mean(axis=-1), xp.where(self.l1_ratio == 1, median, 0))
        least, most = coef.max(axis=-1) - self.upper, coef.min(axis=-1) - self.lower
        return coef - xp.where(shift < least, least, xp.where(shift > most, most, shift))[..., None]

    def without_bounds(self) -> "Regularization":
        return self._replace(lower=np.full_like(self.factors, -np.inf), upper=np.full_like(self.factors, np.inf))

    def of(self, columns: np.ndarray) -> "Regularization":
        return Regularization(self.alpha, self.l1_ratio, *(array[columns] for array in self[2:]))


def read_regularization(X: Features, alpha: Any, l1_ratio: Any, penalty_factor: Any, bounds: Any) -> Regularization:
    alpha = float(read_floats(alpha, "alpha", (), non_negative=True))
    factors = 1.0 if penalty_factor is None else _by_name(penalty_factor, "penalty_factor", X)
    factors = read_floats(factors, "penalty_factor", X.shape[1:], non_negative=True, axis="column")
    return Regularization(alpha, read_l1_ratio(l1_ratio), factors, *_read_bounds(bounds, X))


def read_l1_ratio(l1_ratio: Any) -> float:
    ratio = float(read_floats(l1_ratio, "l1_ratio", ()))
    if not 0 <= ratio <= 1:
        raise ValueError(f"l1_ratio must be from 0 (L2 alone) to 1 (L1 alone), but is {ratio:g}.")
    return ratio


def _read_bounds(bounds: Any, X: Features) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        return np.full(X.shape[1], -np.inf), np.full(X.shape[1], np.inf)
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("bounds must be a pair (lower, upper). Each is None, a number, or a number for each column.")
    lower, upper = _read_bound(bounds[0], "lower", -np.inf, X), _read_bound(bounds[1], "upper", np.inf, X)
    if not (possible := (lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        at = possible.argmin()
        raise ValueError(
            f"bounds leave column {X.name(at)!r} no value: lower is {lower[at]:g} and upper is {upper[at]:g}. "
            "Use -inf or inf for no bound."
        )
    return lower, upper


def _read_bound(bound: Any, side: str, none: float, X: Features) -> np.ndarray:
    if isinstance(bound, list | tuple):
        bound = [none if value is None else value for value in bound]
    name = f"The {side} bound"
    array = as_numbers(to_numpy(none if bound is None else _by_name(bound, name, X), name), name).astype(np.float64)
    if array.shape not in ((), X.shape[1:]):
        raise ValueError(f"{name} has shape {array.shape}; expected one number, or {X.shape[1:]}.")
    return np.broadcast_to(array, X.shape[1:])


def _by_name(values: Any, name: str, X: Features) -> Any:
    """Put a pandas Series in the order of X's column names. One that has none of those names goes by position."""
    if not (hasattr(values, "iloc") and X.names and values.index.isin(X.names).any()):
        return values
    if lacking := [column for column in X.names if column not in values.index]:
        raise ValueError(f"{name} is matched to X's columns by name, and has no value for {listing(lacking)}.")
    return values if tuple(values.index) == X.names else values.loc[list(X.names)]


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
    is_exact: bool = False  # whether a column counts that differs from others only by float32's rounding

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
        """The counted rows are those with a nonzero weight, in all processes."""
        return self.peers.sum(self.X.shape[0] if self.weight is None else int(np.count_nonzero(self.weight)))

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
