"""The default solver: measure the curvature, descend while it serves, and repeat until the optimum is certain."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import newton, preconditioned_lbfgs
from jaxlogit.optim.loop import History, Iterate, Loop
from jaxlogit.solver import leverage
from jaxlogit.solver.curvature import Curvature, diagonal, measure
from jaxlogit.solver.descent import descend
from jaxlogit.solver.plan import Form, Method
from jaxlogit.solver.problem import Problem, centred
from jaxlogit.solver.sampling import Sample
from jaxlogit.solver.stopping import Goal, Verdict, first_verdict, judge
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


def solve(
    problem: Problem,
    theta: Array,
    goal: Goal,
    method: Method,
    probes: Array | None = None,
    basis: Array | None = None,
    history_length: int = 0,
    certify: bool = True,
) -> Solution:
    """Minimise `problem.cost` from theta. The `probes` of an earlier solution guide the first sample of rows.

    Without `certify` nothing checks that a small Newton decrement proves a small distance, or that theta is a
    sensible start.
    """
    per_class, joint = method.form is Form.PER_CLASS, method.form is Form.JOINT
    # While their weights are 0 the classes are alike, so the first round gives them all one block.
    rough_start = per_class and method.sample and probes is None
    lazy_start = method.is_newton and not certify  # one wasted Hessian is nothing beside the time to compile
    # JOINT holds one class still. The other forms must be kept from drifting along a shift across classes.
    confine = (lambda array: array) if joint else centred

    def loop(optimizer: optax.GradientTransformation) -> Loop:
        return Loop(lambda theta: problem.cost(confine(theta)), optimizer, summarize)

    def summarize(iterate: Iterate) -> History:
        return History(iterate.value, problem.raw_gradient_norm(iterate.grad))

    def play(carry: tuple[Iterate, Verdict, leverage.Survey]) -> tuple[Iterate, Verdict, leverage.Survey]:
        start, last, survey = carry
        rough = jnp.isinf(last.distance) if rough_start or lazy_start else False
        curvature, sample = survey_curvature(problem, start.params, start.value, method, survey, basis, rough)
        optimizer = _optimizer(method, lambda grad: confine(curvature.solve(grad)), problem, theta.size)
        played = descend(loop(optimizer), curvature, start, goal, method, last.unsettled)
        probes = leverage.make_probes(curvature, theta)

        def audit() -> leverage.Doubt:
            measured = problem if per_class else problem.on(sample)
            return leverage.audit(measured, start.params, played.end.params, probes, played.end_distance, not joint)

        hidden = curvature.hidden(leverage.white_noise(theta)[0]) if certify else last.hidden
        verdict = judge(last, played, goal, hidden, audit if certify else None, rough, curvature.is_floor)
        return played.end, verdict, leverage.Survey(probes, start.params, goal.can_separate)

    if probes is None and method.sample and not rough_start:
        probes = leverage.make_probes(diagonal(problem, theta), theta)
    elif probes is None:
        probes = jnp.zeros_like(leverage.white_noise(theta))
    begin = Loop.before_start if lazy_start else Loop.start
    start = begin(loop(optax.identity()), theta, history_length)._replace(state=None)
    first = start, first_verdict(start, goal), leverage.Survey(probes, theta, jnp.bool_(False))
    end, verdict, (probes, *_) = jax.lax.while_loop(lambda carry: carry[1].status == RUNNING, play, first)
    return Solution(
        end.params,
        end.value,
        end.step,
        verdict.status,
        verdict.distance,
        verdict.start_distance,
        verdict.hidden,
        probes,
        end.history,
    )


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
