"""Running an arbitrary optimizer on an arbitrary cost until the optimum, and judging how that ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.optim.conjugate import decrement
from jaxlogit.optim.loop import History, Iterate, Job, Loop, summary
from jaxlogit.optim.proximal.penalty import Composite, penalties_in
from jaxlogit.status import Status, first_that_holds

_MOST_RECORDED = 2**28  # numbers, for which room is set aside before the first step
_POLISH = 1e-6  # within the tolerance, go on for this much of it or for as many steps again: coefficients lag the cost


class Minimum(NamedTuple):
    """A Minimum holds the result of `jl.minimize`.

    `params` is shaped like the start, and `converged` tells whether it is an optimum.

    Under `jit` or `vmap` every field is an array, and NaN pads `history` and `recorded`.

    >>> result = jl.minimize(lambda w: 1 + jnp.sum(w**2), jnp.ones(2), optax.sgd(0.5))
    >>> result.params.tolist(), result.cost, result.converged
    ([0.0, 0.0], 1.0, True)
    """

    params: Any
    cost: Any
    steps: Any
    status: Any
    history: History | None
    recorded: Any = None

    @property
    def converged(self) -> Any:
        return self.status == Status.CONVERGED


class _Watch(NamedTuple):
    going: Array
    best_params: Any
    best_value: Array
    next_check: Array
    deadline: Array
    converged: Array
    first_value: Array
    recorded: Any


class Tracking(NamedTuple):
    """A Tracking says what a run keeps of its iterates."""

    history_length: int = 0
    record: Callable[[Any, optax.OptState], Any] | None = None
    record_length: int = 0
    keeps_last: bool = False  # or else the best

    def unwrapped(self) -> "Tracking":
        """Show `record` the state of the caller's own optimizer, which has been wrapped once more."""
        record = self.record
        return self._replace(record=record and (lambda params, state: record(params, state.inner)))

    def blank(self, iterate: Iterate) -> Any:
        """Set aside room for all steps, which NaN fills, or 0 where there is no such value."""

        def room(entry: Any) -> Array:
            fill = jnp.nan if jnp.issubdtype(entry.dtype, jnp.inexact) else 0
            return jnp.full((self.record_length, *entry.shape), fill, entry.dtype)

        entries = self.record and jax.eval_shape(self.record, iterate.params, iterate.state)
        if (size := self.record_length * sum(entry.size for entry in jax.tree.leaves(entries))) > _MOST_RECORDED:
            raise ValueError(
                f"record would keep {size:,} numbers, and the limit is {_MOST_RECORDED:,}. Lower max_steps."
            )
        return jax.tree.map(room, entries)

    def with_entry(self, recorded: Any, iterate: Iterate) -> Any:
        entries = self.record and self.record(iterate.params, iterate.state)
        return jax.tree.map(lambda series, entry: series.at[iterate.step].set(entry), recorded, entries)


def whole_cost(cost: Callable[[Any], Array], optimizer: optax.GradientTransformation, params: Any) -> Composite:
    """Add the penalty of a proximal transformation, if the optimizer has one."""
    is_penalised = penalties_in(jax.eval_shape(optimizer.init, params)) is not None
    return Composite(cost, penalties_in(optimizer.init(params)) if is_penalised else None)


