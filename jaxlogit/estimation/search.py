"""The search for the least of the local optima of Firth's cost, which is not convex.

The penalty rewards a row for keeping its probabilities away from 0 and 1, by more the less the other rows say of its
score. Local optima therefore differ in which of a few such rows, as outliers are, they keep in that way.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.estimation.scoring import score, scoring_job
from jaxlogit.execution.jobs import Turns, compiled, in_turns
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.optim.backtracking import NewtonRun
from jaxlogit.preparation.evaluation import null_model
from jaxlogit.tracing import in_float64

JOB = "Firth's fit"
SAME_COST = 1e-6  # optima that differ by less are taken for one

_BRIEF_STEP = 5e6  # nanoseconds: a fit of such steps is over before anyone would interrupt it
# Of a margin, given the other rows. The cost is convex while all are under 2, and in 800 small skewed samples no fit,
# test or profile had a second branch under 12.
_MOST_VARIANCE = 6
_PLAIN_STEPS = 60  # enough for an outlier's score to double up to 1e15
_SHARES = 1, 0.3, 0.1, 0.03  # of the way to the plain fit, which under separation lies far beyond Firth's
_BREADTH, _CONSTRAINED_BREADTH = 4, 2  # a table needs one free search, and three others for each term
_ROWS_TRIED = 4  # in each direction, for each round
_NEAR, _FAR = 2, 8  # margins at which a row has about half of its most curvature, and next to none
_LEAST_GAIN = -2  # that is estimated for bringing a row in; the quadratic model overstates what the others lose
_LEAST_LEVERAGE = 0.3  # of a row that is moved out
_NANOSECONDS = 0.1  # for a step, by row and by entry of the information
_score_in_turns = in_turns(scoring_job)


class _Margins(NamedTuple):
    """A _Margins describes the margins: the log-odds of each row's own class against each class.

    The arrays have an entry for each, (K · n,).
    """

    margin: np.ndarray
    variance: np.ndarray
    leverage: np.ndarray
    weight: np.ndarray
    root: np.ndarray  # root @ white[at] is a margin's covariance with phi
    white: np.ndarray


class Search:
    """A Search seeks local optima over all of phi, or where `contrasts @ phi` has some value. Here phi is flat."""

    def __init__(self, likelihood: Likelihood, max_steps: int, job: str = JOB) -> None:
        self.likelihood, self.model, self.max_steps = likelihood, likelihood.model(job), max_steps
        null = null_model(likelihood.data)[0]
        self.null = likelihood.to_phi(Params(null[1:], null[0])).ravel()

    def descend(
        self, start: np.ndarray, free: np.ndarray | None = None, *, firth: bool = True, budget: int = 0
    ) -> NewtonRun:
        """Take scoring steps from `start` to a local optimum, along the columns of `free` if it is given."""
        inputs = self.model, start, free, np.int32(budget or self.max_steps)
        with in_float64():
            if (step_time := _NANOSECONDS * len(self.model.y) * start.size**2) < _BRIEF_STEP:
                found = compiled(score, self.likelihood.data, "firth")(*inputs, firth)
            else:
                found = _score_in_turns(self.likelihood.data, Turns(step_time), *inputs, firth=firth)
        return jax.device_get(found)

    def is_regular(self, phi: np.ndarray) -> bool:
        """Tell whether the other rows determine each row's scores so well that the cost has no second branch."""
        margins = self._margins(phi, None)
        return bool(np.all(margins.variance <= _MOST_VARIANCE * (1 - margins.leverage)))

    def optima(self) -> list[NewtonRun]:
        """Search for local optima, and return those found, the best first."""
        first = self.descend(self.null)
        return [first] if self.is_regular(first.params) else self._widened([first], self.null, None, _BREADTH)

    def constrained(
        self, contrasts: np.ndarray, value: float, optima: Iterable[np.ndarray], is_regular: bool, **options: Any
    ) -> NewtonRun:
        """Return the best point at which each of `contrasts @ phi` is `value`, given the unconstrained `optima`."""
        size = np.linalg.norm(contrasts, axis=1)
        left, singular, axes = np.linalg.svd(unit := contrasts / size[:, None])
        inverse, free = axes[: len(unit)].T @ (left / singular).T, axes[len(unit) :].T
        null, *starts = (phi - inverse @ (unit @ phi - value / size) for phi in (self.null, *optima))
        found = [self.descend(start, free, **options) for start in starts]
        if is_regular or not free.size:
            return found[0]
        return self._widened([*found, self.descend(null, free)], null, free, _CONSTRAINED_BREADTH)[0]

    def _widened(
        self, found: list[NewtonRun], null: np.ndarray, free: np.ndarray | None, breadth: int
    ) -> list[NewtonRun]:
        """Seek more optima by restarting on the way to the plain fit, and then near each of the `breadth` best."""
        plain = self.descend(null, free, firth=False, budget=_PLAIN_STEPS).params
        found = _ranked([*found, *(self.descend(null + share * (plain - null), free) for share in _SHARES)])
        explored: list[float] = []
        while fresh := [best for best in found[:breadth] if not np.isclose(best.cost, explored, 0, SAME_COST).any()]:
            explored.append(float(fresh[0].cost))
            found = _ranked([*found, *(self.descend(start, free) for start in self._neighbours(fresh[0].params, free))])
            if not fresh[0].gain <= SAME_COST:
                break
        return found

    def _neighbours(self, phi: np.ndarray, free: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield starts that each move one row's margin at the least cost to the others.

        A margin moves in from far out, or out from near 0.
        """
        margin, variance, leverage, weight, root, white = self._margins(phi, free)
        with np.errstate(all="ignore"):
            # At a margin of 0 the row would add so much to the log-determinant, and so much to the others' cost.
            gain = np.log1p(weight * variance / 4) / 2 - margin**2 / (2 * variance)
            outward = np.maximum(_FAR, np.sqrt(variance / np.maximum(1 - leverage, 1e-12)))
        promise_inward = np.where(np.abs(margin) > _NEAR + 1, gain - _LEAST_GAIN, 0)
        for promise, moves in (promise_inward, _NEAR * np.sign(margin) - margin), (leverage - _LEAST_LEVERAGE, outward):
            for at in np.argsort(-promise)[:_ROWS_TRIED]:
                if promise[at] > 0:
                    yield phi + moves[at] / variance[at] * (root @ white[at])

    def _margins(self, phi: np.ndarray, free: np.ndarray | None) -> _Margins:
        likelihood, (n, d) = self.likelihood, self.likelihood.terms.matrix.shape
        terms, own, rows = self.model.terms[:n], likelihood.data.labels.likeliest(), np.arange(n)
        logs = likelihood.logs(phi.reshape(-1, d))
        information = likelihood.information(phi, logs)
        root = inverse_factor(information)[0] if free is None else free @ inverse_factor(free.T @ information @ free)[0]
        by_class = np.zeros((len(logs), n, root.shape[1]))
        by_class[likelihood.others] = terms @ root.reshape(len(logs) - 1, d, -1)
        white = (by_class[own, rows] - by_class).reshape(len(logs) * n, -1)
        margin, variance = (logs[own, rows] - logs).ravel(), np.einsum("ij,ij->i", white, white)
        weight, odds = np.tile(likelihood.data.weights(), len(logs)), np.exp(-np.abs(margin))
        pair = np.exp(logs[own, rows]) + np.exp(logs)  # the probability that the two classes share
        return _Margins(
            margin, variance, weight * pair.ravel() * odds / (1 + odds) ** 2 * variance, weight, root, white
        )


def _ranked(found: list[NewtonRun]) -> list[NewtonRun]:
    """Return the distinct optima in order of cost, or the first descent if all of them failed."""
    ranked = sorted((own for own in found if own.gain <= SAME_COST), key=lambda own: float(own.cost)) or found[:1]
    return [own for at, own in enumerate(ranked) if not at or own.cost > ranked[at - 1].cost + SAME_COST]
