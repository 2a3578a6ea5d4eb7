"""The default solver: measure the curvature, descend while it serves, and repeat until the optimum is certain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer, Dense
from jaxlogit.optim import with_line_search
from jaxlogit.optim.conjugate import Progress, conjugate_gradients
from jaxlogit.optim.lbfgs import scale_by_lbfgs
from jaxlogit.optim.line_search import WithGradient
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.convergence import Evidence, Goal, Round, Verdict, first_verdict, is_routine, judge, moves_a_score
from jaxlogit.solver.curvature import Curvature, diagonal, measure
from jaxlogit.solver.curvature.factors import factorize, from_factors
from jaxlogit.solver.curvature.hessian import hessian_times, random_gradient
from jaxlogit.solver.expansions import Expansions, ShortTable
from jaxlogit.solver.passes import cost_and_gradient, to_host
from jaxlogit.solver.plan import Form, Method, Shape, is_short
from jaxlogit.solver.problem import Problem, Streamed, centred
from jaxlogit.solver.solution import Solution
from jaxlogit.status import RUNNING, Status
from jaxlogit.tracing import cond, namespace, select, while_loop

Report = Callable[[Buffer, Buffer, Buffer], Any]  # takes the number of steps just taken, and theta and the cost after

_MOST_UNSEEN = 1e5  # times the decrement; float32 products could not bring it down by more
_MOST_OVERSTATED = 1e3  # times the Hessian, along some direction: more is a sign of separation
_MOST_PROBING = 300  # passes that the search for such a direction may take
_POLISH = 1e-9  # an aim under this is for the coefficients' sake, and the cost needs no proof so far
_BRISK = 5.0  # the factor by which a step on good curvature cuts the distance
_PATIENCE = 20  # steps without a new least distance, after which L-BFGS is only following rounding errors


class SolverState(NamedTuple):
    """A SolverState holds where a fit stands between two measurements of the curvature."""

    iterate: Iterate
    verdict: Verdict
    survey: leverage.Survey


@dataclass(frozen=True)
class Solver:
    """A Solver minimises a smooth cost with one method, in rounds that each measure the curvature and descend.

    Python runs it in a plain call, and `lax.while_loop` under a trace. Without `certify` nothing checks that a small
    decrement proves a small distance.
    """

    problem: Problem
    goal: Goal
    basis: Buffer | None
    method: Method
    certify: bool = True
    report: Report = lambda steps, theta, cost: None
    may_separate: bool = True  # if not, less is compiled under a trace

    def solve(self, theta: Buffer, probes: Buffer | None = None, history_length: int = 0) -> Solution:
        """Minimise `problem.cost` from theta. The `probes` of an earlier solution guide the first sample of rows."""
        expansions, steps = self._expansions(theta), np.int32(0)
        if expansions and not history_length:
            theta, steps = expansions.head_start(theta, self.goal.max_steps, self.goal.aim / 8)
        first, step = self.init(expansions, theta, steps, probes, history_length), partial(self.step, expansions)
        self.report(steps, theta, first.iterate.value)
        end, verdict, survey = while_loop(lambda state: state.verdict.status == RUNNING, step, first)
        return Solution.unstarted(theta)._replace(
            theta=end.params,
            value=end.value,
            steps=end.step,
            status=verdict.status,
            history=end.history,
            probes=survey.probes,
            probed_distance=verdict.start_distance,
            hidden=verdict.hidden,
            is_proven=verdict.is_proven,
            sees_aliasing=np.bool_(self.method.is_full),
        )

    def init(
        self, expansions: Expansions | None, theta: Buffer, steps: Buffer, probes: Buffer | None, history_length: int
    ) -> SolverState:
        start = (
            self._loop(expansions, optax.identity(), theta)
            .start(theta, history_length)
            ._replace(state=None, step=steps)
        )
        # While their weights are 0 the classes are alike, so the first round gives them all one block.
        if probes is None and (self._may_start_with_one_block or not self.method.sample):
            probes = 0 * leverage.white_noise(theta)
        elif probes is None:
            probes = leverage.make_probes(diagonal(self.problem, theta), theta)
        return SolverState(start, first_verdict(start, self.goal), leverage.Survey(probes, theta, np.False_))

    def step(self, expansions: Expansions | None, state: SolverState) -> SolverState:
        """Measure the curvature, descend for as long as it serves, and judge where that led."""
        (start, last, survey), theta, goal = state, state.iterate.params, self.goal
        one_block = self._may_start_with_one_block and (last.distance == np.inf) & ~(survey.probes != 0).any()
        if expansions:
            curvature, measured = (
                from_factors(factorize(expansions.at(theta).hessian, start.value)).via(self.basis),
                self.problem,
            )
        else:
            curvature, measured = survey_curvature(
                self.problem, theta, start.value, self.method, survey, self.basis, one_block
            )
        loop = self._loop(expansions, with_line_search(self._direction(curvature, theta)), theta)
        most_gain = partial(self._most_gain, curvature)
        this_round = descend(loop, curvature, start, goal, self.method, last.unsettled, most_gain, self.report)
        routine = last._replace(distance=this_round.end_distance, unsettled=np.False_, stalls=np.int32(0))
        return cond(
            self.method.is_newton and is_routine(this_round, goal),
            lambda: SolverState(this_round.end, routine, survey),
            lambda: self._conclude(last, this_round, curvature, measured, one_block),
        )

    def summarize(self, iterate: Iterate) -> History:
        return History(iterate.value, self.problem.raw_gradient_norm(iterate.grad))

    def _conclude(
        self, last: Verdict, this_round: Round, curvature: Curvature, measured: Problem, one_block: Buffer | bool
    ) -> SolverState:
        theta, goal = this_round.start.params, self.goal
        probes = leverage.make_probes(curvature, theta)
        is_at_rest = self._is_at_rest(this_round, probes)
        evidence = Evidence(
            hidden=curvature.hidden(leverage.gaussian_noise(theta)) if self.certify else last.hidden,
            audit=partial(self._audit, this_round, measured, probes) if self.certify else None,
            has_one_block=one_block,
            is_sure=curvature.is_lower_bound | is_at_rest,
            moves_a_score=partial(self._moves_a_score, this_round, curvature, is_at_rest) if self.certify else None,
            is_finest=self.problem.dtype == np.float64,
            mixes_classes=self._is_centred(theta),
            keeps_tails=self.problem.loss.is_likelihood,
        )
        verdict = judge(last, this_round, goal, evidence)
        is_due = self.certify and verdict.status == Status.CONVERGED
        is_proven = cond(is_due, partial(self._is_proven, this_round.end, curvature), lambda: np.True_)
        verdict = verdict._replace(is_proven=is_proven)
        return SolverState(this_round.end, verdict, leverage.Survey(probes, theta, goal.can_separate))

    def _audit(self, this_round: Round, measured: Problem, probes: Buffer) -> leverage.UnstableLeverage:
        (start, end, _, distance, _), form = this_round, self.method.form
        slack = self.goal.accept * end.value / (distance + np.finfo(distance.dtype).tiny)
        per_class = form is not Form.JOINT and start.params.ndim == 2
        return to_host(leverage.audit(measured, start.params, end.params, probes, distance, slack, per_class=per_class))

    def _moves_a_score(self, this_round: Round, curvature: Curvature, is_at_rest: Buffer, far: Buffer) -> Buffer:
        """Try the step that would come next, with a margin. L-BFGS has learnt where the curvature has faded.

        If `far`, try a tenth of it: under separation each step moves some score by a third or more.
        """
        theta, _, grad, _, steps, _ = this_round.end

        def check() -> Buffer:
            step = self._direction(curvature, theta).update(grad, this_round.memory, theta)[0]
            margin = select(far, np.float32(0.1), caution(steps) ** 0.5)
            return moves_a_score(self.problem.for_curvature, theta, step * margin.astype(step.dtype))

        return cond(is_at_rest, lambda: np.False_, check)

    def _is_at_rest(self, this_round: Round, probes: Buffer) -> Buffer:
        """Tell whether the gradient has vanished on ordinary curvature, which needs no audit.

        Under separation the curvature vanishes with the gradient, and beside an outlier it is huge.
        """
        if not self.method.is_newton or self.basis is not None:
            return np.False_
        variances, cost = (probes * probes).mean(axis=0), this_round.end.value
        return (this_round.end_distance <= 1e-18 * cost) & (variances.max() < 1e6) & (variances.min() * cost > 1e-6)

    def _most_gain(self, curvature: Curvature, grad: Buffer) -> Buffer:
        zero = grad.dtype.type(0)
        return select(self.goal.can_separate, zero, curvature.most_gain(grad)) if curvature.most_gain else zero

    def _is_proven(self, end: Iterate, curvature: Curvature) -> Buffer:
        """Tell whether what the curvature leaves out of the Hessian can hide neither separation nor a lower cost."""
        if curvature.most_gain:
            is_bounded = curvature.is_lower_bound | (curvature.most_gain(end.grad) <= self.goal.accept * end.value)
            return ~self.goal.can_separate & is_bounded
        if self.method.form is Form.JOINT or not self.may_separate:
            return np.True_
        return cond(self.goal.can_separate, partial(self._is_faithful, end.params, curvature), lambda: np.True_)

    def _is_faithful(self, theta: Buffer, curvature: Curvature) -> Buffer:
        """Tell whether the curvature is nowhere far above the Hessian.

        Conjugate gradients from a random gradient find any direction where it is.
        """

        def times(white: Buffer) -> Buffer:
            return curvature.whiten(hessian_times(self.problem, theta, curvature.unwhiten(white[None])[0]))

        def is_fair(at: Progress) -> Buffer:
            return (at.solution**2).sum() <= _MOST_OVERSTATED * 2 * at.gain

        def is_open(at: Progress) -> Buffer:
            return at.left > 1e-4 / theta.size * at.first_left  # a hundredth of what one direction has

        def going(at: Progress) -> Buffer:
            return is_fair(at) & is_open(at) & (at.iterations < _MOST_PROBING)

        end = conjugate_gradients(times, curvature.whiten(random_gradient(self.problem, theta)), going)
        return is_fair(end) & ~is_open(end)

    def _expansions(self, theta: Buffer) -> Expansions | None:
        """Return the `Expansions` for Newton's method on a stream or a short table, or else None.

        A pilot has none, since it shares the programs of the fit that it starts.
        """
        problem = self.problem
        if not (self.method.is_newton and self.certify and problem.tile):
            return None
        if isinstance(problem, Streamed):
            return Expansions(problem, self.basis)
        shape = Shape(int(problem.n_rows), len(problem.ridge), theta.size // len(theta))
        is_plain = self.basis is None and isinstance(problem.rows.X, Dense) and len(problem.tiles) == 1
        return ShortTable(problem, None) if is_plain and is_short(shape) else None

    @property
    def _may_start_with_one_block(self) -> bool:
        return self.method.form is Form.PER_CLASS and bool(self.method.sample)

    def _is_centred(self, theta: Buffer) -> bool:
        """Tell whether gradients and steps are centred across the classes.

        JOINT holds one class still. The other forms must be kept from drifting along a shift across classes.
        """
        return theta.ndim == 2 and self.method.form is not Form.JOINT

    def _loop(self, expansions: Expansions | None, optimizer: optax.GradientTransformation, theta: Buffer) -> Loop:
        by_tiles = partial(cost_and_gradient, self.problem, centre=self._is_centred(theta))
        return Loop(WithGradient(expansions.value_and_grad if expansions else by_tiles), optimizer, self.summarize)

    def _direction(self, curvature: Curvature, theta: Buffer) -> optax.GradientTransformation:
        def precondition(grad: Buffer) -> Buffer:
            return centred(curvature.solve(grad)) if self._is_centred(theta) else curvature.solve(grad)

        if self.method.is_newton:
            return optax.stateless(lambda grad, _: precondition(grad))
        memory = 12 if theta.size < 2**18 else 6  # each remembered step takes two arrays of that size
        return scale_by_lbfgs(precondition, memory, self.problem.dtype)


def survey_curvature(
    problem: Problem,
    theta: Buffer,
    cost: Buffer,
    method: Method,
    survey: leverage.Survey,
    basis: Buffer | None = None,
    one_block: Buffer | bool = False,
) -> tuple[Curvature, Problem]:
    """Measure the method's curvature at theta. Also give the problem on the rows that it rests on."""
    samples, problem = None, problem.for_curvature
    if method.sample and method.form is Form.PER_CLASS:
        samples = leverage.sample_for_each_class(problem, theta, survey, one_block, size=method.sample)
    elif method.sample:
        problem = problem.on(leverage.sample_rows(problem, theta, survey, size=method.sample))
    return measure(problem, theta, cost, method.form, samples, basis, one_block), problem


