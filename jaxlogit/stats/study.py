"""The arguments that every statistic shares, and the fit that it is about."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.fit import report_trouble, require_concrete
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.fitting.result import Fit, to_fit
from jaxlogit.inputs.data import Data, read_weight_kind
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.reading import DATA_OPTIONS, read_data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.reduction import rotate
from jaxlogit.tracing import in_float64

_OPTIONS = [*DATA_OPTIONS, "tol", "max_steps"]


class Rotated(NamedTuple):
    """A Rotated holds a wide ridge problem and its fit in the span of its rows, where the Hessian has their size.

    Any other problem is held as it is.
    """

    data: Data
    answer: Answer
    turn_back: Callable[[Params], Params]  # along a first axis


class Study(NamedTuple):
    data: Data
    weight_kind: str | None
    tol: float | None
    max_steps: int
    progress: bool | None

    def solve(self, data: Data | None = None) -> Answer:
        with in_float64(), step_counter(self.progress, "Fitting"):
            return fit_any(data or self.data, None, self.tol, self.max_steps)

    def rotated(self, data: Data, answer: Answer | None) -> Rotated:
        """Rotate `data` into its row space where that applies, and fit it. `answer` is the fit to `data`, if known."""
        solved, turn_back = rotate(data, np.array([data.penalty.alpha]), always=True)
        answer = answer if answer and solved is data else self.solve(solved)
        return Rotated(solved, answer, lambda params: turn_back(Answer(params)).params)

    def fit(self) -> tuple[Answer, Fit]:
        """Fit the data, with the warnings and errors of `jl.fit`."""
        fit = to_fit(answer := self.solve(), self.data)
        report_trouble(fit, self.data, self.tol, self.max_steps != default.MAX_STEPS, stacklevel=4)
        return answer, fit


def read_study(name: str, X: Any, y: Any, weight_kind: Any, options: dict[str, Any], progress: Any = None) -> Study:
    require_concrete(name)
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise TypeError(f"{name} has no option {listing(unknown)}. Of jl.fit's, it takes {', '.join(_OPTIONS)}.")
    tol, budget = read_budget(
        options.pop("tol", None), options.pop("max_steps", None), default.MAX_STEPS, history=False
    )
    data = read_data(X, y, **options)
    if name not in ("jl.infer", "logit"):
        data.require_one_device(name)
    return Study(data, read_weight_kind(weight_kind, data), tol, budget, None if progress else progress)


def read_clusters(ids: np.ndarray, rows: np.ndarray, data: Data) -> np.ndarray:
    """Return the clusters of those of the caller's rows, numbered from 0 without gaps."""
    if data.recoding and data.recoding.strata is not None:
        strata = data.recoding.strata[rows]
        if np.unique(np.c_[strata, ids[rows]], axis=0).shape[0] > len(np.unique(strata)):
            raise ValueError("cluster splits a stratum. Give all the rows of a stratum the same cluster.")
    clusters = np.unique(ids[rows], return_inverse=True)[1]
    if not clusters.any():
        raise ValueError("cluster has only one label, and at least two clusters are needed.")
    return clusters
