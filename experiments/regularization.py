import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.axes import Axes

import jaxlogit as jl
from experiments.report import Report, main

COLUMNS, SUPPORT = 40, np.array([0, 8, 16, 24, 32])
TRUE = np.zeros(COLUMNS)
TRUE[SUPPORT] = 2, -1.5, 1.5, -1, 1


def regularization(report: Report) -> None:
    """L1 and L2 where five of forty columns matter: paths, the support, choosing alpha, and tuning by gradient."""
    axes = report.axes("regularization", 2, 2)
    X, y = draw(report, report.setting("rows", 200))
    report.stage("paths")
    for ax, name, l1_ratio in (axes[0], "L1", 1.0), (axes[1], "L2", 0.0):
        jl.plot.path(jl.fit_path(X, y, l1_ratio=l1_ratio, min_ratio=1e-2 if l1_ratio else 1e-4), ax=ax).set_title(name)
    recover(report, axes[2])
    choose(report, X, y, axes[3])
    tune(report, X, y)


def draw(report: Report, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column has a correlation of 0.5 with the one before."""
    lags = np.abs(np.arange(COLUMNS)[:, None] - np.arange(COLUMNS))
    X = report.rng.standard_normal((n, COLUMNS)) @ np.linalg.cholesky(0.5**lags).T
    return X, 1 * (X @ TRUE + report.rng.logistic(size=n) > 0)


def recover(report: Report, ax: Axes) -> None:
    report.stage("recovering the support")
    sizes, repeats, shares = [50, 100, 200, 400, 800, 1600], report.setting("repeats", 100, 8), []
    for n in sizes:
        searches = [
            jl.cross_validate(*draw(report, n), l1_ratio=1.0, n_alphas=50, min_ratio=1e-2) for _ in range(repeats)
        ]
        used = [(cv.path.coef != 0, cv.fit_1se.coef != 0, cv.fit.coef != 0) for cv in searches]
        shares.append(np.mean([[(sets == (TRUE != 0)).all(axis=-1).any() for sets in three] for three in used], axis=0))
    columns = dict(zip(["somewhere on the path", "at alpha_1se", "at alpha"], np.transpose(shares), strict=True))
    report.table("share of samples with exactly the true support", {"rows": sizes, **columns})
    for name, values in columns.items():
        ax.semilogx(sizes, values, ".-", label=name)
    ax.set(xlabel="rows", ylabel="share with exactly the true support", title="L1")
    ax.legend(loc="center right", fontsize="small")


def choose(report: Report, X: np.ndarray, y: np.ndarray, ax: Axes) -> None:
    report.stage("choosing alpha")
    options, test = {"l1_ratio": 1.0, "n_alphas": 30, "min_ratio": 1e-2}, draw(report, 20_000)
    ways = {"5 folds": 5, "leave one out": len(y), "approximate leave one out": "alo"}
    searches = {name: jl.cross_validate(X, y, folds=folds, progress=False, **options) for name, folds in ways.items()}
    path = searches["5 folds"].path
    curves = {name: cv.scores for name, cv in searches.items()} | {
        "20,000 new rows": np.array([loss(fit, *test) for fit in path])
    }
    best = [curve.argmin() for curve in curves.values()]
    columns = {"alpha": path.alphas[best], "its estimate": [curve.min() for curve in curves.values()]}
    report.table(
        "choice of alpha", {"by": list(curves), **columns, "loss on new rows": curves["20,000 new rows"][best]}
    )
    for name, curve in curves.items():
        ax.semilogx(path.alphas, curve, "--" if name.startswith("approximate") else "-", label=name)
    ax.set(xlabel="alpha", ylabel="log loss", title="L1", xinverted=True)
    ax.legend()


def tune(report: Report, X: np.ndarray, y: np.ndarray) -> None:
    report.stage("tuning a penalty for each column")
    held_out, test, optimizer = (
        draw(report, report.setting("rows to tune on", 400)),
        draw(report, 20_000),
        optax.adam(0.1),
    )
    single = min(jl.fit_path(X, y), key=lambda fit: loss(fit, *held_out))

    def losses(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = jl.fit(X, y, alpha=1.0, penalty_factor=jnp.exp(logs)).params
        return jl.cross_entropy(params, *held_out) / len(held_out[1]), jl.cross_entropy(params, *test) / len(test[1])

    def step(carry: tuple[jax.Array, optax.OptState], _: None) -> tuple[tuple[jax.Array, optax.OptState], jax.Array]:
        values, grad = jax.value_and_grad(losses, has_aux=True)(carry[0])
        update, state = optimizer.update(grad, carry[1])
        return (carry[0] + update, state), jnp.stack(values)

    start = jnp.full(COLUMNS, np.log(single.alpha), jnp.float32)
    (logs, _), curves = jax.lax.scan(step, (start, optimizer.init(start)), length=report.setting("tuning steps", 60))
    penalties, noise = np.exp(np.asarray(logs)), TRUE == 0
    values = {
        "one alpha": curves[0, 1],
        "one for each column": curves[-1, 1],
        "the true model": loss(jl.Params(TRUE, 0.0), *test),
    }
    pooled = (np.concatenate(pair) for pair in zip((X, y), held_out, strict=True))
    values["the lasso, cross-validated on both samples"] = loss(jl.cross_validate(*pooled, l1_ratio=1.0).fit, *test)
    report.numbers("loss on new rows", values)
    report.numbers(
        "median penalty", {"on the support": np.median(penalties[~noise]), "elsewhere": np.median(penalties[noise])}
    )
    by_step, by_column = report.axes("regularization_tuned", 1, 2)
    by_step.plot(curves, label=["the rows tuned on", "new rows"])
    by_step.set(xlabel="step of Adam, through the fit", ylabel="log loss")
    by_step.legend()
    for name, columns in ("true coefficient 0", np.flatnonzero(noise)), ("the support", SUPPORT):
        by_column.semilogy(columns, penalties[columns], "o", label=name)
    by_column.axhline(single.alpha, color="black", linestyle=":", label="the best single alpha")
    by_column.set(xlabel="column", ylabel="L2 penalty")
    by_column.legend(fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def loss(model: jl.Fit | jl.Params, X: np.ndarray, y: np.ndarray) -> float:
    return float(np.logaddexp(0, (1 - 2 * y) * (X @ model.coef + model.intercept)).mean())


if __name__ == "__main__":
    main(regularization)
