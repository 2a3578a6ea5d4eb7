"""From a stream's start to its optimum, with one pass for each step."""

import math
from typing import Any

import jax
import numpy as np

from jaxlogit.fitting.aliasing import Aliasing, aliasing_in_gram
from jaxlogit.fitting.answers import Answer
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.evaluation import penalty_value
from jaxlogit.fitting.proximal import in_callers_units
from jaxlogit.fitting.proximal_driver import Optima
from jaxlogit.fitting.scaling import power_of_two, robust_scaling
from jaxlogit.fitting.stream.basis import Basis
from jaxlogit.fitting.stream.passes import Stream
from jaxlogit.fitting.stream.start import find_start
from jaxlogit.model import Params
from jaxlogit.optim import Penalty
from jaxlogit.solver.descent import cautious
from jaxlogit.solver.piecemeal import Sums, Wanted, advance, blank_state
from jaxlogit.solver.problem import centred
from jaxlogit.solver.stopping import PERFECT_FIT
from jaxlogit.status import Status

MOST_NEWTON_SIZE = 4200  # its Hessian takes 140 MB
_MOST_CLASS_NEWTON_SIZE = 1500  # with K classes a larger Hessian takes as long as all the steps of L-BFGS
_SETTLED = 0.3  # the most that a step may move a score, for the curvature to hold
_SLOW = 0.1  # a step that leaves more of the distance than this calls for better curvature
_SAMPLE_CAUTION, _EXACT_CAUTION = 16, 4  # how far a decrement on each Hessian may understate the distance
_MOST_FAILURES = 8  # each at least halves the step, and takes a pass
_NOTHING = 1e-6  # of one row's weight, where a single row that opposed separation would leave far more to gain


