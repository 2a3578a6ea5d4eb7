import warnings

import numpy as np

import jaxlogit as jl
from experiments.report import Report, main

NOISE, SHOWN = (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4), 0.2
MEASURES = "accuracy", "Brier score", "calibration error"


def perceptron(report: Report) -> None:
    """The hard against the soft classifier, on separable classes of which a growing share of labels is flipped."""
    n, p, repeats = report.setting("rows", 500), report.setting("columns", 10), report.setting("repeats", 50, 5)
    found, axes = np.empty((len(NOISE), repeats, 2, len(MEASURES))), report.axes("perceptron", 1, 3)
    for level, noise in enumerate(NOISE):
        report.stage(f"{noise:.0%} of labels flipped")
        for repeat in range(repeats):
            X, direction = report.rng.standard_normal((n + 20_000, p)), report.rng.standard_normal(p)
            truth = X @ direction > 0
            y = truth ^ (report.rng.random(len(X)) < noise)
            with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):  # noise leaves mistakes
                hard = jl.fit_perceptron(X[:n], y[:n], seed=repeat, progress=False)
            soft = jl.fit(X[:n], y[:n], alpha=0.01)  # which keeps it finite where there is no noise
            for model, probability in enumerate([1.0 * hard.predict(X[n:]), soft.predict_proba(X[n:])]):
                found[level, repeat, model] = measures(probability, truth[n:], y[n:])
        if noise == SHOWN:
            for model in hard, soft:
                jl.plot.calibration(model, X[n:], y[n:], ax=axes[2])

    mean, error, names = found.mean(axis=1), found.std(axis=1, ddof=1) / repeats**0.5, ("hard", "soft")
    columns = {f"{name} {measure}": mean[:, i, j] for j, measure in enumerate(MEASURES) for i, name in enumerate(names)}
    report.table("by noise", {"noise": NOISE, **columns})
    for ax, measure, label in (axes[0], 0, "accuracy, against the true classes"), (axes[1], 2, "calibration error"):
        for model, name in enumerate(names):
            ax.errorbar(NOISE, mean[:, model, measure], error[:, model, measure], marker=".", label=name)
        ax.set(xlabel="share of labels flipped", ylabel=label)
    axes[0].legend()
    axes[2].set(title=f"{SHOWN:.0%} flipped, in the same colours", xlabel="predicted probability")


def measures(probability: np.ndarray, truth: np.ndarray, y: np.ndarray) -> list[float]:
    """The calibration error is the mean gap between predicted and observed shares, in ten bins of probability."""
    gaps = np.bincount((10 * probability).astype(int).clip(max=9), probability - y)
    return [np.mean((probability >= 0.5) == truth), np.mean((probability - y) ** 2), np.abs(gaps).sum() / len(y)]


if __name__ == "__main__":
    main(perceptron)
