"""The cost and its gradient, from one pass over the rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.costs import cross_entropy
from jaxlogit.design import Buffer
from jaxlogit.model import Params
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, Rows, centred
from jaxlogit.tracing import namespace


def cost_and_gradient(problem: Problem, theta: Buffer, centre: bool) -> tuple[Buffer, Buffer]:
    """Evaluate `problem.cost`. If `centre`, rounding leaves the gradient no part along a shift across classes."""
    return penalised(problem, theta, *misfit_and_gradient(problem, theta, centre))


def penalised(problem: Problem, theta: Buffer, misfit: Buffer, grad: Buffer) -> tuple[Buffer, Buffer]:
    """Add the ridge to the misfit and to its gradient."""
    pull = problem.ridge.reshape(-1, *[1] * (theta.ndim - 1)) * (weights := centred(theta))
    return misfit + (pull * weights).sum() / 2, grad + pull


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
