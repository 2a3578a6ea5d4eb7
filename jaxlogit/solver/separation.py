"""Noticing separation that a partial Hessian cannot."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.control import while_loop
from jaxlogit.design import Buffer, matmul
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.solution import Solution
from jaxlogit.tracing import namespace


def overlooked_separation(problem: Problem, solution: Solution) -> Buffer:
    """Mark the columns involved, if the classes fall into groups that no row confuses, or one rules a class out."""
    (confusion, curvature, reach), negligible = _sums(problem, solution.theta), 100 * solution.distance
    unpenalised, used = problem.ridge[1:] == 0, reach[:, 0] > 0
    grouped = ~_is_connected(confusion > negligible) & (unpenalised | ~used).all()
    ruling_out = curvature.min(axis=1) <= negligible * namespace(reach).minimum(reach[:, 0], 1)
    return unpenalised & used & (grouped | ruling_out)


@summed
def _sums(problem: Problem, theta: Array) -> list[Array]:
    def sums(rows: Rows) -> list[Array]:
        (curvatures, p), weight = problem.curvature(theta, rows), rows.weights(problem.dtype)[:, None]
        confusion = jnp.sum(curvatures, keepdims=True) if p is None else matmul((weight * p).T, p)
        return [confusion, rows.X.power_sums(curvatures)[1], rows.X.power_sums(weight)[1]]

    table = theta.reshape(len(theta), -1)[1:]
    return problem.total(sums, [jnp.eye(table.shape[1], dtype=theta.dtype), table, table[:, :1]])


def _is_connected(links: Buffer) -> Buffer:
    def double_reach(carry: tuple[Buffer, Buffer]) -> tuple[Buffer, Buffer]:
        as_numbers = carry[0].astype(np.float32)
        return carry[0] | (matmul(as_numbers, as_numbers) > 0), 2 * carry[1]

    return while_loop(lambda carry: carry[1] < len(links), double_reach, (links, np.int32(1)))[0].all()
