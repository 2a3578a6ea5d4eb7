"""The search for the least of the local optima of Firth's cost, which is not convex.

The penalty rewards a row for keeping its probabilities away from 0 and 1, by more the less the other rows say of its
score. Local optima therefore differ in which of a few such rows, as outliers are, they keep in that way.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.exact.likelihood import Likelihood
from jaxlogit.fitting.factors import inverse_factor
from jaxlogit.fitting.journey import null_model
from jaxlogit.fitting.precision import in_float64
from jaxlogit.fitting.turns import Turns, in_turns
from jaxlogit.model import Params
from jaxlogit.solver.likelihood.scoring import Scored, score, scoring_job

JOB = "Firth's fit"
SAME_COST = 1e-6  # optima that differ by less are taken for one

_BRIEF_STEP = 5e6  # nanoseconds: a fit of such steps is over before anyone would interrupt it
_CONVEX = 1.0  # the cost is convex where no score has a variance over 2, and this leaves room around an optimum
_PLAIN_STEPS = 60  # enough for an outlier's score to double up to 1e15
_SHARES = 1, 0.25, 0.1  # of the way to the plain fit, which under separation lies far beyond Firth's
_ROWS_TRIED = 4  # in each direction, for each round
_score_in_turns = in_turns(scoring_job)


class Search:
    """A search is over all of phi, or where `contrasts @ phi` has some value. Here phi is flat."""

    def __init__(self, likelihood: Likelihood, max_steps: int) -> None:
        self.likelihood, self.model, self.max_steps = likelihood, likelihood.model(JOB), max_steps
        null = null_model(likelihood.data)[0]
        self.null = likelihood.to_phi(Params(null[1:], null[0])).ravel()

    def descend(
        self, start: np.ndarray, free: np.ndarray | None = None, *, firth: bool = True, budget: int = 0
    ) -> Scored:
        """Scoring steps lead from `start` to a local optimum, along the columns of `free` if it is given."""
        inputs = self.model, start, free, np.int32(budget or self.max_steps)
        with in_float64():
            if (step_time := 0.1 * len(self.model.y) * start.size**2) < _BRIEF_STEP:
                found = compiled(score, self.likelihood.data, "firth")(*inputs, firth)
            else:
                found = _score_in_turns(self.likelihood.data, Turns(step_time), *inputs, firth=firth)
        return Scored(*map(np.asarray, found))

    def is_regular(self, phi: np.ndarray) -> bool:
        """Whether the rows determine every score so well that the cost is convex far around that optimum."""
        return bool(self._margins(phi, None)[1].max() <= _CONVEX)

    def optima(self) -> list[Scored]:
        """The local optima that were found are sorted, the best first."""
        first = self.descend(self.null)
        is_done = first.steps >= self.max_steps or self.is_regular(first.phi)
        return [first] if is_done else self._widened([first], self.null, None)

    def held(self, contrasts: np.ndarray, value: float, optima: Iterable[np.ndarray], is_regular: bool) -> Scored:
        """This is the best point at which each of `contrasts @ phi` is `value`, given the free `optima`."""
        size = np.linalg.norm(contrasts, axis=1)
        left, singular, axes = np.linalg.svd(unit := contrasts / size[:, None])
        inverse, free = axes[: len(unit)].T @ (left / singular).T, axes[len(unit) :].T
        null, *starts = (phi - inverse @ (unit @ phi - value / size) for phi in (self.null, *optima))
        found = [self.descend(start, free) for start in starts]
        if not free.size or (is_regular and self.is_regular(found[0].phi)):
            return found[0]
        return self._widened([*found, self.descend(null, free)], null, free)[0]

    def _widened(self, found: list[Scored], null: np.ndarray, free: np.ndarray | None) -> list[Scored]:
        """It starts again on the way to the plain fit, and then near the best optimum for as long as that gains."""
        plain = self.descend(null, free, firth=False, budget=_PLAIN_STEPS).phi
        found = _ranked([*found, *(self.descend(null + share * (plain - null), free) for share in _SHARES)])
        while True:
            best = found[0]
            found = _ranked([*found, *(self.descend(start, free) for start in self._neighbours(best.phi, free))])
            if not found[0].value < best.value - SAME_COST:
                return found

    def _neighbours(self, phi: np.ndarray, free: np.ndarray | None) -> Iterator[np.ndarray]:
        """Each start moves one row's margin at the least cost to the others: in from far out, or out from near 0."""
        margin, variance, directions = self._margins(phi, free)
        weight = np.tile(self.likelihood.data.weights(), len(self.likelihood.others) + 1)
        with np.errstate(all="ignore"):
            leverage = weight * variance / (2 + 2 * np.cosh(margin))
            gain = np.where(np.abs(margin) > 3, np.log1p(weight * variance / 4) / 2 - margin**2 / (2 * variance), -9)
            outward = np.maximum(8, np.sqrt(variance / np.maximum(1 - leverage, 1e-12)))
        for promise, moves in (gain + 2, 2 * np.sign(margin) - margin), (leverage - 0.3, outward):
            for at in np.argsort(-promise)[:_ROWS_TRIED]:
                if promise[at] > 0:
                    yield phi + moves[at] / variance[at] * directions(at)

    def _margins(
        self, phi: np.ndarray, free: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, Callable[[Any], np.ndarray]]:
        """Each row's own class has log-odds against each class, (K · n,), and they have variances.

        The third result gives, for one of them, its covariance with phi.
        """
        likelihood, (n, d) = self.likelihood, self.likelihood.terms.matrix.shape
        terms, own, rows = self.model.terms[:n], likelihood.data.labels.likeliest(), np.arange(n)
        logs = likelihood.logs(phi.reshape(-1, d))
        information = likelihood.information(logs)
        root = inverse_factor(information)[0] if free is None else free @ inverse_factor(free.T @ information @ free)[0]
        white = np.zeros((len(logs), n, root.shape[1]))
        white[likelihood.others] = terms @ root.reshape(len(logs) - 1, d, -1)
        apart = (white[own, rows] - white).reshape(len(logs) * n, -1)
        return (logs[own, rows] - logs).ravel(), np.einsum("ij,ij->i", apart, apart), lambda at: root @ apart[at]


def _ranked(found: list[Scored]) -> list[Scored]:
    """Each optimum is listed once, and a descent that failed only if all did."""
    ranked = sorted((own for own in found if own.gain <= SAME_COST), key=lambda own: float(own.value)) or found[:1]
    return [own for at, own in enumerate(ranked) if not at or own.value > ranked[at - 1].value + SAME_COST]
