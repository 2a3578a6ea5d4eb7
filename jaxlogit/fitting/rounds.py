"""`Solver.solve`, driven from the host so that a long fit can show progress and be interrupted."""

from typing import Any

from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.fitting.compiling import compiled
from jaxlogit.fitting.data import Data
from jaxlogit.fitting.turns import Turns
from jaxlogit.solver.curvature.base import Portable
from jaxlogit.solver.solve import Findings, Solution, Solver, Standing
from jaxlogit.solver.stopping import Round
from jaxlogit.status import RUNNING


def solve_in_turns(
    solver: Solver, theta: Buffer, probes: Buffer | None, history_length: int, data: Data, turns: Turns
) -> Solution:
    standing = compiled(Solver.begin, data, "history_length")(solver, theta, probes, history_length)
    while int(standing.verdict.status) == RUNNING:
        curvature, findings, carry = compiled(_open_round, data)(solver, standing)
        while True:
            carry, played = compiled(_take_turn, data)(solver, standing, curvature, carry, turns.start())
            if not turns.paused(played.end.step, played.end.value):
                break
        del curvature, carry
        standing = compiled(Solver.conclude, data)(solver, standing, findings, played)
    return standing.solution()


def _open_round(solver: Solver, standing: Standing) -> tuple[Portable, Findings, Any]:
    curvature, findings = solver.measure(standing)
    return curvature.portable(standing.iterate.params), findings, solver.descent(standing, curvature).begin()


def _take_turn(
    solver: Solver, standing: Standing, curvature: Portable, carry: Any, pause_at: Array
) -> tuple[Any, Round]:
    job = solver.descent(standing, curvature.unpack())
    return (carry := job.advance(carry, pause_at)), job.result(carry)
