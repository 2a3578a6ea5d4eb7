"""Coefficients by name, with predictions for the caller's kind of data."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogit.extras import require
from jaxlogit.fitting.result import Fit
from jaxlogit.inputs.features import Features, listing
from jaxlogit.stats.inference.report import Report
from jaxlogit.stats.inference.results import OddsRatios

PENALISED = (
    "A penalised or bounded fit has no classical standard errors or p-values. "
    "For intervals, use jl.bootstrap or logit_bootstrap."
)
_NEED_ERRORS = {"std_err", "z", "p_value", "lower", "upper", "interval", "delta", "predictions", "compare", "anova"}
_NO_ODDS = "With a link of its own, the estimates are no log-odds. For an odds ratio, use table.compare."


class Encoded(NamedTuple):
    X: Any
    offset: Any
    complete: np.ndarray | None  # the caller's rows that X holds; None for all
    strata: Any = None


class Change(NamedTuple):
    """A Change holds the rows of the fit twice: with one variable lower, and with it higher."""

    name: str
    low: Features
    high: Features
    width: Any = None  # how far apart they are in each row, for a derivative; None for a difference


class Encoder(Protocol):
    """An Encoder turns a dataframe into X, as a formula prescribes."""

    def encode(self, frame: Any, offset: Any, unseen: str = ...) -> Encoded: ...
    def describe(self) -> list[str]: ...
    def changes(self, variables: Any) -> Iterator[Change]: ...

    @property
    def groups(self) -> dict[str, list[str]]: ...
    @property
    def factors(self) -> dict[str, frozenset[Any]]: ...
    @property
    def n_dropped(self) -> int: ...
    @property
    def references(self) -> dict[str, str]: ...
    @property
    def bases(self) -> list[str]: ...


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
        if self.fit.link is not None:
            raise AttributeError(_NO_ODDS)
        with np.errstate(over="ignore"):
            return np.exp(self.estimate)

    @property
    def all_classes(self) -> np.ndarray:
        """These are all the classes, the reference too, in the order of the columns of `predict_proba`."""
        return self.fit.classes

    @property
    def n_intercepts(self) -> int:
        """This many of the terms come before the columns: the intercept, or the thresholds."""
        return len(self.terms) - len(self.fit.coef)

    def odds_ratios(self) -> OddsRatios:
        """Return each column's odds ratio with its interval, and a row for each factor's reference level.

        It leaves out the columns of splines and polynomials, which `jl.plot.effect` shows as curves.
        """
        if self.fit.link is not None:
            raise ValueError(_NO_ODDS)
        references, bases = (self._encoder.references, self._encoder.bases) if self._encoder else ({}, [])
        names, rows, at = [], [], self.n_intercepts
        groups: dict[Any, Any] = self.groups or {None: self.terms[at:]}
        for term, columns in groups.items():
            if term not in bases:
                names += [*[references.get(term)] * (term in references), *columns]
                rows += [*[-1] * (term in references), *range(at, at + len(columns))]
            at += len(columns)
        blank, is_reference = np.full_like(self.estimate, np.nan), np.array(rows, int) < 0
        estimate, lower, upper, p = (
            getattr(self, name, blank)[rows] for name in ("estimate", "lower", "upper", "p_value")
        )
        estimate[is_reference], lower[is_reference], upper[is_reference], p[is_reference] = 0, np.nan, np.nan, np.nan
        with np.errstate(over="ignore"):
            ratios = np.exp([estimate, lower, upper])
        return OddsRatios(tuple(names), self.classes, *ratios, p, is_reference, getattr(self, "level", None))  # type: ignore[call-arg]

    @property
    def n_dropped(self) -> int:
        """A formula left out this many rows for their missing values."""
        return self._encoder.n_dropped if self._encoder else 0

    @property
    def groups(self) -> dict[str, list[str]]:
        """The groups map each of a formula's terms to the columns that it stands for."""
        return {term: list(columns) for term, columns in self._encoder.groups.items()} if self._encoder else {}

    def predict_proba(
        self, X: Any, *, offset: Any = None, strata: Any = None, unseen: str = "error", as_frame: bool = False
    ) -> Any:
        """Predict probabilities as a fit does: of the event, or of each of `all_classes`.

        A formula takes a dataframe, and gives NaN for an incomplete row. With `unseen="nan"` so it does for a row with
        a level that the fit did not see. `as_frame` gives a pandas dataframe, whose columns are named by class.
        """
        rows, offset, complete, own = self._encode(X, offset, unseen)
        p = restored(self.fit.predict_proba(rows, offset=offset, strata=strata if own is None else own), complete)
        if not as_frame:
            return p
        table, index = np.reshape(p, (len(p), -1)), X.index if hasattr(X, "iloc") else None
        return require("pandas", "as_frame").DataFrame(table, index, self.all_classes[-table.shape[1] :])

    def predict(self, X: Any, *, offset: Any = None, strata: Any = None, unseen: str = "error") -> np.ndarray:
        """Predict classes as a fit does. A formula takes a dataframe, and gives None where `predict_proba` is NaN."""
        rows, offset, complete, own = self._encode(X, offset, unseen)
        return restored(self.fit.predict(rows, offset=offset, strata=strata if own is None else own), complete, None)

    def _encode(self, X: Any, offset: Any, unseen: str = "error") -> Encoded:
        if unseen not in ("error", "nan"):
            raise ValueError(f"unseen must be 'error' or 'nan', but is {unseen!r}.")
        return self._encoder.encode(X, offset, unseen) if self._encoder else Encoded(X, offset, None)

    def _columns(self) -> dict[str, np.ndarray]:
        return {"estimate": self.estimate} | self._ratio_columns("estimate")

    def _ratio_columns(self, *names: str) -> dict[str, np.ndarray]:
        if self.fit.link is not None:
            return {}
        with np.errstate(over="ignore"):
            ratios = {
                "odds_ratio" if name == "estimate" else f"or_{name}": np.exp(getattr(self, name)) for name in names
            }
        for column in ratios.values() if self.fit.thresholds is not None else ():
            column[: self.n_intercepts] = np.nan
        return ratios

    def _heading(self) -> list[str]:
        penalty = f", alpha = {self.fit.alpha:g}, l1_ratio = {self.fit.l1_ratio:g}" * bool(self.fit.alpha)
        against = f" (the reference is {self.reference!r})" * (len(self.classes) > 1)
        return [
            f"{self.fit.model_name} on {self.fit.n_rows:,} rows{penalty}: {self.fit.status}",
            *(self._encoder.describe() if self._encoder else []),
            self.fit.describe_classes() + against,
        ]

    def _footing(self) -> list[str]:
        return [PENALISED]

    def __getattr__(self, name: str) -> Any:
        if name in ("coef", "intercept", "thresholds", "feature_names", "converged", "status"):
            return getattr(self.fit, name)
        if name == "odds_ratio":
            raise AttributeError(_NO_ODDS)
        refused = type(self) is Estimates and name in _NEED_ERRORS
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
