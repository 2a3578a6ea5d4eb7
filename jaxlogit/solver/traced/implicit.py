"""Derivatives of the optimum, by the implicit function theorem.

The gradient of the free terms stays 0 as the inputs move, so H · dθ = −d(gradient), where the right side holds θ still.
No step of the solver is differentiated, or remembered.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlogit.design import Buffer, Dense, Shared
from jaxlogit.optim import Penalty
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.inverse import Point, solve_at
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status


def attach_derivatives(found: Solution, task: Task, layout: Layout) -> Solution:
    """Its theta and value then vary with the task's problem and penalty. Unless it converged, they vary by NaN."""
    aim = jnp.clip(task.goal.aim / 5, (10 * jnp.finfo(found.theta.dtype).eps) ** 2, 1e-7)
    # An aliased term is held by its penalty: taking its column out would give each lane of a `vmap` its own X.
    problem = replace(task.problem, ridge=jnp.where(found.aliased, 1e15, task.problem.ridge))
    theta = jnp.where(found.status == Status.INVALID_INPUT, 0, found.theta)
    point = Point(problem, task.nonsmooth_penalty, theta, found.value, _free(found, task), found.probes, aim)
    theta, value = _optimum(layout, point, found.status == Status.CONVERGED)
    return found._replace(theta=theta, value=value)


def active_set(table: Buffer, penalty: Penalty) -> Buffer:
    """The terms of theta, as a table (1 + p, scores), that are at no kink and no bound."""
    l1, l2, lower, upper = (side.reshape(table.shape) for side in penalty)
    free = ((table != 0) | (l1 == 0)) & (lower < table) & (table < upper)
    # Where nothing resists a shift across classes, the first one is held still.
    is_first = np.arange(table.shape[1]) == 0 if table.shape[1] > 1 else np.zeros(1, bool)
    return free & ~((free & (l2 == 0)).all(axis=1, keepdims=True) & is_first[None])


def _free(found: Solution, task: Task) -> Array:
    table = found.theta.reshape(len(found.theta), -1)
    free = jnp.ones(table.shape, bool) if task.nonsmooth_penalty is None else active_set(table, task.nonsmooth_penalty)
    return (free & ~found.aliased[:, None]).reshape(found.theta.shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(layout: Layout, point: Point, converged: Array) -> tuple[Array, Array]:
    return point.theta, point.value


@partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(layout: Layout, primals: tuple[Point, Array], tangents: tuple[Point, Any]) -> tuple[Any, Any]:
    point, converged = primals
    theta, value = _optimum(layout, point, converged)  # and not the point's own, so that higher derivatives are right
    (leaves, structure), moves = jax.tree.flatten(point), jax.tree.leaves(tangents[0])
    moving = [at for at, move in enumerate(moves) if not isinstance(move, SymbolicZero)]

    def conditions(*inputs: Array) -> tuple[Array, Array, Array]:
        given = dict(zip(moving, inputs, strict=True))
        moved = jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        held = _following_bounds(moved, theta)
        return held, *jax.value_and_grad(partial(_cost, moved))(held)

    carried, by_value, by_gradient = jax.jvp(conditions, [leaves[at] for at in moving], [moves[at] for at in moving])[1]

    def times(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        bent = jax.jvp(jax.grad(partial(_cost, point)), (theta,), (point.confine(pair[0]),))[1]
        return point.confine(bent), pair[1]

    def solve(spares_zeros: bool, _: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        # Going backwards, a failed fit that the caller has masked out must not spoil the others' sum.
        unused = spares_zeros & jnp.all(pair[0] == 0) & (pair[1] == 0)
        step = solve_at(jax.lax.stop_gradient(point), jnp.where(converged, pair[0], 0), layout)
        return jnp.where(converged | unused, step, jnp.nan), jnp.where(converged | unused, pair[1], jnp.nan)

    right = -point.confine(by_gradient), by_value
    step, by_value = jax.lax.custom_linear_solve(times, right, partial(solve, False), partial(solve, True))
    return (theta, value), (step + carried, by_value)


def _following_bounds(point: Point, theta: Array) -> Array:
    if point.nonsmooth_penalty is None:
        return theta
    lower, upper = (
        point.nonsmooth_penalty.lower.reshape(theta.shape),
        point.nonsmooth_penalty.upper.reshape(theta.shape),
    )
    return jnp.where(theta == lower, lower, jnp.where(theta == upper, upper, theta))


def _cost(point: Point, theta: Array) -> Array:
    """Of all rows at once, which unlike `Problem.cost` is differentiable in everything."""
    problem = point.problem
    X = Shared(*problem.rows.X) if isinstance(problem.rows.X, Dense) else problem.rows.X
    return problem.misfit(theta, problem.rows._replace(X=X)).astype(theta.dtype) + point.penalty(theta)
