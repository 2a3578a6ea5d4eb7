"""Factored approximations of the Hessian, which precondition the steps and measure the distance to the optimum."""

from jax import Array

from jaxlogit.solver.curvature.diagonal import diagonal, shared_axes
from jaxlogit.solver.curvature.factors import Curvature, Factors, factorize, factorize_blocks, from_factors
from jaxlogit.solver.curvature.hessian import class_blocks, joint_hessian
from jaxlogit.solver.curvature.row_space import row_space
from jaxlogit.solver.passes import compiled_on_device
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem, Sample

__all__ = ["Curvature", "diagonal", "measure"]


def measure(
    problem: Problem,
    theta: Array,
    cost: Array,
    form: Form,
    sample: Sample | None = None,
    basis: Array | None = None,
    one_block: Array | bool = False,
) -> Curvature:
    """Measure the curvature at theta, where the cost is `cost`, from all rows of the problem.

    PER_CLASS may have a `sample` of them for each class instead.

    A `basis` (1 + p, 1 + p) that makes the columns orthogonal lets JOINT and PER_CLASS resolve nearly collinear ones.
    With `one_block`, the first class's block stands for all of them.
    """
    if form is Form.DIAGONAL:
        return diagonal(problem, theta, with_block=True)
    if form is Form.ROW_SPACE:
        return row_space(problem, theta)
    if form is Form.PER_CLASS:
        return from_factors(_class_factors(problem, theta, cost, sample, basis, one_block)).via(basis)
    if form is Form.SHARED:
        return shared_axes(problem, theta)
    return from_factors(factorize(joint_hessian(problem, theta, basis), cost)).via(basis)


@compiled_on_device
def _class_factors(
    problem: Problem, theta: Array, cost: Array, sample: Sample | None, basis: Array | None, one_block: Array | bool
) -> Factors:
    return factorize_blocks(class_blocks(problem, theta, sample, basis, one_block), theta.shape[1], cost, one_block)
