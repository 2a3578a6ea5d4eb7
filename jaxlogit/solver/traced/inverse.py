"""H⁻¹ at an optimum, on the terms that are free, by conjugate gradients. A large H is never formed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.optim import Penalty
from jaxlogit.optim.conjugate import Progress, conjugate_gradients
from jaxlogit.solver import plan
from jaxlogit.solver.curvature.cholesky import Factors, factorize, from_factors
from jaxlogit.solver.curvature.hessian import hessian_product
from jaxlogit.solver.leverage import Survey
from jaxlogit.solver.plan import Form, Method, Stage
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.proximal import plan as proximal_plan
from jaxlogit.solver.proximal.working_set import WorkingSet
from jaxlogit.solver.solve import survey_curvature
from jaxlogit.solver.stopping import HIDDEN
from jaxlogit.solver.traced.batching.batch_plan import batch_plan, in_step
from jaxlogit.solver.traced.lanes import Lanes, any_batched, with_batch_rule
from jaxlogit.solver.traced.task import Layout

_MOST_ITERATIONS = 5000  # the same budget as a fit's
_WORST_ERROR = 1e-3  # relative, past which a derivative is NaN

LinearMap = Callable[[Array], Array]


class Point(NamedTuple):
    """Where the Hessian is taken."""

    problem: Problem
    nonsmooth_penalty: Penalty | None
    theta: Array
    value: Array
    free: Array  # shaped like theta
    probes: Array
    aim: Array  # for the square of the relative error

    def confine(self, vector: Array) -> Array:
        """To the directions in which the optimum can move."""
        return jnp.where(self.free, centred(vector) if self.nonsmooth_penalty is None else vector, 0)

    def penalty(self, theta: Array) -> Array:
        return (
            self.problem.penalty(centred(theta))
            if self.nonsmooth_penalty is None
            else self.nonsmooth_penalty.value(theta.ravel())
        )


def solve_at(point: Point, right: Array, layout: Layout) -> Array:
    """NaN if the iteration fails."""

    def alone(pair: tuple[Point, Array]) -> Array:
        return _solve(*pair, layout)

    def many(lanes: Lanes) -> Array:
        if not any_batched(lanes.batched[0]):
            return lanes.map(alone, max(2**22 // max(point.problem.block * layout.shape.scores, layout.shape.size), 1))
        shares_X = not any_batched(lanes.batched[0].problem.rows.X)
        if (chosen := batch_plan(layout, shares_X)) is None or not chosen.newton:
            return lanes.map(alone)

        def stepwise(pair: tuple[Point, Array]) -> Array:
            problem, exact = in_step(pair[0].problem, chosen, shares_X), Stage(plan.NEWTON)
            return _solve(pair[0]._replace(problem=problem), pair[1], layout, [exact])

        return lanes.map(stepwise, chosen.lanes)

    return with_batch_rule(alone, many)((point, right))


def _solve(point: Point, right: Array, layout: Layout, stages: list[Stage] | None = None) -> Array:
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
    return jnp.where(carry[3], jnp.nan, size * carry[0])


def _smooth_preconditioner(method: Method, point: Point) -> LinearMap:
    survey = Survey(point.probes, point.theta, False)
    return survey_curvature(point.problem, point.theta, point.value, method, survey)[0].solve


def _nonsmooth_preconditioner(method: proximal_plan.Method, point: Point) -> LinearMap:
    """The Hessian of as many free terms as a working set holds, and the diagonal for any others."""
    assert point.nonsmooth_penalty is not None
    problem, theta, free, ridge = point.problem, point.theta, point.free.ravel(), point.nonsmooth_penalty.l2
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
    exact = _on_independent(hessian + jnp.diag(chosen.select(ridge)).astype(hessian.dtype), inside, w, point.value)
    if method.size is None:
        return lambda vector: exact(vector.ravel()).reshape(theta.shape)
    outside, measured = free & ~chosen.expand(inside).ravel(), measure(theta.ravel())

    def precondition(vector: Array) -> Array:
        rest = on_free(measured, outside)(vector.ravel()).reshape(theta.shape)
        return rest + chosen.expand(exact(chosen.select(vector.ravel())))

    return precondition


def _on_independent(hessian: Array, free: Array, w: Array, cost: Array) -> LinearMap:
    """H⁻¹ on the free terms that earlier ones do not explain. Under L1 or bounds, collinear columns can all be free."""

    def factorize_on(used: Array) -> tuple[Array, Factors]:
        return used, factorize(
            jnp.where(used[:, None] & used[None], hessian, jnp.eye(len(w), dtype=hessian.dtype)), cost
        )

    def without_explained() -> tuple[Array, Factors]:
        inverse = first.triangle.solve(jnp.eye(len(w), dtype=hessian.dtype))
        return factorize_on(free & (first.damping * jnp.sum(inverse**2, axis=1) < HIDDEN))

    first = factorize_on(free)[1]
    is_suspect = jnp.min(first.triangle.pivots) ** 2 < len(w) * first.damping / HIDDEN
    used, factors = jax.lax.cond(is_suspect, without_explained, lambda: (free, first))
    return lambda vector: used * from_factors(factors).solve(used * vector)
