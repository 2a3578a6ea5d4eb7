"""The optimum of a traced fit, alone or as a lane of a `vmap`. Its methods are fixed when it is compiled."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import Penalty
from jaxlogit.optim.conjugate import newton_step
from jaxlogit.solver.convergence import Goal, Solution
from jaxlogit.solver.curvature.hessian import hessian_product
from jaxlogit.solver.driver import Attempt, Driver
from jaxlogit.solver.orthogonal import aliased_terms_matter, independent_basis
from jaxlogit.solver.plan import Form, Stage, most_exact, stages
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.follow import Halt, PathSettings, PathState, Position, Tolerances, blank_state, follow
from jaxlogit.solver.proximal.plan import Plan
from jaxlogit.solver.proximal.working_set import WorkingSet, flat_misfit_and_gradient
from jaxlogit.solver.traced.batching import batch_plan, fit_batch, lanes_of_whole_solver
from jaxlogit.solver.traced.lanes import Lanes, any_batched, with_batch_rule
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status, first_that_holds
from jaxlogit.tracing import cond, select


def find_optimum(task: Task, layout: Layout) -> Solution:
    """Solve a traced fit's task. The result has no derivatives: `implicit.attach_derivatives` adds them."""
    return with_batch_rule(partial(fit_alone, layout=layout), partial(_fit_lanes, layout))(jax.lax.stop_gradient(task))


def fit_alone(task: Task, so_far: Solution | None = None, *, layout: Layout) -> Solution:
    so_far = task.unstarted(layout.history_length) if so_far is None else so_far
    return (fit_smooth if task.nonsmooth_penalty is None else fit_nonsmooth)(task, so_far, layout)


def _fit_lanes(layout: Layout, lanes: Lanes) -> Solution:
    alone, chosen = partial(fit_alone, layout=layout), batch_plan(layout, not any_batched(lanes.batched.problem.rows.X))
    if chosen is None:
        return lanes.map(alone, lanes_of_whole_solver(layout))
    found = fit_batch(lanes, chosen, _common_part(lanes))
    return lanes.revise(found, found.is_unfinished, alone) if layout.thorough else found


def _common_part(lanes: Lanes) -> Task:
    """Build a task from what the lanes share, with plain values for the rest."""
    task, own = lanes.pick(jnp.int32(0)), lanes.batched
    problem, rows = task.problem, task.problem.rows
    weight = task.usual_weight if own.problem.rows.weight else rows.weight
    rows = rows._replace(weight=weight, offset=None if own.problem.rows.offset else rows.offset)
    at_alpha_1 = jnp.concatenate([1 - problem.constant[None], jnp.minimum(problem.origin[1] ** 2, 1e30)])
    return task._replace(
        problem=replace(problem, rows=rows, ridge=at_alpha_1 if own.problem.ridge else problem.ridge),
        null=jnp.zeros_like(task.null),
        start=None if own.start else task.start,
    )


class _TracedSource(NamedTuple):
    """A _TracedSource gives the driver a traced fit's problem.

    One QR factorisation gives both the aliased terms and the basis, so that it is compiled once.
    """

    task: Task

    def problem(self, attempt: Attempt, form: Form | None) -> Problem:
        return self.task.problem

    def goal(self, attempt: Attempt) -> Goal:
        return self.task.goal._replace(ceiling=None) if attempt.is_fallback else self.task.goal

    def prepare(self, attempt: Attempt, so_far: Solution) -> tuple[Solution, Array]:
        problem, identity = self.task.problem, jnp.eye(len(so_far.theta), dtype=self.task.problem.dtype)

        def examine() -> tuple[Solution, Array]:
            basis, aliased = independent_basis(problem, so_far.value)
            test = partial(aliased_terms_matter, problem, so_far.value, basis, aliased)
            is_lossy = cond(problem.dtype == jnp.float32 and aliased.any(), test, lambda: so_far.is_lossy)
            theta = jnp.where((aliased == so_far.aliased).all(), so_far.theta, self.task.null)
            start = so_far._replace(theta=theta, aliased=aliased, is_lossy=is_lossy)
            return start, select(attempt.is_orthogonal, basis, identity)

        return cond(attempt.drops_aliased, examine, lambda: (so_far, identity))


