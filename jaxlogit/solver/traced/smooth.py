"""The attempts that the driver makes at a smooth fit under a trace."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.driver import Attempt, Driver
from jaxlogit.solver.orthogonal import independent_basis
from jaxlogit.solver.plan import Form, Stage, most_exact, stages
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.tracing import cond, select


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
            basis, aliased, fold, blur = independent_basis(problem, so_far.value)
            theta = jnp.where((aliased == so_far.aliased).all(), so_far.theta, matmul(fold, so_far.theta))
            start = so_far._replace(theta=theta, aliased=aliased, blur=blur.astype(theta.dtype))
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
