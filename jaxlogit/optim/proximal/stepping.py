"""What the proximal methods share: when to measure the curvature again, and how far to step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim.line_search import ARMIJO, MOST_TRIALS, ROUNDING, SearchState, value_and_grad, with_extra
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.optim.proximal.penalty import PenalisedState, Penalty
from jaxlogit.tracing import clip, cond, namespace, select, while_loop

_DATING = 1e-5  # a step that gains this much of the cost changes the scores enough to date the curvature
_FAR_TOO_SHORT, _LONGEST = 8, 1e4  # factors: under the first, another trial saves too few steps
_SLIGHT, _DATED, _WASTED = 0.1, 1, 4  # what a step adds to the curvature's age; the last, if it gained too little


class Proposal(NamedTuple):
    """A Proposal holds a step, and the box that it is to be clipped to."""

    step: Array
    lower: Array
    upper: Array
    distance: Array  # estimated cost above the optimum
    best: Array  # the answer, should no more steps be taken

    def reached(self, w: Array, size: Array | float) -> Array:
        return clip(w + size * self.step, self.lower, self.upper)


class StepRule(NamedTuple):
    """A StepRule holds the functions that define a proximal method. Its memory is a pytree that holds its curvature."""

    blank: Callable[[Array], Any]
    measure: Callable[[Any, Array, Array], Any]  # memory, w, cost
    propose: Callable[[Any, Array, Array, Array], Proposal]  # memory, w, gradient, cost
    learn: Callable[[Any, Array, Array, Array], Any]  # memory, move, change in gradient, whether the search failed
    price: int  # of `measure`, in steps
    rate: float  # a step on good curvature leaves at most this much of the distance


class ProximalState(NamedTuple):
    memory: Any
    age: Buffer  # of the curvature
    steps: Buffer
    distance: Buffer  # before the latest update; so is `best`
    best: Array
    settled: Buffer  # that update was near enough, and did not move
    stuck: Buffer  # it failed, on fresh curvature


# Of the last state, the weights, the proposal, the smooth cost's gradient, and the whole cost.
NearEnough = Callable[[ProximalState, Array, Proposal, Array, Array], Array]


def proximal_steps(
    method: StepRule, penalty: AnyPenalty, near_enough: NearEnough | None = None
) -> optax.GradientTransformationExtraArgs:
    """Turn a step rule into an Optax transformation with a line search.

    The gradient, `value` and `value_fn` that `update` takes are those of the smooth part of the cost alone.
    """

    def init(w: Array) -> SearchState:
        unknown, no = w.dtype.type(np.inf), np.False_
        inner = ProximalState(method.blank(w), unknown, np.int32(0), unknown, w, no, no)
        return SearchState(inner, w.dtype.type(0), unknown, namespace(w).zeros_like(w))

    def update(
        updates: Array, state: SearchState, params: Array, *, value: Array, value_fn: Callable[[Array], Array], **_: Any
    ) -> tuple[Array, SearchState]:
        last, cost = state.inner, abs(value + penalty.value(params))
        stale = last.age > _WASTED * method.price + _DATED / 2
        memory = cond(stale, lambda: method.measure(last.memory, params, cost), lambda: last.memory)
        proposal = method.propose(memory, params, updates, cost)
        settled: Buffer = np.False_
        if near_enough is not None:
            settled = near_enough(last._replace(memory=memory), params, proposal, updates, cost)
        found = _search(value_fn, penalty, proposal, _Trial(~settled, 0.0, params, value, updates), cost)
        moved = found.size > 0
        failed = ~settled & ~moved
        memory = method.learn(memory, found.w - params, found.grad - updates, failed)
        ageing = select(proposal.distance > _DATING * cost, _DATED, _SLIGHT)
        ageing = select(proposal.distance > method.rate * last.distance, _WASTED, ageing)
        age = select(failed, np.inf, select(stale, 0, last.age) + select(moved, ageing, 0)) + 0 * found.size
        inner = ProximalState(
            memory, age, last.steps + ~settled, proposal.distance, proposal.best, settled, failed & stale
        )
        return found.w - params, SearchState(inner, found.size, found.value, found.grad)

    return optax.GradientTransformationExtraArgs(init, update)


def public_steps(method: StepRule, penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """Wrap `proximal_steps` for use outside the solver.

    It shows the penalty in the state, and keeps that in JAX arrays, since NumPy ones are updated in place.
    """
    optimizer = proximal_steps(method, penalty)

    def shown(state: SearchState) -> SearchState:
        return jax.tree.map(jnp.asarray, state._replace(inner=PenalisedState(penalty, state.inner)))

    def update(
        updates: Array, state: Any, params: Array, *, value: Any, value_fn: Any, **extra: Any
    ) -> tuple[Array, Any]:
        w, state = jnp.asarray(params), state._replace(inner=state.inner.inner)
        value, cost = jnp.asarray(value, w.dtype), with_extra(value_fn, extra)
        step, state = optimizer.update(jnp.asarray(updates), state, w, value=value, value_fn=cost)
        return step, shown(state)

    return optax.GradientTransformationExtraArgs(lambda w: shown(optimizer.init(jnp.asarray(w))), update)


class Point(NamedTuple):
    """A Point holds weights, with the smooth cost and its gradient there."""

    w: Array
    value: Array
    grad: Array


def judge_trial(start: Point, trial: Point, penalty: AnyPenalty, cost: Array) -> tuple[Array, Array]:
    """Tell whether the trial meets Armijo's condition, and by what factor to change the step: under 1 if not.

    Where rounding hides the change in cost, the gradients at both ends tell it.
    """
    move = trial.w - start.w
    linear, bend = (start.grad * move).sum(), ((trial.grad - start.grad) * move).sum() / 2
    promised = linear + penalty.changes(start.w, trial.w).sum()
    measured = trial.value - start.value - linear
    ridge = (penalty.l2 * move**2).sum() / 2
    shortfall = select(abs(measured - bend) <= ROUNDING * cost, bend, measured)
    good = (promised < 0) & (shortfall <= (ARMIJO - 1) * promised)
    to_minimum = (ridge - promised) / (2 * (abs(shortfall) + ridge))
    return good, clip(select(to_minimum > 0, to_minimum, 0 * cost), *select(good, (0.0, _LONGEST), (0.05, 0.5)))


class _Trial(NamedTuple):
    going: Array
    size: Any
    w: Array
    value: Array
    grad: Array


def _search(
    value_fn: Callable[[Array], Array], penalty: AnyPenalty, proposal: Proposal, start: _Trial, cost: Array
) -> _Trial:
    """Backtrack until a trial is good. Where damping has kept a good one far too short, try one longer."""

    def attempt(carry: tuple[_Trial, Buffer, Buffer]) -> tuple[_Trial, Buffer, Buffer]:
        best, size, count = carry
        w = proposal.reached(start.w, size)
        point, is_longer = Point(w, *value_and_grad(value_fn)(w)), best.size > 0
        good, factor = judge_trial(Point(*start[2:]), point, penalty, cost)
        good = good & (~is_longer | (factor > 0.5))  # or it has overshot by more than the shorter step fell short
        going = select(good, (count == 1) & (factor > _FAR_TOO_SHORT), (count < MOST_TRIALS) & (w != start.w).any())
        going = going & ~is_longer
        trial = select(good, _Trial(going, size, *point), best._replace(going=going))
        return trial, size * factor, count + 1

    start = start._replace(size=start.value.dtype.type(0))
    return while_loop(lambda carry: carry[0].going, attempt, (start, start.size + 1, np.int32(1)))[0]
