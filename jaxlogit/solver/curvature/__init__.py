"""Factored approximations of the Hessian, which precondition the steps and measure the distance to the optimum."""

from jax import Array

from jaxlogit.solver.curvature.base import Curvature
from jaxlogit.solver.curvature.cholesky import factored
from jaxlogit.solver.curvature.diagonal import diagonal, shared_axes
from jaxlogit.solver.curvature.hessian import class_blocks, joint_hessian
from jaxlogit.solver.curvature.row_space import row_space
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.sampling import Sample

__all__ = ["Curvature", "diagonal", "measure"]


def measure(
    problem: Problem,
    theta: Array,
    cost: Array,
    form: Form,
    sample: Sample | None = None,
    basis: Array | None = None,
    alike: Array | bool = False,
) -> Curvature:
    """The curvature at theta, where the cost is `cost`, from all rows or from a sample.

    A `basis` (1 + p, 1 + p) that makes the columns orthogonal lets JOINT and PER_CLASS resolve nearly collinear ones.
    If `alike`, the first class's block stands for all of them.
    """
    if form is Form.DIAGONAL:
        return diagonal(problem, theta)
    if form is Form.ROW_SPACE:
        return row_space(problem, theta)
    if form is Form.PER_CLASS:
        return factored(class_blocks(problem, theta, sample, basis, alike), theta.shape[1], theta, cost, alike).via(
            basis
        )
    if form is Form.SHARED:
        return shared_axes(problem.on(sample), theta)
    return factored(lambda _: joint_hessian(problem.on(sample), theta, basis), 1, theta, cost).via(basis)
