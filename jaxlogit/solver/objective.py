"""The cost and its gradient, from one pass over the rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.costs import cross_entropy
from jaxlogit.design import Buffer, matmul
from jaxlogit.model import Params
from jaxlogit.solver.curvature.hessian import from_strips, joint_roots
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, Rows, centred
from jaxlogit.tracing import namespace


class Objective:
    """This is `problem.cost` with its gradient. If `centre`, rounding leaves no gradient along a shift across classes.

    On a short table a call from Python takes longer than a pass. So `with_hessian`, the same pass forms the Hessian,
    which is kept for the Newton step that starts there.
    """

    def __init__(self, problem: Problem, centre: bool, with_hessian: bool) -> None:
        self.problem, self.centre, self.with_hessian = problem, centre, with_hessian
        self._latest: tuple[Buffer, Buffer] | None = None

    def value_and_grad(self, theta: Buffer) -> tuple[Buffer, Buffer]:
        if self.with_hessian:
            packed, strip = _expansion(self.problem, theta)
            misfit, grad, self._latest = packed[0], packed[1:].reshape(theta.shape), (theta, strip)
        else:
            misfit, grad = misfit_and_gradient(self.problem, theta, self.centre)
        pull = self.problem.ridge.reshape(-1, *[1] * (theta.ndim - 1)) * (weights := centred(theta))
        return misfit + (pull * weights).sum() / 2, grad + pull

    def hessian(self, theta: Buffer) -> Buffer:
        if self._latest is None or (self._latest[0] != theta).any():
            self.value_and_grad(theta)
        return from_strips(self.problem, [self._latest[1]], theta)  # type: ignore[index]


def misfit_and_gradient(problem: Problem, theta: Buffer, centre: bool) -> tuple[Buffer, Buffer]:
    """Evaluate the cross-entropy alone."""
    value, grad = _misfit_and_gradient(problem, problem.params(centred(theta) if centre else theta))
    grad = namespace(theta).concatenate([problem.constant * grad.intercept[None], grad.coef])
    return value, centred(grad) if centre else grad


@summed
def _misfit_and_gradient(problem: Problem, params: Params) -> tuple[Array, Params]:
    # Differentiating each block while it is in the cache reads X once, and keeps nothing that grows with the rows.
    def of_block(rows: Rows) -> tuple[Array, Params]:
        return jax.value_and_grad(cross_entropy)(params, rows.X, rows.y, sample_weight=rows.weight, offset=rows.offset)

    like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, problem.ridge.dtype), (jnp.zeros(()), params))
    return problem.total(of_block, like)


@summed
def _expansion(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """Give the misfit and its gradient in one vector, and the sum that `joint_strips` does."""

    def of_block(rows: Rows) -> tuple[Array, Array]:
        (value, grad), roots = jax.value_and_grad(problem.misfit)(theta, rows), joint_roots(problem, theta, rows)
        return jnp.concatenate([value[None], grad.ravel()]), matmul(roots.T, roots)

    like = jnp.zeros(1 + theta.size, theta.dtype), jnp.zeros((theta.size,) * 2, problem.dtype)
    return problem.total(of_block, like)
