"""A smooth fit in one precision: the planned methods in turn, and an orthogonal basis if they leave doubt."""

from enum import IntEnum
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.solver import plan
from jaxlogit.solver.orthogonal import aliased_terms_matter, independent_basis
from jaxlogit.solver.plan import Method, Stage
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.strategy import Strategy
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status


class _Care(IntEnum):
    """These are the tries of the most exact method, in order."""

    PLAIN = 0
    WITHOUT_ALIASED = 1
    ORTHOGONAL = 2  # last, since an outlier spoils the basis


@partial(jax.jit, static_argnames="layout")
def fit_smooth(task: Task, so_far: Solution, layout: Layout) -> Solution:
    stages, exact, probes = plan.stages(layout.shape), plan.most_exact(layout.shape), None
    if stages[0].method.is_newton:
        return _with_care(task, exact, _Care.PLAIN, so_far)  # so that one solver is compiled, not two
    strategy = Strategy(lambda _: task.problem, task.goal, task.null)
    if task.start is None:
        so_far, probes = strategy.start(layout.shape, task.totals, so_far)
    run = partial(strategy.run, stages, so_far, not exact.is_full, probes)
    so_far = jax.lax.cond(so_far.is_unfinished, run, lambda: so_far)
    if not exact.is_full:
        return so_far
    return jax.lax.cond(
        so_far.is_unfinished, partial(_with_care, task, exact, _Care.WITHOUT_ALIASED, so_far), lambda: so_far
    )


def _with_care(task: Task, method: Method, first: _Care, so_far: Solution) -> Solution:
    identity = jnp.eye(len(so_far.theta), dtype=task.problem.dtype)

    def attempt(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        last, care = carry
        basis, aliased = jax.lax.cond(
            care > _Care.PLAIN, lambda: independent_basis(task.problem, last.value), lambda: (identity, last.aliased)
        )
        is_news = (care == _Care.WITHOUT_ALIASED) & aliased.any()
        is_last = (care > _Care.PLAIN) & ~is_news
        last = last._replace(theta=jnp.where(is_news, task.null, last.theta), aliased=aliased)
        strategy = Strategy(lambda _: task.problem.without(aliased), task.goal._replace(ceiling=None), task.null)
        found = strategy.run([Stage(method)], last, is_last, basis=jnp.where(is_last, basis, identity))
        if task.problem.dtype == jnp.float32:
            test = partial(aliased_terms_matter, task.problem, found.theta, last.value, basis, aliased)
            is_lossy = jax.lax.cond(aliased.any() & (found.status == Status.CONVERGED), test, lambda: False)
            found = found._replace(status=jnp.where(is_lossy, jnp.int32(Status.STALLED), found.status))
        return found, jnp.where(is_last, len(_Care), care + 1)

    def going(carry: tuple[Solution, Array]) -> Array:
        last, care = carry
        return last.is_unfinished & (care < len(_Care)) & ((last.steps < task.goal.max_steps) | (care == first))

    return jax.lax.while_loop(going, attempt, (so_far, jnp.int32(first)))[0]
