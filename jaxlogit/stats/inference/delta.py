"""The delta method: any function of the estimates, and mean predictions and their comparisons at chosen values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.inputs.arrays import read_floats
from jaxlogit.inputs.features import Features, listing, read_features
from jaxlogit.inputs.labels import is_missing
from jaxlogit.stats.inference.predictor import Predictor
from jaxlogit.stats.inference.results import Derived, Normal, wald_interval
from jaxlogit.tracing import in_float64

_SCALES = {"difference": "Difference in", "ratio": "Ratio of", "odds_ratio": "Odds ratio of"}
_MOST_CELLS = 10_000  # combinations of values and groups

StdErr = Callable[[np.ndarray], np.ndarray]  # from gradients along the last axis


def of_estimates(function: Callable[[Any], Any], estimate: np.ndarray, std_err: StdErr, level: float) -> Derived:
    """Apply the delta method to a function that returns an array, or a dict of numbers."""
    names: list[Any] = []

    def flat(estimate: Any) -> Any:
        found = function(estimate)
        names[:] = found if isinstance(found, Mapping) else ()
        return jnp.asarray(list(found.values()) if names else found, float)

    # A value that rests on an estimate which is not finite is unknown, whatever stands in for that.
    is_known = np.isfinite(estimate)
    with in_float64():
        point = jnp.asarray(np.where(is_known, estimate, 0.37))
        try:
            with suppress(AttributeError, TypeError):  # of a function that needs JAX's own arrays
                function(np.array(point))  # JAX would clamp an index that is out of range
            values, gradients = np.asarray(flat(point)), np.asarray(jax.jacrev(flat)(point))
        except (IndexError, TypeError) as error:
            error.add_note(
                f"fn takes the estimates by position, in the shape {estimate.shape}, and must use jax.numpy."
            )
            raise
    gradients = gradients.reshape(*values.shape, *estimate.shape)
    values = np.where(gradients[..., ~is_known].any(axis=-1), np.nan, values)
    by_class = gradients.reshape(*values.shape, len(estimate), -1).swapaxes(-1, -2)
    errors = np.where(np.isnan(values), np.nan, std_err(by_class.reshape(*values.shape, -1)))
    if len(names) != values.size:
        names = [", ".join(map(str, index)) or "value" for index in np.ndindex(values.shape)]
    found = values[()], errors[()], *wald_interval(values, errors, level), Normal.p_values(values, errors)
    return Derived(tuple(names), (), *found, level, "A function of the estimates", {})


class Variables(Protocol):
    """Variables give the fit's rows with other values in some of the caller's columns."""

    def values(self, name: Any) -> np.ndarray: ...
    def levels_of(self, name: Any) -> list[Any] | None: ...
    def at(self, settings: Mapping[Any, Any]) -> Features: ...


class Columns(NamedTuple):
    """Columns are the `Variables` of a table that has no formula."""

    X: np.ndarray
    names: tuple[Any, ...]

    def values(self, name: Any) -> np.ndarray:
        return self.X[:, self._position(name)]

    def levels_of(self, name: Any) -> list[Any] | None:
        return [0, 1] if set(self.values(name)) == {0, 1} else None

    def at(self, settings: Mapping[Any, Any]) -> Features:
        X = self.X.copy()
        for name, value in settings.items():
            X[:, self._position(name)] = read_floats(value, f"The value of {name!r}", (len(X),))
        return read_features(X)

    def _position(self, name: Any) -> int:
        if name not in self.names:
            raise ValueError(f"The table has no column {name!r}, only {listing(self.names)}.")
        return self.names.index(name)


class Means(NamedTuple):
    """Means average the predicted probabilities over the fit's rows, with some variables set to chosen values."""

    predictor: Predictor
    variables: Variables
    classes: np.ndarray
    std_err: StdErr
    level: float

    def predictions(self, at: Any, by: Any) -> Derived:
        cells = [(grid, self._mean(X, rows)) for grid, rows, (X,) in self._cells(at, by, [{}])]
        grids, (values, gradients) = [grid for grid, _ in cells], self._split([mean for _, mean in cells])
        errors = self.std_err(gradients)
        lower, upper = np.clip(wald_interval(values, errors, self.level), 0, 1)
        return self._result("Mean predicted", grids, values, errors, lower, upper, Normal.p_values(values, errors))

    def compare(self, variable: Any, scale: Any, at: Any, by: Any) -> Derived:
        if scale not in _SCALES:
            raise ValueError(f"scale must be one of {listing(_SCALES)}, but is {scale!r}.")
        name, values, labels = self._contrasts(variable)
        if name in (at or ()):
            raise ValueError(
                f"{name!r} is being compared, so leave it out of at. Pass {{{name!r}: (from, to)}} instead."
            )
        grids, means = [], []
        for grid, rows, tables in self._cells(at, by, [{name: value} for value in values]):
            base, *others = (self._mean(X, rows) for X in tables)
            grids += [{"contrast": f"{name}: {label}", **grid} for label in labels]
            means += [(base, other) for other in others]
        (low, low_slope), (high, high_slope) = (self._on_scale(scale, side) for side in zip(*means, strict=True))
        gap, errors = high - low, self.std_err(high_slope - low_slope)
        found = gap, errors, *wald_interval(gap, errors, self.level)
        if scale != "difference":  # whose logarithm is nearer to normal
            found = np.exp(gap), np.exp(gap) * errors, *np.exp(found[2:])
        return self._result(f"{_SCALES[scale]} the mean predicted", grids, *found, Normal.p_values(gap, errors))

    def _contrasts(self, variable: Any) -> tuple[Any, list[Any], list[str]]:
        """Return a variable's name, the values that it is set to, and a label for each but the first."""
        if isinstance(variable, Mapping):
            if len(variable) != 1 or np.shape(next(iter(variable.values()))) != (2,):
                raise ValueError("Compare one variable at two values, as in {'age': (50, 60)}.")
            ((name, values),) = variable.items()
        elif (values := self.variables.levels_of(name := variable)) is None:
            return name, [own := self.variables.values(name), own + 1], ["+1"]
        return name, list(values), [f"{value} against {values[0]}" for value in values[1:]]

    def _cells(
        self, at: Any, by: Any, changes: list[dict[Any, Any]]
    ) -> Iterator[tuple[dict[Any, Any], np.ndarray, list[Features]]]:
        """Yield each combination of values and groups, with its rows, and X under each of the `changes`."""
        if not isinstance(at, Mapping | None):
            raise ValueError(f"at must map variables to values, as in {{'age': [40, 60]}}, but is {at!r}.")
        at = {name: list(values) if np.ndim(values) else [values] for name, values in (at or {}).items()}
        if missing := [name for name, values in at.items() if is_missing(np.fromiter(values, object)).any()]:
            raise ValueError(f"at has a missing value for {listing(missing)}.")
        groups: list[tuple[dict[Any, Any], np.ndarray]] = [({}, np.arange(len(self.predictor.shares)))]
        for name in (
            name for name in ([] if by is None else by if isinstance(by, list | tuple) else [by]) if name not in at
        ):
            values = self.variables.values(name)
            levels = self.variables.levels_of(name) or np.unique(values).tolist()
            _require_few(len(groups) * len(levels))
            split = (({**grid, name: level}, rows[values[rows] == level]) for grid, rows in groups for level in levels)
            groups = [(grid, rows) for grid, rows in split if len(rows)]
        _require_few(len(groups) * int(np.prod([len(values) for values in at.values()])))
        for chosen in (dict(zip(at, values, strict=True)) for values in product(*at.values())):
            tables = [self.variables.at(chosen | change) for change in changes]
            yield from ((chosen | grid, rows, tables) for grid, rows in groups)

    def _mean(self, X: Features, rows: np.ndarray) -> np.ndarray:
        shares = self.predictor.shares[rows]
        return self.predictor.total(X if len(rows) == X.shape[0] else X.take(rows), rows, shares / shares.sum())

    def _split(self, means: Any) -> tuple[np.ndarray, np.ndarray]:
        stacked = np.array(means)[:, slice(None) if self._has_classes else 1]
        return stacked[..., 0], self.predictor.in_phi(stacked[..., 1:])

    def _on_scale(self, scale: str, means: Any) -> tuple[np.ndarray, np.ndarray]:
        p, gradients = self._split(means)
        if scale == "difference":
            return p, gradients
        rest = 1 - p if scale == "odds_ratio" else np.ones_like(p)
        with np.errstate(all="ignore"):
            return np.log(p / rest), gradients / (p * rest)[..., None]

    @property
    def _has_classes(self) -> bool:
        return len(self.classes) > 2

    def _result(self, lead: str, grids: list[dict[Any, Any]], *columns: np.ndarray) -> Derived:
        shown = (
            [str(value) if name == "contrast" else f"{name} = {value}" for name, value in grid.items()]
            for grid in grids
        )
        classes = self.classes if self._has_classes else self.classes[1:]
        title = f"{lead} probability of {'each class' if self._has_classes else repr(classes.tolist()[0])}"
        grid = {str(name): [own[name] for own in grids] for name in grids[0]}
        terms, (estimate, errors, lower, upper, p) = tuple(", ".join(parts) or "all rows" for parts in shown), columns
        return Derived(terms, classes, estimate, errors, lower, upper, p, self.level, title, grid)


def _require_few(count: int) -> None:
    if not 0 < count <= _MOST_CELLS:
        raise ValueError(f"at and by make {count:,} combinations; expected from 1 to {_MOST_CELLS:,}.")
