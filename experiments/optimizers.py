import timeit
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import jaxlogit as jl
from experiments.report import Report, main

ALPHA, NEAR = 1.0, 1e-6
LBFGS, NEWTON = jl.optim.preconditioned_lbfgs(), jl.optim.newton()
CALLS: list[int] = []


def optimizers(report: Report) -> None:
    """Seven optimizers on the Wisconsin breast cancer data, standardised and in raw units."""
    raw, y = load_breast_cancer(return_X_y=True)
    standardised = (raw - raw.mean(axis=0)) / raw.std(axis=0)
    axes = report.axes("optimizers", 2, 2).reshape(2, 2)
    race(report, "standardised", standardised, y, axes[0])
    race(report, "raw units", raw, y, axes[1])
    axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=7)
    with jax.enable_x64(True):
        sweep(report, standardised, y)
        margin(report)


def race(report: Report, name: str, X: np.ndarray, y: np.ndarray, axes: np.ndarray) -> None:
    fit, budget = partial(jl.fit, X, y, alpha=ALPHA, progress=False), report.setting("most steps", 20_000, 2000)
    best = fit(history=True)
    safe = 1 / curvatures(jl.Params(0 * best.coef, 0.0), X, y)[-1]  # no point has more curvature than 0
    first_order = {
        "gradient descent": {"optimizer": optax.sgd(safe)},
        "momentum": {"optimizer": optax.sgd(safe, momentum=0.9)},
        "SGD": {"optimizer": optax.sgd(lambda at: safe / (1 + at / 2000)), "batch_size": 32, "seed": report.seed},
        "Adam": {"optimizer": optax.adam(0.01)},
    }
    runs = {}  # the cost, the passes and the seconds at each step
    for method, options in first_order.items():
        report.stage(f"{name}: {method}")
        run, steps = partial(fit, tol=0, max_steps=budget, history=True, **options), np.arange(budget + 1)
        runs[method] = run().history.cost, 1 + steps, seconds(run) * (1 + steps) / len(steps)
    for method, optimizer, most in ("L-BFGS", LBFGS, min(budget, 5000)), ("Newton", NEWTON, 40):
        report.stage(f"{name}: {method}")
        CALLS.clear()
        costs = fit(optimizer=counted(optimizer), tol=0, max_steps=most, history=True).history.cost
        costs = costs[: 1 + np.argmax(costs <= max(costs.min(), best.cost * (1 + 1e-12)))]
        passes = 1 + np.cumsum(np.r_[0, np.bincount(CALLS)])[: len(costs)]
        time = seconds(partial(fit, optimizer=optimizer, tol=0, max_steps=len(costs) - 1))
        runs[method] = costs, passes, time * passes / passes[-1]
    passes = 1 + 2 * np.arange(best.steps + 1)  # on so small a table it takes Newton's steps too
    runs["default"] = best.history.cost, passes, seconds(fit) * passes / passes[-1]

    rows = []
    for method, (costs, passes, times) in runs.items():
        excess = np.minimum.accumulate(costs / best.cost - 1).clip(1e-13)
        at = np.argmax(excess <= NEAR) if excess[-1] <= NEAR else -1
        rows.append([method, bool(excess[at] <= NEAR), passes[at], 1e3 * times[at], excess[at]])
        axes[0].loglog(passes, excess, label=method)
        axes[1].loglog(1e3 * times, excess)
    condition = np.divide(*curvatures(best.params, X, y)[[-1, 0]])
    report.numbers(f"{name}, at the optimum", {"condition number": condition})
    for ax, unit in zip(axes, ("passes over X", "milliseconds"), strict=True):
        ax.set(xlabel=unit, ylabel="relative excess cost", title=f"{name}: condition number {condition:.0e}")
    titles = "method", f"within {NEAR:g}", "passes", "ms", "excess"
    report.table(name, dict(zip(titles, zip(*rows, strict=True), strict=True)))


