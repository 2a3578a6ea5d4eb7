"""The last word on a fit whose curvature left out part of the Hessian: Newton's method, by conjugate gradients.

Such a curvature is blind to some flat directions, and to separation along them. A true Newton step is not: if it moves
no score an optimum exists, and its gain is the distance to it. A loss that is not convex gets the same check.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import optax

from jaxlogit.design import Buffer
from jaxlogit.optim import with_line_search
from jaxlogit.optim.conjugate import newton_step
from jaxlogit.optim.line_search import WithGradient
from jaxlogit.optim.loop import Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.convergence import Solution, moves_a_score
from jaxlogit.solver.curvature.hessian import hessian_times, random_gradient
from jaxlogit.solver.passes import cost_and_gradient
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.solve import Solver, survey_curvature
from jaxlogit.status import RUNNING, Status, first_that_holds
from jaxlogit.tracing import cond, namespace, select

_MOST_STEPS = 60  # an outlier's score gains about 1 in each
_MOST_UNSOLVED = 3  # steps whose equations were not solved
_VANISHED = 1e12  # a row whose score a unit residual moves by 1e10 has no curvature to speak of
_OVERSTATED = 8  # times: a step of 0.08 in a score leaves under 0.01


class NewtonState(NamedTuple):
    """A NewtonState holds the latest Newton direction, its gain, and whether its equations were solved."""

    uphill: Buffer
    gain: Buffer
    is_solved: Buffer


def scale_by_newton_cg(
    times: Callable[[Buffer, Buffer], Buffer],
    preconditioner: Callable[[Buffer], Callable[[Buffer], Buffer]],
    accuracy: float,
    may_be_concave: bool,
) -> optax.GradientTransformation:
    """Turn the gradient into H⁻¹ times it, to that relative residual. `times(params, vector)` multiplies by H."""

    def init(params: Buffer) -> NewtonState:
        return NewtonState(0 * params, params.dtype.type(np.inf), np.False_)

    def update(updates: Buffer, _: NewtonState, params: Buffer) -> tuple[Buffer, NewtonState]:
        end, is_solved = newton_step(partial(times, params), updates, preconditioner(params), accuracy, may_be_concave)
        return end.solution, NewtonState(end.solution, end.gain, is_solved & (end.gain < np.inf))

    return optax.GradientTransformation(init, update)


class _Watch(NamedTuple):
    status: Buffer
    gain: Buffer
    n_unsolved: Buffer

    @property
    def going(self) -> Buffer:
        return self.status == RUNNING


def confirm(solver: Solver, found: Solution) -> Solution:
    """Check a solution by true Newton steps from where that solver stopped.

    Its form of curvature serves as the preconditioner.
    """
    problem, goal, is_finest = solver.problem, solver.goal, solver.problem.dtype == np.float64
    latest = [found.theta, found.value]

    def times(theta: Buffer, vector: Buffer) -> Buffer:
        solver.report(np.int32(0), *latest)  # a step can take minutes
        return hessian_times(problem, theta, vector)

    def preconditioner(theta: Buffer) -> Callable[[Buffer], Buffer]:
        survey = leverage.Survey(found.probes, found.theta, goal.can_separate)
        curvature = survey_curvature(problem, theta, found.value, solver.method, survey, solver.basis)[0]
        return lambda vector: centred(curvature.solve(vector))

    def observe(last: _Watch, iterate: Iterate) -> _Watch:
        (uphill, gain, is_solved), cost = iterate.state.inner, iterate.value
        latest[:] = iterate.params, cost
        solver.report(np.int32(1), *latest)
        is_near, is_stuck = is_solved & (gain <= goal.accept * cost), iterate.state.step_size == 0
        # The step has been taken, and leaves far less than itself.
        is_settled = ~moves_a_score(problem, iterate.params, uphill / _OVERSTATED)
        is_rounding = is_finest & (is_stuck | (gain > last.gain / 1.5)) & (gain <= 1e-13 * cost)
        at_limit = goal.can_separate & is_solved & (gain <= goal.limit * cost)
        # The first step may have been all about other directions than one that separates.
        is_near &= ~goal.can_separate | (last.gain < np.inf) | is_stuck
        n_unsolved = last.n_unsolved + (~is_solved).astype(np.int32)
        status = first_that_holds(
            (goal.is_perfect(iterate) | (at_limit & ~is_settled), Status.SEPARATED),
            (is_near & (is_settled | is_rounding | ~(goal.settles_scores | goal.can_separate)), Status.CONVERGED),
            (iterate.step >= goal.max_steps, Status.MAX_STEPS),
            (is_stuck | (n_unsolved >= _MOST_UNSOLVED) | (iterate.step >= found.steps + _MOST_STEPS), Status.STALLED),
        )
        return _Watch(status, gain, n_unsolved)

    may_be_concave = not (problem.loss.has_exact_curvature or problem.loss.couples_rows)
    direction = scale_by_newton_cg(times, preconditioner, 1e-5 if is_finest else 1e-3, may_be_concave)
    loop = Loop(
        WithGradient(partial(cost_and_gradient, problem, centre=True)), with_line_search(direction), solver.summarize
    )
    start = loop.start(found.theta)._replace(step=found.steps, history=found.history)
    first = select(found.steps < goal.max_steps, np.int32(RUNNING), np.int32(Status.MAX_STEPS))
    end, watch = loop.run(start, _Watch(first, found.value + np.inf, np.int32(0)), observe)
    status, step = watch.status, end.state.inner.uphill
    if is_finest or may_be_concave:
        is_open = (goal.can_separate | may_be_concave) & ((status == Status.CONVERGED) | (status == Status.STALLED))
        probe, _, is_solved = cond(is_open, lambda: _probe(problem, end, direction), lambda: end.state.inner)
        status = select(may_be_concave and is_open & ~is_solved, np.int32(Status.STALLED), status)  # as at a saddle
        # A score that has run far along that direction must not get an allowance to match.
        check = partial(moves_a_score, problem, 1e-6 * end.params, probe / _VANISHED)
        has_vanished = cond(is_finest and is_open & goal.can_separate, check, lambda: np.False_)
        status, step = select(has_vanished, (np.int32(Status.SEPARATED), probe), (status, step))
    runaway = namespace(step).broadcast_to(step, found.probes.shape)
    return found._replace(
        theta=end.params,
        value=end.value,
        steps=end.step,
        status=status,
        history=end.history,
        probes=select(status == Status.SEPARATED, runaway, found.probes),
        is_proven=np.True_,
    )


def _probe(problem: Problem, at: Iterate, direction: optax.GradientTransformation) -> NewtonState:
    """Give the step that random residuals would ask for.

    Steps can run so far along a separating direction that the gradient no longer shows it, but this does. It
    also meets any direction in which the cost is concave.
    """
    return direction.update(random_gradient(problem, at.params), at.state.inner, at.params)[1]
