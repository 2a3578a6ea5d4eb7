"""Timing solvers at equal accuracy."""

import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

from experiments.benchmark.footprint import first_fit
from experiments.benchmark.problems import Problem
from experiments.benchmark.solvers import SOLVERS, Result

ACCURACY = 1e-6


class Timing(NamedTuple):
    seconds: float  # if `excess` is over `ACCURACY`, those of the last attempt
    first_call: float
    objectives: np.ndarray
    excess: float  # over jaxlogit's cost, at the worst alpha
    tol: float


def time_solver(name: str, problem: Problem, optima: np.ndarray | None, patience: float) -> Timing:
    """The best time at the loosest tolerance that gets within `ACCURACY` of the optima; without them, the first."""

    def attempt(tol: float) -> tuple[float, Result]:
        with warnings.catch_warnings(action="ignore"):
            start = time.perf_counter()
            result = SOLVERS[name](problem, problem.X, tol)
            return result.seconds or time.perf_counter() - start, result

    first_call = None
    for tol in (10.0**-digits for digits in range(2, 11)):
        seconds, result = attempt(tol)
        first_call = first_call or seconds
        objectives = replace(problem, alphas=problem.alphas[result.at]).objectives(result.answers)
        excess = 0.0 if optima is None else float(np.max(objectives / optima[result.at] - 1))
        if excess <= ACCURACY:
            repeats = 20 if seconds < 0.1 and not result.seconds else 4 if seconds < 5 else 1 if seconds < 15 else 0
            for repeat in range(repeats):
                with threadpool_limits(1 if repeat % 2 else None, "blas"):  # some solvers are faster on one thread
                    seconds = min(seconds, attempt(tol)[0])
            break
        if seconds > patience:
            break
    return Timing(seconds, first_call, objectives, excess, tol)


def usual_peers(problem: Problem) -> list[str]:
    (n, p), n_classes = problem.X.shape, int(problem.y.max()) + 1
    is_tall = p * n_classes <= min(4000, n)
    if scipy.sparse.issparse(problem.X) and len(problem.alphas) == 1:
        return ["liblinear", "glmnet" if problem.l1_ratio else "newton-cg"]
    if problem.l1_ratio:
        return ["glmnet", *["newton-cd-gram"] * (is_tall and n > 10 * p)]
    return ["lbfgs", *["newton-cg"] * (problem.folds is None), *["newton-cholesky"] * is_tall]


def race(name: str, problem: Problem, peers: list[str] | None, patience: float, new_process: bool = False) -> str:
    """Give a row of the table. With `new_process`, each solver's first fit is timed in a process of its own."""
    (n, p), n_classes = problem.X.shape, int(problem.y.max()) + 1
    peers = usual_peers(problem) if peers is None else peers
    ours = time_solver("jaxlogit", problem, None, patience)
    first = first_fit("jaxlogit", problem, ours.tol) if new_process else ours.first_call
    cells = [name, f"{n:,} x {p:,}, {n_classes} classes", f"{ours.seconds:.3g} s", f"{first:.3g} s"]
    timings = {peer: time_solver(peer, problem, ours.objectives, patience) for peer in peers}
    accurate = [timing.seconds for timing in timings.values() if timing.excess <= ACCURACY]
    for peer, timing in sorted(timings.items(), key=lambda item: (item[1].excess > ACCURACY, item[1].seconds)):
        verdict = f"{timing.seconds / ours.seconds:.1f}x" if timing.excess <= ACCURACY else "never accurate"
        cells.append(f"{peer} {timing.seconds:.3g} s, {verdict}, excess {timing.excess:.0e}")
        if new_process and timing.excess <= ACCURACY and timing.seconds <= 2 * min(accurate):
            theirs = first_fit(peer, problem, timing.tol)
            cells[-1] += f"; first fit {theirs:.3g} s, {theirs / first:.2g}x"
    return f"| {' | '.join(cells)} |"
