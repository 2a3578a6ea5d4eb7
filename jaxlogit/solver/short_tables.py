"""Newton's method on a short table, where a call from Python takes longer than a pass over the rows.

One compiled loop takes the full steps that need no line search. It judges nothing: the solver goes on from its end.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.control import select
from jaxlogit.design import Buffer, matmul
from jaxlogit.optim.line_search import ARMIJO
from jaxlogit.solver.curvature.base import least_damping
from jaxlogit.solver.curvature.hessian import joint_roots, with_penalty
from jaxlogit.solver.objective import penalised
from jaxlogit.solver.passes import run_once
from jaxlogit.solver.problem import Problem, Rows

MOST_STEPS = 12  # more are needed only under separation or beside an outlier, which deserve a verdict at each
_ROUNDING = 1e-14  # of the cost


class Expansion(NamedTuple):
    """This is the cost at theta, to second order."""

    theta: Buffer
    value: Buffer
    grad: Buffer
    hessian: Buffer


class ShortTable:
    """It keeps the Hessian of the latest point that was evaluated, for the step that starts there."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._latest: Expansion | None = None

    def descend(self, theta: Buffer, most_steps: Buffer, aim: Buffer) -> tuple[Buffer, Buffer]:
        """Step until the decrement is under `aim` times the cost. Give the end, and the number of steps."""
        self._latest, steps = run_once(_full_steps, self.problem, theta, np.int32(most_steps), np.float64(aim))
        return self._latest.theta, steps

    def at(self, theta: Buffer) -> Expansion:
        if self._latest is None or not np.array_equal(self._latest.theta, theta):
            self.descend(theta, 0, 0)
        return self._latest  # type: ignore[return-value]

    def value_and_grad(self, theta: Buffer) -> tuple[Buffer, Buffer]:
        return self.at(theta)[1:3]


class _State(NamedTuple):
    best: Expansion
    steps: Array
    trial: Array
    decrement: Array  # at `best`
    going: Array


def _full_steps(problem: Problem, theta: Array, most_steps: Array, aim: Array) -> tuple[Expansion, Array]:
    def attempt(last: _State) -> _State:
        _, value, grad, _ = point = _expand(problem, last.trial)
        step = _solve(point.hessian, grad.T.ravel()).reshape(theta.shape[::-1]).T
        decrement = jnp.sum(grad * step) / 2
        has_paid = (last.steps < 0) | (last.best.value - value >= 2 * ARMIJO * last.decrement - _ROUNDING * value)
        has_levelled = (decrement > last.decrement / 2) & (decrement < _ROUNDING * value)
        going = has_paid & (last.steps + 1 < most_steps) & (decrement > aim * value) & ~has_levelled
        return _State(select(has_paid, point, last.best), last.steps + has_paid, last.trial - step, decrement, going)

    blank = Expansion(theta, aim, theta, jnp.zeros((theta.size,) * 2, problem.dtype))
    first = _State(blank, jnp.int32(-1), theta, jnp.array(jnp.inf, theta.dtype), jnp.bool_(True))
    return jax.lax.while_loop(lambda state: state.going, attempt, first)[:2]


def _expand(problem: Problem, theta: Array) -> Expansion:
    def of_block(rows: Rows) -> tuple[Array, Array, Array]:
        roots = joint_roots(problem, theta, rows)
        return *jax.value_and_grad(problem.misfit)(theta, rows), matmul(roots.T, roots)

    misfit, grad, gram = problem.total(of_block, (theta.sum(), theta, jnp.eye(theta.size, dtype=problem.dtype)))
    return Expansion(theta, *penalised(problem, theta, misfit, grad), with_penalty(problem, gram, theta))


def _solve(matrix: Array, right: Array) -> Array:
    """This is Gauss–Jordan elimination. Loading LAPACK would take as long as the rest of a first fit."""
    size = len(right)

    def eliminate(at: Array, rows: Array) -> Array:
        row, column = (jax.lax.dynamic_index_in_dim(rows, at, axis, allow_negative_indices=False) for axis in (0, 1))
        row /= jax.lax.dynamic_index_in_dim(row, at, 1, allow_negative_indices=False)
        return jnp.where(jax.lax.broadcasted_iota(at.dtype, rows.shape, 0) == at, row, rows - column * row)

    damped = matrix * (1 + least_damping(matrix.dtype) * jnp.eye(size))
    return jax.lax.fori_loop(0, size, eliminate, jnp.column_stack([damped, right]))[:, size]
