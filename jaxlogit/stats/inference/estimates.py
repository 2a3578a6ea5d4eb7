"""Coefficients by name, with predictions for the caller's kind of data."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogit.fitting.result import Fit
from jaxlogit.inputs.features import Features, listing
from jaxlogit.stats.inference.report import Report

PENALISED = "A penalised or bounded fit has no classical standard errors or p-values. For intervals, use jl.bootstrap."


class Encoded(NamedTuple):
    X: Any
    offset: Any
    complete: np.ndarray | None  # the caller's rows that X holds; None for all


class Change(NamedTuple):
    """A Change holds the rows of the fit twice: with one variable lower, and with it higher."""

    name: str
    low: Features
    high: Features
    width: Any = None  # how far apart they are in each row, for a derivative; None for a difference


class Encoder(Protocol):
    """An Encoder turns a dataframe into X, as a formula prescribes."""

    def encode(self, frame: Any, offset: Any) -> Encoded: ...
    def describe(self) -> list[str]: ...
    def changes(self, variables: Any) -> Iterator[Change]: ...

    @property
    def groups(self) -> dict[str, list[str]]: ...
    @property
    def factors(self) -> dict[str, frozenset[Any]]: ...
    @property
    def n_dropped(self) -> int: ...


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Report):
    """An Estimates holds coefficients by term: the part of a `jl.Table` that a penalised fit has too."""

    fit: Fit
    terms: tuple[Hashable, ...]
    classes: Any  # those that the estimates are for
    reference: Any
    estimate: np.ndarray
    _encoder: Encoder | None

    @property
    def odds_ratio(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(self.estimate)

    @property
    def n_dropped(self) -> int:
        """A formula left out this many rows for their missing values."""
        return self._encoder.n_dropped if self._encoder else 0

    @property
    def groups(self) -> dict[str, list[str]]:
        """The groups map each of a formula's terms to the columns that it stands for."""
        return {term: list(columns) for term, columns in self._encoder.groups.items()} if self._encoder else {}

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict probabilities as a fit does. A formula takes a dataframe, and gives NaN for an incomplete row."""
        encoded = self._encode(X, offset)
        return restored(self.fit.predict_proba(encoded.X, offset=encoded.offset), encoded.complete)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict classes as a fit does. A formula takes a dataframe, and gives None for an incomplete row."""
        encoded = self._encode(X, offset)
        return restored(self.fit.predict(encoded.X, offset=encoded.offset), encoded.complete, None)

    def _encode(self, X: Any, offset: Any) -> Encoded:
        return self._encoder.encode(X, offset) if self._encoder else Encoded(X, offset, None)

    def _columns(self) -> dict[str, np.ndarray]:
        return {"estimate": self.estimate, "odds_ratio": self.odds_ratio}

    def _heading(self) -> list[str]:
        penalty = f", alpha = {self.fit.alpha:g}, l1_ratio = {self.fit.l1_ratio:g}" * bool(self.fit.alpha)
        against = f" (the reference is {self.reference!r})" * (len(self.classes) > 1)
        return [
            f"Logistic regression on {self.fit.n_rows:,} rows{penalty}: {self.fit.status}",
            *(self._encoder.describe() if self._encoder else []),
            self.fit.describe_classes() + against,
        ]

    def _footing(self) -> list[str]:
        return [PENALISED]

    def __getattr__(self, name: str) -> Any:
        refused = type(self) is Estimates and name in ("std_err", "z", "p_value", "lower", "upper", "interval")
        raise AttributeError(PENALISED if refused else f"{type(self).__name__} has no attribute {name!r}")


def rows_of(terms: Any, names: tuple[Hashable, ...], groups: dict[str, list[str]]) -> np.ndarray:
    """Return the positions among `names` of one term or several. A formula's term stands for all its columns."""
    known = {name: at for at, name in enumerate(names)}
    columns = [name for term in spelled_as_in(groups, terms) for name in groups.get(term, [term])]
    if unknown := [name for name in columns if name not in known]:
        raise ValueError(f"The table has no term {listing(unknown)}. It has {listing([*groups] or names)}.")
    return np.array([known[name] for name in dict.fromkeys(columns)], np.intp)


def spelled_as_in(groups: dict[str, list[str]], terms: Any) -> list[Any]:
    """Return one term or several as a list, with the formula's own spaces, quotes and order of factors."""
    asked = [terms] if isinstance(terms, str | int | np.integer) else list(terms)

    def factors(term: Any) -> frozenset[str]:
        return frozenset(str(term).replace(" ", "").replace('"', "'").split(":"))

    spelled = {factors(term): term for term in groups}
    return [term if term in groups else spelled.get(factors(term), term) for term in asked]


def restored(values: Any, complete: np.ndarray | None, blank: Any = np.nan) -> Any:
    """Return the values with a row for each of the caller's, and `blank` in the rows that were left out."""
    if complete is None or complete.all():
        return values
    whole = np.full((len(complete), *values.shape[1:]), blank)
    whole[complete] = values
    return whole
