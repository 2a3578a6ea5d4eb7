"""The minimum of a quadratic plus a penalty.

Sweeps over the weights find which weights are 0 or at a bound. They are slow where columns are correlated, so a
Newton step on the other weights finishes the job.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer, dot, matmul, take
from jaxlogit.linalg import solve_once
from jaxlogit.optim.proximal.groups import AnyPenalty, GroupPenalty
from jaxlogit.optim.proximal.penalty import Penalty
from jaxlogit.tracing import clip, cond, map_stacked, namespace, put, select, while_loop

_STEPS = 32  # of all weights at once, in place of one step for each
ACCURACY = 1e-5  # of the gain: the error that is left then hardly slows Newton's method
_MOST_NEWTON_STEPS = 30  # a rough minimum still leads downhill, and the next step goes on from it
_MOST_ENTRIES = 8  # Newton steps, after which a pull that is left is taken for rounding
_BLOCKED = 0.01  # of a Newton step
_LAST_STEPS = 1e-6  # of the cost: a step that gains less may be taken for proof of the optimum
_HARMLESS = 1e-3  # of its L1 strength: a weight with less of a pull gains little, however flat the way
_BRISK = 0.2  # sweeps go on while each leaves less than this of what was left


class Progress(NamedTuple):
    w: Array
    grad: Array  # of the quadratic
    gain: Array  # since the start
    left: Array  # roughly what single weights could still gain


class _Search(NamedTuple):
    at: Progress
    sweep_below: Buffer  # a sweep is next if no more than this is left
    newton_steps: Buffer


def minimize_quadratic(
    hessian: Array,
    start: Array,
    grad: Array,
    penalty: AnyPenalty,
    cost: Array,
    negligible: Array,
    balance: Callable[[Array], Array],
) -> Progress:
    """Minimise the penalty plus a quadratic with that Hessian, and with that gradient at `start`.

    A gain under `negligible` is of no interest. `balance` may lower the penalty by a move that the quadratic ignores.
    """
    curvature, xp = hessian.diagonal().astype(start.dtype), namespace(start)
    is_grouped = isinstance(penalty, GroupPenalty)
    table = (curvature, penalty) if is_grouped else xp.stack(xp.broadcast_arrays(curvature, *penalty), axis=1)

    def assess(w: Array, now: Array) -> Progress:
        gain = -((grad + now) / 2 * (w - start) + penalty.changes(start, w)).sum()
        beyond_rounding = abs(penalty.prox(w, now, curvature) - w) - 4 * np.finfo(w.dtype).eps * abs(w)
        return Progress(w, now, gain, ((curvature + penalty.l2) * xp.maximum(beyond_rounding, 0) ** 2).sum())

    def unfinished(at: Progress) -> Array:
        return at.left > ACCURACY * abs(at.gain) + negligible

    def may_hide_a_gain(at: Progress) -> Array:
        """Tell whether a flat direction could hide a gain from the sweeps.

        Sweeps cannot see along one, as between nearly collinear columns. In float32 they never can.
        """
        outweighs_l1 = abs(penalty.steepest(at.w, at.grad)) > _HARMLESS * penalty.l1
        return (at.gain <= _LAST_STEPS * cost) & outweighs_l1.any()

    def entering(at: Progress) -> Array:
        """Give the pull on each weight that rests at a kink or a bound, where it could lead along a flat direction."""
        pull = abs(penalty.steepest(at.w, at.grad))
        rests = ((at.w == 0) & (penalty.l1 > 0)) | (at.w <= penalty.lower) | (at.w >= penalty.upper)
        return xp.where(rests & (pull > _HARMLESS * penalty.l1) & (at.gain <= _LAST_STEPS * cost), pull, 0)

    def going(last: _Search) -> Array:
        has_no_full_step = (last.newton_steps == 0) | (last.sweep_below < 0)  # a blocked step has seen nothing
        is_unchecked = has_no_full_step & (start.dtype == np.float32 or is_grouped or may_hide_a_gain(last.at))
        if not is_grouped:
            is_unchecked |= entering(last.at).any() & (last.newton_steps < _MOST_ENTRIES)
        return (unfinished(last.at) | is_unchecked) & (last.newton_steps < _MOST_NEWTON_STEPS)

    def improve(last: _Search) -> _Search:
        def by_sweep() -> tuple[Array, Array, Array]:
            w, now = sweep(hessian, table, last.at.w, last.at.grad)
            # Groups get a Newton step in any case, so their sweeps need only find the zeros.
            has_found = is_grouped and ((w == 0) == (last.at.w == 0)).all()
            return balance(w), now, select(has_found, 0 * last.at.gain, _BRISK * last.at.left)

        def by_newton() -> tuple[Array, Array, Array]:
            if isinstance(penalty, GroupPenalty):
                return *_newton_step_in_groups(hessian, last.at.w, last.at.grad, penalty), unknown
            # One enters at a time, as some of several would be turned back and block the step. If even it is, the
            # others are not at their best yet, and go first.
            pull = entering(last.at) * (~unfinished(last.at) & (last.sweep_below >= 0))
            w, now, length = _newton_step(hessian, last.at.w, last.at.grad, penalty, (pull == pull.max()) & (pull > 0))
            # A sweep would bring back the weight that has just blocked a step, to block the next one too.
            return w, now, select(length < _BLOCKED, -unknown, unknown)

        sweeps = unfinished(last.at) & (last.at.left <= last.sweep_below)
        w, now, sweep_below = cond(sweeps, by_sweep, by_newton)
        return _Search(assess(w, now), sweep_below, last.newton_steps + (~sweeps).astype(np.int32))

    unknown = start.dtype.type(np.inf)
    first = _Search(Progress(start, grad, start.dtype.type(0), unknown), unknown, np.int32(0))
    return while_loop(going, improve, first).at


def _newton_step(hessian: Array, w: Array, grad: Array, penalty: Penalty, enters: Array) -> tuple[Array, Array, Array]:
    """Move the weights that are at no kink or bound, and any that `enters`. Give too the length of the step.

    A weight that would cross a kink or a bound stops there.
    """
    steepest, xp = penalty.steepest(w, grad), namespace(w)
    lower, upper, _ = penalty.face(w, steepest)
    step = _solve_free(hessian, penalty.l2 + 0 * w, -steepest, ((lower < w) & (w < upper)) | enters)
    # As far as the first crossing the cost is sure to fall. Longer steps often do better, and settle many at once.
    safe = xp.where(step != 0, (xp.where(step < 0, lower, upper) - w) / step * (1 + 1e-14), 1).min(initial=1)
    lengths = safe[None, None] ** np.array([[1], [2 / 3], [1 / 3], [0]], w.dtype)
    trials = clip(w[None] + lengths * step[None], lower[None], upper[None])
    grads = grad[None] + matmul((trials - w[None]).astype(hessian.dtype), hessian)
    by_trial = Penalty(*(xp.broadcast_to(side, trials.shape) for side in penalty[:2]))
    best = ((grad[None] + grads) / 2 * (trials - w[None]) + by_trial.changes(w[None], trials)).sum(axis=1).argmin()
    return trials[best], grads[best], lengths[best, 0]


def _newton_step_in_groups(hessian: Array, w: Array, grad: Array, penalty: GroupPenalty) -> tuple[Array, Array]:
    """Move the groups that are in use. One that would pass by 0 stops there."""
    xp, radial = namespace(w), penalty.radial(w).astype(hessian.dtype)
    # The penalty has no curvature along a group's own direction, and rounding must not leave less than none.
    along = (1 - 16 * float(np.finfo(hessian.dtype).eps)) * radial[:, None] * radial[None]
    matrix = hessian - xp.where(penalty.groups[:, None] == penalty.groups[None], along, 0)
    step = _solve_free(matrix, penalty.curvature(w), -penalty.steepest(w, grad), penalty.face(w, 0 * w).free)
    reach = penalty.reach(w, step)
    lengths = reach.min(initial=1)[None] ** np.array([1, 1, 1, 1, 0.5, 0], w.dtype)
    lengths = (lengths * np.array([0, 0.1, 0.4, 1, 1, 1], w.dtype))[:, None]
    trials = xp.where(lengths >= reach[None], 0, w[None] + lengths * step[None])
    grads = grad[None] + matmul((trials - w[None]).astype(hessian.dtype), hessian)
    changes = map_stacked(partial(penalty.changes, w), trials)
    best = ((grad[None] + grads) / 2 * (trials - w[None]) + changes).sum(axis=1).argmin()
    return trials[best], grads[best]


def _solve_free(hessian: Array, ridge: Array, right: Array, free: Array) -> Array:
    """Solve (hessian + ridge) step = right for the free weights. The other entries of the step are 0."""
    xp = namespace(right)
    free_first = xp.argsort(~free, stable=True)

    def solve(size: int) -> Array:
        index = free_first[:size]
        used, own, part = (
            take(array, index) for array in (free, ridge.astype(hessian.dtype), right.astype(hessian.dtype))
        )
        system = xp.where(used[:, None] & used[None], take(take(hessian, index).T, index), 0)
        solution = solve_once((system + xp.diag(xp.where(used, own, 1))).T, xp.where(used, part, 0)).astype(right.dtype)
        return put(xp.zeros_like(right), index, xp.where(xp.isfinite(solution), solution, 0))

    if xp is np:
        return solve(max(int(free.sum()), 1))
    # A factorisation takes time in proportion to the cube of its size, so compile a few and use the least that fits.
    sizes = sorted({min(max(len(free) * sixteenths // 16, 16), len(free)) for sixteenths in (8, 11, 16)})
    return jax.lax.switch(sum(free.sum() > size for size in sizes), [partial(solve, size) for size in sizes])


def sweep(hessian: Array, table: Any, w: Array, grad: Array) -> tuple[Array, ...]:
    """Give better weights and their gradient.

    `table` has a row for each weight: its curvature, then its penalty. With groups, it is the pair of those.
    """
    return tuple(map(namespace(w).asarray, _sweep(hessian, table, w, grad)))


@jax.jit
def _sweep(hessian: Array, table: Any, w: Array, grad: Array) -> tuple[Array, Array]:
    if isinstance(table, tuple):
        return _at_once(hessian, table, w, grad)
    return jax.lax.platform_dependent(hessian, table, w, grad, cpu=_in_turn, default=_at_once)


def _in_turn(hessian: Array, table: Array, w: Array, grad: Array) -> tuple[Array, Array]:
    """Take one sweep of coordinate descent. An accelerator would launch several kernels for each weight."""

    def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def read(array: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

        (w, grad), (curvature, *penalty) = carry, read(table)
        new = Penalty(*penalty).prox(read(w), read(grad), curvature)
        moved = jax.lax.dynamic_update_index_in_dim(w, new, index, 0, allow_negative_indices=False)
        return moved, grad + (new - read(w)) * read(hessian).astype(w.dtype)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(w)), visit, (w, grad))


class _Momentum(NamedTuple):
    now: Array  # the weights and their gradient, stacked
    before: Array
    stiffness: Array  # a guess at the curvature along the next step, over that of the diagonal
    run: Array  # steps since the momentum was last dropped


def _at_once(hessian: Array, table: Any, w: Array, grad: Array) -> tuple[Array, Array]:
    """Take accelerated proximal gradient steps (Beck and Teboulle, 2009). One that does not pay is taken back."""
    curvature, penalty = table if isinstance(table, tuple) else (table[:, 0], Penalty(*table.T[1:]))

    def step(_: Array, last: _Momentum) -> _Momentum:
        ahead, slope = last.now + last.run / (last.run + 3) * (last.now - last.before)
        new = penalty.prox(ahead, slope, last.stiffness * curvature)
        change = dot(hessian, (new - ahead).astype(hessian.dtype)).astype(w.dtype)
        found = jnp.sum((new - ahead) * change) / jnp.maximum(jnp.sum(curvature * (new - ahead) ** 2), 1e-30)
        rise = jnp.sum((last.now[1] + slope + change) / 2 * (new - last.now[0]) + penalty.changes(last.now[0], new))
        stiffness = jnp.maximum(jnp.maximum(0.8 * last.stiffness, found), 0.5)
        moved = _Momentum(jnp.stack([new, slope + change]), last.now, stiffness, last.run + 1)
        return optax.tree.where(rise < 0, moved, _Momentum(last.now, last.now, 1.5 * stiffness, 0 * last.run))

    start, zero = jnp.stack([w, grad]), jnp.zeros((), w.dtype)
    end = jax.lax.fori_loop(0, _STEPS, step, _Momentum(start, start, zero + 1, zero)).now
    return end[0], end[1]
