"""What a bootstrap returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.fitting.result import Fit, aligned, tally
from jaxlogit.inputs.features import listing
from jaxlogit.stats import intervals
from jaxlogit.stats.resamples import Scheme
from jaxlogit.status import ConvergenceWarning, SeparationWarning, Status

_SHOWN_LINES = 30


def read_interval(interval: Any) -> str:
    if not (isinstance(interval, str) and interval.lower() in ("percentile", "bca")):
        raise ValueError(f"interval must be 'percentile' or 'bca', but is {interval!r}.")
    return interval.lower()


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """A Bootstrap holds the estimates from each resample of `jl.bootstrap`, and the intervals that they give.

    `coef` is (resamples, p) or (resamples, p, K), and `intercept` and `status` have an entry for each resample too. A
    term that runs away in a resample is ±infinity there, and one that the resample does not determine is NaN.
    `estimate`, `std_err`, `lower` and `upper` are (1 + p,) or (1 + p, K), in the order of `terms`: the intercept first.
    For ordinal outcomes, the K − 1 thresholds take the intercept's place.

    >>> X = np.linspace(-2, 2, 80)[:, None]
    >>> boot = jl.bootstrap(X, X[:, 0] + 2 * np.sin(100 * X[:, 0]) > 0, n_resamples=200)
    >>> lower, upper = boot.interval("bca", level=0.9)
    >>> boot.terms, lower.shape, float(boot.weights(0).sum())
    (('intercept', 'x0'), (2,), 80.0)
    """

    fit: Fit
    estimate: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray
    status: np.ndarray
    method: str
    level: float
    _acceleration: np.ndarray | None
    _scheme: Scheme | None  # None if it was stored without its rows
    _origins: np.ndarray  # the caller's row for each of the scheme's
    _n_clusters: int | None

    @property
    def terms(self) -> tuple[Any, ...]:
        return self.fit.terms

    @property
    def converged(self) -> np.ndarray:
        """This mask, of shape (resamples,), marks the resamples whose fit converged."""
        return self.status == Status.CONVERGED

    @property
    def n_separated(self) -> int:
        """This count is the number of resamples that have no finite optimum."""
        return int(np.sum(self.status == Status.SEPARATED))

    @property
    def std_err(self) -> np.ndarray:
        """A term's standard error is the standard deviation of its finite estimates."""
        return np.ma.filled(np.ma.masked_invalid(self._draws).std(axis=0, ddof=1), np.nan)

    @property
    def lower(self) -> np.ndarray:
        return self._ends[0]

    @property
    def upper(self) -> np.ndarray:
        return self._ends[1]

    def interval(self, method: str | None = None, *, level: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the intervals' lower and upper ends by another method, "percentile" or "bca", or at another level."""
        level = self.level if level is None else intervals.read_level(level)
        if read_interval(self.method if method is None else method) == "percentile":
            lower, upper = intervals.percentile(self._draws, level)
        elif self._acceleration is None:
            raise ValueError(
                "BCa intervals need each row's influence, which is not known for this fit. Use 'percentile'."
            )
        else:
            lower, upper = intervals.bca(self._draws, level, self.estimate, self._acceleration)
        return lower, upper

    def weights(self, index: int) -> np.ndarray:
        """Return each row's weight in resample `index`: (n,). Under "trials" the row's share of events varies too."""
        if self._scheme is None:
            raise ValueError(
                "weights needs the rows' own weights and clusters, which this bootstrap was stored without. "
                "Keep them with jl.save(result, path, rows=True)."
            )
        draw, most = self._scheme.drawer(), max(2**20 // len(self._origins), 1)
        for first in range(0, position := range(len(self.status))[index], most):
            draw(min(most, position - first))
        return np.bincount(self._origins, draw(1)[0], self.fit.n_rows)

    def troubles(self) -> Iterator[tuple[type[Warning], str]]:
        """Yield a warning class and a message for each problem that a reader of the intervals must know about."""
        draws, total = self._draws.reshape(*self._draws.shape[:1], len(self.terms), -1), len(self.status)

        def named(found: np.ndarray) -> str:
            return listing(term for term, holds in zip(self.terms, found.any(axis=(0, 2)), strict=True) if holds)

        if self.n_separated:
            yield (
                SeparationWarning,
                f"In {self.n_separated:,} of {total:,} resamples the classes are separated, or one is missing. "
                "These terms are infinite there, which the intervals allow for and std_err leaves out: "
                f"{named(np.isinf(draws))}. A small alpha keeps the columns' coefficients finite.",
            )
        if (failed := ~self.converged & (self.status != Status.SEPARATED)).any():
            yield ConvergenceWarning, f"Of {total:,} resamples, these have no estimates: {tally(self.status[failed])}."
        unknown = np.isnan(draws[~failed])
        if (unknown := unknown & ~unknown.all(axis=0)).any():  # those that are aliased in the fit itself are no news
            yield (
                UserWarning,
                f"{unknown.any(axis=(1, 2)).sum():,} of {total:,} resamples lack the rows that determine some terms, "
                "or are separated in a way that leaves their sign free. "
                f"They are NaN there and left out of the intervals: {named(unknown)}.",
            )

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        return self.interval()

    @property
    def _draws(self) -> np.ndarray:
        return np.concatenate(
            [self.intercept[:, None] if self.fit.thresholds is None else self.intercept, self.coef], axis=1
        )

    def __repr__(self) -> str:
        unit = "" if self._n_clusters is None else f" of {self._n_clusters:,} clusters"
        classes = [f" [{label}]" for label in self.fit.classes] if self.coef.ndim == 3 else [""]
        names = [f"{term}{label}" for term in self.terms[:_SHOWN_LINES] for label in classes][:_SHOWN_LINES]
        columns = [column.ravel() for column in (self.estimate, self.std_err, self.lower, self.upper)]
        table = [["", "estimate", "std_err", "lower", "upper"]]
        table += [[name, *(f"{column[at]:.5g}" for column in columns)] for at, name in enumerate(names)]
        if self.fit.uninformative_strata is not None:  # a conditional model has no intercept
            del table[1]
        return "\n".join(
            [
                f"Bootstrap, {len(self.status):,} resamples{unit}: {tally(self.status)}",
                self.fit.describe_classes(),
                f"{100 * self.level:g}% {'BCa' if self.method == 'bca' else 'percentile'} intervals",
                *aligned(table),
                *[f"  ... estimate has shape {self.estimate.shape}"] * (len(columns[0]) > _SHOWN_LINES),
                *[f"aliased columns: {listing(self.fit.aliased or ())}"] * bool(self.fit.aliased),
                *(message for _, message in self.troubles()),
            ]
        )
