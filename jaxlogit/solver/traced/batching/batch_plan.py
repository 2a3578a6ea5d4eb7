"""Which method fits the lanes in step, and how many at once."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxlogit.design import Shared
from jaxlogit.solver import plan
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.batching.lbfgs import by_lbfgs, common_axes
from jaxlogit.solver.traced.batching.newton import by_newton
from jaxlogit.solver.traced.lanes import Lanes, any_batched
from jaxlogit.solver.traced.task import Layout, Task

# A Hessian for each lane grows with the square of the terms. Past these, the next method is the quicker.
_MOST_NEWTON_TERMS, _MOST_NEWTON_SIZE, _MOST_SHARED_TERMS = 40, 200, 1100


class BatchPlan(NamedTuple):
    newton: bool  # or else L-BFGS, on curvature that the lanes share
    lanes: int  # at once
    block: int  # rows


def batch_plan(layout: Layout, shares_X: bool) -> BatchPlan | None:
    """None where fits in step would be no quicker than fits in turn."""
    shape = layout.shape
    is_cheap = plan.stages(shape)[0].method.is_newton
    if shape.scores > 1:
        use_newton = shape.size <= _MOST_NEWTON_SIZE
    else:
        use_newton = shape.terms <= _MOST_NEWTON_TERMS or (is_cheap and shape.rows < 8 * shape.terms)
    use_lbfgs = shape.scores == 1 and shape.terms <= _MOST_SHARED_TERMS
    if layout.plans or layout.history_length or shape.entries is not None:
        return None
    if not ((use_newton or use_lbfgs) if shares_X else is_cheap):
        return None
    entries = 2**17 if layout.on_cpu else 2**26  # in a block of all lanes: what the cache holds, or ample work
    width = shape.scores**2 if shares_X else shape.size
    lanes = min(entries // (min(shape.rows, 512) * width), 64 * entries // shape.size**2, 2**26 // shape.rows)
    lanes = max(lanes, 2)
    return BatchPlan(use_newton or not shares_X, lanes, max(entries // (lanes * width), 512))


def lanes_of_whole_solver(layout: Layout) -> int:
    """Count the lanes to run at once where `batch_plan` has no method. Each pays for every branch and a copy of X.

    On a CPU that never pays. An accelerator would spend a small fit waiting for its kernels to be launched.
    """
    shape = layout.shape
    if layout.on_cpu or shape.entries is not None or shape.size > _MOST_NEWTON_SIZE:
        return 1
    return max(2**24 // (shape.size * max(shape.rows, shape.size)), 1)


def in_step(problem: Problem, chosen: BatchPlan, shares_X: bool) -> Problem:
    """The problem in the form that suits `vmap`."""
    X = Shared(*problem.rows.X) if shares_X else problem.rows.X
    return replace(problem, rows=problem.rows._replace(X=X)).in_blocks_of(chosen.block)


def fit_batch(lanes: Lanes, chosen: BatchPlan, typical: Task) -> Solution:
    """`typical` is like the lanes' tasks, and sets the curvature that they share."""
    shares_X = not any_batched(lanes.batched.problem.rows.X)
    fit = by_newton if chosen.newton else partial(by_lbfgs, common_axes(typical))
    return lanes.map(lambda task: fit(task._replace(problem=in_step(task.problem, chosen, shares_X))), chosen.lanes)
