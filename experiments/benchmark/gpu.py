"""Run the GPU's tests, and time jaxlogit beside PyTorch, scikit-learn's array API and cuML, with X on the card.

Without a card it runs the same steps on small problems on the CPU, which only shows that they work.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it before SciPy is imported
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave PyTorch some of the card

import jax
import jax.numpy as jnp
import numpy as np
import sklearn
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

import jaxlogit as jl
from experiments.benchmark.batches import timed
from experiments.benchmark.problems import PROBLEMS, Problem, clusters, simulated
from experiments.benchmark.race import ACCURACY, race
from experiments.benchmark.solvers import SOLVERS, Result
from jaxlogit.inputs.reading import read_data
from jaxlogit.preparation.placement import DesignCache
from jaxlogit.solver.passes import misfit_and_gradient

HAS_CARD = jax.default_backend() == "gpu"
DEVICE = "cuda" if HAS_CARD else "cpu"
MOST_STEPS = 1000  # for a peer
STAND_INS = {"taller": partial(simulated, 100_000, 100, dtype=np.float32), "hundred": partial(clusters, 4000, 64, 20)}
TESTS = Path(__file__).parents[2] / "tests" / "test_gpu.py"
_ON_TWO_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
from experiments.benchmark.gpu import fit_many
print(fit_many(int(sys.argv[1]))[0])
"""


def cost(X: Any, y: Any, coef: Any, intercept: Any, alpha: float) -> Any:
    """For one fit, or summed over fits to two classes along a first axis."""
    if X.ndim == 2 and coef.ndim == 2:
        misfit = functional.cross_entropy(X @ coef + intercept, y, reduction="sum")
    else:
        scores = (X @ coef[..., None])[..., 0] + intercept[..., None]
        misfit = functional.binary_cross_entropy_with_logits(scores, y.to(X.dtype), reduction="sum")
    return misfit + alpha * coef.square().sum() / 2


class OnCard(Problem):
    """Judged there too, in float64."""

    def _objective(self, alpha: float, coef: Any, intercept: Any) -> float:
        coef, intercept = (
            torch.tensor(np.array(part), dtype=torch.float64, device=DEVICE) for part in (coef, intercept)
        )
        blocks = zip(self.X.split(2**17), torch.as_tensor(self.y, device=DEVICE).split(2**17), strict=True)
        return float(sum(cost(X.double(), y, coef, intercept, 0) for X, y in blocks) + alpha * coef.square().sum() / 2)


