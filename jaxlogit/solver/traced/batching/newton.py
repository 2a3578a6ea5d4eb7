"""Newton's method in step, for lanes whose own Hessians are cheap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.solver.curvature.base import least_damping
from jaxlogit.solver.curvature.cholesky import Factors, factorize_once, from_factors
from jaxlogit.solver.curvature.hessian import joint_hessian
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.batching.proof import is_done, is_proven, may_go_on
from jaxlogit.solver.traced.batching.small_cholesky import small_cholesky
from jaxlogit.solver.traced.task import Task
from jaxlogit.status import Status

_MOST_STEPS = 12  # a lane that needs more does not hold up the others


class _NewtonState(NamedTuple):
    theta: Array
    steps: Array
    factors: Factors  # these three are of the latest step
    step: Array
    distance: Array
    going: Array


def by_newton(task: Task) -> Solution:
    """In full steps, which never need the cost itself. A lane that they lead astray is left at its start."""
    problem, blank = task.problem, task.unstarted()
    aim = jnp.maximum(task.goal.aim, 1e-10)  # the last step squares it

    def factorized(theta: Array) -> Factors:
        hessian = joint_hessian(problem, theta, None)
        return factorize_once(
            hessian, jnp.ones((), theta.dtype), jnp.array(least_damping(hessian.dtype), hessian.dtype), small_cholesky
        )

    def advance(last: _NewtonState) -> _NewtonState:
        grad, factors = jax.grad(problem.cost)(last.theta), factorized(last.theta)
        step = from_factors(factors).solve(grad)
        distance = jnp.sum(grad * step) / 2
        least_cost = (
            2 * factors.scale[0, 0].astype(distance.dtype) ** -2
        )  # twice an intercept's curvature is about that
        going = may_go_on(task, last.steps + 1, _MOST_STEPS) & ~is_done(task, distance, last.distance, aim, least_cost)
        return _NewtonState(last.theta - step, last.steps + 1, factors, step, distance, going)

    shapes = jax.eval_shape(factorized, blank.theta)
    first = blank.theta, blank.steps, jax.tree.map(jnp.zeros_like, shapes), blank.theta, blank.value
    end = jax.lax.while_loop(lambda at: at.going, advance, _NewtonState(*first, may_go_on(task, blank.steps, 1)))
    value = problem.cost(end.theta)
    proven = is_proven(task, from_factors(end.factors), end.step, end.distance, value)
    found = blank._replace(theta=end.theta, value=value, steps=end.steps, status=jnp.int32(Status.CONVERGED))
    return optax.tree.where(proven, found, blank)
