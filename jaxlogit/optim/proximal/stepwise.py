"""The proximal methods for a cost that compiled code cannot evaluate, as on a stream."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.optim.proximal.penalty import Penalty
from jaxlogit.optim.proximal.stepping import Method, Point, Proposal, judge_trial


class StepwiseState(NamedTuple):
    memory: Any
    base: Point  # the latest point that lowered the cost
    proposal: Proposal  # from there
    size: Array  # of the step under trial
    failures: Array  # since the base


def stepwise(method: Method, penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """Each update judges the point that it is given, and leads to the next to try: a new step, or a shorter one.

    It takes the smooth cost's gradient and `value=`, and whether to `renew=` the curvature if the point is good.
    """

    def init(w: Array) -> StepwiseState:
        unknown, blank = jnp.array(jnp.inf, w.dtype), jnp.zeros_like(w)
        proposal = Proposal(blank, blank, blank, unknown, w)
        return StepwiseState(method.blank(w), Point(w, unknown, blank), proposal, jnp.ones_like(unknown), jnp.int32(0))

    def update(
        updates: Array, state: StepwiseState, params: Array, *, value: Array, renew: Array
    ) -> tuple[Array, StepwiseState]:
        base, point, cost = state.base, Point(params, value, updates), jnp.abs(value + penalty.value(params))
        good, shortening = judge_trial(base, point, penalty, jnp.abs(base.value + penalty.value(base.w)))
        is_first = jnp.isinf(base.value)

        def go_on() -> StepwiseState:
            memory = method.learn(state.memory, params - base.w, updates - base.grad, state.failures > 1)
            memory = jax.lax.cond(renew, lambda: method.measure(memory, params, cost), lambda: memory)
            proposal = method.propose(memory, params, updates, cost)
            return StepwiseState(memory, point, proposal, jnp.ones_like(state.size), jnp.int32(0))

        def go_back() -> StepwiseState:
            return state._replace(size=state.size * shortening, failures=state.failures + 1)

        state = jax.lax.cond(good | is_first, go_on, go_back)
        return state.proposal.reached(state.base.w, state.size) - params, state

    return optax.GradientTransformationExtraArgs(init, update)
