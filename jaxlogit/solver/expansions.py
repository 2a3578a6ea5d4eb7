"""The cost to second order, for Newton's method where each call of a pass is dear.

That is so for a stream, which each pass reads again, and for a short table, whose passes take less time than a call.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Buffer, symmetric
from jaxlogit.optim.backtracking import BacktrackingState, NewtonStep, is_near, newton_steps
from jaxlogit.solver.curvature.factors import least_damping
from jaxlogit.solver.curvature.gram import jointly
from jaxlogit.solver.curvature.hessian import joint_gram, with_penalty
from jaxlogit.solver.passes import misfit_and_gradient, penalised, run_once, summed
from jaxlogit.solver.problem import Problem, Rows

_MOST_STEPS = 12  # more are needed only under separation or beside an outlier, which deserve a verdict at each
_ROUNDING = 1e-14  # of the cost


class Expansion(NamedTuple):
    """An Expansion holds the cost at theta, with its gradient and Hessian."""

    theta: Buffer
    value: Buffer
    grad: Buffer
    hessian: Buffer


class Expansions:
    """Expansions compute the cost, its gradient and the Hessian in one pass.

    The Hessian is kept for the step that starts there.
    """

    def __init__(self, problem: Problem, basis: Buffer | None) -> None:
        self.problem, self.basis = problem, basis
        self._latest: Expansion | None = None

    def at(self, theta: Buffer) -> Expansion:
        if self._latest is None or not np.array_equal(self._latest.theta, theta):
            self._latest = self._expand(theta)
        return self._latest

    def value_and_grad(self, theta: Buffer) -> tuple[Buffer, Buffer]:
        return self.at(theta)[1:3]

    def head_start(self, theta: Buffer, most_steps: Buffer, aim: Buffer) -> tuple[Buffer, Buffer]:
        """Give the point that the solver goes on from, and the number of steps to it."""
        return theta, np.int32(0)

    def _expand(self, theta: Buffer) -> Expansion:
        return _expansion(self.problem, theta, self.basis, *_sums(self.problem, theta, self.basis))


class ShortTable(Expansions):
    """A ShortTable takes the first Newton steps in one compiled loop. It does not judge convergence."""

    def head_start(self, theta: Buffer, most_steps: Buffer, aim: Buffer) -> tuple[Buffer, Buffer]:
        """Step until the decrement is under `aim` times the cost."""
        budget = np.int32(min(most_steps, _MOST_STEPS))
        self._latest, steps = run_once(_newton_steps, self.problem, theta, budget, np.float64(aim))
        return self._latest.theta, steps

    def _expand(self, theta: Buffer) -> Expansion:
        return run_once(_newton_steps, self.problem, theta, np.int32(0), np.float64(0))[0]


@summed
def _sums(problem: Problem, theta: Array, basis: Array | None) -> tuple[Array, Array, Array]:
    return *misfit_and_gradient(problem, theta, centre=False), joint_gram(problem, theta, basis)


def _expansion(
    problem: Problem, theta: Buffer, basis: Buffer | None, misfit: Buffer, grad: Buffer, gram: Buffer
) -> Expansion:
    return Expansion(theta, *penalised(problem, theta, misfit, grad), with_penalty(problem, gram, theta, basis))


def _newton_steps(problem: Problem, theta: Array, most_steps: Array, aim: Array) -> tuple[Expansion, Array]:
    def evaluate(theta: Array, _: BacktrackingState) -> NewtonStep:
        value, grad, hessian = _expand_in_one_loop(problem, theta)[1:]
        step = _solve(hessian, grad.T.ravel()).reshape(theta.shape[::-1]).T
        return NewtonStep(-step, jnp.sum(grad * step) / 2, value, _ROUNDING * value, (grad, hessian))

    def is_done(best: BacktrackingState, before: BacktrackingState) -> Array:
        return is_near(best.gain, before.gain, aim * best.value, _ROUNDING * best.value)

    blank = theta, jnp.zeros((theta.size,) * 2, problem.dtype)
    best = newton_steps(evaluate, theta, is_done, most_steps, blank).run().best
    return Expansion(best.params, best.value, *best.kept), best.count


def _expand_in_one_loop(problem: Problem, theta: Array) -> Expansion:
    """Compute the cost, its gradient and the Hessian in one loop over the rows.

    That has a sixth fewer kernels than `_sums`, whose two loops have blocks that suit a wide Gram matrix.
    """

    def of_block(rows: Rows) -> tuple[Array, Array, Array]:
        gram = symmetric(jointly(problem, rows, theta, None).strips())
        return *jax.value_and_grad(problem.misfit)(theta, rows), gram

    like = theta.sum(), theta, jnp.eye(theta.size, dtype=problem.dtype)
    return _expansion(problem, theta, None, *problem.total(of_block, like))


def _solve(matrix: Array, right: Array) -> Array:
    """Solve by Gauss–Jordan elimination. Loading LAPACK would take as long as the rest of a first fit."""
    size = len(right)

    def eliminate(at: Array, rows: Array) -> Array:
        row, column = (jax.lax.dynamic_index_in_dim(rows, at, axis, allow_negative_indices=False) for axis in (0, 1))
        row /= jax.lax.dynamic_index_in_dim(row, at, 1, allow_negative_indices=False)
        return jnp.where(jax.lax.broadcasted_iota(at.dtype, rows.shape, 0) == at, row, rows - column * row)

    damped = matrix * (1 + least_damping(matrix.dtype) * jnp.eye(size))
    return jax.lax.fori_loop(0, size, eliminate, jnp.column_stack([damped, right]))[:, size]