def converge(
    cost: Callable[[Any], Array],
    optimizer: optax.GradientTransformation,
    params: Any,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    tracking: Tracking,
) -> Job:
    """Build a job that steps until the Newton decrement is under `tol` times the cost.

    The `Minimum` is the best iterate after the start, or the last.

    Without a `tol` it takes all the steps, and compiles no test. The optimizer sees the smooth `cost` alone, and
    everything else here is of the whole cost.
    """
    whole = whole_cost(cost, optimizer, params)

    def judged(iterate: Iterate) -> Iterate:
        w = iterate.params
        return iterate._replace(value=whole.total(w, iterate.value), grad=whole.residual(w, iterate.grad))

    loop = Loop(cost, optimizer, lambda iterate: summary(judged(iterate)))

    def begin() -> tuple[Iterate, _Watch]:
        start, deadline = loop.start(whole.clipped(params), tracking.history_length), jnp.asarray(max_steps, jnp.int32)
        first = jnp.where(whole.is_valid(params), judged(start).value, jnp.nan)
        going, unknown = jnp.isfinite(first) & (deadline > 0), first + jnp.inf
        recorded = tracking.with_entry(tracking.blank(start), start)
        return start, _Watch(going, start.params, unknown, jnp.int32(1), deadline, jnp.bool_(False), first, recorded)

    def observe(watch: _Watch, iterate: Iterate) -> _Watch:
        watch, iterate = watch._replace(recorded=tracking.with_entry(watch.recorded, iterate)), judged(iterate)
        finite = jnp.isfinite(iterate.value)
        better = finite & (iterate.value <= watch.best_value + _rounding(iterate.value))
        better = jnp.bool_(True) if tracking.keeps_last else better
        best_params, best_value = optax.tree.where(
            better, (iterate.params, iterate.value), (watch.best_params, watch.best_value)
        )
        if tol is None:
            return watch._replace(
                going=finite & (iterate.step < watch.deadline), best_params=best_params, best_value=best_value
            )
        share = jnp.asarray(tol, iterate.value.dtype)
        # Where the least cost is 0 nothing is near it relatively, so a sliver of the descent so far stands in.
        allowed = share * jnp.maximum(jnp.abs(iterate.value), share * (watch.first_value - iterate.value))
        not_uphill = iterate.value <= watch.first_value + allowed
        due = (
            (share > 0) & better & not_uphill & ((iterate.step >= watch.next_check) | (iterate.step >= watch.deadline))
        )
        face = whole.on_face(iterate.params, iterate.grad)
        distance, work = decrement(face.cost, iterate.params, iterate.grad, allowed, due)
        near = due & (distance <= allowed)
        deadline = jnp.where(near, jnp.minimum(watch.deadline, 2 * iterate.step + 5), watch.deadline)
        converged = near if tracking.keeps_last else watch.converged | near
        if tracking.keeps_last:  # an earlier iterate that was near says nothing of this one
            deadline = jnp.where((iterate.step >= deadline) & ~near, jnp.asarray(max_steps, jnp.int32), deadline)
        next_check = jnp.where(
            due, iterate.step + 1 + jnp.minimum(work, iterate.step) // 4 + iterate.step // 16, watch.next_check
        )
        going = finite & (iterate.step < deadline) & ~(near & (distance <= _POLISH * allowed))
        return _Watch(
            going, best_params, best_value, next_check, deadline, converged, watch.first_value, watch.recorded
        )

    def result(carry: tuple[Iterate, _Watch]) -> Minimum:
        outcome = _outcome(judged(carry[0]), carry[1], tracking.keeps_last)
        return outcome._replace(params=whole.clipped(outcome.params))

    return Job(begin, lambda carry, pause_at: loop.run(carry[0], carry[1], observe, pause_at), result)


def _outcome(end: Iterate, watch: _Watch, keeps_last: bool) -> Minimum:
    first = watch.first_value
    status = first_that_holds(
        (~jnp.isfinite(first), Status.INVALID_INPUT),
        (watch.converged, Status.CONVERGED),
        (~(end.value <= first + _rounding(first)) | ~jnp.isfinite(end.value), Status.DIVERGED),
        (jnp.bool_(True), Status.MAX_STEPS),
    )
    value = end.value if keeps_last else jnp.where(jnp.isfinite(watch.best_value), watch.best_value, first)
    return Minimum(watch.best_params, value, end.step, status, end.history, watch.recorded)


def _rounding(value: Array) -> Array:
    return 16 * jnp.finfo(value.dtype).eps * jnp.abs(value)
