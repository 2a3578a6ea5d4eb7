"""The checked penalty of a fit, with its groups and its bounds."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.inputs.arrays import as_numbers, read_floats, to_numpy
from jaxlogit.inputs.features import Features, listing
from jaxlogit.inputs.labels import is_missing, read_ids
from jaxlogit.tracing import namespace


class Regularization(NamedTuple):
    """A Regularization holds a fit's penalty and bounds. Each array has an entry for each column."""

    alpha: float
    l1_ratio: float
    factors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    deviations: np.ndarray | None = None  # if the penalty is on the weights times their columns' standard deviations
    groups: np.ndarray | None = None
    group_sizes: np.ndarray | None = None  # as the caller gave them, whatever columns are left out later

    @property
    def l1_factors(self) -> np.ndarray:
        factors = self.factors if self.deviations is None else self.factors * self.deviations
        return factors if self.group_sizes is None else factors * self.group_sizes**0.5

    @property
    def l2_factors(self) -> np.ndarray:
        return self.factors if self.deviations is None else self.factors * self.deviations**2

    @property
    def ridge(self) -> np.ndarray:
        return self.alpha * (1 - self.l1_ratio) * self.l2_factors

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
        xp, by_mean = namespace(coef), self.is_unpenalised | (self.l1_ratio == 0) | (self.groups is not None)
        # A median of a whole path takes a sort, so the host works it out only for the lasso.
        median = xp.median(coef, axis=-1) if xp is not np or self.l1_ratio == 1 else 0
        shift = xp.where(by_mean, coef.mean(axis=-1), xp.where(self.l1_ratio == 1, median, 0))
        least, most = coef.max(axis=-1) - self.upper, coef.min(axis=-1) - self.lower
        return coef - xp.where(shift < least, least, xp.where(shift > most, most, shift))[..., None]

    def without_bounds(self) -> "Regularization":
        return self._replace(lower=np.full_like(self.factors, -np.inf), upper=np.full_like(self.factors, np.inf))

    def of(self, columns: np.ndarray) -> "Regularization":
        arrays: Any = (None if own is None else own[columns] for own in self[2:])
        return Regularization(self.alpha, self.l1_ratio, *arrays)

    def after_free_columns(self, count: int) -> "Regularization":
        """Put that many columns first, with no penalty and no bounds."""
        xp = namespace(*self[2:])
        arrays: Any = (
            None if own is None else xp.concatenate([xp.full(count, fill, own.dtype), own])
            for own, fill in zip(self[2:], (0, -np.inf, np.inf, 1, 0, 1), strict=True)
        )
        return Regularization(self.alpha, self.l1_ratio, *arrays)


def read_regularization(
    X: Features,
    alpha: Any = 0.0,
    l1_ratio: Any = 0.0,
    penalty_factor: Any = None,
    bounds: Any = None,
    penalty_groups: Any = None,
) -> Regularization:
    alpha = float(read_floats(alpha, "alpha", (), non_negative=True))
    factors = 1.0 if penalty_factor is None else by_name(penalty_factor, "penalty_factor", X)
    factors = read_floats(factors, "penalty_factor", X.shape[1:], non_negative=True, axis="column")
    penalty = Regularization(alpha, read_l1_ratio(l1_ratio), factors, *_read_bounds(bounds, X))
    if penalty_groups is None:
        return penalty
    if penalty.is_bounded.any():
        raise ValueError("penalty_groups cannot be combined with bounds. Leave out one of them.")
    labels = to_numpy(by_name(penalty_groups, "penalty_groups", X), "penalty_groups")
    if labels.shape != X.shape[1:]:
        raise ValueError(f"penalty_groups has shape {labels.shape}; expected a label for each of {X.shape[1]} columns.")
    if (missing := is_missing(labels.astype(object))).any():
        raise ValueError(
            f"penalty_groups has no label for column {X.name(missing.argmax())!r}. Give it one of its own."
        )
    groups = read_ids(labels, "penalty_groups", X.shape[1]).astype(np.int32)
    return penalty._replace(groups=groups, group_sizes=np.bincount(groups)[groups].astype(np.float64))


def require_l1_for_groups(penalty: Regularization) -> None:
    if penalty.groups is not None and not penalty.l1_ratio:
        raise ValueError("penalty_groups changes the L1 term, but l1_ratio is 0. For the group lasso, set l1_ratio=1.")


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
    array = as_numbers(to_numpy(none if bound is None else by_name(bound, name, X), name), name).astype(np.float64)
    if array.shape not in ((), X.shape[1:]):
        raise ValueError(f"{name} has shape {array.shape}; expected one number, or {X.shape[1:]}.")
    return np.broadcast_to(array, X.shape[1:])


def by_name(values: Any, name: str, X: Features) -> Any:
    """Put a pandas Series in the order of X's column names. One that has none of those names goes by position."""
    if not (hasattr(values, "iloc") and X.names and values.index.isin(X.names).any()):
        return values
    if lacking := [column for column in X.names if column not in values.index]:
        raise ValueError(f"{name} is matched to X's columns by name, and has no value for {listing(lacking)}.")
    return values if tuple(values.index) == X.names else values.loc[list(X.names)]
