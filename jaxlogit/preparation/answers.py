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
    """An Answer holds what any solver found, in the caller's units.

    For several fits, as along a path or in a batch, the first four fields have an entry for each along a first axis.
    """

    params: Params
    cost: Any = np.nan
    steps: Any = 0
    status: Any = Status.CONVERGED
    history: History | None = None
    aliased: np.ndarray | None = None  # the columns' numbers; under a trace, a flag for each column
    separating: np.ndarray | None = None
    unconfirmed: bool = False  # whether the problem was too large to check its separation exactly
    recorded: Any = None
    columns: np.ndarray | None = None  # if given, the weights of several fits are of these alone, and the rest are 0

    @staticmethod
    def stack(*answers: "Answer") -> "Answer":
        """Join single fits. They share the last one's aliased and separating columns."""
        by_fit = [(own.params, own.cost, own.steps, own.status) for own in answers]
        params, cost, steps, status = jax.tree.map(lambda *parts: np.array(parts), *by_fit)
        return Answer(params, cost, steps, status, None, answers[-1].aliased, answers[-1].separating)

    def at(self, index: int, n_columns: int) -> "Answer":
        """Return one of several fits, with a weight for each of `n_columns` columns."""
        (coef, intercept), ending = self.params, (float(self.cost[index]), int(self.steps[index]))
        whole = np.zeros((n_columns, *coef.shape[2:]))
        whole[self.used] = coef[index]
        status = Status(int(self.status[index]))
        return Answer(Params(whole, intercept[index]), *ending, status, None, self.aliased, self.separating)

    def all_weights(self, n_columns: int) -> np.ndarray:
        """Return the weights of several fits for each of `n_columns` columns."""
        whole = np.zeros((len(self.params.coef), n_columns, *self.params.coef.shape[2:]))
        whole[:, self.used] = self.params.coef
        return whole

    @property
    def used(self) -> np.ndarray | slice:
        """The used columns are those that `params.coef` holds."""
        return slice(None) if self.columns is None else self.columns

    def renumbered(self, columns: np.ndarray) -> "Answer":
        """Number the aliased and separating columns as in the table that the fit took `columns` from."""
        aliased, separating = (None if named is None else columns[named] for named in (self.aliased, self.separating))
        return self._replace(aliased=aliased, separating=separating)

    @property
    def has_aliased(self) -> bool:
        return self.aliased is not None and len(self.aliased) > 0

    def unaliased(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.aliased is None else np.setdiff1d(columns, self.aliased)

    def continued(self, further: "Answer") -> "Answer":
        """Return the answer of a fit that started from this one, with the steps and the history of both."""
        history = jax.tree.map(lambda old, new: np.concatenate([old, new[1:]]), self.history, further.history)
        return further._replace(steps=self.steps + further.steps, history=history)


NO_PARAMS = Params(None, None)  # for an answer that only has a cost, or only names columns
