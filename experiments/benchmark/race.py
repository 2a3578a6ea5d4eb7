"""Timing solvers at equal accuracy."""

import time
import warnings
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from experiments.benchmark.problems import Problem
from experiments.benchmark.solvers import SOLVERS

ACCURACY = 1e-6


class Timing(NamedTuple):
    seconds: float  # if not `accurate`, those of the last attempt
    first_call: float
    objective: float
    accurate: bool


def time_solver(name: str, problem: Problem, X: Any, optimum: float | None, patience: float) -> Timing:
    """The best time at the loosest tolerance that gets within `ACCURACY` of the optimum; without one, the first."""

    def attempt(tol: float) -> tuple[float, Any]:
        with warnings.catch_warnings(action="ignore"):
            start = time.perf_counter()
            answer = SOLVERS[name](X, problem.y, tol)
            return time.perf_counter() - start, answer

    first_call = None
    for tol in (10.0**-digits for digits in range(2, 11)):
        seconds, answer = attempt(tol)
        first_call, objective = first_call or seconds, problem.objective(*answer)
        if optimum is None or objective <= optimum * (1 + ACCURACY):
            for repeat in range(20 if seconds < 0.1 else 4 if seconds < 10 else 1 if seconds < 100 else 0):
                with threadpool_limits(1 if repeat % 2 else None, "blas"):  # some solvers are faster on one thread
                    seconds = min(seconds, attempt(tol)[0])
            return Timing(seconds, first_call, objective, accurate=True)
        if seconds > patience:
            break
    return Timing(seconds, first_call, objective, accurate=False)


def race(name: str, problem: Problem, on_gpu: bool, peers: list[str] | None, patience: float) -> str:
    """A row of the table."""
    (n, p), n_classes = problem.X.shape, int(problem.y.max()) + 1
    ours_X = peers_X = problem.X
    if peers is None:
        peers = ["torch"] if on_gpu else ["lbfgs", "newton-cg", *["newton-cholesky"] * (p * n_classes <= 4000)]
    if on_gpu:
        import jax
        import torch

        with jax.enable_x64(True):
            ours_X, peers_X = jax.device_put(problem.X).block_until_ready(), torch.as_tensor(problem.X, device="cuda")
    ours = time_solver("jaxlogit", problem, ours_X, None, patience)
    cells = [name, f"{n:,} x {p:,}, {n_classes} classes", f"{ours.seconds:.3g} s", f"{ours.first_call:.2g} s"]
    if timings := {peer: time_solver(peer, problem, peers_X, ours.objective, patience) for peer in peers}:
        peer, best = min(timings.items(), key=lambda item: (not item[1].accurate, item[1].seconds))
        excess = ours.objective / min(timing.objective for timing in (ours, *timings.values())) - 1
        ratio = f"{best.seconds / ours.seconds:.1f}x"
        cells += [
            f"{peer} {best.seconds:.3g} s",
            ratio if best.accurate else f"never accurate ({best.objective / ours.objective - 1:.0e})",
        ]
        cells += [f"{excess:.0e}"]
    return f"| {' | '.join(cells)} |"
