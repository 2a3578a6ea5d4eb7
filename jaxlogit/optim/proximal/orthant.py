"""Methods that treat the penalty as smooth within an orthant, and stop each weight at its edge."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.optim.conjugate import newton_step
from jaxlogit.optim.lbfgs import Secants
from jaxlogit.optim.line_search import accepted
from jaxlogit.optim.proximal.groups import GroupPenalty
from jaxlogit.optim.proximal.penalty import PenalisedState, Penalty
from jaxlogit.optim.proximal.stepping import Proposal, StepRule, public_steps
from jaxlogit.tracing import clip, namespace, select, while_loop

_PRICE = 2  # of measuring a diagonal, in steps
_ENTRY = 1e-6  # of the entering weights' squared residual, which the others' must be under,
_ROUNDING = 1e-18  # unless theirs is only this much of the cost
_FLATTEST = 1e-12  # of its own curvature: the least that the others are taken to leave to an entering weight
_ACCURACY, _ROUGH_ACCURACY = 1e-7, 0.03  # of conjugate gradients, as a relative residual


class Preconditioner(NamedTuple):
    """A Preconditioner approximates the inverse Hessian of the whole cost, on the weights that are free."""

    measure: Callable[[Array], Any] = lambda w: None
    on_free: Callable[..., Callable[[Array], Array]] = lambda measured, free: lambda vector: free * vector


def orthant_lbfgs(
    penalty: Penalty,
    preconditioner: Preconditioner | None = None,
    *,
    memory: int = 8,
    memory_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Build an optimizer that runs L-BFGS on the weights that are free to move, after Andrew and Gao's OWL-QN.

    It forms no matrix.

    The parameters are one vector. `update` takes the gradient, `value=` and `value_fn=` of the smooth cost, without
    the penalty.

    >>> cost = lambda w: jnp.sum((w - jnp.array([3.0, 0.5])) ** 2) / 2
    >>> optimizer, w = jl.optim.orthant_lbfgs(jl.optim.Penalty(l1=1.0)), jnp.ones(2)
    >>> step, state = optimizer.update(jax.grad(cost)(w), optimizer.init(w), w, value=cost(w), value_fn=cost)
    >>> (w + step).tolist()
    [2.0, 0.0]
    """
    method = orthant_method(penalty, preconditioner or Preconditioner(), memory, memory_dtype)
    return public_steps(method, penalty)


def orthant_method(
    penalty: Penalty,
    preconditioner: Preconditioner,
    memory: int,
    memory_dtype: Any,
    times: Callable[[Array, Array], Array] | None = None,
) -> StepRule:
    """Build the step rule of orthant L-BFGS.

    Given `times(w, vector)`, which multiplies by the smooth cost's Hessian, the steps are Newton's.
    """
    measure, on_free = preconditioner

    def blank(w: Array) -> tuple[Any, Secants]:
        measured = None if isinstance(w, np.ndarray) else jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, w))
        return measured, Secants.blank(memory, w, memory_dtype)

    def propose(known: tuple[Any, Secants], w: Array, grad: Array, cost: Array) -> Proposal:
        lower, upper, free = penalty.face(w, steepest := penalty.steepest(w, grad))
        precondition = on_free(known[0], free)
        if times is not None:
            return _newton_proposal(partial(times, w), partial(on_free, known[0]), penalty, w, grad, cost)
        step = -(free * known[1].solve(steepest, precondition))
        distance = namespace(w).maximum(-(steepest * step).sum(), (steepest * precondition(steepest)).sum()) / 2
        return Proposal(step, lower, upper, distance, w)

    def learn(known: tuple[Any, Secants], move: Array, change: Array, failed: Array) -> tuple[Any, Secants]:
        return known[0], known[1].remember(move, change + penalty.l2 * move, keep_others=~failed)

    return StepRule(blank, lambda known, w, _: (measure(w), known[1]), propose, learn, _PRICE, rate=float("inf"))


class _FaceStep(NamedTuple):
    free: Array
    turned_back: Array
    step: Array
    change: Array  # in the gradient, once the step is clipped
    gain: Any  # negative until a step has been found
    is_sound: Any  # whether the clipped step leads downhill


