"""A fit to a file that memory need not hold, beside `SGDClassifier.partial_fit`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.linear_model import SGDClassifier

from experiments.benchmark.problems import Problem

COLUMNS, BATCH, NEAR = 100, 100_000, 1e-4
_OURS = """
import json, sys, time, numpy as np, jaxlogit as jl
X, y, passes, seconds = np.load(sys.argv[1], mmap_mode="r"), np.load(sys.argv[2], mmap_mode="r"), [], []
def batches():
    passes.append(None)
    return ((X[at : at + 100_000], y[at : at + 100_000]) for at in range(0, len(y), 100_000))
for _ in range(2):
    start = time.perf_counter()
    fit = jl.fit_stream(batches, alpha=1.0, progress=False)
    seconds.append(time.perf_counter() - start)
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024 / 1e6
print(json.dumps([seconds, len(passes) // 2, peak, fit.coef.tolist(), float(fit.intercept)]))
"""
_SCHEDULES = {
    "its defaults": {},
    **{
        f"averaged, eta0 = {rate}": {"learning_rate": "constant", "eta0": rate, "average": True}
        for rate in (1e-2, 1e-3, 1e-4)
    },
}


def write(files: list[Path], n_rows: int) -> None:
    """Float32 columns, each correlated with the one before, and labels drawn from the model."""
    rng, lags = np.random.default_rng(0), np.abs(np.arange(COLUMNS)[:, None] - np.arange(COLUMNS))
    mixing, coef = np.linalg.cholesky(0.8**lags).T.astype(np.float32), rng.standard_normal(COLUMNS) / 7
    X = np.lib.format.open_memmap(files[0], "w+", np.float32, (n_rows, COLUMNS))
    y = np.empty(n_rows, np.int8)
    for at in range(0, n_rows, BATCH):
        X[at : at + BATCH] = rows = rng.standard_normal((BATCH, COLUMNS), np.float32) @ mixing
        y[at : at + BATCH] = rows @ coef + rng.logistic(size=BATCH) > 0
    X.flush()
    np.save(files[1], y)


def report(gigabytes: float, patience: float) -> Iterator[str]:
    n_rows = max(round(gigabytes * 1e9 / (4 * COLUMNS * BATCH)), 1) * BATCH
    with tempfile.TemporaryDirectory() as folder:
        write(files := [Path(folder, "X.npy"), Path(folder, "y.npy")], n_rows)
        seconds, passes, peak, *answer = json.loads(subprocess.check_output([sys.executable, "-c", _OURS, *files]))
        yield f"{n_rows:,} rows: {passes} passes, {seconds[0]:.1f} s at first, {seconds[1]:.1f} s again, {peak:,.0f} MB"
        X, y = (np.load(file, mmap_mode="r") for file in files)
        problem, best = Problem(X, y), np.r_[answer[1], answer[0]]
        optimum, terms = problem.objectives([answer])[0], np.column_stack([np.ones(BATCH), X[:BATCH]])
        hessian = terms.T * (expit(terms @ best) * expit(-terms @ best)) @ terms * (n_rows / BATCH)
        for name, schedule in _SCHEDULES.items():
            model, spent, at, excess = (
                SGDClassifier("log_loss", alpha=1 / n_rows, shuffle=False, **schedule),
                0.0,
                0,
                1.0,
            )
            while excess > NEAR and spent < patience:
                rows, start = slice(at % n_rows, at % n_rows + BATCH), time.perf_counter()
                model.partial_fit(X[rows], y[rows], classes=[0, 1])
                spent, at = spent + time.perf_counter() - start, at + BATCH
                gap = np.r_[model.intercept_, model.coef_[0]] - best
                excess = gap @ hessian @ gap / 2 / optimum  # only to know when to stop
            excess = problem.objectives([(model.coef_[0], model.intercept_[0])])[0] / optimum - 1
            yield f"SGD with {name}: {excess:.1e} above the optimum after {at / n_rows:.2f} passes and {spent:.1f} s"