@cache
def counted(optimizer: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """It notes its step's number in `CALLS` whenever it evaluates the cost, for a line search or a Hessian."""

    def update(updates: Any, state: Any, params: Any, *, value_fn: Any, **extra: Any) -> Any:
        def noted(params: Any) -> Any:
            jax.debug.callback(CALLS.append, state[0])
            return value_fn(params)

        step, inner = optimizer.update(updates, state[1], params, value_fn=noted, **extra)
        return step, (state[0] + 1, inner)

    return optax.GradientTransformationExtraArgs(lambda params: (np.int32(0), optimizer.init(params)), update)


def seconds(run: Any) -> float:
    run()  # which compiles
    return min(timeit.repeat(run, number=1, repeat=2))


def curvatures(params: jl.Params, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.linalg.eigvalsh(jl.analytic.hessian(params, X, y, alpha=ALPHA))


def sweep(report: Report, X: np.ndarray, y: np.ndarray) -> None:
    best, cost, p = jl.fit(X, y, alpha=ALPHA), partial(jl.cost, X=X, y=y, alpha=ALPHA), X.shape[1]
    by_start, by_rate = report.axes("optimizers_sweeps", 1, 2)

    report.stage("many starting points")
    count = report.setting("starting points", 200, 20)
    starts = jl.Params(10 * report.rng.standard_normal((count, p)), 10 * report.rng.standard_normal(count))
    ends = jax.vmap(lambda start: jl.minimize(cost, start, LBFGS, max_steps=300, history=True))(starts)
    by_start.semilogy(
        (np.asarray(ends.history.cost).T / best.cost - 1).clip(1e-15), color="C0", alpha=0.3, linewidth=0.6
    )
    by_start.set(xlabel="step of L-BFGS", ylabel="relative excess cost", title=f"{count} starting points")
    distances = {
        "farthest start": np.abs(starts.coef - best.coef).max(),
        "farthest end": np.abs(ends.params.coef - best.coef).max(),
    }
    report.numbers("starting points", {"converged": ends.converged.mean(), **distances})

    report.stage("learning rates")
    rates, zero = np.geomspace(1e-5, 1, report.setting("rates", 101, 21)), jl.Params(np.zeros(p), 0.0)
    final = jax.vmap(lambda rate: jl.minimize(cost, zero, optax.sgd(rate), tol=0, max_steps=1000, history=True))(rates)
    excess, limit = np.asarray(final.history.cost[:, -1]) / best.cost - 1, 2 / curvatures(best.params, X, y)[-1]
    by_rate.loglog(rates, excess.clip(1e-15), ".-")
    by_rate.axvline(limit, color="black", linestyle=":", label="2 / the greatest curvature at the optimum")
    by_rate.set(xlabel="learning rate", ylabel="relative excess cost", title="1,000 steps of gradient descent")
    by_rate.legend(fontsize="small")
    report.numbers(
        "learning rates", {"largest that converges": rates[excess <= NEAR].max(), "limit of stability": limit}
    )


def margin(report: Report) -> None:
    """On separable classes the weights grow as log t, and turn towards the widest margin (Soudry et al., 2018)."""
    report.stage("the drift towards the widest margin")
    X = np.column_stack([report.rng.uniform(2, 4, 20), report.rng.normal(2, 2, 20)])
    X[:2] = [1, 3], [1, -1]  # these two hold the widest margin at 1, for weights along the first axis
    X, y = np.vstack([X, -X]), np.repeat([1, 0], 20)
    n_steps = report.setting("steps towards the margin", 1_000_000, 100_000)
    options: dict[str, Any] = {"tol": 0, "max_steps": n_steps, "record": lambda params, _: params.coef, "keep": "last"}
    steps = np.unique(np.geomspace(1, n_steps, 6 * 10 + 1).round().astype(int))
    weights = jl.fit(X, y, fit_intercept=False, optimizer=optax.sgd(3e-3), progress=False, **options).recorded[steps]
    norms = np.linalg.norm(weights, axis=1)
    share = np.min((2 * y - 1) * (weights @ X.T), axis=1) / norms
    by_norm, by_margin = report.axes("optimizers_margin", 1, 2)
    for ax, values, label in (by_norm, norms, "‖w‖"), (by_margin, share, "margin, as a share of the widest"):
        ax.semilogx(steps, values)
        ax.set(xlabel="step of gradient descent", ylabel=label)
    by_margin.set_ylim(0, 1)
    shown = np.searchsorted(steps, np.geomspace(n_steps / 1000, n_steps, 4).round())
    report.table("margin", {"step": steps[shown], "norm": norms[shown], "share of the widest": share[shown]})


if __name__ == "__main__":
    main(optimizers)
