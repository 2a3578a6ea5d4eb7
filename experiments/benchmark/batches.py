"""Many fits at once against a loop over a peer, and the price of a derivative."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxlogit as jl
from experiments.benchmark.problems import Problem, simulated
from experiments.benchmark.race import ACCURACY

_MEMORY = """
import time, jaxlogit as jl
from experiments.benchmark.problems import simulated
problem, start = simulated({n}, {p}), time.perf_counter()
jl.bootstrap(problem.X, problem.y, n_resamples=100_000, interval="bca", progress=False).lower
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024 / 1e6
print(f"{{peak:,.0f}} MB at the peak, in {{time.perf_counter() - start:.1f}} s")
"""


def timed(function: Callable[[], Any], repeats: int) -> tuple[float, float, Any]:
    """The best time, that of the first call, and the result."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return min(seconds), seconds[0], result


def _statsmodels(problem: Problem, start: Any, tol: float) -> tuple[Any, Any]:
    from statsmodels.api import Logit

    X, start = np.column_stack([np.ones(len(problem.y)), problem.X]), start and np.r_[start.intercept, start.coef]
    params = Logit(problem.y, X, check_rank=False).fit(start, tol=tol, disp=0, skip_hessian=True).params
    return params[1:], params[0]


def _plain_statsmodels(problem: Problem, *_: Any) -> tuple[Any, Any]:
    from statsmodels.api import Logit

    params = Logit(problem.y, np.column_stack([np.ones(len(problem.y)), problem.X])).fit(disp=0).params
    return params[1:], params[0]


def _scikit_learn(method: str, problem: Problem, start: Any, tol: float) -> tuple[Any, Any]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(
        C=1 / (problem.alphas[0] or 1e-300), solver=method, tol=tol, max_iter=1000, warm_start=True
    )
    if start:
        model.coef_, model.intercept_ = start.coef[None].copy(), np.array([start.intercept])
    model.fit(problem.X, problem.y)
    return model.coef_[0], model.intercept_[0]


def _race(name: str, ours: tuple[float, float, Any], some: list[Problem], start: Any) -> str:
    """Peers loop over `some` of the same problems, ready-made, from the same start, at the loosest accurate `tol`."""
    seconds, first_call, found = ours
    optima = [one.objectives([(found.coef[at], found.intercept[at])]) for at, one in enumerate(some)]
    peers = {method: partial(_scikit_learn, method) for method in ("lbfgs", "newton-cg", "newton-cholesky")}
    peers |= {} if some[0].alphas[0] else {"statsmodels": _statsmodels, "statsmodels by default": _plain_statsmodels}
    each, times, lowest = seconds / len(found.coef), {}, 0.0
    for peer, solve in peers.items():
        for tol in (10.0**-digits for digits in range(1, 11)):
            loop = partial(lambda solve, tol: [solve(one, start, tol) for one in some], solve, tol)
            excess = [
                one.objectives([answer]) / best - 1 for one, answer, best in zip(some, loop(), optima, strict=True)
            ]
            if np.max(excess) <= ACCURACY:
                with threadpool_limits(1, "blas"):
                    on_one_thread = timed(loop, 2)[0]
                times[peer], lowest = min(on_one_thread, timed(loop, 2)[0]) / len(some), min(lowest, np.min(excess))
                break
    cells = [f"{peer} {1e3 * times[peer]:.3g} ms, {times[peer] / each:.1f}x" for peer in sorted(times, key=times.get)]
    return (
        f"| {name} | {1e3 * each:.3g} ms a fit | {first_call:.2g} s | {' | '.join(cells)} | least excess {lowest:.0e} |"
    )


def _bootstrap(n: int, p: int, n_looped: int) -> str:
    problem = replace(simulated(n, p), alphas=np.zeros(1))
    ours = timed(lambda: jl.bootstrap(problem.X, problem.y, n_resamples=2000, progress=False), 10 if n < 1000 else 2)
    picks = [np.repeat(np.arange(n), ours[2].weights(at).astype(int)) for at in range(n_looped)]
    some = [replace(problem, X=problem.X[rows], y=problem.y[rows]) for rows in picks]
    return _race(f"2,000 resamples of {n:,} x {p}", ours, some, ours[2].fit)


def _label_vectors(correlation: float) -> str:
    problem, rng = simulated(10_000, 256, correlation=correlation), np.random.default_rng(1)
    Y = rng.standard_normal((200, 256)) @ problem.X.T / 16 + rng.logistic(size=(200, 10_000)) > 0
    fit_each = jax.jit(jax.vmap(partial(jl.fit, alpha=1.0), (None, 0)))
    ours = timed(lambda: fit_each(problem.X, Y), 3)
    name = f"200 label vectors on 10,000 x 256, correlation {correlation}, {ours[2].coef.dtype}"
    return _race(name, ours, [replace(problem, y=y.astype(int)) for y in Y[:6]], None)


def _gradient(n: int, p: int, n_classes: int, l1_ratio: float) -> str:
    def held_out(alpha: float, X: Any, y: Any) -> Any:
        fit = jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio, n_classes=n_classes)
        return jl.cross_entropy(fit.params, X[:100], y[:100][::-1])

    problem = simulated(n, p, n_classes)
    arguments = jax.device_put((5.0, problem.X, problem.y))
    functions = [partial(jax.jit(function), *arguments) for function in (held_out, jax.value_and_grad(held_out))]
    fit, both = np.min([[timed(function, 2)[0] for function in functions] for _ in range(4)], axis=0)
    name = f"{n:,} x {p:,}, {n_classes} classes, l1_ratio {l1_ratio}, {arguments[1].dtype}"
    return f"| {name} | fit {1e3 * fit:.3g} ms | with its gradient {1e3 * both:.3g} ms | {both / fit:.2f} fits |"


def report() -> Iterator[str]:
    yield _bootstrap(500, 10, 100)
    yield _bootstrap(20_000, 50, 10)
    for x64 in (False, True):
        with jax.enable_x64(x64):
            yield from map(_label_vectors, (0.8, 0.0))
            for shape in ((500, 10, 2, 0), (500_000, 50, 2, 0), (10_000, 256, 2, 0), (5000, 100, 10, 0)):
                yield _gradient(*shape)
            yield from (_gradient(300, 5000, 2, l1_ratio) for l1_ratio in (0, 1))
    for n, p in ((500, 10), (20_000, 50)):
        peak = subprocess.check_output([sys.executable, "-c", _MEMORY.format(n=n, p=p)], text=True).strip()
        yield f"100,000 resamples of {n:,} x {p}: {peak}"
