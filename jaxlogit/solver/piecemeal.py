"""The proximal solver in parts, for rows that arrive a block at a time: sums over a block, and a step from the sums."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer, Dense, matmul
from jaxlogit.model import scores
from jaxlogit.optim import Penalty
from jaxlogit.optim.proximal.newton import newton_method
from jaxlogit.optim.proximal.orthant import orthant_method
from jaxlogit.optim.proximal.stepwise import StepwiseState, stepwise
from jaxlogit.solver.curvature.diagonal import column_sums
from jaxlogit.solver.curvature.hessian import joint_hessian, weighted_gram
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.proximal.working_set import WorkingSet

_RULED_OUT = 1e-22  # a class with less probability has a score of no consequence
_OUTLYING = 1e6  # the square of a standardised value
_MEMORY = 10  # steps that L-BFGS keeps, as is usual


class Sums(NamedTuple):
    """Of the misfit. `moves` are the most that the last step changed a score, in ordinary rows and in outliers."""

    value: Buffer
    grad: Buffer
    moves: Buffer | None
    curvature: Any  # the Hessian, or the `column_sums`
    gram: Buffer | None

    def plus(self, other: "Sums") -> "Sums":
        """On the host."""
        total = jax.tree.map(np.add, self, other)
        return total if other.moves is None else total._replace(moves=np.maximum(other.moves, np.asarray(self.moves)))


class Wanted(NamedTuple):
    moves: bool = False
    hessian: bool = False
    diagonal: bool = False
    gram: bool = False


def sum_block(problem: Problem, theta: Array, step: Array, basis: Array | None, wanted: Wanted) -> Sums:
    """The problem has no ridge. With a `basis`, whose first column is the intercept's, theta is in that."""
    if basis is not None:
        columns = matmul(problem.terms(problem.rows), basis[:, 1:])
        X = Dense(columns, jnp.zeros_like(columns[0]), jnp.ones_like(columns[0]))
        problem = replace(problem, rows=problem.rows._replace(X=X))
    whole = WorkingSet.everything(problem, theta.shape)
    curvature: Any = column_sums(problem, theta) if wanted.diagonal else None
    if wanted.hessian:
        curvature = joint_hessian(problem, theta, None) if theta.ndim == 1 else whole.hessian(theta.ravel())
    gram = weighted_gram(problem) if wanted.gram else None
    moves = _widest_moves(problem, theta, step) if wanted.moves else None
    value, grad = whole.misfit.value_and_grad(theta.ravel())
    return Sums(value, grad, moves, curvature, gram)


def _widest_moves(problem: Problem, theta: Array, step: Array) -> Array:
    def widen(so_far: Array, rows: Rows, _: Array) -> Array:
        curvatures, p = problem.curvature(theta, rows)
        moves = scores(problem.params(step), rows.X).reshape(curvatures.shape)
        if theta.ndim == 2:  # only scores relative to the others count
            moves -= jnp.sum(p * moves, axis=1, keepdims=True)
        moves = jnp.max(
            jnp.where(curvatures > _RULED_OUT * rows.weights(curvatures.dtype)[:, None], jnp.abs(moves), 0), axis=1
        )
        is_outlier = rows.X.largest_squares() > _OUTLYING
        return jnp.maximum(so_far, jnp.stack([jnp.max(moves * kind) for kind in (~is_outlier, is_outlier)]))

    return problem.fold(widen, jnp.zeros(2, theta.dtype))


def advance(
    state: StepwiseState, theta: Array, sums: Sums, renew: Array, penalty: Penalty, constant: Array
) -> tuple[Array, StepwiseState]:
    """The next point to try. `sums` always hold a curvature, but it is read only if `renew`."""
    optimizer, w = _optimizer(theta, sums, penalty, constant), theta.ravel()
    update, state = optimizer.update(sums.grad, state, w, value=sums.value, renew=renew)
    return optax.apply_updates(w, update).reshape(theta.shape), state


def blank_state(theta: Array, sums: Sums, penalty: Penalty, constant: Array) -> StepwiseState:
    return _optimizer(theta, sums, penalty, constant).init(theta.ravel())


def _optimizer(theta: Array, sums: Sums, penalty: Penalty, constant: Array) -> optax.GradientTransformationExtraArgs:
    rowless: Any = Problem(None, None, None, constant, None, 0)  # type: ignore[arg-type]
    whole = WorkingSet.everything(rowless, theta.shape)
    if isinstance(sums.curvature, list):
        method = orthant_method(penalty, whole.preconditioner(penalty.l2, sums.curvature), _MEMORY, None)
    else:
        method = newton_method(penalty, lambda _: sums.curvature, 1, 1e-22, lambda w: whole.balance(w, penalty))
    return stepwise(method, penalty)
