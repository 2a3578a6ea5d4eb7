"""What a traced fit is given."""

from typing import NamedTuple

from jaxlogit.design import Buffer
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.plan import Shape
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.plan import Plan
from jaxlogit.solver.solution import Solution


class Task(NamedTuple):
    """A Task holds the arrays of one traced fit. Under `vmap`, any of them may differ between the lanes."""

    problem: Problem
    nonsmooth_penalty: AnyPenalty | None  # with L1 or bounds, the whole penalty, in place of the problem's ridge
    null: Buffer  # theta with no weights
    start: Buffer | None
    totals: Buffer  # the weight of each class
    goal: Goal
    valid: Buffer
    usual_weight: Buffer | None = None  # what the weights of the lanes vary around

    def unstarted(self, history_length: int = 0) -> Solution:
        return Solution.unstarted(self.null if self.start is None else self.start, history_length, self.valid)


class Layout(NamedTuple):
    """A Layout holds what is known of a fit when it is compiled."""

    shape: Shape
    plans: tuple[Plan, ...] = ()  # of the proximal solver, to be tried in turn
    may_be_free: bool = True  # whether a column could be unpenalised,
    may_be_bounded: bool = False  # or bounded
    has_exact_curvature: bool = True  # as the loss has
    history_length: int = 0
    thorough: bool = True  # if not, lanes that fitting in step has not proven are left to the caller