def minimize(X: Any, y: np.ndarray, alpha: float, tol: float) -> tuple[np.ndarray, np.ndarray]:
    shape, labels = (int(y.max()) + 1,) if y.max() > 1 else (), torch.as_tensor(y, device=DEVICE)
    labels, sizes = (
        labels if shape else labels.to(X.dtype),
        ((*X.shape[:-2], X.shape[-1], *shape), (*X.shape[:-2], *shape)),
    )
    params = [X.new_zeros(size, requires_grad=True) for size in sizes]
    options = {"history_size": 10, "tolerance_grad": tol, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(params, max_iter=MOST_STEPS, **options)

    def mean_cost() -> Any:
        optimizer.zero_grad()
        (value := cost(X, labels, *params, alpha) / X.shape[-2]).backward()
        return value

    optimizer.step(mean_cost)
    return tuple(part.detach().cpu().numpy() for part in params)


def by_torch(problem: Problem, X: Any, tol: float) -> Result:
    return Result([minimize(X, problem.y, float(problem.alphas[0]), tol)])


def by_array_api(problem: Problem, X: Any, tol: float) -> Result:
    with sklearn.config_context(array_api_dispatch=True):
        model = LogisticRegression(C=1 / problem.alphas[0], solver="lbfgs", tol=tol, max_iter=MOST_STEPS)
        model.fit(X, torch.as_tensor(problem.y, device=DEVICE))
    return Result([(model.coef_.cpu().numpy().T.squeeze(), model.intercept_.cpu().numpy().squeeze())])


def by_cuml(problem: Problem, X: Any, tol: float) -> Result:
    import cuml

    model = cuml.LogisticRegression(C=1 / problem.alphas[0], tol=tol, max_iter=MOST_STEPS, output_type="numpy")
    model.fit(X, problem.y)
    return Result([(model.coef_.T.squeeze(), model.intercept_.squeeze())])


def fit_many(count: int) -> tuple[float, float, jl.Fit, Any, np.ndarray]:
    """Fit tables of 500 x 10 in one batch. Give the best time, the first call's, the fits, and the tables."""
    whole = simulated(count * 500, 10, dtype=np.float32)
    X, y = jnp.asarray(whole.X.reshape(count, 500, 10)), whole.y.reshape(count, 500)
    fit_all = jax.jit(jax.vmap(lambda X, y: jl.fit(X, y, alpha=1.0)))
    return *timed(lambda: jax.device_get(fit_all(X, y)), 3), X, y


def many_fits(count: int) -> str:
    """The peers loop over twenty of the tables, and PyTorch also takes all as one problem."""
    ours, first, fits, on_card, y = fit_many(count)
    X = torch.from_dlpack(on_card)
    command = [sys.executable, "-c", _ON_TWO_CORES, str(count)]
    on_cpu = float(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
    lanes = [OnCard(X[lane], y[lane]) for lane in range(20)]

    def costs(answers: Any) -> np.ndarray:
        return np.concatenate([lane.objectives([answer]) for lane, answer in zip(lanes, answers, strict=False)])

    cells = [f"{count:,} fits", f"500 x 10, {fits.converged.sum():,} converged", f"{ours:.3g} s", f"{first:.3g} s"]
    cells.append(f"jaxlogit on two cores {on_cpu:.3g} s, {on_cpu / ours:.1f}x")
    peers = {
        "torch, as one problem": (1, lambda tol: list(zip(*minimize(X, y, 1.0, tol), strict=True))),
        "torch, in a loop": (count / 20, lambda tol: [by_torch(lane, lane.X, tol).answers[0] for lane in lanes]),
        "array API, in a loop": (
            count / 20,
            lambda tol: [by_array_api(lane, lane.X, tol).answers[0] for lane in lanes],
        ),
    }
    for name, (factor, solve) in peers.items():
        for tol in 10.0 ** -np.arange(2, 7):
            seconds, _, answers = timed(partial(solve, tol), 1)
            if (excess := np.max(costs(answers) / costs(zip(*fits.params, strict=True)) - 1)) <= ACCURACY:
                break
        cells.append(f"{name} {factor * seconds:.3g} s, {factor * seconds / ours:.1f}x, excess {excess:.0e}")
    return f"| {' | '.join(cells)} |"


def bandwidth(problem: Problem) -> str:
    """A GPU reads X once for the scores and once for the gradient. Its bandwidth is taken from a copy and a sum."""
    with jax.enable_x64(True):
        X = jnp.from_dlpack(problem.X)
        data, size = read_data(X, problem.y), X.nbytes / 1e9
        theta = np.zeros(len((posed := DesignCache(data).problem(data, np.float32)).ridge))
        one_pass = timed(lambda: misfit_and_gradient(posed, theta, centre=False), 20)[0]
        best = max(2 * size / timed(lambda: -X, 20)[0], size / timed(lambda: jnp.sum(X), 20)[0])
    rate = 2 * size / one_pass
    return (
        f"A pass takes {1e3 * one_pass:.3g} ms: {rate:,.0f} GB/s for two reads, {rate / best:.0%} of {best:,.0f} GB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark.gpu", description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(STAND_INS), help="dense ones of experiments.benchmark")
    parser.add_argument("--patience", type=float, default=4, help="seconds after which a peer gets no tighter try")
    parser.add_argument("--tests", action=argparse.BooleanOptionalAction, default=True, help="run them first")
    options = parser.parse_args()
    if options.tests:
        command = [sys.executable, "-m", "pytest", "-q", "--rehearse", "-n", "auto", "--dist", "load", TESTS]
        subprocess.run(command, check=True, env={k: v for k, v in os.environ.items() if k != "SCIPY_ARRAY_API"})
    warnings.simplefilter("ignore")
    peers = {"torch": by_torch, "array API": by_array_api} | (
        {"cuML": by_cuml} if importlib.util.find_spec("cuml") else {}
    )
    SOLVERS.update(peers)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}" + ": small stand-ins, and no GPU" * (not HAS_CARD))
    tiny = simulated(500, 10, dtype=np.float32)
    for solve in peers.values():  # the seconds that CUDA takes to start would use up a peer's patience
        solve(tiny, torch.as_tensor(tiny.X, device=DEVICE), 1e-2)
    print("\n| Problem | Shape | Later call | First call | Peers | | | |\n" + "|---" * 8 + "|")
    notes = []
    for name in options.problems:
        given = (PROBLEMS if HAS_CARD else PROBLEMS | STAND_INS)[name]()
        problem = OnCard(torch.as_tensor(given.X, device=DEVICE), given.y)
        print(race(name, problem, list(peers), options.patience), flush=True)
        notes += [bandwidth(problem)] if name == "taller" else []
    print(many_fits(10_000 if HAS_CARD else 200), "", *notes, sep="\n")


if __name__ == "__main__":
    main()