class _Progress(NamedTuple):
    going: Buffer
    distance: Buffer
    least_distance: Buffer
    steps_since_least: Buffer


def descend(
    loop: Loop,
    curvature: Curvature,
    start: Iterate,
    goal: Goal,
    method: Method,
    unsettled: Array,
    most_gain: Callable[[Array], Array],
    report: Report,
) -> Round:
    """Step until the goal is met or new curvature would pay. If `unsettled`, go well past the goal.

    `most_gain` takes the gradient to a bound on what the curvature may not show.
    """
    xp = namespace(start.value)

    def distance_of(iterate: Iterate) -> Array:
        decrement = curvature.decrement(iterate.grad)
        return cond(
            curvature.is_lower_bound,
            lambda: decrement,
            lambda: cautious(decrement, iterate.step, most_gain(iterate.grad), goal.aim),
        )

    def target(iterate: Iterate) -> Array:
        return xp.minimum(goal.aim * iterate.value, select(unsettled, first / 1000, np.inf))

    def unfinished(iterate: Iterate, distance: Array) -> Array:
        return (distance > target(iterate)) & (iterate.step < goal.max_steps) & ~goal.is_perfect(iterate)

    def observe(last: _Progress, iterate: Iterate) -> _Progress:
        report(1, iterate.params, iterate.value)
        distance = distance_of(iterate)
        if method.is_newton:
            return last._replace(going=np.False_, distance=distance)
        steps = (iterate.step - start.step).astype(distance.dtype)
        steps_to_go = steps * xp.log(distance / target(iterate)) / xp.log(xp.maximum(first / distance, 1.01))
        renewal_pays = (steps >= _shortest_round(method, curvature, start, iterate)) & (steps_to_go > method.price + 2)
        since_least = select(distance < last.least_distance, np.int32(0), last.steps_since_least + 1)
        stuck = (iterate.state.step_size == 0) | (since_least > _PATIENCE)
        # Curvature that has dated needs some slack to pass its audit, and one brisk step more is cheaper than new.
        wants_slack = _has_dated(curvature, start, iterate) & (distance < last.distance / _BRISK) & (method.price > 2)
        wanted = distance * select(wants_slack & (last.distance > target(iterate)), _BRISK, 1.0)
        going = unfinished(iterate, wanted) & ~renewal_pays & ~stuck
        return _Progress(going, distance, xp.minimum(distance, last.least_distance), since_least)

    # L-BFGS starts afresh: what it learnt was a correction to the old curvature.
    fresh, first = start._replace(state=loop.optimizer.init(start.params)), distance_of(start)
    end, progress = loop.run(fresh, _Progress(unfinished(start, first), first, first, np.int32(0)), observe)
    return Round(start, end._replace(state=None), first, progress.distance, end.state.inner)


