"""The change of units between the caller's columns and the solver's. It alters the route, never the answer."""

import math
from typing import NamedTuple

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features, SparseFeatures
from jaxlogit.model import Params
from jaxlogit.optim import Penalty
from jaxlogit.optim.proximal.groups import AnyPenalty, GroupPenalty
from jaxlogit.penalties import renumbered
from jaxlogit.solver.problem import centred
from jaxlogit.status import Status
from jaxlogit.tracing import namespace

SAMPLE_ROWS = 27  # rough medians are enough: the curvature does the exact scaling


class Scaling(NamedTuple):
    """A Scaling holds the change from the caller's units to the solver's.

    The solver sees the columns `(x - centre) * scale`, and the weights and the cost divided by `unit`.
    """

    centre: Buffer
    scale: Buffer  # 0 for a column that is left out
    unit: Buffer

    def of(self, columns: np.ndarray) -> "Scaling":
        return Scaling(self.centre[columns], self.scale[columns], self.unit)

    def without(self, is_left_out: np.ndarray) -> "Scaling":
        return self._replace(scale=np.where(is_left_out, 0, self.scale))

    def terms(self, rows: np.ndarray, constant: float = 1.0) -> np.ndarray:
        """Standardise some rows on the host, in float64, and put the intercept's constant before them."""
        terms = np.empty((len(rows), 1 + len(self.scale)))
        terms[:, 0] = constant
        np.multiply(rows - self.centre, self.scale, out=terms[:, 1:])
        return terms

    def ridge(self, data: Data) -> Buffer:
        """Return the L2 strength of each term, intercept first. One that is left out gets 1, to hold it at 0."""
        xp = namespace(self.scale, data.penalty.factors)
        by_column = xp.where(self.scale > 0, data.penalty.ridge / self.unit * self.scale * self.scale, 1)
        return xp.concatenate([xp.full(1, 0 if data.fit_intercept else 1, by_column.dtype), by_column])

    def unit_penalty(self, data: Data) -> AnyPenalty:
        """Return the penalty on each term of theta, at an alpha of 1."""
        penalty, scale, xp = data.penalty, self.scale, namespace(data.penalty.factors)

        def by_term(first: float, rest: Buffer) -> Buffer:
            return xp.repeat(xp.concatenate([xp.full(1, first, rest.dtype), rest]), math.prod(data.labels.score_shape))

        reach, ratio = np.inf if data.fit_intercept else 0, penalty.l1_ratio
        with np.errstate(over="ignore"):
            l1, l2 = (factors * scale / self.unit for factors in (penalty.l1_factors, penalty.l2_factors))
            by_column = ratio * l1, (1 - ratio) * l2 * scale, penalty.lower / scale, penalty.upper / scale
        sides = list(map(by_term, (0, 0, -reach, reach), by_column))
        if penalty.groups is None:
            return Penalty(*sides)
        return GroupPenalty._make([*sides, renumbered(by_term(0, penalty.groups))])

    def shift(self, coef: Buffer) -> Buffer:
        """Return `centre @ coef`, but not by BLAS, whose threads would then spin on the cores that XLA needs."""
        return (coef.T * self.centre).sum(axis=-1)

    def blurs(self, coef: np.ndarray, tol: float) -> np.ndarray:
        """Tell whether float64 loses the share `tol` of the cost in the caller's units. `coef` is (..., p, scores).

        The intercept has to cancel `centre @ coef`, and an error of e in it can add e² / 2 of the cost.
        """
        cancelled = np.einsum("p,...pk->...k", np.abs(self.centre), np.abs(coef)).max(axis=-1)
        return (np.spacing(cancelled) / 2) ** 2 / 2 > tol

    def to_theta(self, params: Params) -> Buffer:
        xp = namespace(self.scale, params.coef)
        coef = (params.coef.T / xp.where(self.scale > 0, self.scale, np.inf)).T
        return xp.concatenate([(params.intercept + self.shift(params.coef))[None], coef])

    def unscaled(self, tables: np.ndarray) -> Params:
        """Undo the standardising of thetas that are stacked as (..., 1 + p, scores)."""
        coef = tables[..., 1:, :] * self.scale[:, None] + 0.0  # adding 0 turns -0.0 into 0.0
        return Params(coef, tables[..., 0, :] - np.einsum("p,...pk->...k", self.centre, coef))

    def to_params(self, theta: np.ndarray) -> Params:
        coef, intercept = self.unscaled(centred(theta).reshape(len(theta), -1))
        return Params(coef, intercept) if theta.ndim == 2 else Params(coef[:, 0], intercept[0])


