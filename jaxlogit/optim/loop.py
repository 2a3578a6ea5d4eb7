"""The one loop, which drives any Optax optimizer. Its callers decide when it stops."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jax import Array

from jaxlogit.optim.line_search import SearchState, accepted, apply_updates, value_and_grad
from jaxlogit.tracing import namespace, put, while_loop


class History(NamedTuple):
    """A History holds the cost and the Euclidean norm of its gradient, at the start and after each step.

    Each has shape (steps + 1,).

    >>> fit = jl.fit([[0], [1], [2], [3]], [0, 1, 0, 1], history=True)
    >>> round(float(fit.history.cost[0]), 4), len(fit.history.gradient_norm) == fit.steps + 1  # 4 log 2
    (2.7726, True)
    """

    cost: Any
    gradient_norm: Any


class Iterate(NamedTuple):
    params: Any
    value: Array
    grad: Any
    state: optax.OptState
    step: Any
    history: History | None


class Watch(Protocol):
    """A Watch holds what a stopping rule carries from step to step."""

    @property
    def going(self) -> Array: ...


class Job(NamedTuple):
    """A Job is a run of steps that can pause after any of them, and lose nothing.

    Its result has `steps` and a `cost`.
    """

    begin: Callable[[], Any]
    advance: Callable[[Any, Array | None], Any]  # to the end, or up to the given step
    result: Callable[[Any], Any]

    def run(self) -> Any:
        return self.result(self.advance(self.begin(), None))


def summary(iterate: Iterate) -> History:
    return History(iterate.value, optax.tree.norm(iterate.grad))


class Loop(NamedTuple):
    """A Loop steps an Optax optimizer on a cost, and records the history."""

    cost: Callable[[Any], Array]
    optimizer: optax.GradientTransformation
    summarize: Callable[[Iterate], History] = summary

    def start(self, params: Any, history_length: int = 0) -> Iterate:
        value, grad = value_and_grad(self.cost)(params)
        state, history = self.optimizer.init(params), blank_history(history_length, value)
        return self.record(Iterate(params, value, grad, state, np.int32(0), history))

    def run[W: Watch](
        self, iterate: Iterate, watch: W, observe: Callable[[W, Iterate], W], pause_at: Array | None = None
    ) -> tuple[Iterate, W]:
        """Step while `watch.going`, or up to the step `pause_at`, and show each new iterate to `observe`."""

        def going(carry: tuple[Iterate, W]) -> Array:
            return carry[1].going if pause_at is None else carry[1].going & (carry[0].step < pause_at)

        def advance(carry: tuple[Iterate, W]) -> tuple[Iterate, W]:
            iterate = self._step(carry[0])
            return iterate, observe(carry[1], iterate)

        return while_loop(going, advance, (iterate, watch))

    def _step(self, iterate: Iterate) -> Iterate:
        params, value, grad, state, step, history = iterate
        params, state = take_step(self.optimizer, self.cost, params, value, grad, state)
        # Only a search that had the last word knows the new point: a later link of a chain may have changed its step.
        if isinstance(state, SearchState):
            value, grad = state.value.astype(value.dtype), state.grad
        else:
            value, grad = value_and_grad(self.cost)(params)
        return self.record(Iterate(params, value, grad, state, step + 1, history))

    def record(self, iterate: Iterate) -> Iterate:
        if iterate.history is None:
            return iterate
        pairs = zip(iterate.history, self.summarize(iterate), strict=True)
        history = History(*(put(series, iterate.step, entry.astype(series.dtype)) for series, entry in pairs))
        return iterate._replace(history=history)


def trimmed(history: Any, steps: Any) -> Any:
    """Cut each array of a history, or of any such pytree, to the steps that were taken."""
    return jax.tree.map(lambda series: series[: int(steps) + 1], history)


def blank_history(length: int, like: Array) -> History | None:
    return History(*(namespace(like).full(length, np.nan, like.dtype) for _ in History._fields)) if length else None


def take_step(
    optimizer: optax.GradientTransformation,
    cost: Callable[[Any], Array],
    params: Any,
    value: Array,
    grad: Any,
    state: optax.OptState,
) -> tuple[Any, optax.OptState]:
    """Apply one update of the optimizer, with the extra arguments that it asks for."""
    extra = {"value": value, "grad": grad, "value_fn": cost}  # this package's line searches take any
    if not isinstance(state, SearchState):
        extra = _asked_for(optimizer, state, cost, value, grad)
    updates, state = optimizer.update(grad, state, params, **extra)
    return apply_updates(params, updates), state


def _asked_for(
    optimizer: optax.GradientTransformation, state: optax.OptState, cost: Callable[..., Any], value: Array, grad: Any
) -> dict[str, Any]:
    extra = accepted(optimizer.update, 3, value=value, grad=grad, value_fn=cost)
    if not extra:  # as with sharpness-aware minimisation
        extra = accepted(optimizer.update, 3, grad_fn=lambda params, _: jax.grad(cost)(params))
    elif _holds(state, optax.contrib.HutchinsonState):
        extra["obj_fn"] = cost
    if _holds(state, optax.LookaheadState):
        raise ValueError(
            "optax.lookahead keeps a fast and a slow copy of the parameters, and a fit has one. Run it in a loop of "
            "your own, on jl.cost."
        )
    return extra


def _holds(state: optax.OptState, kind: type) -> bool:
    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return any(map(is_kind, jax.tree.leaves(state, is_kind)))