class Descent:
    """Newton's method on the sample's Hessian while that serves, then on the stream's own; or L-BFGS, if it is large.

    `data` is the sample, with the totals of the whole. Make it and step it with 64-bit types enabled.
    """

    def __init__(self, stream: Stream, data: Data, init: Params | None, tol: float) -> None:
        size, has_classes = math.prod(data.theta_shape), bool(data.labels.score_shape)
        self.is_large = size > (_MOST_CLASS_NEWTON_SIZE if has_classes and not data.can_separate else MOST_NEWTON_SIZE)
        if self.is_large and data.can_separate:
            raise ValueError(
                f"A stream with {size:,} parameters needs a penalty on every column, and rows of every class, as past "
                f"{MOST_NEWTON_SIZE:,} it cannot detect separation. Set alpha."
            )
        unit = float(power_of_two(data.labels.totals.sum() / stream.n_counted_rows))
        self.stream, self.data, self.tol = stream, data, tol
        self.scaling = robust_scaling(stream.sample)._replace(unit=unit)
        self.penalty = self.scaling.unit_penalty(data).times(data.penalty.alpha)
        self.trial, self.curvature, self.needs_gram = find_start(
            stream, self.scaling, self.penalty, init, not self.is_large
        )
        self.is_exact = self.renew = self.curvature is None  # whether the curvature is of all rows; whether it is due
        self.basis = Basis.find(stream.sample, self.scaling) if self.is_exact and not self.is_large else None
        if self.basis:
            self.stream, self.trial = (
                stream._replace(basis=self.basis.matrix),
                np.linalg.solve(self.basis.matrix, self.trial),
            )
            self.penalty = self.penalty._replace(l2=0 * self.penalty.l2)
        self.state: Any = None
        self.aliasing: Aliasing | None = None
        self.base, self.steps, self.distance = self.trial, -1, np.inf

    def step(self) -> Answer:
        """One pass. Its status is `MAX_STEPS` until the fit is done."""
        size, step = 1.0 if self.state is None else float(self.state.size), self.trial - self.base
        sums, self.steps = self._read(step), self.steps + 1
        moves = np.full(2, np.inf) if sums.moves is None or not self.steps else sums.moves / size
        self._advance(sums)
        failures, last, self.distance = int(self.state.failures), self.distance, float(self.state.proposal.distance)
        cost = float(self.state.base.value + _penalty_value(self.penalty, self.state.base.w))
        status = self._verdict(cost, moves, failures)
        if self.is_large:
            self.renew = (self.steps + 2).bit_count() == 1 or failures > 1  # at ever longer intervals
        else:
            self.renew = bool(failures or self.distance > _SLOW * last or (self.is_exact and moves.max() > _SETTLED))
        self.is_exact |= self.renew
        return self._answer(status, self.base if cost <= PERFECT_FIT else step)

    def _read(self, step: np.ndarray) -> Sums:
        wanted = Wanted(moves=self.is_exact, hessian=self.renew, gram=self.needs_gram)
        wanted = Wanted(diagonal=self.renew) if self.is_large else wanted
        in_float32 = not wanted.moves and self.data.tolerance > 1e-8 and self.tol >= 1e-9
        sums = self.stream.sums(self.scaling, np.float32 if in_float32 else np.float64, self.trial, step, wanted)
        if self.state is None and not np.isfinite(sums.value):
            self.data.refuse_overflow()
        if sums.gram is not None:
            self.aliasing, self.needs_gram = _find_aliasing(sums.gram, self.data), False
            self.trial = self.aliasing.fold(self.trial)
            self.penalty = _holding(self.penalty, self.aliasing, self.trial.shape)
        return self.basis.with_penalty(sums, self.trial) if self.basis else sums

    def _advance(self, sums: Sums) -> None:
        self.curvature = sums.curvature if self.renew else self.curvature
        sums, constant = Sums(sums.value, sums.grad, None, self.curvature, None), np.float64(self.data.fit_intercept)
        state = self.state or compiled(blank_state, self.data)(self.trial, sums, self.penalty, constant)
        renew = np.bool_(self.renew or not self.steps)
        trial, self.state = compiled(advance, self.data)(state, self.trial, sums, renew, self.penalty, constant)
        self.base, self.trial = self.base if self.state.failures else self.trial, np.asarray(trial)

    def _verdict(self, cost: float, moves: np.ndarray, failures: int) -> Status:
        """A Newton step that is short in every score proves that an optimum exists. So does the sample's optimum."""
        distance = self.distance * (_EXACT_CAUTION if self.is_exact else _SAMPLE_CAUTION)
        if self.is_large:
            distance = float(_distance_by_diagonal(self.state, self.penalty, self.steps, self.tol))
        is_near, has_landed = distance <= self.tol * cost, not failures and moves.max() <= _SETTLED
        is_stuck = failures >= _MOST_FAILURES or np.array_equal(self.trial, self.base)
        if is_near and (self.is_large or not self.is_exact or has_landed or is_stuck):
            return Status.CONVERGED
        if self.data.can_separate and cost <= PERFECT_FIT:
            return Status.SEPARATED
        # Scores still move, with next to nothing left to gain. An outlier's could yet uncover a lower cost.
        is_spent = self.distance <= max(_NOTHING, 1e-13 * cost)
        if is_near and is_spent and self.renew and not failures and moves[1] <= _SETTLED:
            return Status.SEPARATED if self.data.can_separate else Status.CONVERGED
        return Status.STALLED if is_stuck and self.is_exact else Status.MAX_STEPS

    def _answer(self, status: Status, direction: np.ndarray) -> Answer:
        misfit, theta = np.asarray(self.state.base.value)[None], self.base
        if self.basis:
            misfit, theta, direction = (
                misfit - self.basis.penalty(theta),
                self.basis.matrix @ theta,
                self.basis.matrix @ direction,
            )
        optima = Optima(None, theta.reshape(1, -1), misfit, np.array([self.steps]), [status])
        answer = in_callers_units(optima, self.data, self.scaling).answer(0, self.data.X.shape[1])
        return answer._replace(
            cost=answer.cost + penalty_value(self.data, answer.params.coef),
            aliased=None if self.aliasing is None else self.aliasing.aliased - 1,
            separating=_runaway(direction, self.data) if status is Status.SEPARATED else None,
        )


_penalty_value = jax.jit(Penalty.value)


@jax.jit
def _distance_by_diagonal(state: Any, penalty: Penalty, steps: Any, tol: Any) -> Any:
    residual = penalty.steepest(state.base.w, state.base.grad)
    return cautious(state.proposal.distance, steps, penalty.most_gain(residual), tol)


def _find_aliasing(gram: np.ndarray, data: Data) -> Aliasing:
    free = np.flatnonzero(
        np.concatenate([[data.fit_intercept], data.penalty.is_unpenalised & ~data.penalty.is_bounded])
    )
    return aliasing_in_gram(gram[np.ix_(free, free)], free)


def _holding(penalty: Penalty, aliasing: Aliasing, shape: tuple[int, ...]) -> Penalty:
    """With the aliased terms held at 0."""
    is_held = np.repeat(np.isin(np.arange(shape[0]), aliasing.aliased), math.prod(shape[1:]))
    return penalty._replace(lower=np.where(is_held, 0, penalty.lower), upper=np.where(is_held, 0, penalty.upper))


def _runaway(direction: np.ndarray, data: Data) -> np.ndarray:
    """The unpenalised columns that take part in it, the most prominent first."""
    sizes = np.abs(centred(direction)).reshape(len(direction), -1).max(axis=1)
    order = np.argsort(-sizes[1:], kind="stable")
    return order[((sizes[1:] > 0.01 * sizes.max()) & data.penalty.is_unpenalised)[order]]