def converged_or_rounded(params: Params, scaling: Scaling, tol: float) -> Status:
    """Return the status of an optimum, once it is in the caller's units."""
    return Status.ROUNDED if scaling.blurs(params.coef.reshape(-1, params.intercept.size), tol) else Status.CONVERGED


def no_scaling(data: Data) -> Scaling:
    return Scaling(np.zeros(data.X.shape[1]), np.ones(data.X.shape[1]), 1.0)


def robust_scaling(data: Data) -> Scaling:
    """Centre on a value from the column and scale by a power of two, so that constant columns become exactly 0."""
    rows = spread_rows(data, SAMPLE_ROWS)
    if isinstance(data.X, SparseFeatures):
        centre, spread = _sparse_units(data.X, np.resize(rows, SAMPLE_ROWS), data.fit_intercept)
    else:
        sample = data.peers.concatenate(data.X.rows(rows))
        picks = np.arange(SAMPLE_ROWS) * max(len(sample) // SAMPLE_ROWS, 1) % len(sample)
        centre, spread = _units(data.X, sample[picks], data.fit_intercept)
    unit = 1.0 if data.weight is None else float(power_of_two(data.mean_weight))
    # Stretching a penalised column multiplies its penalty, which has to stay within the range of float32.
    least = 1e-8 * (data.penalty.ridge / unit) ** 0.5 + 1e-300
    spread = np.maximum(spread, least)
    return Scaling(centre, 1 / power_of_two(spread), unit)


def _units(X: Features, sample: np.ndarray, centring: bool) -> tuple[np.ndarray, np.ndarray]:
    sample = sample.astype(np.float64, copy=False)
    if not np.isfinite(sample).all():
        X.require_finite()
    return rough_units(sample, centring)


def rough_units(sample: Buffer, centring: bool) -> tuple[Buffer, Buffer]:
    """Estimate each column's centre and spread, from `SAMPLE_ROWS` rows."""
    xp = namespace(sample)
    centre = _rough_median(sample) if centring else xp.zeros_like(sample[0])
    deviations = abs(sample - centre[None])
    # Not their own median, which is tiny where half the values are equal.
    deviations = deviations.reshape(3, len(sample) // 3, sample.shape[1]).max(axis=0)
    usual, largest = _rough_median(deviations), deviations.max(axis=0)
    return centre, xp.where(usual > 0, usual, xp.where(largest > 0, largest, 1))


def _rough_median(sample: Buffer) -> Buffer:
    """Approximate each column's median by medians of medians of three rows.

    On a wide table that is several times quicker than a sort.
    """
    xp = namespace(sample)
    while len(sample) > 1:
        a, b, c = sample.reshape(3, len(sample) // 3, sample.shape[1])
        low, high = xp.minimum(a, b), xp.maximum(a, b)
        sample = xp.minimum(xp.maximum(c, low), high)
    return sample[0]


def _sparse_units(X: SparseFeatures, rows: np.ndarray, centring: bool) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each sparse column's centre and spread.

    A column goes by the median of three entries. It is centred only if it is filled, and far from 0.
    """
    entries, edges = X.by_column.data, X.by_column.indptr
    counts, centre, spread = np.diff(edges), np.zeros(X.shape[1]), np.ones(X.shape[1])
    used = np.flatnonzero(counts)
    places = edges[used] + (counts[used] - 1) * np.arange(3)[:, None] // 2
    median = _rough_median(np.abs(entries[places], dtype=np.float64))
    spread[used] = np.where(median > 0, median, 1)
    if len(filled := np.flatnonzero(counts > 0.8 * X.shape[0])) and centring:
        middle, usual = _units(X, X.by_row[rows][:, filled].toarray(), centring)
        far = np.abs(middle) > 8 * usual
        centre[filled[far]], spread[filled[far]] = middle[far], usual[far]
    return centre, spread


def spread_rows(data: Data, count: int) -> np.ndarray:
    """Pick up to `count` rows of positive weight, spread over the table."""
    live = None if data.weight is None or data.weight.all() else np.flatnonzero(data.weight)
    n = data.X.shape[0] if live is None else len(live)
    picks = np.arange(n) if n <= count else (evenly_spread(count) * n).astype(np.intp)
    return picks if live is None else live[picks]


def evenly_spread(count: int) -> np.ndarray:
    """Return `count` points in [0, 1). Steps of the golden ratio cover it and resonate with no period."""
    return np.arange(count) * 0.6180339887498949 % 1


def power_of_two(values: Buffer) -> Buffer:
    xp = namespace(values)
    return xp.ldexp(xp.full_like(values, 0.5), xp.frexp(values)[1])
