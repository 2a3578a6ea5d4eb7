"""What needs further fits: profile-likelihood intervals, and the cost of dropping terms."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.exact.firth import status_of
from jaxlogit.fitting.exact.likelihood import Likelihood
from jaxlogit.fitting.exact.search import SAME_COST, Search
from jaxlogit.fitting.features import read_features
from jaxlogit.fitting.precision import in_float64
from jaxlogit.fitting.progress import progress_bar
from jaxlogit.fitting.regularization import read_regularization
from jaxlogit.solver.likelihood.profile import profile_ends
from jaxlogit.solver.likelihood.scoring import Scored
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.status import ConvergenceError, ConvergenceWarning, Status

_CHUNK_ENTRIES = 2**21  # held for all the ends that are sought at once


def profile_intervals(optimum: Optimum, contrasts: Any, level: float, firth: bool) -> np.ndarray:
    """The lower and upper end for each contrast: (2, contrasts)."""
    from scipy.special import chdtri

    model = optimum.likelihood.model("A profile-likelihood interval")._replace(pins=optimum.pins)
    both, rise, phi = (
        np.concatenate([-_dense(contrasts), _dense(contrasts)]),
        chdtri(1, 1 - level) / 2,
        optimum.phi.ravel(),
    )
    per_end = len(model.y) * len(optimum.phi) ** 2 * (4 if model.suits_pairs else model.terms.shape[1]) + phi.size**2
    size, ends = max(min(_CHUNK_ENTRIES // per_end, 2 * phi.size), 1), list[float]()
    solve = compiled(profile_ends, optimum.likelihood.data, "firth")
    branches = FirthBranches(optimum) if firth else None

    def ends_from(start: np.ndarray, part: np.ndarray) -> np.ndarray:
        starts, filled = (np.resize(rows, (size, phi.size)) for rows in (start, part))
        return np.asarray(solve(model, phi, starts, filled, rise, firth))[: len(part)]

    with in_float64(), progress_bar(None, len(both), "profiles") as count:
        for part in (both[start : start + size] for start in range(0, len(both), size)):
            ends.extend(branches.ends(ends_from, part, rise) if branches else ends_from(phi, part))
            count(len(part))
    if n_lost := np.isnan(ends).sum():
        warnings.warn(
            f"{n_lost} ends of profile intervals were not found, and are NaN.", ConvergenceWarning, stacklevel=4
        )
    return np.reshape(ends, (2, -1)) * [[-1], [1]]


class FirthBranches:
    """Firth's tests and profiles take the least cost over the branches that his local optima lie on."""

    def __init__(self, optimum: Optimum) -> None:
        self.search, phi = Search(optimum.likelihood, default.MAX_STEPS), optimum.phi.ravel()
        self.is_regular, self.best = self.search.is_regular(phi), self.search.descend(phi)
        self.others = [] if self.is_regular else self.search.optima()[1:]

    def rise(self, contrasts: Any) -> float:
        """What it costs to hold those contrasts at 0, under the whole model's penalty (Heinze and Schemper, 2002)."""
        held = self._held(_dense(contrasts), 0.0)
        _require_success(status_of(held, None, default.MAX_STEPS))
        return float(held.value - self.best.value)

    def ends(self, ends_from: Callable[..., np.ndarray], contrasts: np.ndarray, rise: float) -> np.ndarray:
        """An end moves on for as long as some branch is still under the limit there, or at 0 if that lies beyond."""
        limit = self.best.value + rise - SAME_COST
        starts = [found.phi for found in (self.best, *self.others) if found.value < limit]
        ends = np.fmax.reduce([ends_from(start, contrasts) for start in starts])
        for at, contrast in enumerate([] if self.is_regular else contrasts[:, None]):
            while True:
                places = [place for place in (0.0, ends[at]) if not (place < ends[at] or np.isnan(place))]
                under = next((held for place in places if (held := self._held(contrast, place)).value < limit), None)
                if under is None or (further := ends_from(under.phi, contrast)[0]) <= ends[at]:
                    break
                ends[at] = further
                if np.isnan(further):
                    break
        return ends

    def _held(self, contrasts: np.ndarray, value: float) -> Scored:
        return self.search.held(contrasts, value, [found.phi for found in (self.best, *self.others)], self.is_regular)


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def cost_without(plain: Likelihood, dropped: np.ndarray, null: np.ndarray | None) -> float:
    """The least cost without those of the caller's columns. `plain` has a term for each that is not aliased."""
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
    return replace(plain.data, X=X, penalty=read_regularization(X, 0.0, 0.0, None, None))


def _require_success(status: Status) -> None:
    if status not in (Status.CONVERGED, Status.SEPARATED):
        raise ConvergenceError(f"The fit without those terms failed: {status.message}.")