@partial(jax.jit, static_argnames="layout")
def fit_smooth(task: Task, so_far: Solution, layout: Layout) -> Solution:
    planned, exact = stages(layout.shape), (Stage(most_exact(layout.shape)),)
    # Where the first method is Newton's it runs as one of the fallbacks, so that one solver is compiled and not two.
    attempts = [Attempt(planned, is_fallback=planned[0].method.is_newton, is_last=not exact[0].method.is_full)]
    if exact[0].method.is_full:  # the basis comes last, since an outlier spoils it
        attempts += [Attempt(exact, drops_aliased=True, is_orthogonal=last, is_last=last) for last in (False, True)]
    driver = Driver(_TracedSource(task), attempts, task.null, may_separate=layout.may_be_free)
    return driver.after_pilot(layout.shape, task.totals, so_far) if task.start is None else driver.solve(so_far)


@partial(jax.jit, static_argnames="layout")
def fit_nonsmooth(task: Task, found: Solution, layout: Layout) -> Solution:
    assert task.nonsmooth_penalty is not None
    l1, l2, lower, upper = (side.reshape(len(task.null), -1) for side in task.nonsmooth_penalty)
    free = (l1[:, 0] == 0) & (l2[:, 0] == 0)
    separated = (task.problem.constant > 0) & jnp.any(task.totals == 0)
    if layout.may_be_free:
        is_plain = free & jnp.isinf(lower[:, 0]) & jnp.isinf(upper[:, 0])
        diagnosis = _diagnose(task, layout, is_plain)
        lower, upper = (jnp.where(diagnosis.aliased[:, None], 0, bound) for bound in (lower, upper))
        found, separated = found._replace(aliased=diagnosis.aliased), separated | (diagnosis.status == Status.SEPARATED)
        # With no penalty and no bounds at all, that fit is the answer.
        is_whole = jnp.all(is_plain[1:]) & (layout.history_length == 0)
        found = optax.tree.where(is_whole, diagnosis._replace(history=found.history), found)
    nonsmooth_penalty = task.nonsmooth_penalty._replace(lower=lower.ravel(), upper=upper.ravel())
    found = found._replace(theta=jnp.clip(found.theta.reshape(lower.shape), lower, upper).reshape(found.theta.shape))
    for plan in layout.plans:
        stage = partial(
            _stage, task, nonsmooth_penalty, plan if plan is not layout.plans[-1] else plan._replace(patience=None)
        )
        found = jax.lax.cond(found.is_unfinished, stage, lambda found: found, found)
    if layout.may_be_free and not all(plan.method.newton for plan in layout.plans):
        gain = partial(_gain_of_free_terms, task.problem, nonsmooth_penalty, found.theta)
        is_due = (found.status == Status.CONVERGED) & (free[1:].sum() > 1)
        is_short = cond(is_due, lambda: ~(gain() <= task.goal.accept * found.value), lambda: is_due)
        found = found._replace(status=jnp.where(is_short, jnp.int32(Status.STALLED), found.status))
    if layout.may_be_free and layout.may_be_bounded:
        unbounded = is_unbounded(found.theta, lower[:, 0], upper[:, 0])
        separated |= _diagnose(task, layout, free & unbounded).status == Status.SEPARATED
    if layout.may_be_free:  # the terms that were left out may have mattered
        is_lossy = found.aliased.any() & (diagnosis.status == Status.STALLED) & found.has_ended
        found = found._replace(status=jnp.where(is_lossy, jnp.int32(Status.STALLED), found.status))
    stopped = (found.status == Status.CONVERGED) | (found.status == Status.STALLED)
    return found._replace(status=jnp.where(separated & stopped, jnp.int32(Status.SEPARATED), found.status))


