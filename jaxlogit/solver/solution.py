"""Where a solver stopped, and why."""

from typing import NamedTuple

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.optim.loop import History, blank_history
from jaxlogit.solver.leverage import white_noise
from jaxlogit.status import Status
from jaxlogit.tracing import namespace, select

PERFECT_FIT = 1e-11  # a cost this low, with weights of about 1, means that a hyperplane separates the classes


class Solution(NamedTuple):
    """A Solution holds where a solver stopped and why, in the solver's units."""

    theta: Buffer
    value: Buffer
    steps: Buffer
    status: Buffer
    history: History | None
    aliased: Buffer  # (1 + p,): the terms that were left out
    blur: Buffer  # as in `Independent`, if a trace has examined the terms
    probes: Buffer  # random steps with covariance H⁻¹, which tell the rows that H rests on
    probed_distance: Buffer  # estimated cost above the optimum, at the point where the probes were made
    hidden: Buffer  # near 1 if some direction has too little curvature to be seen in this precision
    is_proven: Buffer  # if not, a richer form of curvature could find separation, or a flat way to a lower cost
    sees_aliasing: Buffer  # whether aliased columns would have shown as hidden

    @staticmethod
    def unstarted(theta: Buffer, history_length: int = 0, is_valid: Buffer = np.True_) -> "Solution":
        status = select(is_valid, np.int32(Status.MAX_STEPS), np.int32(Status.INVALID_INPUT))
        zero, none = theta.dtype.type(0), namespace(theta).zeros(len(theta), bool)
        return Solution(
            theta=theta,
            value=zero + np.inf,
            steps=np.int32(0),
            status=status,
            history=blank_history(history_length, theta),
            aliased=none,
            blur=zero,
            probes=white_noise(theta),
            probed_distance=zero + np.inf,
            hidden=zero,
            is_proven=np.True_,
            sees_aliasing=np.False_,
        )

    @property
    def is_unfinished(self) -> Buffer:
        return (self.status == Status.MAX_STEPS) | (self.status == Status.STALLED)

    @property
    def has_ended(self) -> Buffer:
        """A solution has ended if it claims the least cost, at an optimum or at a limit."""
        return (self.status == Status.CONVERGED) | (self.status == Status.SEPARATED)

    @property
    def is_perfect(self) -> Buffer:
        return self.value <= PERFECT_FIT
