"""How a fit ended, and the errors and warnings that say so."""

from enum import IntEnum
from typing import Any

import numpy as np

from jaxlogit.tracing import select


class Status(IntEnum):
    """A Status says how a fit or a minimisation ended. Only `CONVERGED` means that the result is the optimum.

    >>> jl.Status.MAX_STEPS.message
    'the step budget ran out before the optimum; raise max_steps'
    """

    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    STALLED = 3
    SEPARATED = 4
    NOT_SEPARABLE = 5
    INVALID_INPUT = 6
    ROUNDED = 7

    def __str__(self) -> str:
        return self.name

    @property
    def message(self) -> str:
        """The message says what happened, and what to do about it."""
        return _MESSAGES[self]


RUNNING = -1  # the status inside a loop, never in a result

_MESSAGES = {
    Status.CONVERGED: "the optimum was reached",
    Status.MAX_STEPS: "the step budget ran out before the optimum; raise max_steps",
    Status.DIVERGED: "the optimizer diverged: its last cost is above its first, or not finite; lower the learning rate",
    Status.STALLED: "the steps stopped making progress short of the optimum; rescale extreme values, or raise alpha",
    Status.SEPARATED: "the classes are separated, so the fit diverges and no finite optimum exists; set alpha",
    Status.NOT_SEPARABLE: "the classes are not linearly separable, so the perceptron cannot settle; use jl.fit",
    Status.INVALID_INPUT: "the input is invalid; look for NaN, infinity, negative weights, and labels beyond n_classes",
    Status.ROUNDED: "rounding blurs the scores, as a column is far from 0 for its spread; subtract its mean",
}


def first_that_holds(*outcomes: tuple[Any, Any]) -> Any:
    """Return the status of the first condition that is true, or `RUNNING`."""
    status = np.int32(RUNNING)
    for holds, outcome in reversed(outcomes):
        status = select(holds, np.int32(outcome) if isinstance(outcome, int) else outcome, status)
    return status


class ConvergenceError(RuntimeError):
    """This error is raised when the default solver fails. `.fit` holds its last iterate.

    >>> jl.ConvergenceError("The fit stalled.", fit=jl.fit([[0], [1], [2]], [0, 1, 0])).fit.coef.shape
    (1,)
    """

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class ConvergenceWarning(UserWarning):
    """This warning says that the caller's own optimizer, tolerance, step budget or units fell short of the optimum.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
    ...     print(jl.fit([[0], [1], [2], [3]], [0, 1, 0, 1], max_steps=1).status)
    MAX_STEPS
    """


class SeparationWarning(UserWarning):
    """This warning says that some coefficients have no finite optimum, because they separate the classes.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=jl.SeparationWarning):
    ...     print(jl.fit([[0], [1], [2], [3]], [0, 0, 1, 1]).status)
    SEPARATED
    """
