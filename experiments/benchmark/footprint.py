"""What a fit costs a new process: time to the first result, and peak memory."""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import scipy.sparse

from experiments.benchmark.problems import Problem

_SMALL_DATA = "import numpy as np; r = np.random.default_rng(0); X = r.normal(size=(500, 10)); y = r.random(500) < 0.5"
_FIRST_FITS = {
    "jaxlogit": "import jaxlogit as jl; jl.fit(X, y)",
    "statsmodels": "import statsmodels.api as sm; sm.Logit(y, sm.add_constant(X)).fit(disp=0)",
}
_IMPORTS = {"jaxlogit": "jaxlogit", "glmnet": "subprocess", "liblinear": "liblinear.liblinearutil"}
_FIRST_FIT = """
import importlib, pickle, sys, time
from experiments.benchmark.solvers import SOLVERS
solver, module, problem, tol = pickle.load(open(sys.argv[1], "rb"))
importlib.import_module(module)
start = time.perf_counter()
print(SOLVERS[solver](problem, problem.X, tol).seconds or time.perf_counter() - start)
"""
_MEMORY = """
import pickle, sys, time, jaxlogit as jl
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024 / 1e6
X, y, size, options = pickle.load(open(sys.argv[1], "rb"))
start = time.perf_counter()
fit = jl.fit(X, y, **options)
print(f"X is {size:,.0f} MB, and the process peaked {megabytes('VmHWM') - size:,.0f} MB above that;",
      f"{fit.status.name} in {fit.steps} steps and {time.perf_counter() - start:.1f} s")
"""


def startup() -> str:
    """The median of seven whole processes each, run in turn."""
    times: dict[str, list[float]] = {name: [] for name in _FIRST_FITS}
    for _ in range(7):
        for name, program in _FIRST_FITS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", f"{_SMALL_DATA}; {program}"], check=True)
            times[name].append(time.perf_counter() - start)
    return ", ".join(f"{name} {statistics.median(seconds):.2f} s" for name, seconds in times.items())


def first_fit(solver: str, problem: Problem, tol: float) -> float:
    """Time the first fit of a new process, without its imports: the better of two, unless one is long."""
    given = solver, _IMPORTS.get(solver, "sklearn.linear_model"), problem, tol
    with _pickled(given) as file:
        command = [sys.executable, "-W", "ignore", "-c", _FIRST_FIT, file]
        seconds = float(subprocess.check_output(command))
        return seconds if seconds > 5 else min(seconds, float(subprocess.check_output(command)))


def memory(problem: Problem) -> str:
    """Peak resident memory, with Python and JAX themselves included. Linux only."""
    X, options = problem.X, {"alpha": problem.alphas[-1], "l1_ratio": problem.l1_ratio}
    size = (X.data.nbytes + X.indices.nbytes if scipy.sparse.issparse(X) else X.nbytes) / 1e6
    with _pickled((X, problem.y, size, options)) as file:
        return subprocess.check_output([sys.executable, "-c", _MEMORY, file], text=True).strip()


@contextmanager
def _pickled(value: object) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "problem")).write_bytes(pickle.dumps(value, protocol=5))
        yield file
