"""Scoring a path by approximate leave-one-out, with no refits."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlogit.inputs.data import Data, by_outcome, observation_weights
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import class_logs, row_losses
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

    def watch(self, alphas: np.ndarray, segments: Iterable[Answer]) -> Iterator[Answer]:
        for segment in segments:
            for index in range(len(segment.status)):
                self.results.append(self._score(alphas[len(self.results)], segment.at(index, self.data.X.shape[1])))
            yield segment

    def _score(self, alpha: float, answer: Answer) -> tuple[float, float]:
        if answer.status is not Status.CONVERGED:  # the step starts from an optimum
            return math.nan, math.nan
        blocks = LeaveOneOut(self.data.at(alpha), answer).omissions(self.omitted, with_steps=False)
        scores = np.concatenate([block.scores for block in blocks])
        assert self.metric.by_class is not None
        labels, weight = self.data.labels, self.data.weights()
        if self.metric.is_own_loss:
            by_row = row_losses(self.data.loss, scores.reshape(-1, *labels.score_shape), labels.targets)
        else:
            by_class = self.metric.by_class(class_logs(self.data, scores.T)[:, None])[:, 0]
            by_row = np.sum(by_class.T * labels.shares(slice(None)), axis=1)
        mean, count = np.average(by_row, weights=weight), np.sum(weight / self.omitted)
        variance = np.sum(weight * self.omitted * (by_row - mean) ** 2) * count / (count - 1)
        return float(mean), math.sqrt(variance) / weight.sum()
