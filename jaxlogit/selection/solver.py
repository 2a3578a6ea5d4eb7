"""Paths that share one copy of X, and differ in their weights or their penalty. Each alpha starts from the last."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.execution.jobs import Count
from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import checked, logistic_start
from jaxlogit.fitting.proximal import fit_proximal, follow_path
from jaxlogit.fitting.result import to_fit
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import NO_PARAMS, Answer
from jaxlogit.preparation.placement import DesignCache
from jaxlogit.preparation.reduction import Narrowing, rotate
from jaxlogit.selection.approximate import Approximation
from jaxlogit.selection.folds import Split
from jaxlogit.selection.grid import Grid
from jaxlogit.selection.results import Path
from jaxlogit.selection.scoring import Metric
from jaxlogit.status import Status
from jaxlogit.tracing import in_float64

_MOST_RIDGE_TERMS = 800  # past this, an L2 path gains more from the smooth solver's cheaper forms of curvature


class PathSolver(NamedTuple):
    data: Data  # as rotated or narrowed
    turn_back: Callable[[Answer], Answer]
    cache: DesignCache
    tol: float | None
    max_steps: int
    narrowing: Narrowing | None

    @staticmethod
    def prepare(
        data: Data, alphas: np.ndarray, tol: float | None, max_steps: int, always_rotate: bool = False
    ) -> "PathSolver":
        """Build a solver that serves any of `alphas`, and any l1_ratio up to that of `data`."""
        turn_back: Callable[[Answer], Answer]
        if narrowing := Narrowing.find(data.at(alphas.min())):
            solved, turn_back = data.of(narrowing.columns), narrowing.widen
        else:
            solved, turn_back = rotate(data, alphas, always_rotate)
        return PathSolver(solved, turn_back, DesignCache(solved.at(alphas.max())), tol, max_steps, narrowing)

    def path(self, data: Data, grid: Grid, count: Count, watcher: Approximation | None = None) -> Path:
        solved = replace(self.data, weight=data.weight, labels=data.labels).with_l1_ratio(data.penalty.l1_ratio)
        segments = self._walk(solved, grid.descending, grid.start)
        segments = watcher.watch(grid.descending, segments) if watcher else segments
        return collect(data, grid, map(self.turn_back, counted(segments, count)))

    def score(self, l1_ratio: float, grid: Grid, split: Split, metric: Metric, count: Count) -> tuple[Any, Any]:
        """Fit one fold's path, and return the held-out score and the status at each alpha.

        Each alpha is scaled by the training rows' share of the weight.
        """
        data = self.data.with_l1_ratio(l1_ratio)
        training, scores, status = split.training_data(data), list[float](), list[Status]()
        held_out, alphas = split.held_out(data, metric), grid.descending * split.share(data)
        for segment in counted(self._walk(training, alphas, grid.start), count):
            scores.extend(
                held_out.score(self.turn_back(segment) if data.recoding and data.recoding.n_thresholds else segment)
            )
            status.extend(segment.status)
        as_given = np.argsort(grid.order)
        return np.array(scores)[as_given], np.array(status)[as_given]

    def _walk(self, data: Data, alphas: np.ndarray, start: Params | None) -> Iterator[Answer]:
        start = self.narrowing.narrow(start) if self.narrowing else start
        return walk(data, self.cache, alphas, start, self.tol, self.max_steps)


def collect(data: Data, grid: Grid, segments: Iterable[Answer]) -> Path:
    order, done, length = grid.order, 0, len(grid.alphas)
    coef = np.zeros((length, data.X.shape[1], *data.labels.score_shape))
    intercept, cost = np.zeros((length, *data.labels.score_shape)), np.zeros(length)
    steps, status, details = np.zeros(length, int), np.zeros(length, int), np.empty(length, object)
    for segment in segments:
        at = order[done : done + len(segment.status)]
        coef[at if segment.columns is None else np.ix_(at, segment.columns)], intercept[at] = segment.params
        cost[at], steps[at], status[at] = segment.cost, segment.steps, segment.status
        details[at] = to_fit(Answer(NO_PARAMS, aliased=segment.aliased, separating=segment.separating), data)
        done += len(at)
    params = Params(coef, intercept)
    (coef, intercept), thresholds = data.deliver(data.recoding.decode(params) if data.recoding else (params, None))
    return Path(grid.alphas, coef, intercept, cost, steps, status, tuple(details), thresholds)


def walk(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[Answer]:
    """Fit descending alphas, and yield the path in segments.

    Between segments the caller has control, and may go on from another thread.
    """
    for part in (alphas[alphas > 0], alphas[alphas == 0]):
        if not len(part):
            continue
        if init is None and max_steps:
            with in_float64():
                init = logistic_start(data.at(part[0]), cache)
        penalty = data.at(part[0]).penalty
        one_by_one = part[0] == 0 or (penalty.is_smooth and math.prod(data.theta_shape) > _MOST_RIDGE_TERMS)
        segments = (_one_by_one if one_by_one else follow_path)(data, cache, part, init, tol, max_steps)
        while segment := _next_in_float64(segments):
            yield segment
            last = segment
        init = last.at(-1, data.X.shape[1]).params


def counted(segments: Iterable[Answer], count: Callable[[int], Any]) -> Iterator[Answer]:
    for segment in segments:
        count(len(segment.status))
        yield segment


def _next_in_float64(segments: Iterator[Answer]) -> Answer | None:
    with in_float64():
        return next(segments, None)


def _one_by_one(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[Answer]:
    spent = 0
    for alpha in alphas:
        fit = partial(default.fit_default, spent=spent) if data.at(alpha).penalty.is_smooth else fit_proximal
        answer = checked(data.at(alpha), fit(data.at(alpha), cache, init, tol, max_steps, False), tol, max_steps)
        init, spent = answer.params, max(spent, answer.steps)
        yield Answer.stack(answer)
