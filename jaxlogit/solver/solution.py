"""What every solver hands back, in its own units."""

from typing import NamedTuple

import numpy as np

from jaxlogit.control import select
from jaxlogit.design import Buffer
from jaxlogit.optim.loop import History, blank_history
from jaxlogit.solver.leverage import white_noise
from jaxlogit.solver.stopping import PERFECT_FIT
from jaxlogit.status import Status
from jaxlogit.tracing import namespace


class Solution(NamedTuple):
    theta: Buffer
    value: Buffer
    steps: Buffer
    status: Buffer
    history: History | None
    aliased: Buffer  # (1 + p,): the terms that were left out
    separating: Buffer  # (p,): the columns of a separation that the solver's own curvature could not see
    probes: Buffer  # random steps with covariance H⁻¹, which tell the rows that H rests on
    distance: Buffer  # estimated cost above the optimum
    probed_distance: Buffer  # the same, at the point where the probes were made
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
            separating=none[1:],
            probes=white_noise(theta),
            distance=zero + np.inf,
            probed_distance=zero + np.inf,
            hidden=zero,
            is_proven=np.True_,
            sees_aliasing=np.False_,
        )

    @property
    def is_unfinished(self) -> Buffer:
        return (self.status == Status.MAX_STEPS) | (self.status == Status.STALLED)

    @property
    def is_perfect(self) -> Buffer:
        return self.value <= PERFECT_FIT
