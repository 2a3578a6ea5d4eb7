"""The cost and its gradient, from one pass over the rows."""

from jaxlogit.design import Buffer
from jaxlogit.solver.passes import summed
from jaxlogit.solver.problem import Problem, centred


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
    by_term = problem.by_term(grad)
    return value, centred(by_term) if centre else by_term


_misfit_and_gradient = summed(Problem.misfit_and_gradient)
