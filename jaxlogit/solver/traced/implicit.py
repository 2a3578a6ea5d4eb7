"""Derivatives of the optimum, by the implicit function theorem.

The gradient of the free terms stays 0 as the inputs move, so H · dθ = −d(gradient), where the right side holds θ still.
Conjugate gradients solve that, so a large H is never formed. No step of the solver is differentiated, or remembered.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlogit.design import Buffer, Dense, Shared
from jaxlogit.optim.conjugate import Progress, conjugate_gradients
from jaxlogit.optim.proximal.groups import AnyPenalty, GroupPenalty
from jaxlogit.solver import plan
from jaxlogit.solver.convergence import HIDDEN
from jaxlogit.solver.curvature.diagonal import column_sums
from jaxlogit.solver.curvature.factors import Factors, factorize, from_factors, least_damping
from jaxlogit.solver.curvature.hessian import hessian_product
from jaxlogit.solver.leverage import Survey
from jaxlogit.solver.orthogonal import MOST_EXAMINED, independent_basis
from jaxlogit.solver.plan import Form, Method, Stage
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.proximal import plan as proximal_plan
from jaxlogit.solver.proximal.working_set import WorkingSet
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.solve import survey_curvature
from jaxlogit.solver.traced.batching import batch_plan, in_step, row_space_plan
from jaxlogit.solver.traced.lanes import Lanes, any_batched, with_batch_rule
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.status import Status

_MOST_ITERATIONS = 5000  # the same budget as a fit's
_MOST_IN_ROW_SPACE = 60  # iterations, which take about as long as a whole Hessian
_WORST_ERROR = 1e-3  # relative, past which a derivative is NaN
# Terms that cancel to 1 / r leave a relative error of about eps · r. On a wide X, where a few rows can carry all the
# residuals, that is eps · r² for a derivative by anything but X.
_MOST_CANCELLING, _MOST_WIDE_CANCELLING = 1e10, 2e4  # r²

LinearMap = Callable[[Array], Array]


class Point(NamedTuple):
    """A Point holds the optimum at which the Hessian is taken, with its problem and its free terms."""

    problem: Problem
    nonsmooth_penalty: AnyPenalty | None
    theta: Array
    value: Array
    free: Array  # shaped like theta
    probes: Array
    aim: Array  # for the square of the relative error
    most_cancelling: Any = _MOST_CANCELLING

    def confine(self, vector: Array) -> Array:
        """Project the vector onto the directions in which the optimum can move."""
        return jnp.where(self.free, centred(vector) if self.nonsmooth_penalty is None else vector, 0)

    def penalty(self, theta: Array) -> Array:
        return (
            self.problem.penalty(centred(theta))
            if self.nonsmooth_penalty is None
            else self.nonsmooth_penalty.value(theta.ravel())
        )


def solve_at(point: Point, right: Array, layout: Layout) -> Array:
    """Solve H x = right on the free terms, for the Hessian at that point. Return NaN if the iteration fails."""

    def alone(pair: tuple[Point, Array]) -> Array:
        return _solve(*pair, layout)

    def many(lanes: Lanes) -> Array:
        if not any_batched(lanes.batched[0]):
            return lanes.map(alone, max(2**22 // max(point.problem.block * layout.shape.scores, layout.shape.size), 1))
        shares_X = not any_batched(lanes.batched[0].problem.rows.X)
        if (chosen := batch_plan(layout, shares_X)) is None or not chosen.newton:
            return lanes.map(alone)

        def stepwise(pair: tuple[Point, Array]) -> Array:
            problem, is_wide = in_step(pair[0].problem, chosen, shares_X), not shares_X and row_space_plan(layout)
            first = (Stage(Method(Form.ROW_SPACE, None, 0), _MOST_IN_ROW_SPACE),) if is_wide else ()
            return _solve(pair[0]._replace(problem=problem), pair[1], layout, (*first, Stage(plan.NEWTON)))

        return lanes.map(stepwise, chosen.lanes)

    return with_batch_rule(alone, many)((point, right))


def _solve(point: Point, right: Array, layout: Layout, stages: tuple[Stage, ...] = ()) -> Array:
    by_misfit = hessian_product(point.problem, point.theta)
    if point.nonsmooth_penalty is None:
        stages = stages or plan.stages(layout.shape)
        tries = [
            (partial(_smooth_preconditioner, method), plan.JOINT_STEPS if method.form is Form.JOINT else steps)
            for method, steps in stages
        ]
    else:
        tries = [(partial(_nonsmooth_preconditioner, layout.plans[0].method), None)]

    def times(vector: Array) -> Array:
        return point.confine(by_misfit(vector) + jax.jvp(jax.grad(point.penalty), (point.theta,), (vector,))[1])

    def attempt(make: Callable[[Point], LinearMap], most: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Tied to the carry, the curvature cannot be hoisted out of a loop that seldom runs.
        theta, (solution, residual, gain, _, _) = jax.lax.optimization_barrier((point.theta, carry))
        precondition = make(point._replace(theta=theta))

        def unsolved(at: Progress) -> Array:
            return at.left > point.aim * (gain + jnp.minimum(at.gain, at.first_left))

        def going(at: Progress) -> Array:
            return unsolved(at) & (at.iterations < most)

        end = conjugate_gradients(times, residual, going, lambda vector: point.confine(precondition(vector)))
        # Rounding can take the iteration's own residual to 0 and leave the true one behind.
        residual, gain_now = residual - times(end.solution), gain + end.gain
        is_wrong = ~(jnp.sum(residual * point.confine(precondition(residual))) <= _WORST_ERROR**2 * 2 * gain_now)
        return solution + end.solution, residual, gain_now, unsolved(end) | is_wrong, jnp.bool_(False)

    # Squares of a tiny or a huge right side would leave the range of float32.
    size = jnp.max(jnp.abs(right := point.confine(right)))
    unit = right / jnp.where(size > 0, size, 1)
    carry: tuple[Array, ...] = jnp.zeros_like(right), unit, jnp.zeros_like(size), size > 0
    for make, most in tries:  # a loop of one turn is a `cond` for which `vmap` copies nothing
        turn = partial(attempt, make, most or _MOST_ITERATIONS)
        carry = jax.lax.while_loop(lambda carry: carry[3] & carry[4], turn, (*carry[:4], jnp.bool_(True)))
    has_failed = carry[3] | (point.problem.dtype == jnp.float32 and _cancels(point, by_misfit, carry[0], carry[2]))
    return jnp.where(has_failed, jnp.nan, size * carry[0])


def _cancels(point: Point, by_misfit: LinearMap, step: Array, gain: Array) -> Array:
    """Tell whether that step is mostly along a direction which only a weak penalty holds, and float32 blurs.

    There is one when a row of a wide X comes with two labels. The step's terms then cancel each other in the scores.
    """
    mass, _, squares = column_sums(point.problem, point.theta)
    apart = jnp.sum(jnp.concatenate([mass, squares]) * centred(step).reshape(len(step), -1) ** 2)
    together = jnp.abs(jnp.sum(step * by_misfit(step)))
    return (gain > together) & (apart > point.most_cancelling * together)


def _smooth_preconditioner(method: Method, point: Point) -> LinearMap:
    survey = Survey(point.probes, point.theta, False)
    return survey_curvature(point.problem, point.theta, point.value, method, survey)[0].solve


def _nonsmooth_preconditioner(method: proximal_plan.Method, point: Point) -> LinearMap:
    """Precondition by the Hessian of as many free terms as a working set holds, and the diagonal for any others."""
    assert point.nonsmooth_penalty is not None
    problem, theta, free = point.problem, point.theta, point.free.ravel()
    ridge = point.nonsmooth_penalty.curvature(theta.ravel())
    whole = WorkingSet.everything(problem, theta.shape)
    measure, on_free = whole.preconditioner(ridge)
    if not method.newton:
        measured = measure(theta.ravel())
        return lambda vector: on_free(measured, free)(vector.ravel()).reshape(theta.shape)
    priority = jnp.where(free, jnp.abs(theta.ravel()) + 1, 0)
    chosen = (
        whole if method.size is None else WorkingSet.choose(problem, 0 * theta, priority, method.size, method.block)
    )
    inside, w = chosen.select(free), chosen.select(theta.ravel())
    hessian = chosen.hessian(w)
    exact = _on_independent(
        hessian + jnp.diag(chosen.select(ridge)).astype(hessian.dtype),
        inside,
        w,
        point.value,
        partial(_examine, point, free, ridge),
    )
    if method.size is None:
        return lambda vector: exact(vector.ravel()).reshape(theta.shape)
    outside, measured = free & ~chosen.expand(inside).ravel(), measure(theta.ravel())

    def precondition(vector: Array) -> Array:
        rest = on_free(measured, outside)(vector.ravel()).reshape(theta.shape)
        return rest + chosen.expand(exact(chosen.select(vector.ravel())))

    return precondition


def _examine(point: Point, free: Array, ridge: Array) -> tuple[Array, Array]:
    """Tell whether the free terms' columns are collinear, and whether they are too nearly so for a derivative.

    A Hessian cannot tell the one from the other.
    """
    if len(point.theta) > MOST_EXAMINED:
        return jnp.bool_(False), jnp.bool_(False)
    is_used = free.reshape(len(point.theta), -1).any(axis=1).at[0].set(True)
    ridge, dtype = ridge.reshape(len(point.theta), -1)[:, 0], point.problem.dtype
    problem = replace(point.problem, ridge=ridge).without(~is_used)
    _, aliased, _, blur = independent_basis(problem, point.value)
    aliased = aliased.at[0].set(False)
    # Leaving out the aliased terms would take with them any that the damping hides.
    is_hidden = (blur / jnp.finfo(dtype).eps) ** 2 * least_damping(dtype) > HIDDEN / 10
    matters = (aliased & (ridge > 0)).any() | is_hidden
    return aliased.any(), (blur > _WORST_ERROR) | (aliased.any() & matters)


def _on_independent(
    hessian: Array, free: Array, w: Array, cost: Array, examine: Callable[[], tuple[Array, Array]]
) -> LinearMap:
    """Return H⁻¹ as a linear map on the free terms that earlier ones do not explain.

    Under L1 or bounds, collinear columns can all be free.
    """

    def factorize_on(used: Array) -> tuple[Array, Factors]:
        return used, factorize(
            jnp.where(used[:, None] & used[None], hessian, jnp.eye(len(w), dtype=hessian.dtype)), cost
        )

    def without_explained() -> tuple[Array, Factors]:
        inverse = first.triangle.solve(jnp.eye(len(w), dtype=hessian.dtype))
        return factorize_on(free & (first.damping * jnp.sum(inverse**2, axis=1) < HIDDEN))

    first = factorize_on(free)[1]
    is_suspect = jnp.min(first.triangle.pivots) ** 2 < len(w) * first.damping / HIDDEN
    has_aliased, is_blurred = jax.lax.cond(is_suspect, examine, lambda: (False, False))
    used, factors = jax.lax.cond(has_aliased, without_explained, lambda: (free, first))
    return lambda vector: jnp.where(is_blurred, jnp.nan, used) * from_factors(factors).solve(used * vector)


def attach_derivatives(found: Solution, task: Task, layout: Layout) -> Solution:
    """Make the solution's theta and value differentiable in the task's problem and penalty.

    Unless it converged, the derivatives are NaN.
    """
    aim = jnp.clip(task.goal.aim / 5, (10 * jnp.finfo(found.theta.dtype).eps) ** 2, 1e-7)
    # An aliased term is held by its penalty: taking its column out would give each lane of a `vmap` its own X.
    problem = replace(task.problem, ridge=jnp.where(found.aliased, 1e15, task.problem.ridge))
    theta = jnp.where(found.status == Status.INVALID_INPUT, 0, found.theta)
    point = Point(problem, task.nonsmooth_penalty, theta, found.value, _free(found, task), found.probes, aim)
    theta, value = _optimum(layout, point, (found.status == Status.CONVERGED) & (found.blur <= _WORST_ERROR))
    return found._replace(theta=theta, value=value)


def active_set(table: Buffer, penalty: AnyPenalty) -> Buffer:
    """Mark the terms of theta, as a table (1 + p, scores), that are at no kink and no bound."""
    l1, l2, lower, upper = (side.reshape(table.shape) for side in penalty[:4])
    free = (penalty.in_use(table.ravel()).reshape(table.shape) | (l1 == 0)) & (lower < table) & (table < upper)
    l2 = l1 + l2 if isinstance(penalty, GroupPenalty) else l2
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

    by_X = jax.tree.leaves(tangents[0].problem.rows.X)
    is_by_X = len(moving) == sum(not isinstance(move, SymbolicZero) for move in by_X)
    most = _MOST_CANCELLING if is_by_X or layout.shape.terms <= layout.shape.rows else _MOST_WIDE_CANCELLING
    still = jax.lax.stop_gradient(point)._replace(most_cancelling=most)

    def conditions(*inputs: Array) -> tuple[Array, Array, Array]:
        given = dict(zip(moving, inputs, strict=True))
        moved = jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        held = _following_bounds(moved, theta)
        return held, *jax.value_and_grad(partial(_cost, moved))(held)

    carried, by_value, by_gradient = jax.jvp(conditions, [leaves[at] for at in moving], [moves[at] for at in moving])[1]

    def times(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        product = jax.jvp(jax.grad(partial(_cost, point)), (theta,), (point.confine(pair[0]),))[1]
        return point.confine(product), pair[1]

    def solve(spares_zeros: bool, _: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        # Going backwards, a failed fit that the caller has masked out must not spoil the others' sum.
        unused = spares_zeros & jnp.all(pair[0] == 0) & (pair[1] == 0)
        step = solve_at(still, jnp.where(converged, pair[0], 0), layout)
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
    """Evaluate the cost on all rows at once, which unlike `Problem.cost` is differentiable in everything."""
    problem = point.problem
    X = Shared(*problem.rows.X) if isinstance(problem.rows.X, Dense) else problem.rows.X
    return problem.misfit(theta, problem.rows._replace(X=X)).astype(theta.dtype) + point.penalty(theta)
