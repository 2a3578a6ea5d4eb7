"""What leaving out each row would do to a fit, by one Newton step from it (Rad and Maleki, 2020).

The step keeps the active set. It runs on the host, as that set's size changes from fit to fit.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogit.design import summed_gram
from jaxlogit.inputs.data import Data
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer, stacked
from jaxlogit.preparation.evaluation import host_scores, score_gradient, score_hessians
from jaxlogit.preparation.scaling import no_scaling, robust_scaling
from jaxlogit.solver.traced.implicit import active_set
from jaxlogit.threads import chunks
from jaxlogit.tracing import in_float64

MOST_TERMS = 5000  # their Hessian takes 200 MB
_BLOCK_ENTRIES = 2**20  # 8 MB


class NoApproximation(ValueError):
    pass


def require_single_rows(data: Data) -> None:
    if data.origins is not None or data.penalty.groups is not None:
        raise NoApproximation("Leaving out single rows is not implemented for ordinal=True, strata or penalty_groups.")


class TooManyTerms(NoApproximation):
    def __init__(self, count: int) -> None:
        super().__init__(
            f"Leaving rows out needs the Hessian of {count:,} coefficients, and its limit is {MOST_TERMS:,}. "
            "Use fewer columns or an L1 penalty. Under L2 a dense X may be wider, if it has fewer rows than that."
        )


class Omissions(NamedTuple):
    """An Omissions holds the effects of leaving out each row of a block in turn."""

    rows: slice
    scores: np.ndarray  # (m, scores): each row's own, from the fit without it
    leverage: np.ndarray
    steps: np.ndarray  # (m, terms), if asked for: how the fit moves, in units that make the Hessian the identity

    @property
    def distance(self) -> np.ndarray:
        """Cook's distance is infinite for a row without which a coefficient is undetermined."""
        is_needed = (self.leverage > 1 - 1e-8) & (self.scores.shape[1] == 1)
        return np.where(is_needed, np.inf, np.sum(self.steps**2, axis=1) / max(self.steps.shape[1], 1))


class LeaveOneOut:
    def __init__(self, data: Data, answer: Answer) -> None:
        require_single_rows(data)
        self.data, self.params, (n, p) = data, answer.params, data.X.shape
        theta = stacked(self.params).reshape(1 + p, -1)
        penalty = no_scaling(data).unit_penalty(data).times(data.penalty.alpha)
        free = active_set(theta, penalty)
        free[[] if answer.aliased is None else 1 + answer.aliased] = False
        if free.sum() > MOST_TERMS:
            raise TooManyTerms(free.sum())
        self.columns = np.flatnonzero(free[1:].any(axis=1))
        self.free, self.part = free[np.concatenate([[0], 1 + self.columns])].T, data.of(self.columns)
        self.scaling = robust_scaling(self.part)
        self.scores = host_scores(data, self.params).reshape(n, -1)
        with in_float64():
            by_score = score_gradient(replace(data, weight=None), self.scores.reshape(n, *data.labels.score_shape))
        self.by_score = by_score.reshape(n, -1)
        ridge = np.concatenate([[0], self.part.penalty.ridge * self.scaling.scale**2])
        hessian = self._hessian() + np.diag(np.broadcast_to(ridge, self.free.shape)[self.free])
        # Equal columns can share a weight under L1. The damping allows for that, and moves no score.
        self.unwhiten = inverse_factor(hessian * (1 + 1e-12 * np.eye(len(hessian))))[0]

    def omissions(self, weight: np.ndarray, with_steps: bool, linear: bool = False) -> Iterator[Omissions]:
        """Yield, by blocks, the effect of each row in turn losing that much `weight`.

        If `linear`, the Hessian is that of all rows.
        """
        by_class = np.split(self.unwhiten, np.cumsum(self.free.sum(axis=1))[:-1])
        for rows, terms, curvature in self._blocks():
            white = np.stack([terms[:, free] @ part for free, part in zip(self.free, by_class, strict=True)], axis=1)
            covariance, lost = white @ white.mT, weight[rows, None, None]
            share, pull = lost * curvature @ covariance, lost * self.by_score[rows, :, None]
            if not linear:  # a row that alone determines a direction has a share of 1, to within rounding
                rest = (1 + 1e-10) * np.eye(len(self.free)) - share
                pull = pull / rest if len(self.free) == 1 else np.linalg.solve(rest, pull)
            steps = np.sum(white * pull, axis=1) if with_steps else np.zeros(0)
            yield Omissions(rows, self.scores[rows] + (covariance @ pull)[..., 0], np.einsum("nkk->n", share), steps)

    def moves(self, steps: np.ndarray) -> Params:
        """Convert the `steps` of an `Omissions` to changes in the parameters, stacked along a first axis."""
        theta = np.zeros((len(steps), *self.free.shape))
        theta[:, self.free] = steps @ self.unwhiten.T
        coef = np.zeros((len(steps), self.data.X.shape[1], len(self.free)))
        coef[:, self.columns], intercept = self.scaling.unscaled(theta.mT)
        if len(self.free) == 1:
            return Params(coef[..., 0], intercept[:, 0])
        coef = self.data.penalty.centred(self.params.coef + coef) - self.params.coef
        return Params(coef, intercept - intercept.mean(axis=1, keepdims=True))

    def _hessian(self) -> np.ndarray:
        weight = self.data.weights()
        return summed_gram(
            ([terms[:, free] for free in self.free], curvature.T * weight[rows])
            for rows, terms, curvature in self._blocks()
        )

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield each block of rows, its standardised terms, and the Hessian of each row's loss in its scores.

        The Hessians are (m, scores, scores).
        """
        n_scores, n = len(self.free), self.data.X.shape[0]
        size = max(_BLOCK_ENTRIES // (n_scores * (int(self.free.sum()) + n_scores)), 256 // n_scores, 1)
        for rows in chunks(0, n, size):
            terms = self.scaling.terms(self.part.X.rows(rows))
            scores = self.scores[rows].reshape(-1, *self.data.labels.score_shape)
            yield (
                rows,
                terms,
                np.moveaxis(score_hessians(self.data.loss, scores, self.data.labels.targets[rows]), -1, 0),
            )
