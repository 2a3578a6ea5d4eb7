"""The alphas of a path."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.diagnostics.aliasing import COLLINEAR, can_examine, flat_directions
from jaxlogit.fitting import default
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.inputs.arrays import read_count, read_floats, to_numpy
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.penalties import group_sums
from jaxlogit.preparation.evaluation import host_scores, null_model, score_gradient
from jaxlogit.preparation.scaling import robust_scaling
from jaxlogit.tracing import in_float64

MOST_WEIGHTS = 2**28  # in all of a path's points together: 2 GB
_TELLING = 5  # standard errors: a column with such a pull has to enter well before the path ends


class Grid(NamedTuple):
    alphas: np.ndarray
    start: Params | None  # the optimum at the first alpha, where it is known

    @property
    def order(self) -> np.ndarray:
        """The alphas are solved in this order, the largest first."""
        return np.argsort(-self.alphas, kind="stable")

    @property
    def descending(self) -> np.ndarray:
        return self.alphas[self.order]

    def extended(self) -> "Grid":
        """Spread as many alphas over three more powers of ten."""
        return self._replace(alphas=self.alphas * np.geomspace(1, 1e-3, len(self.alphas)))


def read_grid(data: Data, alphas: Any, n_alphas: Any, min_ratio: Any, n_paths: int = 1) -> Grid:
    given = None if alphas is None else _read_alphas(alphas)
    count = read_count(n_alphas, "n_alphas", 1) if given is None else len(given)
    if (size := n_paths * count * math.prod(data.theta_shape)) > MOST_WEIGHTS:
        raise ValueError(f"{count:,} alphas make {size:,} weights, and a path's limit is {MOST_WEIGHTS:,}. Use fewer.")
    if given is not None:
        return Grid(given, None)
    ratio = None if min_ratio is None else float(read_floats(min_ratio, "min_ratio", ()))
    if ratio is not None and not 0 < ratio < 1:
        raise ValueError(f"min_ratio must lie between 0 and 1, but is {ratio:g}.")
    if not data.penalty.factors.any():
        raise ValueError("No column is penalised, so alpha changes nothing. Use jl.fit, or change penalty_factor.")
    data = data.at(1.0)
    with in_float64():
        start = _without_weights(data) if data.penalty.l1_ratio else None
        top, usual_ratio = _ridge_range(data) if start is None else _lasso_range(data, start)
    if not np.isfinite(top):
        data.X.require_finite()
    # Where no column can improve on the null model, every alpha gives that model.
    return Grid((top or 1.0) * np.geomspace(1, ratio or usual_ratio, count), start)


def _read_alphas(alphas: Any) -> np.ndarray:
    shape = to_numpy(alphas, "alphas").shape
    if len(shape) > 1:
        raise ValueError(f"alphas has shape {shape}, but must be one list. Pass one of its rows.")
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"alphas must list one or more values, but is {alphas!r}. To set their number, use n_alphas.")
    return read_floats(alphas, "alphas", shape, non_negative=True, axis="position").copy()


def _without_weights(data: Data) -> Params:
    """Return the optimum with every penalised weight at 0, or as near as its bounds allow."""
    free = np.flatnonzero(data.penalty.is_unpenalised)
    fixed = np.where(data.penalty.is_unpenalised, 0, data.penalty.nearest_zero)
    coef = np.multiply.outer(fixed, np.ones(data.labels.score_shape))
    if not len(free) and not fixed.any() and data.offset is None and data.loss.is_logistic:
        return Params(coef, null_model(data)[0][0])
    offset = host_scores(data, Params(coef, 0.0))
    rest = fit_any(replace(data.of(free), offset=offset), None, 1e-15, default.MAX_STEPS).params
    coef[free] = rest.coef
    return Params(coef, rest.intercept)


def _lasso_range(data: Data, start: Params) -> tuple[float, float]:
    """Return the largest alpha of a default L1 grid, and the ratio of the smallest to it.

    The grid runs from the least alpha that holds every penalised weight at `start`, to where most columns are in use.
    """
    penalty, by_score = data.penalty, score_gradient(data, host_scores(data, start))
    with np.errstate(all="ignore"):
        grad = data.X.transposed_product(by_score).reshape(data.X.shape[1], -1)
    rest = penalty.nearest_zero
    pull = np.maximum(-grad.min(axis=1) * (rest < penalty.upper), grad.max(axis=1) * (rest > penalty.lower))
    resistance = penalty.l1_ratio * penalty.l1_factors + (1 - penalty.l1_ratio) * penalty.l2_factors * np.abs(rest)
    entries = np.where(resistance > 0, pull, 0) / (divisor := np.where(resistance > 0, resistance, 1))
    if penalty.groups is not None:
        squares = (resistance > 0) * np.sum((grad / divisor[:, None]) ** 2, axis=1)
        entries = (resistance > 0) * np.sqrt(group_sums(squares, penalty.groups))
    # With next to no L1 the top is out of all proportion, and the bottom must not rise with it.
    ratio = (1e-4 if data.n_counted_rows > data.X.shape[1] else 1e-2) * min(penalty.l1_ratio / 0.05, 1)
    if not 0 < (top := float(entries.max())) < math.inf:
        return top, ratio
    # In raw units, the column with the largest numbers enters long before the others.
    spreads = np.sqrt(data.X.sums_of_squares(data.weights(), data.fit_intercept))
    if (
        data.n_counted_rows > data.X.shape[1]
        and penalty.deviations is None
        and 0 < (first := float(spreads[entries.argmax()])) < math.inf
    ):
        ratio /= 10 ** max(round(math.log10(first / float(np.median(spreads[spreads > 0])))), 0)
    # What is left of nearly collinear columns, such as a year and its square, counts as one more column.
    p = data.X.shape[1]
    flat = flat_directions(data, robust_scaling(data), COLLINEAR) if can_examine(data, p) else np.zeros((p, 0))
    pull = np.append(pull, flat_pull := np.abs(flat.T @ grad).max(axis=1))
    entries = np.append(entries, flat_pull / np.where((held := resistance @ np.abs(flat)) > 0, held, np.inf))
    spreads = np.append(spreads, np.full(len(held), np.sqrt(data.labels.totals.sum())))
    noise = spreads * np.sqrt(data.peers.sum(np.sum(by_score**2)) / by_score[0].size / data.labels.totals.sum())
    if (last := entries[(pull > _TELLING * noise) & (entries > 0)].min(initial=top)) < 3 * ratio * top:
        ratio = 10.0 ** math.floor(math.log10(last / top) - 2)
    return top, ratio


def _ridge_range(data: Data) -> tuple[float, float]:
    """Return the largest alpha of a default L2 grid, and the ratio of the smallest to it.

    The grid runs from where every direction is shrunk by over nine tenths, to where few are shrunk by a hundredth.
    """
    totals, penalised = data.labels.totals, data.penalty.factors > 0
    share = np.max(totals / totals.sum() * (1 - totals / totals.sum()))
    spreads = data.X.sums_of_squares(data.weights(), data.fit_intercept)[penalised] / data.penalty.l2_factors[penalised]
    if not (trace := share * spreads.sum()) > 0:
        return float(trace), 1e-4
    # However many rows there are, a model whose scores have a variance of 1,000 is hardly penalised.
    usual, small = np.quantile(spreads[spreads > 0], [0.5, 0.1], method="lower")
    bottom = 1e-3 * min(spreads.sum(), 100 * len(spreads) * usual) / totals.sum()  # not by a few columns in huge units
    if data.n_counted_rows > data.X.shape[1]:
        bottom = min(bottom, 1e-2 * share * small)
    return float(10 * trace), float(min(bottom / (10 * trace), 1e-3))
