"""What needs further fits: profile-likelihood intervals, and the cost of dropping terms."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.estimation.scoring import AT_ZERO, profile
from jaxlogit.estimation.search import SAME_COST, Search
from jaxlogit.execution.jobs import compiled
from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.firth import status_of
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import read_features
from jaxlogit.inputs.penalty import read_regularization
from jaxlogit.optim.backtracking import NewtonRun
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.status import ConvergenceError, ConvergenceWarning, Status
from jaxlogit.threads import chunks
from jaxlogit.tracing import in_float64

_CHUNK_ENTRIES = 2**21  # held for all the ends that are sought at once
_SEPARATED_STEPS = 200  # each leaves about a third of what a separated row adds to the cost
_MOST_DOUBLINGS = 40


class Profiles:
    """A Profiles computes the profile likelihood of an optimum's contrasts.

    Firth's is the best over the branches of his cost.
    """

    def __init__(self, optimum: Optimum, firth: bool) -> None:
        self.optimum, self.phi, self.firth = optimum, optimum.phi.ravel(), firth
        self.search = Search(optimum.likelihood, default.MAX_STEPS, "A profile-likelihood interval")
        self.model = self.search.model._replace(pins=optimum.pins)
        self.is_regular = not firth or self.search.is_regular(self.phi)

    def intervals(self, contrasts: Any, level: float) -> np.ndarray:
        """Return the lower and upper end of each contrast's interval: (2, contrasts)."""
        from scipy.special import chdtri

        both, rise = np.concatenate([-_dense(contrasts), _dense(contrasts)]), chdtri(1, 1 - level) / 2
        with progress_bar(None, len(both), "profiles") as count:
            ends = self._points(self.phi, both, rise, count)[0]
        if not self.is_regular:
            ends = self._outermost(ends, both, rise)
        if n_lost := np.isnan(ends).sum():
            message = f"{n_lost} ends of profile intervals were not found, and are NaN."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return np.reshape(ends, (2, -1)) * [[-1], [1]]

    def rises(self, contrasts: Any) -> np.ndarray:
        """Return the rise in the cost from holding each contrast at 0 in turn."""
        contrasts = _dense(contrasts)
        rises = self._points(self.phi, contrasts, AT_ZERO)[1] if self.is_regular else np.full(len(contrasts), np.nan)
        for at in np.flatnonzero(np.isnan(rises)):
            rises[at] = self.joint_rise(contrasts[[at]])
        return rises

    def joint_rise(self, contrasts: Any) -> float:
        """Return the rise in the cost from holding all the contrasts at 0.

        The penalty is that of the whole model (Heinze and Schemper, 2002).
        """
        held = self._constrained(_dense(contrasts), 0.0)
        _require_success(status_of(held, None, default.MAX_STEPS))
        return float(held.cost - self._optima[0].cost)

    def _points(self, start: np.ndarray, contrasts: np.ndarray, rise: float, count: Any = None) -> np.ndarray:
        """Stack the values and the rises from `profile`, which takes chunks of the contrasts, padded to one size."""
        (n, d), m, parts = self.model.terms.shape, len(self.optimum.phi), [np.zeros((2, 0))]
        per_point = n * m**2 * (4 if self.model.suits_pairs else d) + (m * d) ** 2
        shape = max(min(_CHUNK_ENTRIES // per_point, m * d), 1), m * d
        solve = compiled(profile, self.optimum.likelihood.data, "firth")
        with in_float64():
            for part in (contrasts[rows] for rows in chunks(0, len(contrasts), shape[0])):
                found = solve(
                    self.model, self.phi, np.resize(start, shape), np.resize(part, shape), np.float64(rise), self.firth
                )
                parts.append(np.array(found)[:, : len(part)])
                if count:
                    count(len(part))
        return np.concatenate(parts, axis=1)

    def _outermost(self, ends: np.ndarray, contrasts: np.ndarray, rise: float) -> np.ndarray:
        """Widen the ends to allow for other local optima, since each one under the limit has ends of its own."""
        others = (other for other in self._optima[1:] if other.cost < self._optima[0].cost + rise)
        found = np.array([ends, *(self._points(other.params, contrasts, rise)[0] for other in others)])
        return np.array([self._end(*pair, rise) for pair in zip(contrasts[:, None], found.T, strict=True)])

    def _end(self, contrast: np.ndarray, found: np.ndarray, rise: float) -> float:
        """Return the greatest value that is not rejected. It never passes a rejected 0, so that the test agrees."""
        limit, inside, wall = self._optima[0].cost + rise, float(contrast[0] @ self.phi), np.inf
        if inside < 0:
            inside, wall = (0.0, wall) if self._constrained(contrast, 0.0).cost <= limit else (inside, 0.0)
        end = np.max(found, where=(found >= inside) & (found < wall), initial=inside)
        while (point := self._constrained(contrast, end)).cost < limit - SAME_COST:
            further = self._points(point.params, contrast, rise)[0, 0]
            if not end < further < wall:
                return self._bracketed(contrast, limit, end, wall)
            end = further
        return end

    def _bracketed(self, contrast: np.ndarray, limit: float, inside: float, wall: float) -> float:
        """Find the end by Brent's method, where the compiled steps fail, as at a kink between two branches."""
        from scipy.optimize import brentq

        def excess(value: float) -> float:
            return float(np.nan_to_num(self._constrained(contrast, value).cost - limit, nan=1.0, posinf=1.0))

        step = np.linalg.norm(contrast @ self.optimum.root)
        while excess(outside := min(inside + step, wall)) < 0:
            inside, step = outside, 2 * step
        return brentq(excess, inside, outside, xtol=1e-9 * step)

    def _constrained(self, contrasts: np.ndarray, value: float) -> NewtonRun:
        return self.search.constrained(contrasts, value, [found.params for found in self._optima], self.is_regular)

    @cached_property
    def _optima(self) -> list[NewtonRun]:
        """This list holds the local optima, with the table's own first."""
        first, found = self.search.descend(self.phi), [] if self.is_regular else self.search.optima()
        return [first, *(other for other in found if abs(other.cost - first.cost) > SAME_COST)]


def finite_end(plain: Likelihood, start: np.ndarray, least: float, contrast: Any, sign: float, level: float) -> float:
    """Find the one finite end of the profile interval for a contrast that runs to `sign` times infinity.

    `least` is the infimum of the cost.
    """
    from scipy.optimize import brentq
    from scipy.special import chdtri

    search, contrast = Search(plain, default.MAX_STEPS, "A profile-likelihood interval"), _dense(contrast)

    def excess(value: float) -> float:
        found = search.constrained(contrast, value, [start.ravel()], True, firth=False, budget=_SEPARATED_STEPS)
        return float(found.cost) - least - chdtri(1, 1 - level) / 2

    is_rejected = excess(near := 0.0) > 0
    step = np.linalg.norm(contrast) * (sign if is_rejected else -sign)
    for _ in range(_MOST_DOUBLINGS):
        if (excess(near + step) > 0) != is_rejected:
            return brentq(excess, near, near + step, xtol=1e-9 * abs(step))
        near, step = near + step, 2 * step
    return np.nan


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def cost_without(plain: Likelihood, dropped: np.ndarray, null: np.ndarray | None) -> float:
    """Return the least cost without the caller's columns `dropped`. `plain` has a term for each unaliased column."""
    if plain.whole is None:
        data = _without(plain, dropped, null)
    else:
        data = plain.whole.of(np.delete(np.arange(plain.whole.X.shape[1]), dropped))
    with in_float64():
        answer = fit_any(data, None, 1e-13, default.MAX_STEPS)
    _require_success(answer.status)
    return answer.cost


def _without(plain: Likelihood, dropped: np.ndarray, null: np.ndarray | None) -> Data:
    from scipy.sparse import csr_array, hstack

    matrix, to_raw, from_raw = plain.terms
    is_kept = (abs(to_raw[1:]).sum(axis=0) > 0) & (abs(to_raw[1 + dropped]).sum(axis=0) == 0)
    columns = matrix[:, np.flatnonzero(is_kept)]
    if null is not None:  # an aliased column that rested on the dropped ones now counts
        aliased = np.flatnonzero(abs(to_raw[1:]).sum(axis=1) == 0)
        revived = from_raw @ null[:, null[1 + dropped].any(axis=0) & ~np.isin(aliased, dropped)]
        is_dense = isinstance(matrix, np.ndarray)
        columns = np.hstack([columns, matrix @ revived]) if is_dense else hstack([columns, matrix @ csr_array(revived)])
    X = read_features(columns)
    return replace(plain.data, X=X, penalty=read_regularization(X))


def _require_success(status: Status) -> None:
    if status not in (Status.CONVERGED, Status.SEPARATED):
        raise ConvergenceError(f"The fit without those terms failed: {status.message}.")