def _newton_proposal(
    times: Callable[[Array], Array], on_free: Callable[..., Any], penalty: Penalty, w: Array, grad: Array, cost: Array
) -> Proposal:
    """Find Newton's step on the free weights by conjugate gradients."""
    (lower, upper, free), xp = penalty.face(w, steepest := penalty.steepest(w, grad)), namespace(w)
    # Until the others are at their best, the step could turn an entering weight back, only for it to enter again.
    inside = (lower < w) & (w < upper)
    own, entering = (((part * steepest) * on_free(part)(part * steepest)).sum() for part in (inside, free & ~inside))
    free = select(own > _ENTRY * entering + _ROUNDING * cost, inside, free)

    def solve(last: _FaceStep) -> _FaceStep:
        free = last.free & ~last.turned_back

        def face_times(vector: Array) -> Array:
            return free * (times(vector) + penalty.l2 * vector)

        end, is_solved = newton_step(face_times, -steepest * free, on_free(free), _ACCURACY)
        step = xp.where(xp.isfinite(end.solution), end.solution, 0)
        change = times(clipped := clip(w + step, lower, upper) - w)
        is_sound = (clipped * (steepest + (change + penalty.l2 * clipped) / 2)).sum() < 0
        turned_back = ~inside & (clipped == 0) & (step != 0) & ~is_sound
        return _FaceStep(free, turned_back, step, change, end.gain * select(is_solved, 1.0, 1 / _ACCURACY), is_sound)

    # Along a flat direction the step is huge, and clipping it would wreck it. So an entering weight that it turns back
    # stays out after all, and any other weight stops it at the first kink.
    first = _FaceStep(free, ~free, 0 * w, 0 * w, w.dtype.type(-1), np.False_)
    found = while_loop(lambda last: (last.gain < 0) | last.turned_back.any(), solve, first)
    free, _, step, change, gain, is_sound = found
    clipped = clip(w + step, lower, upper) - w
    reach = xp.where(clipped * step > 0, clipped / step * (1 + 1e-14), 1).min()
    # A weight at rest shows that it should enter only once the others have taken their step.
    entry = ~free * penalty.steepest(w, grad + change)
    held_back = (entry * on_free(~free)(entry)).sum() / _FLATTEST
    distance = gain + held_back + penalty.most_gain(entry)
    return Proposal(select(is_sound, step, reach * step), lower, upper, distance, w)


def group_method(
    penalty: GroupPenalty, preconditioner: Preconditioner, times: Callable[[Array, Array], Array], is_exact: bool
) -> StepRule:
    """Build the step rule for a penalty on groups, which takes Newton's steps by conjugate gradients.

    A group that would enter or leave by itself takes a proximal step instead.
    """
    measure, on_free = preconditioner

    def blank(w: Array) -> tuple[Any]:
        return (None if isinstance(w, np.ndarray) else jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, w)),)

    def propose(known: tuple[Any], w: Array, grad: Array, cost: Array) -> Proposal:
        spread, xp, steepest = known[0].spread + 1e-15 * cost, namespace(w), penalty.steepest(w, grad)
        alone, curvature, radial = penalty.prox(w, grad, spread), penalty.curvature(w), penalty.radial(w)
        stays = penalty.face(w, 0 * w).free & (penalty.in_use(alone) | (penalty.l1 == 0))
        whole, jumps = spread + curvature, ~stays * (alone - w)
        left = penalty.sums((penalty.l1 * w / penalty.norms(w)) ** 2 * (spread + penalty.l2) / whole)

        def divide(vector: Array) -> Array:  # by the Sherman–Morrison formula, in each group
            return (vector + radial * penalty.sums(radial * vector / whole) / xp.where(left > 0, left, 1)) / whole

        def face_times(vector: Array) -> Array:
            return stays * (times(w, vector) + curvature * vector - radial * penalty.sums(radial * vector))

        accuracy = _ACCURACY if is_exact else _ROUGH_ACCURACY
        end, is_solved = newton_step(face_times, -steepest * stays, on_free(known[0], stays, divide), accuracy, True)
        step = xp.where(xp.isfinite(end.solution), end.solution, 0)
        reach = penalty.reach(w, step)
        stopped = xp.where(reach <= 1, -w, step)
        is_sound = (stopped * (steepest + face_times(stopped) / 2)).sum() < 0
        first = reach.min(initial=1)
        step = select(is_sound, stopped, xp.where(reach <= first, -w, first * step)) + jumps
        by_jumps = -(grad * jumps + penalty.changes(w, w + jumps)).sum()
        distance = end.gain * select(is_solved, 1.0, 1 / accuracy) + abs(by_jumps)
        return Proposal(step, penalty.lower, penalty.upper, distance, xp.where(stays, w, alone * penalty.in_use(w)))

    return StepRule(blank, lambda _, w, cost: (measure(w),), propose, lambda known, *_: known, 0, rate=float("inf"))


def within_orthant(optimizer: optax.GradientTransformation, penalties: Any) -> optax.GradientTransformationExtraArgs:
    """Give a first-order optimizer exact zeros and bounds. `penalties` has a `Penalty` for each array of parameters.

    The optimizer sees the shortest subgradient, and a weight that it would take across 0 or a bound stops there.

    >>> optimizer, w = jl.optim.within_orthant(optax.sgd(1.0), jl.optim.Penalty(l1=1.0)), jnp.ones(2)
    >>> step, state = optimizer.update(w - jnp.array([3.0, 0.5]), optimizer.init(w), w)
    >>> (w + step).tolist()
    [2.0, 0.0]
    """

    def clipped(w: Array, penalty: Penalty, steepest: Array, step: Array) -> Array:
        lower, upper, free = penalty.face(w, steepest)
        return jnp.where(free, jnp.clip(w + step, lower, upper) - w, 0)

    def update(updates: Any, state: PenalisedState, params: Any, **extra: Any) -> tuple[Any, PenalisedState]:
        steepest = jax.tree.map(lambda w, penalty, grad: penalty.steepest(w, grad), params, penalties, updates)
        steps, inner = optimizer.update(steepest, state.inner, params, **accepted(optimizer.update, 3, **extra))
        return jax.tree.map(clipped, params, penalties, steepest, steps), state._replace(inner=inner)

    return optax.GradientTransformationExtraArgs(
        lambda params: PenalisedState(penalties, optimizer.init(params)), update
    )
