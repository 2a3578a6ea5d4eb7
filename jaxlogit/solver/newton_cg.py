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
from jaxlogit.solver.convergence import NewtonVerdict, judge_newton_step, moves_a_score
from jaxlogit.solver.curvature.hessian import hessian_times, random_gradient
from jaxlogit.solver.passes import cost_and_gradient
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.solve import Solver, survey_curvature
from jaxlogit.status import RUNNING, Status
from jaxlogit.tracing import cond, namespace, select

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

    def observe(last: NewtonVerdict, iterate: Iterate) -> NewtonVerdict:
        uphill, gain, is_solved = iterate.state.inner
        latest[:] = iterate.params, iterate.value
        solver.report(np.int32(1), *latest)
        # The step has been taken, and leaves far less than itself.
        is_settled = ~moves_a_score(problem, iterate.params, uphill / _OVERSTATED)
        return judge_newton_step(last, iterate, goal, gain, is_solved, is_settled, is_finest)

    may_be_concave = problem.loss.may_be_concave
    direction = scale_by_newton_cg(times, preconditioner, 1e-5 if is_finest else 1e-3, may_be_concave)
    loop = Loop(
        WithGradient(partial(cost_and_gradient, problem, centre=True)), with_line_search(direction), solver.summarize
    )
    start = loop.start(found.theta)._replace(step=found.steps, history=found.history)
    first = select(found.steps < goal.max_steps, np.int32(RUNNING), np.int32(Status.MAX_STEPS))
    end, verdict = loop.run(start, NewtonVerdict(first, found.value + np.inf, np.int32(0), np.int32(0)), observe)
    status, step = verdict.status, end.state.inner.uphill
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
