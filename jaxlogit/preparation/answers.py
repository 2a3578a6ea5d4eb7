"""What the solvers hand back, before it is dressed as a result."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.model import Params
from jaxlogit.optim.loop import History
from jaxlogit.status import Status


def stacked(params: Params) -> np.ndarray:
    """Return a new array of the intercept and then the weights."""
    return np.concatenate([np.asarray(params.intercept)[None], params.coef])


class Answer(NamedTuple):
    """An Answer holds what a solver found, on the host and in the caller's units."""

    params: Params
    cost: float
    steps: int
    status: Status
    history: History | None
    aliased: np.ndarray | None = None
    separating: np.ndarray | None = None
    unconfirmed: bool = False  # whether the problem was too large to check its separation exactly
    recorded: Any = None

    @property
    def has_aliased(self) -> bool:
        return self.aliased is not None and len(self.aliased) > 0

    def unaliased(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.aliased is None else np.setdiff1d(columns, self.aliased)

    def continued(self, further: "Answer") -> "Answer":
        """Return the answer of a fit that started from this one, with the steps and the history of both."""
        history = jax.tree.map(lambda old, new: np.concatenate([old, new[1:]]), self.history, further.history)
        return further._replace(steps=self.steps + further.steps, history=history)


class PathSegment(NamedTuple):
    """A PathSegment holds the answers for successive alphas, along the first axis.

    `coef` has only `columns`: the rest are 0.
    """

    columns: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray
    cost: np.ndarray
    steps: np.ndarray
    status: list[Status]
    aliased: np.ndarray | None = None
    separating: np.ndarray | None = None

    @staticmethod
    def of(*answers: Answer) -> "PathSegment":
        coef, intercept, cost, steps = map(
            np.array, zip(*((*own.params, own.cost, own.steps) for own in answers), strict=True)
        )
        status, (aliased, separating) = [own.status for own in answers], answers[-1][5:7]
        return PathSegment(np.arange(coef.shape[1]), coef, intercept, cost, steps, status, aliased, separating)

    def answer(self, index: int, n_columns: int) -> Answer:
        coef = np.zeros((n_columns, *self.coef.shape[2:]))
        coef[self.columns] = self.coef[index]
        ending = float(self.cost[index]), int(self.steps[index]), self.status[index]
        return Answer(Params(coef, self.intercept[index]), *ending, None, self.aliased, self.separating)

    def diagnosis(self) -> Answer:
        """Return an `Answer` without parameters, for the aliased and separating columns that its answers share."""
        return Answer(Params(None, None), np.nan, 0, self.status[0], None, self.aliased, self.separating)
