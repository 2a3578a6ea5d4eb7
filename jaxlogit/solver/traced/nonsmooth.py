"""A fit with L1 or bounds under a trace, where the sizes of its working sets are fixed beforehand."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.optim.conjugate import newton_step
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.solver.curvature.hessian import hessian_product
from jaxlogit.solver.orthogonal import MOST_EXAMINED, independent_basis
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.diagnosis import diagnosed, has_empty_class, held_at_zero, is_unbounded
from jaxlogit.solver.proximal.driver import Attempt, ProximalDriver, Run
from jaxlogit.solver.proximal.follow import Position
from jaxlogit.solver.proximal.plan import Plan
from jaxlogit.solver.proximal.working_set import WorkingSet, flat_misfit_and_gradient
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.smooth import fit_smooth
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status
from jaxlogit.tracing import cond, select

# Larger weights on standardised columns cancel each other, along a direction that a damped float32 Hessian cannot see.
_MOST_DAMPED_WEIGHT = 300
_MOST_BLUR = 1e-3  # as in `Independent`: past it the damping outweighs a direction's curvature a thousand times
_WEAK = 1e-5  # of the rows' weight: a stronger L1 term outweighs any pull along such a direction


@partial(jax.jit, static_argnames="layout")
def fit_nonsmooth(task: Task, found: Solution, layout: Layout) -> Solution:
    assert task.nonsmooth_penalty is not None
    n_scores = found.theta.size // len(found.theta)
    l1, l2, lower, upper = (side[::n_scores] for side in task.nonsmooth_penalty[:4])  # the same in each class
    free, separated = l1 + l2 == 0, has_empty_class(task.problem.constant, task.totals)
    if layout.may_be_free:
        is_plain = free & is_unbounded(lower, upper)
        diagnosis = _diagnose(task, layout, is_plain)
        lower, upper = held_at_zero(diagnosis.aliased, lower, upper)
        separated |= diagnosis.status == Status.SEPARATED
        # With no penalty and no bounds at all, that fit is the answer.
        is_whole = jnp.all(is_plain[1:]) & (layout.history_length == 0)
        found = select(is_whole, diagnosis._replace(history=found.history), found._replace(aliased=diagnosis.aliased))
    nonsmooth_penalty = task.nonsmooth_penalty._replace(lower=lower.repeat(n_scores), upper=upper.repeat(n_scores))
    theta, was_unfinished = found.theta, found.is_unfinished
    driver = ProximalDriver(_Ladder(task, list(layout.plans)), nonsmooth_penalty, task.goal.max_steps)
    start = Run.at(Position(theta, found.value, jnp.zeros(theta.size, theta.dtype), found.steps, found.history))
    run, points, status = driver.solve(start, jnp.ones(1, theta.dtype), was_unfinished)
    end = found._replace(theta=points.values.reshape(theta.shape), value=points.cost[0], steps=points.steps[0])
    found = select(was_unfinished, end._replace(status=status, history=run.position.history), found)
    is_unproven = task.problem.dtype == jnp.float32 and _hides_a_direction(task.problem, l1, l2, found)
    if layout.may_be_free and not all(plan.method.newton for plan in layout.plans):
        gain = partial(_gain_of_free_terms, task.problem, nonsmooth_penalty, found.theta)
        is_due = (found.status == Status.CONVERGED) & (free[1:].sum() > 1)
        is_unproven |= cond(is_due, lambda: ~(gain() <= task.goal.accept * found.value), lambda: is_due)
    is_unproven &= (found.status == Status.CONVERGED) & was_unfinished
    found = found._replace(status=jnp.where(is_unproven, jnp.int32(Status.STALLED), found.status))
    if layout.may_be_free and layout.may_be_bounded:
        unbounded = is_unbounded(lower, upper, found.theta)
        separated |= _diagnose(task, layout, free & unbounded).status == Status.SEPARATED
    if layout.may_be_free:  # the terms that were left out may have mattered
        is_lossy = found.aliased.any() & (diagnosis.status == Status.STALLED) & found.has_ended
        found = found._replace(status=jnp.where(is_lossy, jnp.int32(Status.STALLED), found.status))
    return found._replace(status=diagnosed(found.status, separated))


def _hides_a_direction(problem: Problem, l1: Array, l2: Array, found: Solution) -> Array:
    """Tell whether columns in use are too nearly collinear for a damped float32 Hessian, and too weakly penalised."""
    sizes, total = jnp.abs(found.theta.reshape(len(l1), -1)).max(axis=1), jnp.sum(problem.weights())
    is_weak = ((sizes > 0) & (l1 < _WEAK * total)).at[0].set(True)
    is_due = len(l1) <= MOST_EXAMINED and is_weak.sum() > 2

    def examine() -> Array:
        part = replace(problem, ridge=l2.at[0].set(1 - problem.constant)).without(~is_weak)
        return independent_basis(part, found.value).blur > _MOST_BLUR

    return (sizes.max() > _MOST_DAMPED_WEIGHT) | cond(is_due, examine, lambda: jnp.bool_(False))


def _gain_of_free_terms(problem: Problem, penalty: AnyPenalty, theta: Array) -> Array:
    """Find what Newton's step on the unpenalised terms would gain. L-BFGS is blind to a flat direction among them."""
    w, whole = theta.ravel(), WorkingSet.everything(problem, theta.shape)
    free = (penalty.l1 + penalty.l2 == 0) & (penalty.lower < w) & (w < penalty.upper)
    (measure, on_free), times = whole.preconditioner(penalty.l2), hessian_product(problem, theta)
    grad, accuracy = flat_misfit_and_gradient(problem, theta)[1], float(jnp.finfo(problem.dtype).eps) ** 0.6

    def free_times(vector: Array) -> Array:
        return free * times(vector.reshape(theta.shape)).ravel()

    end, is_solved = newton_step(free_times, free * grad, on_free(measure(w), free), accuracy)
    return jnp.where(is_solved, end.gain, jnp.inf)


def _diagnose(task: Task, layout: Layout, free: Array) -> Solution:
    """Fit the free terms alone with the smooth solver, as only they can be aliased or can separate the classes."""
    problem = replace(task.problem, ridge=jnp.zeros_like(task.problem.ridge).at[0].set(1 - task.problem.constant))
    part = task._replace(problem=problem.without(~free.at[0].set(True)), nonsmooth_penalty=None, start=None)
    blank, smooth = part.unstarted(), Layout(layout.shape)
    return jax.lax.cond(free[1:].any(), lambda: fit_smooth(part, blank, smooth), lambda: blank)


class _Ladder(NamedTuple):
    """A _Ladder gives the driver the attempts that were planned for a traced fit, in order."""

    task: Task
    plans: list[Plan]

    def next_attempt(self, last: Run, alphas: Array) -> Attempt | None:
        if not self.plans:
            return None
        plan, goal = self.plans.pop(0), self.task.goal
        if plan.patience and self.plans:
            goal = goal._replace(max_steps=jnp.minimum(goal.max_steps, last.position.steps + plan.patience))
        return Attempt(self.task.problem, plan.method, goal, alphas, may_settle=True)

    def report(self, run: Run) -> None:
        """Do nothing, as a trace has no progress to show."""
