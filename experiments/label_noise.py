from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxlogit as jl
from experiments.report import Report, main
from jaxlogit.losses import cross_entropy

ROWS, COLUMNS, NOISE = 400, 10, np.array([0, 0.1, 0.2, 0.3])


def focal(scores: Array, targets: Array) -> Array:
    """Return (1 − p)² · (−log p), where p is the label's probability (Lin et al., 2017)."""
    surprise = cross_entropy(scores, targets)
    return jnp.expm1(-surprise) ** 2 * surprise


def generalized(scores: Array, targets: Array) -> Array:
    """Return (1 − p^q) / q for q = 0.7, which is bounded (Zhang and Sabuncu, 2018)."""
    return -jnp.expm1(-0.7 * cross_entropy(scores, targets)) / 0.7


def tuned(loss: Callable[..., Array], X: Array, y: Array, n_steps: int) -> tuple[Array, Array, Array]:
    """Follow the gradient of the held-out loss by log alpha. The held-out labels are as noisy as the others."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.5, n_steps))

    def held_out(log_alpha: Array) -> tuple[Array, jl.Fit]:
        fit = jl.fit(X[:ROWS], y[:ROWS], loss=loss, alpha=jnp.exp(log_alpha))
        return jnp.mean(loss(fit.scores(X[ROWS:]), y[ROWS:])), fit

    def step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        slope, fit = jax.grad(held_out, has_aux=True)(carry[0])
        update, state = optimizer.update(slope, carry[1])
        return (carry[0] + update, state), (fit.coef, fit.alpha, fit.converged)

    coef, alpha, converged = jax.lax.scan(step, (1.0, optimizer.init(1.0)), length=n_steps)[1]
    return coef[-1], alpha[-1], converged.all()


def label_noise(report: Report) -> None:
    """Three losses on separable classes whose labels are flipped at random, each with alpha tuned by gradient."""
    repeats, n_steps = report.setting("samples", 40, 8), report.setting("steps", 25, 12)
    X = report.rng.standard_normal((len(NOISE), repeats, 2 * ROWS, COLUMNS))
    y = 1.0 * ((X[..., 0] > 0) ^ (report.rng.random(X.shape[:-1]) < NOISE[:, None, None]))
    (ax,), errors, spreads, alphas, settled = report.axes("label_noise", 1, 1), {}, {}, {}, {}
    for name, loss in {"cross-entropy": cross_entropy, "focal": focal, "generalized": generalized}.items():
        report.stage(name)
        with jax.enable_x64(True):
            tune = jax.jit(lambda X, y, loss=loss: tuned(loss, X, y, n_steps))
            found = [tune(X[at], y[at]) for at in np.ndindex(X.shape[:2])]
        coef, alpha, converged = (np.reshape(part, (len(NOISE), repeats, -1)) for part in zip(*found, strict=True))
        # For Gaussian rows, two planes through 0 disagree on their angle over π.
        error = np.arccos(coef[..., 0] / np.linalg.norm(coef, axis=-1)) / np.pi
        errors[name], spreads[name] = error.mean(axis=1), error.std(axis=1, ddof=1) / repeats**0.5
        alphas[name], settled[name] = np.median(alpha, axis=(1, 2)), converged.mean()
        ax.errorbar(NOISE, errors[name], spreads[name], marker="o", capsize=3, label=name)
    for title, columns in ("error on clean labels", errors), ("its standard error", spreads), ("median alpha", alphas):
        report.table(title, {"flipped": NOISE, **columns})
    report.numbers("share of tunings in which every fit converged", settled)
    ax.set(xlabel="share of labels flipped", ylabel="error on clean labels")
    ax.legend()


if __name__ == "__main__":
    main(label_noise)
