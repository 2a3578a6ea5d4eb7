"""What the proximal methods share: when to measure the curvature again, and how far to step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.optim.line_search import ARMIJO, MOST_TRIALS, ROUNDING, SearchState
from jaxlogit.optim.proximal.penalty import Penalty

_DATING = 1e-5  # a step that gains this much of the cost changes the scores enough to date the curvature
_FAR_TOO_SHORT, _LONGEST = 8, 1e4  # factors: under the first, another trial saves too few steps
_SLIGHT, _DATED, _WASTED = 0.1, 1, 4  # what a step adds to the curvature's age; the last, if it gained too little


class Proposal(NamedTuple):
    """A step, to be clipped to a box."""

    step: Array
    lower: Array
    upper: Array
    distance: Array  # estimated cost above the optimum
    best: Array  # the answer, should no more steps be taken

    def reached(self, w: Array, size: Array) -> Array:
        return jnp.clip(w + size * self.step, self.lower, self.upper)


class Method(NamedTuple):
    """A method's memory is a pytree that holds its curvature."""

    blank: Callable[[Array], Any]
    measure: Callable[[Any, Array, Array], Any]  # memory, w, cost
    propose: Callable[[Any, Array, Array, Array], Proposal]  # memory, w, gradient, cost
    learn: Callable[[Any, Array, Array, Array], Any]  # memory, move, change in gradient, whether the search failed
    price: int  # of `measure`, in steps
    rate: float  # a step on good curvature leaves at most this much of the distance


class ProximalState(NamedTuple):
    memory: Any
    age: Array  # of the curvature
    steps: Array
    distance: Array  # before the latest update; so is `best`
    best: Array
    settled: Array  # that update was near enough, and did not move
    stuck: Array  # it failed, on fresh curvature


NearEnough = Callable[[ProximalState, Array, Array, Array], Array]  # last state, distance, KKT residual, whole cost


def proximal_steps(
    method: Method, penalty: Penalty, near_enough: NearEnough | None
) -> optax.GradientTransformationExtraArgs:
    """The gradient, `value` and `value_fn` that `update` takes are those of the smooth part of the cost alone."""

    def init(w: Array) -> SearchState:
        unknown, no = jnp.array(jnp.inf, w.dtype), jnp.bool_(False)
        inner = ProximalState(method.blank(w), unknown, jnp.int32(0), unknown, w, no, no)
        return SearchState(inner, jnp.zeros_like(unknown), unknown, jnp.zeros_like(w))

    def update(
        updates: Array, state: SearchState, params: Array, *, value: Array, value_fn: Callable[[Array], Array], **_: Any
    ) -> tuple[Array, SearchState]:
        last, cost = state.inner, jnp.abs(value + penalty.value(params))
        stale = last.age > _WASTED * method.price + _DATED / 2
        memory = jax.lax.cond(stale, lambda: method.measure(last.memory, params, cost), lambda: last.memory)
        proposal = method.propose(memory, params, updates, cost)
        settled = jnp.bool_(False)
        if near_enough is not None:
            residual = penalty.steepest(params, updates)
            settled = near_enough(last._replace(memory=memory), proposal.distance, residual, cost)
        found = _search(value_fn, penalty, proposal, _Trial(~settled, 0.0, params, value, updates), cost)
        moved = found.size > 0
        failed = ~settled & ~moved
        memory = method.learn(memory, found.w - params, found.grad - updates, failed)
        ageing = jnp.where(proposal.distance > _DATING * cost, _DATED, _SLIGHT)
        ageing = jnp.where(proposal.distance > method.rate * last.distance, _WASTED, ageing)
        age = jnp.where(failed, jnp.inf, jnp.where(stale, 0, last.age) + moved * ageing)
        inner = ProximalState(
            memory, age, last.steps + ~settled, proposal.distance, proposal.best, settled, failed & stale
        )
        return found.w - params, SearchState(inner, found.size, found.value, found.grad)

    return optax.GradientTransformationExtraArgs(init, update)


class Point(NamedTuple):
    """With the smooth cost and its gradient there."""

    w: Array
    value: Array
    grad: Array


def judge_trial(start: Point, trial: Point, penalty: Penalty, cost: Array) -> tuple[Array, Array]:
    """Whether it meets Armijo's condition; and by what factor to change the step: under 1 if it does not.

    Where rounding hides the change in cost, the gradients at both ends tell it.
    """
    move = trial.w - start.w
    linear, bend = jnp.sum(start.grad * move), jnp.sum((trial.grad - start.grad) * move) / 2
    promised = linear + jnp.sum(penalty.changes(start.w, trial.w))
    measured = trial.value - start.value - linear
    ridge = jnp.sum(penalty.l2 * move**2) / 2
    shortfall = jnp.where(jnp.abs(measured - bend) <= ROUNDING * cost, bend, measured)
    good = (promised < 0) & (shortfall <= (ARMIJO - 1) * promised)
    to_minimum = jnp.nan_to_num((ridge - promised) / (2 * (jnp.abs(shortfall) + ridge)))
    return good, jnp.where(good, jnp.minimum(to_minimum, _LONGEST), jnp.clip(to_minimum, 0.05, 0.5))


class _Trial(NamedTuple):
    going: Array
    size: Any
    w: Array
    value: Array
    grad: Array


def _search(
    value_fn: Callable[[Array], Array], penalty: Penalty, proposal: Proposal, start: _Trial, cost: Array
) -> _Trial:
    """Backtrack until a trial is good. Where damping has kept a good one far too short, try one longer."""

    def attempt(carry: tuple[_Trial, Array, Array]) -> tuple[_Trial, Array, Array]:
        best, size, count = carry
        w = proposal.reached(start.w, size)
        point, is_longer = Point(w, *jax.value_and_grad(value_fn)(w)), best.size > 0
        good, factor = judge_trial(Point(*start[2:]), point, penalty, cost)
        good &= ~is_longer | (factor > 0.5)  # or it has overshot by more than the shorter step fell short
        going = jnp.where(good, (count == 1) & (factor > _FAR_TOO_SHORT), (count < MOST_TRIALS) & jnp.any(w != start.w))
        going &= ~is_longer
        trial = optax.tree.where(good, _Trial(going, size, *point), best._replace(going=going))
        return trial, size * factor, count + 1

    start = start._replace(size=jnp.zeros_like(start.value))
    return jax.lax.while_loop(lambda carry: carry[0].going, attempt, (start, start.size + 1, jnp.int32(1)))[0]
