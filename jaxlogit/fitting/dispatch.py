"""Choosing between the two default solvers."""

import numpy as np

from jaxlogit.fitting.answers import Answer, Stretch
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.default import fit_default
from jaxlogit.fitting.evaluation import exact_cost
from jaxlogit.fitting.narrowing import Narrowing
from jaxlogit.fitting.placement import Stock
from jaxlogit.fitting.proximal import fit_proximal
from jaxlogit.model import Params


def fit_any(data: Data, init: Params | None, tol: float | None, max_steps: int, history: bool = False) -> Answer:
    """By the default solver for that penalty. Call it with 64-bit types enabled."""
    if narrowing := Narrowing.find(data):
        answer = fit_any(data.of(narrowing.columns), narrowing.narrow(init), tol, max_steps, history)
        return narrowing.widen(Stretch.of(answer)).answer(0, data.X.shape[1])._replace(history=answer.history)
    with Stock(data) as stock:
        answer = fit_stocked(data, stock, init, tol, max_steps, history)
        is_coarse = stock.dtype is np.float32 and data.tolerance < 1e-6
    return answer._replace(cost=exact_cost(data, answer.params)) if is_coarse else answer


def fit_stocked(
    data: Data, stock: Stock, init: Params | None, tol: float | None, max_steps: int, history: bool = False
) -> Answer:
    """The same, on a copy of X that other fits share. The cost may have the rounding of float32 products."""
    return (fit_default if data.penalty.is_smooth else fit_proximal)(data, stock, init, tol, max_steps, history)
