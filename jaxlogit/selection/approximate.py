"""Scoring a path by approximate leave-one-out, with no refits."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlogit.inputs.data import Data, by_outcome, observation_weights
from jaxlogit.preparation.answers import Answer, PathSegment
from jaxlogit.preparation.evaluation import log_probabilities
from jaxlogit.selection.leave_one_out import MOST_TERMS, LeaveOneOut, TooManyTerms
from jaxlogit.selection.scoring import Metric
from jaxlogit.status import Status


class Approximation:
    """An Approximation collects a leave-one-out score and its standard error for each fit along a path."""

    def __init__(self, data: Data, weight_kind: str | None, metric: Metric) -> None:
        if data.penalty.l1_ratio == 0 and (size := math.prod(data.theta_shape)) > MOST_TERMS:
            raise TooManyTerms(size)
        self.data, self.metric = by_outcome(data, weight_kind)[0], metric
        self.omitted = observation_weights(self.data, weight_kind)
        self.results: list[tuple[float, float]] = []

    def watch(self, alphas: np.ndarray, segments: Iterable[PathSegment]) -> Iterator[PathSegment]:
        for segment in segments:
            for index in range(len(segment.status)):
                self.results.append(self._score(alphas[len(self.results)], segment.answer(index, self.data.X.shape[1])))
            yield segment

    def _score(self, alpha: float, answer: Answer) -> tuple[float, float]:
        if answer.status is not Status.CONVERGED:  # the step starts from an optimum
            return math.nan, math.nan
        blocks = LeaveOneOut(self.data.at(alpha), answer).omissions(self.omitted, with_steps=False)
        scores = np.concatenate([block.scores for block in blocks])
        assert self.metric.by_class is not None
        by_class = self.metric.by_class(log_probabilities(scores.T)[:, None])[:, 0]
        by_row, weight = (
            np.sum(by_class.T * self.data.labels.shares(np.arange(len(scores))), axis=1),
            self.data.weights(),
        )
        mean, count = np.average(by_row, weights=weight), np.sum(weight / self.omitted)
        variance = np.sum(weight * self.omitted * (by_row - mean) ** 2) * count / (count - 1)
        return float(mean), math.sqrt(variance) / weight.sum()
