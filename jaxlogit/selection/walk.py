"""Solving a list of alphas, each from the optimum of the one before."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.proximal import follow_path
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import PathSegment
from jaxlogit.preparation.placement import DesignCache
from jaxlogit.tracing import in_float64

_MOST_RIDGE_TERMS = 800  # past this, an L2 path gains more from the smooth solver's cheaper forms of curvature


def walk(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[PathSegment]:
    """For descending alphas. Between segments the caller has control, and may go on from another thread."""
    for part in (alphas[alphas > 0], alphas[alphas == 0]):
        if not len(part):
            continue
        penalty = data.at(part[0]).penalty
        one_by_one = penalty.is_smooth and (part[0] == 0 or math.prod(data.theta_shape) > _MOST_RIDGE_TERMS)
        segments = (_one_by_one if one_by_one else follow_path)(data, cache, part, init, tol, max_steps)
        while segment := _next_in_float64(segments):
            yield segment
            last = segment
        init = last.answer(-1, data.X.shape[1]).params


def counted(segments: Iterable[PathSegment], count: Callable[[int], Any]) -> Iterator[PathSegment]:
    for segment in segments:
        count(len(segment.status))
        yield segment


def _next_in_float64(segments: Iterator[PathSegment]) -> PathSegment | None:
    with in_float64():
        return next(segments, None)


def _one_by_one(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[PathSegment]:
    spent = 0
    for alpha in alphas:
        answer = default.fit_default(data.at(alpha), cache, init, tol, max_steps, history=False, spent=spent)
        init, spent = answer.params, max(spent, answer.steps)
        yield PathSegment.of(answer)
