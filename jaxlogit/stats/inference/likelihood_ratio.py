"""What needs further fits: profile-likelihood intervals, and the cost of dropping terms."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.exact.firth import JOB, maximize, status_of
from jaxlogit.fitting.exact.in_place import NO_ROWS
from jaxlogit.fitting.exact.likelihood import Likelihood
from jaxlogit.fitting.features import read_features
from jaxlogit.fitting.precision import in_float64
from jaxlogit.fitting.progress import progress_bar
from jaxlogit.fitting.regularization import read_regularization
from jaxlogit.solver.likelihood.model import Model
from jaxlogit.solver.likelihood.profile import profile_ends
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.status import ConvergenceError, ConvergenceWarning, Status

_CHUNK_ENTRIES = 2**21  # held for all the ends that are sought at once


def profile_intervals(optimum: Optimum, contrasts: Any, level: float, firth: bool) -> np.ndarray:
    """The lower and upper end for each contrast: (2, contrasts)."""
    from scipy.special import chdtri

    model = optimum.likelihood.model("A profile-likelihood interval")._replace(pins=optimum.pins)
    contrasts = contrasts if isinstance(contrasts, np.ndarray) else contrasts.toarray()
    both, ends = np.concatenate([-contrasts, contrasts]), list[float]()
    per_end = (
        len(model.y) * len(optimum.phi) ** 2 * (4 if model.suits_pairs else model.terms.shape[1]) + optimum.phi.size**2
    )
    size = max(min(_CHUNK_ENTRIES // per_end, 2 * optimum.phi.size), 1)
    with in_float64(), progress_bar(None, len(both), "profiles") as count:
        solve, rise = compiled(profile_ends, optimum.likelihood.data, "firth"), chdtri(1, 1 - level) / 2
        for start in range(0, len(both), size):
            part = both[start : start + size]
            filled = np.resize(part, (size, part.shape[1]))
            ends.extend(np.asarray(solve(model, optimum.phi.ravel(), filled, rise, firth))[: len(part)])
            count(len(part))
    if n_lost := np.isnan(ends).sum():
        warnings.warn(
            f"{n_lost} ends of profile intervals were not found, and are NaN.", ConvergenceWarning, stacklevel=4
        )
    return np.reshape(ends, (2, -1)) * [[-1], [1]]


def cost_without(plain: Likelihood, dropped: np.ndarray, null: np.ndarray | None) -> float:
    """The least cost without those of the caller's columns. `plain` has a term for each that is not aliased."""
    if plain.whole is None:
        data = _without(plain, dropped, null)
    elif plain.whole.X.spread is None:
        raise ValueError(NO_ROWS)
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


def firth_rise(optimum: Optimum, contrasts: Any) -> float:
    """What it costs to hold those contrasts at 0, under the whole model's penalty (Heinze and Schemper, 2002)."""
    from scipy.linalg import null_space

    contrasts = contrasts if isinstance(contrasts, np.ndarray) else contrasts.toarray()
    free = null_space(contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True))
    with in_float64():
        held = maximize(optimum.likelihood, free, default.MAX_STEPS, firth=True)
        best = compiled(Model.cost, optimum.likelihood.data, "firth")(
            optimum.likelihood.model(JOB), optimum.phi.ravel(), True
        )
        _require_success(status_of(held, None, default.MAX_STEPS))
        return float(held.value - best)


def _require_success(status: Status) -> None:
    if status not in (Status.CONVERGED, Status.SEPARATED):
        raise ConvergenceError(f"The fit without those terms failed: {status.message}.")