def cautious(decrement: Array, steps: Array, most_gain: Array, aim: Buffer, must_prove: Buffer | bool = False) -> Array:
    """Estimate the cost above the optimum, with a margin.

    A direction that is all but flat, as between a factor's dummies and the intercept, slows no step until it is all
    that is left. So the estimate also heeds a bound on what could be gained there: in full if it `must_prove`.
    """
    xp = namespace(decrement)
    unseen = select(must_prove, most_gain, xp.minimum(most_gain, _MOST_UNSEEN * decrement))
    return xp.maximum(caution(steps) * decrement, unseen * xp.minimum(aim / _POLISH, 1))


def caution(steps: Array) -> Array:
    """Return the factor by which a decrement may understate the distance, after that many steps of L-BFGS."""
    # By the condition number κ that the preconditioner leaves, which shows in the step count: that is several times
    # √κ. The 4 allows for a sample's error and for drift.
    return 4 + (select(steps < 250, steps, np.int32(250)).astype(np.float32) / 8) ** 2


def _has_dated(curvature: Curvature, start: Iterate, iterate: Iterate) -> Array:
    # The fall in cost is about the mean square change in the scores, which is what dates the curvature.
    # Under a floor the steps go by the penalty, which does not date, so only a great fall matters.
    return start.value - iterate.value > select(curvature.is_lower_bound, 4, 0.01) * iterate.value


def _shortest_round(method: Method, curvature: Curvature, start: Iterate, iterate: Iterate) -> Array:
    dated = _has_dated(curvature, start, iterate)
    if method.form in (Form.SHARED, Form.DIAGONAL):  # with a weak form, what L-BFGS has learnt is worth more
        return select(dated, 5 + method.price // 2 + start.step // 2, 100 + 2 * method.price)
    return select(dated, 2 + method.price // 3, 4 + 2 * method.price)
