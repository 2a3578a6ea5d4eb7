"""What a traced fit is given, and what it finds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.optim import Penalty
from jaxlogit.optim.loop import History, blank_history
from jaxlogit.solver.leverage import white_noise
from jaxlogit.solver.plan import Shape
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal.plan import Plan
from jaxlogit.solver.stopping import Goal
from jaxlogit.status import Status


class Task(NamedTuple):
    """One fit. Under `vmap`, any of its arrays may differ between the lanes."""

    problem: Problem
    kinks: Penalty | None  # with L1 or bounds, the whole penalty for each term, in place of the problem's ridge
    null: Buffer  # theta with no weights
    start: Buffer | None
    totals: Buffer  # the weight of each class
    goal: Goal
    valid: Buffer
    usual_weight: Buffer | None = None  # what the weights of the lanes vary around


class Layout(NamedTuple):
    """What is known of a fit when it is compiled."""

    shape: Shape
    on_cpu: bool
    plans: tuple[Plan, ...] = ()  # of the proximal solver, to be tried in turn
    may_be_free: bool = True  # whether a column could be unpenalised,
    may_be_bounded: bool = False  # or bounded
    history_length: int = 0
    thorough: bool = True  # if not, lanes that fitting in step has not proven are left to the caller


class Found(NamedTuple):
    theta: Array
    value: Array
    steps: Array
    status: Array
    aliased: Array  # (1 + p,): the terms that were left out
    history: History | None
    probes: Array  # random steps with a covariance like H⁻¹, which tell the rows that H rests on

    @staticmethod
    def unstarted(task: Task, history_length: int = 0) -> "Found":
        theta = task.null if task.start is None else task.start
        status = jnp.where(task.valid, jnp.int32(Status.MAX_STEPS), jnp.int32(Status.INVALID_INPUT))
        unknown, history = jnp.array(jnp.inf, theta.dtype), blank_history(history_length, theta)
        return Found(theta, unknown, jnp.int32(0), status, jnp.zeros(len(theta), bool), history, white_noise(theta))

    @property
    def is_unfinished(self) -> Array:
        return (self.status == Status.MAX_STEPS) | (self.status == Status.STALLED)
