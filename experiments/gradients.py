from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, log_expit

import jaxlogit as jl
from experiments.report import Report, main

DTYPES = "float32", "float64"
# The cost of one row with the label 1, by its score.
FORMS: dict[str, Callable[[Array], Array]] = {
    "jl.cross_entropy": lambda s: jl.cross_entropy(jl.Params(s[None], 0), jnp.ones((1, 1), s.dtype), jnp.ones(1, int)),
    "-log(f(s))": lambda s: -jnp.log(1 / (1 + jnp.exp(-s))),
    "softplus(s) - s": lambda s: jax.nn.softplus(s) - s,
    "max(s, 0) - s + log1p(exp(-|s|))": lambda s: jnp.maximum(s, 0) - s + jnp.log1p(jnp.exp(-jnp.abs(s))),
}


def gradients(report: Report) -> None:
    """Autodiff against the analytic gradient and finite differences, and where naive forms of the cost break."""
    with jax.enable_x64(True):
        by_step(report)
        by_score(report)


def by_step(report: Report) -> None:
    report.stage("finite differences")
    n, p, steps = report.setting("rows", 1000), report.setting("columns", 10), 10.0 ** -np.arange(0, 13, 0.5)
    X, coef = report.rng.standard_normal((n, p), np.float32), report.rng.standard_normal(p, np.float32) / p**0.5
    y, rows, axes = 1 * (X @ coef + report.rng.logistic(size=n) > 0), [], report.axes("gradients_steps", 1, 2)
    for dtype, ax in zip(DTYPES, axes, strict=True):
        for size in 1, 10, 100:
            w = (size * coef).astype(np.float32)
            exact = jl.analytic.gradient(jl.Params(w.astype(float), 0.0), X.astype(float), y).coef
            found = estimates(X.astype(dtype), y, w.astype(dtype), steps.astype(dtype))
            errors = {
                name: np.linalg.norm(value - exact, axis=-1) / np.linalg.norm(exact) for name, value in found.items()
            }
            best = steps[errors["central"].argmin()]
            rows.append([dtype, size, errors["autodiff"], errors["forward"].min(), errors["central"].min(), best])
            if size == 1:
                ax.loglog(steps, errors["forward"], ".-", label="forward differences")
                ax.loglog(steps, errors["central"], ".-", label="central differences")
                ax.axhline(max(errors["autodiff"], 1e-17), color="black", label="jax.grad")
        ax.set(xlabel="step", ylabel="relative error of the gradient", title=dtype, ylim=(1e-17, 10))
    axes[0].legend()
    titles = "dtype", "size of scores", "autodiff", "best forward", "best central", "its step"
    report.table("error against the analytic gradient", dict(zip(titles, zip(*rows, strict=True), strict=True)))


@jax.jit
def estimates(X: Array, y: Array, w: Array, steps: Array) -> dict[str, Array]:
    def cost(w: Array) -> Array:
        return jl.cost(jl.Params(w, 0), X, y)

    moves = steps[:, None, None] * jnp.eye(len(w), dtype=w.dtype)[None]
    up, down = (jax.vmap(jax.vmap(cost))(w + sign * moves) for sign in (1, -1))
    forward, central = (up - cost(w)) / steps[:, None], (up - down) / (2 * steps[:, None])
    return {"autodiff": jax.grad(cost)(w), "forward": forward, "central": central}


def by_score(report: Report) -> None:
    report.stage("forms of the cost")
    rows, axes = [], report.axes("gradients_scores", 2, 3).reshape(2, 3)
    for dtype, row in zip(DTYPES, axes, strict=True):
        # As far up as the exact values are normal numbers.
        s = np.arange(-1000, int(-np.log(np.finfo(dtype).tiny)) - 1, 0.25)
        exact = {"cost": -log_expit(s), "gradient": -expit(-s), "curvature": expit(s) * expit(-s)}
        for name, form in FORMS.items():
            found, broken = jax.jit(jax.vmap(partial(derivatives, form)))(s.astype(dtype)), []
            for ax, value, (quantity, right) in zip(row, found, exact.items(), strict=True):
                error = np.abs(value - right) / np.maximum(np.abs(right), 1e3 * np.finfo(dtype).tiny)
                error = np.nan_to_num(error, nan=1, posinf=1).clip(1e-17, 1)
                broken.append(ranges(s, error > 0.01))
                ax.semilogy(s, error, label=name, linewidth=1, zorder=3 if name.startswith("jl") else 2)
                ax.set(xlabel="score", title=f"{quantity}, {dtype}", xscale="symlog", ylim=(5e-18, 3))
            rows.append([dtype, name, *broken])
        row[0].set_ylabel("relative error, up to 1")
    axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    titles = "dtype", "form", "cost", "gradient", "curvature"
    report.table("scores at which a form is off by over 1%", dict(zip(titles, zip(*rows, strict=True), strict=True)))


def derivatives(form: Callable[[Array], Array], s: Array) -> tuple[Array, ...]:
    return form(s), jax.grad(form)(s), jax.grad(jax.grad(form))(s)


def ranges(s: np.ndarray, broken: np.ndarray) -> str:
    below, above = s[broken & (s < 0)], s[broken & (s > 0)]
    parts = [f"<= {below.max():g}"] if len(below) else []
    parts += ["0"] * bool(broken[s == 0].item()) + ([f">= {above.min():g}"] if len(above) else [])
    return ", ".join(parts) or "none"


if __name__ == "__main__":
    main(gradients)