def _gain_of_free_terms(problem: Problem, penalty: Penalty, theta: Array) -> Array:
    """Find what Newton's step on the unpenalised terms would gain. L-BFGS is blind to a flat direction among them."""
    w, whole = theta.ravel(), WorkingSet.everything(problem, theta.shape)
    free = (penalty.l1 + penalty.l2 == 0) & (penalty.lower < w) & (w < penalty.upper)
    (measure, on_free), times = whole.preconditioner(penalty.l2), hessian_product(problem, theta)
    grad, accuracy = flat_misfit_and_gradient(problem, theta)[1], float(jnp.finfo(problem.dtype).eps) ** 0.6

    def free_times(vector: Array) -> Array:
        return free * times(vector.reshape(theta.shape)).ravel()

    end, is_solved = newton_step(free_times, free * grad, on_free(measure(w), free), accuracy)
    return jnp.where(is_solved, end.gain, jnp.inf)


def is_unbounded(coef: Buffer, lower: Buffer, upper: Buffer) -> Buffer:
    """Tell, for each column, whether it has no bound on the side that its weights have moved to."""
    open_below, open_above = lower == -float("inf"), upper == float("inf")
    if coef.ndim == 2:  # a shift across classes gets any weights inside a single bound
        return open_below | open_above
    return (open_above & (coef > lower)) | (open_below & (coef < upper))


def _diagnose(task: Task, layout: Layout, free: Array) -> Solution:
    """Fit the free terms alone with the smooth solver, as only they can be aliased or can separate the classes."""
    problem = replace(task.problem, ridge=jnp.zeros_like(task.problem.ridge).at[0].set(1 - task.problem.constant))
    part = task._replace(problem=problem.without(~free.at[0].set(True)), nonsmooth_penalty=None, start=None)
    blank, smooth = part.unstarted(), Layout(layout.shape, layout.on_cpu)
    return jax.lax.cond(free[1:].any(), lambda: fit_smooth(part, blank, smooth), lambda: blank)


def _stage(task: Task, nonsmooth_penalty: Penalty, plan: Plan, last: Solution) -> Solution:
    problem, goal, method = task.problem, task.goal, plan.method
    most_steps = jnp.minimum(goal.max_steps, last.steps + (plan.patience or goal.max_steps))
    tight, loose = Tolerances.of(goal, method), Tolerances.of(goal._replace(aim=goal.accept / 2), method)
    one, no_pause = jnp.ones(1, last.theta.dtype), jnp.int32(2**30)

    def attempt(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        last, tries = carry
        # If rounding stops the first try short of its aim, the promised accuracy will do.
        tolerances = optax.tree.where(tries == 0, tight, loose)
        settings = PathSettings(nonsmooth_penalty, one, jnp.int32(1), tolerances, most_steps, no_pause)
        position = Position(last.theta, *flat_misfit_and_gradient(problem, last.theta), last.steps, last.history)
        state = blank_state(problem, last.theta, settings, method) if method.size is None else None
        path = follow(problem, position, state, settings, method)
        return _outcome(path, nonsmooth_penalty, last), tries + 1

    def going(carry: tuple[Solution, Array]) -> Array:
        return (carry[1] == 0) | ((carry[1] == 1) & (carry[0].status == Status.STALLED))

    return jax.lax.while_loop(going, attempt, (last, jnp.int32(0)))[0]


def _outcome(path: PathState, nonsmooth_penalty: Penalty, last: Solution) -> Solution:
    points, position, done = path.points, path.position, path.points.count > 0
    best = points.values[0]
    if points.terms is not None:
        best = jnp.zeros(last.theta.size, best.dtype).at[points.terms[0]].set(best)
    value = position.misfit + nonsmooth_penalty.value(position.theta.ravel())
    status = first_that_holds(
        (~jnp.isfinite(value), Status.INVALID_INPUT),
        (done, Status.CONVERGED),
        (path.halt == Halt.STUCK, Status.STALLED),
        (jnp.bool_(True), Status.MAX_STEPS),
    )
    theta = jnp.where(done, best.reshape(last.theta.shape), position.theta)
    return last._replace(theta=theta, value=value, steps=points.steps[0], status=status, history=position.history)
