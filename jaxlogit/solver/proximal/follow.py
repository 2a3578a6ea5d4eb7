"""Following the optimum down a list of alphas, for as long as one size of working set serves."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer, dot
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.optim.proximal.groups import AnyPenalty, GroupPenalty
from jaxlogit.optim.proximal.newton import newton_method, relative_damping
from jaxlogit.optim.proximal.orthant import group_method, orthant_method
from jaxlogit.optim.proximal.stepping import Proposal, ProximalState, proximal_steps
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.plan import FULL, Method
from jaxlogit.solver.proximal.working_set import WorkingSet
from jaxlogit.solver.solution import PERFECT_FIT
from jaxlogit.solver.solve import cautious
from jaxlogit.status import RUNNING, first_that_holds
from jaxlogit.tracing import clip, cond, namespace, put, select, while_loop

_BELIEVABLE = 30  # times the cost: more curvature in a standardised column comes from an outlier, and can fade,
_BEHIND_OUTLIER = 1e-3  # so such a column is judged as if it had only this much
_WEIGHT_ROUNDING = 1e-15
_FADED = 0.3  # of a term's curvature, since the Hessian was measured
_ROUNDING, _LEVELLED_ROUNDING = 1e-17, 1e-13  # of the cost: a distance that tells nothing, or once steps barely cut it
_MOST_HELD_BACK = 1e3  # times: how much longer a step may have been without damping
_ROUGH = 1e-3  # of the cost: the distance at which a new working set is first checked
_MEMORY = 8  # steps that L-BFGS keeps
_MOST_CHOICES = 12  # of a working set for one alpha, after which it is taken to be too small


class Halt(IntEnum):
    """A Halt says why `follow` returned."""

    NOT_YET = RUNNING
    PAUSED = 1  # it ran out of alphas, or of its allowance
    CROWDED = 2
    OUT_OF_STEPS = 3
    STUCK = 4


class Tolerances(NamedTuple):
    aim: Buffer  # stop at this distance from the optimal cost, relative to it,
    accept: Buffer  # or at this one, if steps no longer help
    perfect: Buffer  # or at this cost
    settles_scores: Buffer  # as in `Goal`
    slack: Buffer  # a term stays at 0 unless its gradient exceeds its L1 strength by this fraction

    @staticmethod
    def of(goal: Goal, method: Method) -> "Tolerances":
        xp, real = namespace(goal.aim), goal.aim.dtype
        aim = xp.maximum(goal.aim, 1e-18)
        accept, perfect = xp.minimum(goal.accept / 2, 1e4 * aim), (PERFECT_FIT * goal.can_separate).astype(real)
        slack = clip(goal.aim**0.5, 10 * float(np.finfo(real).eps) + 1e-10, 1e-5)
        return Tolerances(aim / 2 if method.newton else aim, accept, perfect, goal.settles_scores, slack)


class PathSettings(NamedTuple):
    unit: AnyPenalty  # at an alpha of 1, for each term
    alphas: Buffer  # descending, and padded
    count: Buffer
    tolerances: Tolerances
    max_steps: Buffer  # for one alpha
    allowance: Buffer  # steps before the caller gets a turn


class Position(NamedTuple):
    theta: Buffer
    misfit: Buffer
    grad: Buffer  # of the misfit, flattened
    steps: Buffer  # at the current alpha
    history: History | None


class Points(NamedTuple):
    """Points hold the optima, one for each alpha, in the first `count` rows."""

    count: Buffer
    terms: Buffer | None  # None where all terms take part
    values: Buffer
    cost: Buffer
    steps: Buffer


class PathState(NamedTuple):
    position: Position
    points: Points
    halt: Buffer
    state: Any  # the optimizer's, which outlives a call only where all terms take part
    spent: Buffer
    choices: Buffer  # of a working set, at the current alpha
    audited: Buffer  # the latest alpha at which the curvature was found not to have faded


def blank_state(problem: Problem, theta: Array, settings: PathSettings, method: Method) -> Any:
    return _optimizer(WorkingSet.everything(problem, theta.shape), settings.unit, settings, method).init(theta.ravel())


def follow(problem: Problem, position: Position, state: Any, settings: PathSettings, method: Method) -> PathState:
    """Solve for each alpha in turn, until there is a reason to `Halt`.

    An alpha is done when its working set is at its optimum, and no other term violates the KKT conditions.
    """
    theta, batch, zero, xp = position.theta, len(settings.alphas), np.int32(0), namespace(position.theta)
    values = xp.zeros((batch, method.size or theta.size), theta.dtype)
    terms = xp.zeros(values.shape, np.int32) if method.size else None
    points = Points(zero, terms, values, xp.zeros(batch, theta.dtype), xp.zeros(batch, np.int32))
    first = PathState(position, points, np.int32(Halt.NOT_YET), state, zero, zero, theta.dtype.type(np.inf))
    if (size := method.size) is None:
        return _work(WorkingSet.everything(problem, theta.shape), first, settings, method)

    def choose_and_work(path: PathState) -> PathState:
        priority = settings.unit.entry_alphas(path.position.theta.ravel(), path.position.grad)
        chosen = WorkingSet.choose(problem, path.position.theta, priority, size, method.block)
        return _work(chosen, path._replace(choices=path.choices + 1), settings, method)._replace(state=None)

    return while_loop(lambda path: path.halt == Halt.NOT_YET, choose_and_work, first)


class _Going(NamedTuple):
    going: Array
    distance: Array


def _work(chosen: WorkingSet, path: PathState, settings: PathSettings, method: Method) -> PathState:
    """Solve one alpha after another, until a term outside the set would move."""
    unit, xp = settings.unit.of(chosen.select), namespace(path.position.theta)
    outside = None if chosen.terms is None else ~chosen.expand(xp.ones(len(chosen.terms), bool)).ravel()

    def play(carry: tuple[PathState, Buffer, Buffer]) -> tuple[PathState, Buffer, Buffer]:
        path, w, _ = carry
        alpha, unknown = settings.alphas[path.points.count], w.dtype.type(np.inf)
        penalty = unit.times(alpha)
        end = _descend(chosen, w, path, penalty, settings, method)
        inner = end.state.inner
        grad = end.grad if outside is None else chosen.whole_gradient(end.params)
        next_entry: Buffer = 0.0
        if outside is not None:
            next_entry = xp.where(outside, settings.unit.entry_alphas(chosen.expand(end.params).ravel(), grad), 0).max()
        # A rare column's curvature falls in step with alpha.
        due = inner.settled & (inner.steps > 0) & (alpha <= path.audited / 2)
        faded = inner.settled & _has_faded(chosen, end, method, due)
        done = inner.settled & ~faded & (next_entry <= alpha * (1 + settings.tolerances.slack))

        best = _snapped_to_kinks(inner, penalty, settings, method)
        # The last Newton step, to `best`, gains half of what its slope promises.
        gains = (end.grad * (best - end.params) + penalty.changes(end.params, best)) / 2
        latest = Points(None, chosen.terms, best, end.value + penalty.value(end.params) + gains.sum(), inner.steps)
        points = jax.tree.map(lambda rows, row: put(rows, path.points.count, row), path.points[1:], latest[1:])
        points = Points(path.points.count + done, *points)

        spent, choices = path.spent + 1 + inner.steps - path.position.steps, select(done, np.int32(0), path.choices)
        serves = next_entry <= settings.alphas[xp.minimum(points.count, settings.count - 1)] * (
            1 + settings.tolerances.slack
        )
        crowded = ~serves & ((xp.count_nonzero(end.params) > FULL * len(w)) | (choices >= _MOST_CHOICES))
        halt = first_that_holds(
            (points.count == settings.count, Halt.PAUSED),
            (inner.stuck, Halt.STUCK),
            (~inner.settled & (inner.steps >= settings.max_steps), Halt.OUT_OF_STEPS),
            (crowded, Halt.CROWDED),
            (spent >= settings.allowance, Halt.PAUSED),
        )
        position = Position(path.position.theta, end.value, grad, select(done, np.int32(0), inner.steps), end.history)
        distance = select(inner.settled, unknown, inner.distance)
        state = end.state._replace(inner=inner._replace(age=select(faded, unknown, inner.age), distance=distance))
        return (
            PathState(position, points, halt, state, spent, choices, select(due & done, alpha, path.audited)),
            end.params,
            serves,
        )

    w = chosen.select(path.position.theta.ravel())
    if path.state is None:
        path = path._replace(state=_optimizer(chosen, unit, settings, method).init(w))
    first = path, w, np.True_
    path, w, _ = while_loop(lambda carry: (carry[0].halt == Halt.NOT_YET) & carry[2], play, first)
    return path._replace(position=path.position._replace(theta=chosen.expand(w)))


def _descend(
    chosen: WorkingSet, w: Array, path: PathState, penalty: AnyPenalty, settings: PathSettings, method: Method
) -> Iterate:
    _, misfit, grad, steps, history = path.position
    last_step = namespace(w).minimum(settings.max_steps, steps + settings.allowance - path.spent)

    def summarize(iterate: Iterate) -> History:
        residual = chosen.expand(penalty.steepest(iterate.params, iterate.grad))
        return History(iterate.value + penalty.value(iterate.params), chosen.whole.raw_gradient_norm(residual))

    def observe(last: _Going, iterate: Iterate) -> _Going:
        inner = iterate.state.inner
        going = ~inner.settled & ~inner.stuck & (inner.steps < last_step)
        if chosen.terms is not None and method.newton and not method.price:
            # A new set often lacks some terms, which shows well before its own optimum is reached.
            near = _ROUGH * iterate.value
            going &= (path.choices == 0) | (inner.distance > near) | (last.distance <= near)
        return _Going(going, inner.distance)

    loop = Loop(chosen.misfit, _optimizer(chosen, penalty, settings, method), summarize)
    inner = path.state.inner._replace(steps=steps, settled=np.False_, stuck=np.False_)
    start = loop.record(Iterate(w, misfit, chosen.select(grad), path.state._replace(inner=inner), steps, history))
    return loop.run(start, _Going(steps < last_step, inner.distance), observe)[0]


def _optimizer(
    chosen: WorkingSet, penalty: AnyPenalty, settings: PathSettings, method: Method
) -> optax.GradientTransformation:
    def near_enough(last: ProximalState, w: Array, proposal: Proposal, grad: Array, cost: Array) -> Array:
        (distance, xp), tolerances = (proposal.distance, namespace(w)), settings.tolerances
        has_levelled = distance > last.distance / 2
        tolerance = select(has_levelled, tolerances.accept, tolerances.aim)

        def has_settled() -> Buffer:
            # An exact Newton step is still taken, and leaves far less than itself. Any other may fall short.
            step, margin = proposal.reached(w, 1.0) - w, 0.5 if method.newton and not method.price else 3
            margin = margin if chosen.part.loss.has_exact_curvature else 10
            # So may one that damping has held back. That shows as a distance beyond its gain; or where classes all but
            # separate, and the curvature is about the penalty, it can be foreseen.
            held_back = distance / (abs((grad * step + penalty.changes(w, w + step)).sum()) / 2 + 1e-30)
            if method.newton:
                damping = relative_damping(last.memory) * last.memory.diagonal().max()
                held_back += 2 * damping / (penalty.l1 + penalty.l2).max()
            return ~chosen.moves_a_score(w, margin * clip(held_back, 1, _MOST_HELD_BACK) * step)

        def is_confirmed() -> Buffer:
            residual, bound = penalty.steepest(w, grad), distance
            if not (method.newton or method.is_newton_cg):
                bound = cautious(distance, last.steps, penalty.most_gain(residual), tolerance, must_prove=True)
            curvature = last.memory.diagonal() if method.newton else last.memory[0].spread
            # No step can remove what the rounding of the weights leaves.
            pull = dot(abs(last.memory), abs(w).astype(curvature.dtype)) if method.newton else abs(w) * curvature
            counts = (curvature > _BELIEVABLE * cost) & (abs(residual) > _WEIGHT_ROUNDING * pull)
            behind_outlier = xp.where(counts, residual**2, 0).max() / (_BEHIND_OUTLIER * cost)
            is_near = xp.maximum(bound, behind_outlier) <= tolerance * cost
            is_rounding = distance <= select(has_levelled, _LEVELLED_ROUNDING, _ROUNDING) * cost
            return cond(is_near & tolerances.settles_scores & ~is_rounding, has_settled, lambda: is_near)

        return cond(distance <= tolerance * cost, is_confirmed, lambda: np.False_) | (cost <= tolerances.perfect)

    if method.newton:
        steps = newton_method(
            penalty, chosen.hessian, method.price, 1e-6 * settings.tolerances.aim, lambda w: chosen.balance(w, penalty)
        )
    elif isinstance(penalty, GroupPenalty):
        steps = group_method(penalty, chosen.preconditioner(penalty.l2), chosen.hessian_times, method.is_newton_cg)
    else:
        steps = orthant_method(
            penalty,
            chosen.preconditioner(penalty.l2),
            _MEMORY,
            chosen.part.dtype,
            chosen.hessian_times if method.is_newton_cg else None,
        )
    return proximal_steps(steps, penalty, near_enough)


def _has_faded(chosen: WorkingSet, end: Iterate, method: Method, due: Array) -> Buffer:
    """Tell whether the distance was judged on curvature that may no longer be there, as a rare column's soon is not."""
    inner = end.state.inner
    if not (method.newton and method.price):
        return inner.age >= 1

    def compare() -> Buffer:
        lost = chosen.hessian_diagonal(end.params) + 1e-12 * end.value < _FADED * inner.memory.diagonal()
        return (lost & (end.params != 0)).any()

    return cond(due & (inner.age >= 1), compare, lambda: np.False_)


def _snapped_to_kinks(inner: ProximalState, penalty: AnyPenalty, settings: PathSettings, method: Method) -> Array:
    """Return the best weights, with those that are negligibly far from 0 set to it, as far as their bounds allow.

    At the very alpha where a term enters, rounding decides between 0 and next to 0.
    """
    if not method.newton:
        return inner.best
    if isinstance(penalty, GroupPenalty):
        strength = (1 + settings.tolerances.slack) * penalty.l1
        pull = (inner.memory.diagonal() + penalty.curvature(inner.best)) * inner.best
        return namespace(pull).where(penalty._replace(l1=strength).stays_at_zero(pull), 0, inner.best)
    rest = clip(0.0, penalty.lower, penalty.upper)
    is_negligible = (inner.memory.diagonal() + penalty.l2) * abs(
        inner.best - rest
    ) <= settings.tolerances.slack * penalty.l1
    return namespace(is_negligible).where(is_negligible, rest, inner.best)
