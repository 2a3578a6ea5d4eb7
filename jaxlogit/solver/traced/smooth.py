"""A smooth fit in one precision: the planned methods in turn, and an orthogonal basis if they leave doubt."""

from enum import IntEnum
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver import plan
from jaxlogit.solver.orthogonal import independent_basis
from jaxlogit.solver.pilot import pilot
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.separation import overlooked_separation
from jaxlogit.solver.solve import Solver
from jaxlogit.solver.stopping import HIDDEN
from jaxlogit.solver.traced.task import Found, Layout, Task
from jaxlogit.status import RUNNING, Status, first_that_holds


class _Care(IntEnum):
    """The tries of the most exact method, in order."""

    PLAIN = 0
    WITHOUT_ALIASED = 1
    ORTHOGONAL = 2  # last, since an outlier spoils the basis


@partial(jax.jit, static_argnames="layout")
def fit_smooth(task: Task, so_far: Found, layout: Layout) -> Found:
    stages, exact, probes = plan.stages(layout.shape), plan.most_exact(layout.shape), None
    has_last_resort = exact.form in (Form.JOINT, Form.PER_CLASS)
    if stages[0].method.is_newton:
        return _with_care(task, exact, _Care.PLAIN, so_far)  # so that one solver is compiled, not two
    if task.start is None and (size := plan.pilot_rows(layout.shape)):
        theta, probes = pilot(task.problem, task.null, task.totals, size)
        so_far = so_far._replace(theta=jnp.where((so_far.steps == 0) & (task.goal.max_steps > 0), theta, so_far.theta))
    for at, (method, most_steps) in enumerate(stages):
        is_last = at == len(stages) - 1 and not has_last_resort
        stage = partial(_stage, task, method, most_steps, is_last, probes, None)
        so_far, probes = jax.lax.cond(so_far.is_unfinished, stage, lambda found: found, so_far), None
    if not has_last_resort:
        return so_far
    with_care = partial(_with_care, task, exact, _Care.WITHOUT_ALIASED)
    return jax.lax.cond(so_far.is_unfinished, with_care, lambda found: found, so_far)


def _with_care(task: Task, method: Method, first: _Care, so_far: Found) -> Found:
    identity = jnp.eye(len(so_far.theta), dtype=task.problem.rows.X.scale.dtype)

    def attempt(carry: tuple[Found, Array]) -> tuple[Found, Array]:
        last, care = carry
        basis, aliased = jax.lax.cond(
            care > _Care.PLAIN, lambda: independent_basis(task.problem, last.value), lambda: (identity, last.aliased)
        )
        is_news = (care == _Care.WITHOUT_ALIASED) & aliased.any()
        is_last = (care > _Care.PLAIN) & ~is_news
        last = last._replace(theta=jnp.where(is_news, task.null, last.theta), aliased=aliased)
        part = task._replace(problem=task.problem.without(aliased))
        found = _stage(part, method, None, is_last, None, jnp.where(is_last, basis, identity), last)
        return found, jnp.where(is_last, len(_Care), care + 1)

    def going(carry: tuple[Found, Array]) -> Array:
        return (
            carry[0].is_unfinished
            & (carry[1] < len(_Care))
            & ((carry[0].steps < task.goal.max_steps) | (carry[1] == first))
        )

    return jax.lax.while_loop(going, attempt, (so_far, jnp.int32(first)))[0]


def _stage(
    task: Task,
    method: Method,
    most_steps: int | None,
    is_last: Array | bool,
    probes: Array | None,
    basis: Array | None,
    last: Found,
) -> Found:
    """A method that is not the last stops early, and is believed only if nothing could be hidden from it."""
    left, is_last = task.goal.max_steps - last.steps, jnp.bool_(is_last)
    if most_steps := most_steps or (method.form is Form.JOINT and plan.JOINT_STEPS):
        left = jnp.where(is_last, left, jnp.minimum(left, most_steps))
    goal = task.goal._replace(max_steps=left, stop_if_hidden=~is_last)
    length = 0 if last.history is None else len(last.history.cost)
    solution = Solver(task.problem, goal, basis, method, certify=True).solve(last.theta, probes, length)
    overlooked = jnp.bool_(False)
    if method.form is not Form.JOINT:
        overlooked = jax.lax.cond(
            (solution.status == Status.CONVERGED) & goal.can_separate,
            lambda: overlooked_separation(task.problem, solution.theta, solution.distance).any(),
            lambda: overlooked,
        )
    stopped, hidden = solution.status != Status.MAX_STEPS, solution.hidden > HIDDEN
    unproven = (hidden | ~solution.is_proven) & ~solution.is_perfect
    # If the columns are orthogonal, it is the curvature that vanished.
    vanished = is_last & (basis is not None) & hidden & goal.can_separate
    status = first_that_holds(
        (~jnp.isfinite(solution.value), Status.INVALID_INPUT),
        (stopped & unproven & ~is_last, Status.STALLED),
        (overlooked | (stopped & vanished), Status.SEPARATED),
    )

    def join(old: Array, new: Array) -> Array:
        return jnp.where(jnp.arange(len(old)) >= last.steps, jnp.roll(new, last.steps), old)

    status, history = (
        jnp.where(status == RUNNING, solution.status, status),
        jax.tree.map(join, last.history, solution.history),
    )
    return Found(
        solution.theta, solution.value, last.steps + solution.steps, status, last.aliased, history, solution.probes
    )
