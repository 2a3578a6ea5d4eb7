"""Following the optimum down a list of alphas, inside compiled code, for as long as one size of working set serves."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import Penalty, orthant_lbfgs, proximal_newton
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.optim.proximal.stepping import ProximalState
from jaxlogit.solver.descent import cautious
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.plan import FULL, Method
from jaxlogit.solver.proximal.working_set import WorkingSet, entry_alphas

_BELIEVABLE = 30  # times the cost: more curvature in a standardised column comes from an outlier, and can fade,
_BEHIND_OUTLIER = 1e-3  # so such a column is judged as if it had only this much
_FADED = 0.3  # of a term's curvature, since the Hessian was measured
_MOST_CHOICES = 12  # of a working set for one alpha, after which it is taken to be too small


class Halt(IntEnum):
    """Why `follow` returned."""

    NOT_YET = 0
    PAUSED = 1  # it ran out of alphas, or of its allowance
    CROWDED = 2
    OUT_OF_STEPS = 3
    STUCK = 4


class Course(NamedTuple):
    unit: Penalty  # at an alpha of 1, for each term
    alphas: Buffer  # descending, and padded
    count: Buffer
    aim: Buffer  # stop at this distance from the optimal cost, relative to it,
    accept: Buffer  # or at this one, if steps no longer help
    perfect: Buffer  # or at this cost
    slack: Buffer  # a term stays at 0 unless its gradient exceeds its L1 strength by this fraction
    max_steps: Buffer  # for one alpha
    allowance: Buffer  # steps before the caller gets a turn
    has_backup: Buffer  # whether Newton's method takes over, should L-BFGS fail to prove the optimum


class Position(NamedTuple):
    theta: Buffer
    misfit: Buffer
    grad: Buffer  # of the misfit, flattened
    steps: Buffer  # at the current alpha
    history: History | None


class Points(NamedTuple):
    """The optima, one for each alpha, in the first `count` rows."""

    count: Buffer
    terms: Buffer | None  # None where all terms take part
    values: Buffer
    cost: Buffer
    steps: Buffer


class Leg(NamedTuple):
    position: Position
    points: Points
    halt: Buffer
    state: Any  # the optimizer's, which outlives a call only where all terms take part
    spent: Buffer
    choices: Buffer  # of a working set, at the current alpha
    audited: Buffer  # the latest alpha at which the curvature was found not to have faded


def locate(problem: Problem, theta: Array) -> tuple[Array, Array]:
    misfit, grad = jax.value_and_grad(problem.total_misfit)(theta)
    return misfit, grad.ravel()


def blank_state(problem: Problem, theta: Array, course: Course, method: Method) -> Any:
    return _optimizer(WorkingSet.everything(problem, theta.shape), course.unit, course, method).init(theta.ravel())


def follow(problem: Problem, position: Position, state: Any, course: Course, method: Method) -> Leg:
    """An alpha is done when its working set is at its optimum, and no other term violates the KKT conditions."""
    theta, batch, zero = position.theta, len(course.alphas), jnp.int32(0)
    values = jnp.zeros((batch, method.size or theta.size), theta.dtype)
    terms = jnp.zeros(values.shape, jnp.int32) if method.size else None
    points = Points(zero, terms, values, values[:, 0], jnp.zeros(batch, jnp.int32))
    first = Leg(position, points, jnp.int32(Halt.NOT_YET), state, zero, zero, jnp.array(jnp.inf, theta.dtype))
    if (size := method.size) is None:
        return _work(WorkingSet.everything(problem, theta.shape), first, course, method)

    def choose_and_work(leg: Leg) -> Leg:
        priority = entry_alphas(course.unit, leg.position.grad)
        chosen = WorkingSet.choose(problem, leg.position.theta, priority, size, method.block)
        return _work(chosen, leg._replace(choices=leg.choices + 1), course, method)._replace(state=None)

    return jax.lax.while_loop(lambda leg: leg.halt == Halt.NOT_YET, choose_and_work, first)


class _Going(NamedTuple):
    going: Array


def _work(chosen: WorkingSet, leg: Leg, course: Course, method: Method) -> Leg:
    """Solve one alpha after another, until a term outside the set would move."""
    unit = jax.tree.map(chosen.select, course.unit)
    outside = None if chosen.terms is None else ~chosen.expand(jnp.ones(len(chosen.terms), bool)).ravel()

    def play(carry: tuple[Leg, Array, Array]) -> tuple[Leg, Array, Array]:
        leg, w, _ = carry
        alpha = course.alphas[leg.points.count]
        penalty = unit.times(alpha)
        end = _descend(chosen, w, leg, penalty, course, method)
        inner = end.state.inner
        grad = end.grad if outside is None else chosen.whole_gradient(end.params)
        threat = 0.0 if outside is None else jnp.max(jnp.where(outside, entry_alphas(course.unit, grad), 0))
        # A rare column's curvature falls in step with alpha.
        due = inner.settled & (inner.steps > 0) & (alpha <= leg.audited / 2)
        faded = inner.settled & _has_faded(chosen, end, method, due)
        done = inner.settled & ~faded & (threat <= alpha * (1 + course.slack))

        best = _without_specks(inner, penalty, course, method)
        latest = Points(None, chosen.terms, best, end.value + penalty.value(end.params), inner.steps)
        points = jax.tree.map(lambda rows, row: rows.at[leg.points.count].set(row), leg.points[1:], latest[1:])
        points = Points(leg.points.count + done, *points)

        spent, choices = leg.spent + 1 + inner.steps - leg.position.steps, jnp.where(done, 0, leg.choices)
        serves = threat <= course.alphas[jnp.minimum(points.count, course.count - 1)] * (1 + course.slack)
        crowded = ~serves & ((jnp.count_nonzero(end.params) > FULL * len(w)) | (choices >= _MOST_CHOICES))
        halt = jnp.select(
            [
                points.count == course.count,
                inner.stuck,
                ~inner.settled & (inner.steps >= course.max_steps),
                crowded,
                spent >= course.allowance,
            ],
            [jnp.int32(why) for why in (Halt.PAUSED, Halt.STUCK, Halt.OUT_OF_STEPS, Halt.CROWDED, Halt.PAUSED)],
        )
        position = Position(leg.position.theta, end.value, grad, jnp.where(done, 0, inner.steps), end.history)
        distance = jnp.where(inner.settled, jnp.inf, inner.distance)
        state = end.state._replace(inner=inner._replace(age=jnp.where(faded, jnp.inf, inner.age), distance=distance))
        return (
            Leg(position, points, halt, state, spent, choices, jnp.where(due & done, alpha, leg.audited)),
            end.params,
            serves,
        )

    w = chosen.select(leg.position.theta.ravel())
    if leg.state is None:
        leg = leg._replace(state=_optimizer(chosen, unit, course, method).init(w))
    first = leg, w, jnp.bool_(True)
    leg, w, _ = jax.lax.while_loop(lambda carry: (carry[0].halt == Halt.NOT_YET) & carry[2], play, first)
    return leg._replace(position=leg.position._replace(theta=chosen.expand(w)))


def _descend(chosen: WorkingSet, w: Array, leg: Leg, penalty: Penalty, course: Course, method: Method) -> Iterate:
    _, misfit, grad, steps, history = leg.position
    last_step = jnp.minimum(course.max_steps, steps + course.allowance - leg.spent)

    def summarize(iterate: Iterate) -> History:
        residual = chosen.expand(penalty.steepest(iterate.params, iterate.grad))
        return History(iterate.value + penalty.value(iterate.params), chosen.whole.raw_gradient_norm(residual))

    def observe(_: _Going, iterate: Iterate) -> _Going:
        inner = iterate.state.inner
        return _Going(~inner.settled & ~inner.stuck & (inner.steps < last_step))

    loop = Loop(chosen.misfit, _optimizer(chosen, penalty, course, method), summarize)
    inner = leg.state.inner._replace(steps=steps, settled=jnp.bool_(False), stuck=jnp.bool_(False))
    start = loop.record(Iterate(w, misfit, chosen.select(grad), leg.state._replace(inner=inner), steps, history))
    return loop.run(start, _Going(steps < last_step), observe)[0]


def _optimizer(chosen: WorkingSet, penalty: Penalty, course: Course, method: Method) -> optax.GradientTransformation:
    def near_enough(last: ProximalState, distance: Array, residual: Array, cost: Array) -> Array:
        tolerance = jnp.where(distance > last.distance / 2, course.accept, course.aim)
        if not method.newton:
            distance = cautious(distance, last.steps, penalty.most_gain(residual), tolerance, course.has_backup)
        curvature = jnp.diagonal(last.memory) if method.newton else last.memory[0].spread
        behind_outlier = jnp.max(jnp.where(curvature > _BELIEVABLE * cost, residual**2, 0)) / (_BEHIND_OUTLIER * cost)
        return (jnp.maximum(distance, behind_outlier) <= tolerance * cost) | (cost <= course.perfect)

    if method.newton:
        return proximal_newton(
            penalty,
            chosen.hessian,
            price=method.price,
            negligible=1e-6 * course.aim,
            balance=lambda w: chosen.balance(w, penalty),
            near_enough=near_enough,
        )
    dtype = chosen.part.rows.X.scale.dtype
    return orthant_lbfgs(penalty, chosen.preconditioner(penalty.l2), memory_dtype=dtype, near_enough=near_enough)


def _has_faded(chosen: WorkingSet, end: Iterate, method: Method, due: Array) -> Array:
    """Whether the distance was judged on curvature that may no longer be there, as a rare column's soon is not."""
    inner = end.state.inner
    if not (method.newton and method.price):
        return inner.age >= 1

    def compare() -> Array:
        lost = chosen.hessian_diagonal(end.params) + 1e-12 * end.value < _FADED * jnp.diagonal(inner.memory)
        return jnp.any(lost & (end.params != 0))

    return jax.lax.cond(due & (inner.age >= 1), compare, lambda: jnp.bool_(False))


def _without_specks(inner: ProximalState, penalty: Penalty, course: Course, method: Method) -> Array:
    """At the very alpha where a term enters, rounding decides between 0 and next to 0."""
    if not method.newton:
        return inner.best
    rest = jnp.clip(0.0, penalty.lower, penalty.upper)
    speck = (jnp.diagonal(inner.memory) + penalty.l2) * jnp.abs(inner.best - rest) <= course.slack * penalty.l1
    return jnp.where(speck, rest, inner.best)
