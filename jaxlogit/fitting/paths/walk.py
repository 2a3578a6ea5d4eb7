"""Solving a list of alphas, each from the optimum of the one before."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.answers import Stretch
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import Stock
from jaxlogit.fitting.proximal import follow_path
from jaxlogit.model import Params
from jaxlogit.tracing import in_float64

_MOST_RIDGE_TERMS = 800  # past this, an L2 path gains more from the smooth solver's cheaper forms of curvature


def walk(
    data: Data, stock: Stock, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[Stretch]:
    """For descending alphas. Between stretches the caller has control, and may go on from another thread."""
    for part in (alphas[alphas > 0], alphas[alphas == 0]):
        if not len(part):
            continue
        penalty = data.at(part[0]).penalty
        one_by_one = penalty.is_smooth and (part[0] == 0 or math.prod(data.theta_shape) > _MOST_RIDGE_TERMS)
        stretches = (_one_by_one if one_by_one else follow_path)(data, stock, part, init, tol, max_steps)
        while stretch := _next_in_float64(stretches):
            yield stretch
            last = stretch
        init = last.answer(-1, data.X.shape[1]).params


def counted(stretches: Iterable[Stretch], count: Callable[[int], Any]) -> Iterator[Stretch]:
    for stretch in stretches:
        count(len(stretch.status))
        yield stretch


def _next_in_float64(stretches: Iterator[Stretch]) -> Stretch | None:
    with in_float64():
        return next(stretches, None)


def _one_by_one(
    data: Data, stock: Stock, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[Stretch]:
    spent = 0
    for alpha in alphas:
        answer = default.fit_default(data.at(alpha), stock, init, tol, max_steps, history=False, spent=spent)
        init, spent = answer.params, max(spent, answer.steps)
        yield Stretch.of(answer)
