"""The default solver: measure the curvature, descend while it serves, and repeat until the optimum is certain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import Penalty, newton, preconditioned_lbfgs
from jaxlogit.optim.loop import History, Iterate, Job, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature, diagonal, measure
from jaxlogit.solver.descent import descent
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.sampling import Sample
from jaxlogit.solver.stopping import PERFECT_FIT, Goal, Round, Verdict, first_verdict, judge
from jaxlogit.status import RUNNING


class Solution(NamedTuple):
    theta: Buffer
    value: Buffer
    steps: Buffer
    status: Buffer
    distance: Buffer  # estimated cost above the optimum
    probed_distance: Buffer  # the same, at the point where the probes were made
    hidden: Buffer  # near 1 if some direction has too little curvature to be seen in this precision
    probes: Buffer  # random steps with covariance H⁻¹
    history: History | None
    is_proven: Buffer  # if not, a richer form of curvature could find separation, or a flat way to a lower cost

    @property
    def is_perfect(self) -> Buffer:
        return self.value <= PERFECT_FIT


class Standing(NamedTuple):
    """Where a fit is between rounds."""

    iterate: Iterate
    verdict: Verdict
    survey: leverage.Survey

    def solution(self) -> Solution:
        end, verdict = self.iterate, self.verdict
        return Solution(
            end.params, end.value, end.step, *verdict[:4], self.survey.probes, end.history, verdict.is_proven
        )


class Findings(NamedTuple):
    """What a round's verdict needs to know of its curvature."""

    sample: Sample | None
    probes: Array
    hidden: Array
    rough: Array | bool
    is_floor: Array | bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Solver:
    """Without `certify` nothing checks that a small decrement proves a small distance, or that a start is sensible."""

    problem: Problem
    goal: Goal
    basis: Buffer | None
    method: Method = field(metadata={"static": True})
    certify: bool = field(metadata={"static": True})

    def solve(self, theta: Array, probes: Array | None = None, history_length: int = 0) -> Solution:
        """Minimise `problem.cost` from theta. The `probes` of an earlier solution guide the first sample of rows."""

        def play(standing: Standing) -> Standing:
            curvature, findings = self.measure(standing)
            return self.conclude(standing, findings, self.descent(standing, curvature).run())

        first = self.begin(theta, probes, history_length)
        return jax.lax.while_loop(lambda standing: standing.verdict.status == RUNNING, play, first).solution()

    def begin(self, theta: Array, probes: Array | None, history_length: int) -> Standing:
        # While their weights are 0 the classes are alike, so the first round gives them all one block.
        rough = self._is_lazy or (self._may_start_rough and probes is None)
        if probes is None and self.method.sample and not rough:
            probes = leverage.make_probes(diagonal(self.problem, theta), theta)
        elif probes is None:
            probes = jnp.zeros_like(leverage.white_noise(theta))
        begin = Loop.before_start if self._is_lazy else Loop.start
        start = begin(self._loop(optax.identity()), theta, history_length)._replace(state=None)
        return Standing(start, first_verdict(start, self.goal), leverage.Survey(probes, theta, jnp.bool_(False)))

    def measure(self, standing: Standing) -> tuple[Curvature, Findings]:
        (start, last, survey), theta = standing, standing.iterate.params
        rough: Array | bool = False
        if self._is_lazy:
            rough = jnp.isinf(last.distance)
        elif self._may_start_rough:
            rough = jnp.isinf(last.distance) & ~jnp.any(survey.probes != 0)
        curvature, sample = survey_curvature(self.problem, theta, start.value, self.method, survey, self.basis, rough)
        hidden = curvature.hidden(leverage.white_noise(theta)[0]) if self.certify else last.hidden
        return curvature, Findings(sample, leverage.make_probes(curvature, theta), hidden, rough, curvature.is_floor)

    def descent(self, standing: Standing, curvature: Curvature) -> Job:
        start, unsettled = standing.iterate, standing.verdict.unsettled
        optimizer = _optimizer(
            self.method, lambda grad: self._confine(curvature.solve(grad)), self.problem, start.params.size
        )
        return descent(self._loop(optimizer), curvature, start, self.goal, self.method, unsettled, self._most_gain)

    def conclude(self, standing: Standing, findings: Findings, played: Round) -> Standing:
        (sample, probes, hidden, rough, is_floor), form = findings, self.method.form
        measured_at, end, distance = played.start.params, played.end, played.end_distance

        def audit() -> leverage.Doubt:
            measured = self.problem if form is Form.PER_CLASS else self.problem.on(sample)
            slack = self.goal.accept * end.value / (distance + jnp.finfo(distance.dtype).tiny)
            return leverage.audit(measured, measured_at, end.params, probes, distance, slack, form is not Form.JOINT)

        verdict = judge(standing.verdict, played, self.goal, hidden, audit if self.certify else None, rough, is_floor)
        verdict = verdict._replace(is_proven=self._is_proven(end, is_floor))
        return Standing(end, verdict, leverage.Survey(probes, measured_at, self.goal.can_separate))

    def _most_gain(self, grad: Array) -> Array:
        """Along the directions that a diagonal is blind to, by the penalty. The other forms see them."""
        if self.method.form is not Form.DIAGONAL:
            return jnp.zeros((), grad.dtype)
        bound = Penalty(l2=self.problem.ridge[1:, None]).most_gain(grad.reshape(len(grad), -1)[1:])
        return jnp.where(self.goal.can_separate, 0, bound)

    def _is_proven(self, end: Iterate, is_floor: Array | bool) -> Array:
        is_held = ~self.goal.can_separate & (is_floor | (self._most_gain(end.grad) <= self.goal.accept * end.value))
        return is_held | (self.method.form is not Form.DIAGONAL)

    @property
    def _is_lazy(self) -> bool:
        """Whether to start a step early: one wasted Hessian is nothing beside the time to compile."""
        return self.method.is_newton and not self.certify

    @property
    def _may_start_rough(self) -> bool:
        return self.method.form is Form.PER_CLASS and bool(self.method.sample)

    def _confine(self, array: Array) -> Array:
        """JOINT holds one class still. The other forms must be kept from drifting along a shift across classes."""
        return array if self.method.form is Form.JOINT else centred(array)

    def _loop(self, optimizer: optax.GradientTransformation) -> Loop:
        def summarize(iterate: Iterate) -> History:
            return History(iterate.value, self.problem.raw_gradient_norm(iterate.grad))

        return Loop(lambda theta: self.problem.cost(self._confine(theta)), optimizer, summarize)


def survey_curvature(
    problem: Problem,
    theta: Array,
    cost: Array,
    method: Method,
    survey: leverage.Survey,
    basis: Array | None = None,
    rough: Array | bool = False,
) -> tuple[Curvature, Sample | None]:
    """The method's curvature at theta, and the rows that it rests on if those are not all."""
    sample = None
    if method.sample and method.form is Form.PER_CLASS:
        sample = leverage.sample_for_each_class(problem, theta, survey, method.sample, rough)
    elif method.sample:
        sample = leverage.sample_rows(problem, theta, survey, method.sample)
    return measure(problem, theta, cost, method.form, sample, basis, rough), sample


def _optimizer(
    method: Method, precondition: Callable[[Array], Array], problem: Problem, size: int
) -> optax.GradientTransformation:
    if method.is_newton:
        return newton(precondition)
    memory = 12 if size < 2**18 else 6  # each remembered step takes two arrays of that size
    return preconditioned_lbfgs(precondition, memory=memory, memory_dtype=problem.rows.X.scale.dtype)
