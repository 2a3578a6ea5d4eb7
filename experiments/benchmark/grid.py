"""Time a sample of the grid of problems beside the fastest peer. Linux only. Run nothing else meanwhile.

Every contestant gets a new process, so that a first call is a first call and a slow peer can be stopped.
"""

import argparse
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import jaxlogit as jl
from experiments.benchmark import ways
from experiments.benchmark.cases import Case, draw
from experiments.benchmark.problems import Problem
from experiments.benchmark.race import ACCURACY

_OUR_PATIENCE = 60
_HEADER = (
    "| No. | Way | Problem | jaxlogit, ms | First call, s | Peak MB | Excess | Fastest peer, ms | Sooner by |\n"
    + "|---" * 9
    + "|"
)


class Row(NamedTuple):
    ratio: float
    text: str


def apart(job: Callable[[], Iterator[Any]], patience: float) -> list[Any]:
    """What the job yields, in a process of its own, until it ends or is silent for that long."""

    def run() -> None:
        os.setpgid(0, 0)  # so that R ends with it
        warnings.simplefilter("ignore")
        try:
            signal.alarm(int(patience) + 5)  # in case its parent is killed
            for message in job():
                sender.send(message)
                signal.alarm(int(patience) + 5)
        except Exception as error:
            sender.send(f"{type(error).__name__}: {error}"[:80])
        sender.send(None)

    (receiver, sender), messages = multiprocessing.Pipe(duplex=False), []
    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    while receiver.poll(patience) and (message := receiver.recv()) is not None:
        messages.append(message)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    return messages


def megabytes(field: str) -> float:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line) / 977
    )


def repeats(seconds: float) -> int:
    return 20 if seconds < 0.02 else 4 if seconds < 0.3 else 1


def time_ours(case: Case, problem: Problem) -> Iterator[Any]:
    run, seconds = ways.ours(case, problem), []
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = megabytes("VmRSS")
    while len(seconds) < 2 or len(seconds) <= repeats(seconds[1]):
        start = time.perf_counter()
        answers, status = run()
        seconds.append(time.perf_counter() - start)
    memory, costs = megabytes("VmHWM") - before, problem.objectives(answers) if answers else None
    yield seconds[0], min(seconds[1:]), memory, costs, jl.Status(int(np.max(status)))


def time_peer(attempt: ways.Attempt, problem: Problem, optima: np.ndarray | None) -> Iterator[Any]:
    """The time and the excess over our cost of each attempt, at ever tighter tolerances."""

    def timed(tol: float) -> tuple[float, Any]:
        start = time.perf_counter()
        result = attempt(tol)
        return result.seconds or time.perf_counter() - start, result

    for tol in 10.0 ** -np.arange(2, 10):
        seconds, result = timed(tol)
        costs = (
            None if optima is None else replace(problem, alphas=problem.alphas[result.at]).objectives(result.answers)
        )
        excess = np.zeros(1) if optima is None else np.nan_to_num(costs / optima[result.at] - 1, nan=np.inf)
        yield seconds, excess
        if excess.max() <= ACCURACY:
            for repeat in range(0 if result.seconds or seconds > 2 else repeats(seconds)):
                with threadpool_limits(None if repeat % 2 else 1, "blas"):  # some solvers are faster on one thread
                    yield timed(tol)[0], excess
            return


def race(case: Case, patience: float) -> Row:
    problem, label = case.problem(), f"| {case.way} | {case} |"
    (found,) = apart(partial(time_ours, case, problem), _OUR_PATIENCE) or [f"over {_OUR_PATIENCE} s"]
    if isinstance(found, str):
        return Row(np.nan, f"{label} {found} | | | | | |")
    (first, seconds, memory, optima, status), accurate, lowest = found, {}, 0.0
    fits = ways.RESAMPLES if case.way == "bootstrap" else 1
    longest = max(min(patience, 30 * seconds / fits + 1), seconds / fits)
    for name, attempt in ways.peers(case, problem).items():
        limit = min(longest, 2 * min(accurate.values(), default=patience) + 0.5) + 2 * (name == "glmnet")  # to start R
        messages = apart(partial(time_peer, attempt, problem, optima), limit)
        attempts = [message for message in messages if not isinstance(message, str)]
        lowest = min([lowest, *(excess.min() for _, excess in attempts)])
        if times := [taken for taken, excess in attempts if excess.max() <= ACCURACY]:
            accurate[name] = min(times)
    cells = [milliseconds(seconds), f"{first:.1f}", f"{memory:,.0f}", f"{0 - lowest:.0e}" + f" {status}" * bool(status)]
    if not accurate:
        return Row(np.nan, f"{label} {' | '.join(cells)} | none within {milliseconds(longest * fits)} | |")
    ratio = fits * accurate[name := min(accurate, key=accurate.__getitem__)] / seconds
    return Row(ratio, f"{label} {' | '.join(cells)} | {name} {milliseconds(ratio * seconds)} | {ratio:.1f}x |")


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def draw_chart(ways: list[str], ratios: np.ndarray, path: Path) -> None:
    """Draw a dot for each problem, on the line of its way of calling."""
    from matplotlib.figure import Figure

    ax = (figure := Figure((7, 3.6), layout="constrained")).subplots()
    ax.scatter(ratios, ways)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="times sooner than the fastest peer, in a later call")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark.grid", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=120, help="of problems; about ten seconds each")
    parser.add_argument("--only", type=int, nargs="+", help="positions in that sample")
    parser.add_argument("--patience", type=float, default=4, help="seconds for one attempt of a peer")
    parser.add_argument("--chart", type=Path, help="an image file for the ratios")
    options, rows, raced = parser.parse_args(), [], []
    print(_HEADER)
    for at, case in enumerate(draw(options.seed, options.count)):
        if options.only is None or at in options.only:
            ratio, text = race(case, options.patience)
            rows.append(Row(ratio, f"| {at} {text}"))
            raced += [] if np.isnan(ratio) else [case.way]
            print(rows[-1].text, flush=True)
    print("\nThe same, worst first:\n", _HEADER, sep="\n")
    print(*(row.text for row in sorted(rows, key=lambda row: np.nan_to_num(row.ratio, nan=np.inf))), sep="\n")
    ratios = np.array([row.ratio for row in rows if not np.isnan(row.ratio)])
    print(f"\nProblems with a ratio: {len(ratios)}. Losses: {np.sum(ratios < 1)}.", end=" ")
    print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.1f}x.")
    if options.chart:
        draw_chart(raced, ratios, options.chart)


if __name__ == "__main__":
    main()
