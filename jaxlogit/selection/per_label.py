"""Paths and searches for several labels on one X."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxlogit.execution.jobs import Count
from jaxlogit.fitting.multilabel import fit_together, stacked_fits
from jaxlogit.fitting.refits import LEAST_LANES, Refitter
from jaxlogit.fitting.result import Fit
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.placement import padded_shape
from jaxlogit.selection.results import Path
from jaxlogit.solver.traced.batching import batch_plan
from jaxlogit.solver.traced.task import Layout

_SHARED = "scoring", "l1_ratios", "test_rows", "classes", "feature_names"


@dataclass(frozen=True, eq=False, repr=False)
class PerLabel:
    """A PerLabel holds a path or a search for each label, from `multilabel=True`. Index it for one of them.

    It has their attributes and methods, with an axis for the labels first. So a search's `fit` is a batch of fits.

    >>> X = np.linspace(-2, 2, 40)[:, None]
    >>> paths = jl.fit_path(X, np.c_[X > 0, np.sin(9 * X) > 0], multilabel=True, n_alphas=5)
    >>> paths.coef.shape, paths[1].coef.shape
    ((2, 5, 1), (5, 1))
    """

    labels: tuple[Any, ...]
    results: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.results)

    def __getitem__(self, index: int) -> Any:
        return self.results[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("results", "labels"):
            raise AttributeError(name)
        values = [getattr(result, name) for result in self.results]
        if callable(values[0]):
            return partial(_call_each, values)
        if isinstance(values[0], Fit | Path):
            return stacked_fits(values) if isinstance(values[0], Fit) else PerLabel(self.labels, tuple(values))
        return values[0] if name in _SHARED or values[0] is None else np.array(values)

    def __repr__(self) -> str:
        return (
            f"{type(self[0]).__name__} for each of {len(self):,} labels: {listing(self.labels)}. The first:\n{self[0]}"
        )


def _call_each(methods: list[Any], *args: Any, **options: Any) -> np.ndarray:
    if np.ndim(offset := options.get("offset", 0)) != 2:
        return np.stack([method(*args, **options) for method in methods])
    pairs = zip(methods, np.asarray(offset).T, strict=True)
    return np.stack([method(*args, **options | {"offset": own}) for method, own in pairs])


def can_walk_together(labels: list[Data]) -> bool:
    """Tell whether the labels' fits at each alpha would share their passes over X."""
    first = labels[0].at(1.0)
    if len(labels) < LEAST_LANES or not first.penalty.is_smooth or first.X.shape[1] > first.n_rows:
        return False
    layout = Layout(padded_shape(first), has_exact_curvature=first.loss.has_exact_curvature)
    return batch_plan(layout, shares_X=True) is not None


def walk_together(
    labels: list[Data], alphas: np.ndarray, tol: float | None, max_steps: int, count: Count
) -> list[Answer]:
    """Fit each label's path, for descending alphas (labels, alphas), one batch of labels at a time."""
    refitter = Refitter(labels[0], None, tol, max_steps, None, alphas)
    points, starts = [], None
    for column in alphas.T:
        points.append(fit_together(refitter, list(map(Data.at, labels, column)), starts, count))
        starts = [answer.params for answer in points[-1]]
    return [Answer.stack(*answers) for answers in zip(*points, strict=True)]
