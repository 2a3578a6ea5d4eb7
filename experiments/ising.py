import warnings

import jax
import numpy as np

import jaxlogit as jl
from experiments import lattice
from experiments.report import Report, main

TEMPERATURES, NEAR_CRITICAL = np.arange(1, 17) / 4, np.linspace(2.05, 2.5, 10)
# Mehta et al. (2019), "A high-bias, low-variance introduction to machine learning for physicists": their notebook.
PUBLISHED = {1e-5: (0.7273, 0.6924, 0.6228), 1.0: (0.7273, 0.6924, 0.6228), 1e3: (0.7228, 0.6879, 0.6331)}
PUBLISHED[1e5] = 0.6949, 0.6669, 0.6611


def ising(report: Report) -> None:
    """Tell ordered from disordered states of the 40 x 40 Ising model."""
    chains, length = report.setting("chains", 50, 4), report.setting("states in each chain", 200, 40)
    keys, states = iter(jax.random.split(jax.random.key(report.seed), 26)), []
    for T in TEMPERATURES:
        report.stage(f"sampling T = {T}")
        states.append(lattice.sample(next(keys), T, chains, length))
    check_sampler(report, states)

    spins, T = np.concatenate(states), np.repeat(TEMPERATURES, chains * length)
    ordered, is_critical = T < lattice.CRITICAL, (T >= 2) & (T <= 2.5)
    train, test = np.array_split(report.rng.permutation(np.flatnonzero(~is_critical)), 2)
    parts = {"train": train, "test": test, "critical": np.flatnonzero(is_critical)}
    raw, products = spins.reshape(len(spins), -1), lattice.neighbour_products(spins)

    def accuracies(fit: jl.Fit, X: np.ndarray) -> list[float]:
        right = fit.predict(X) == ordered
        return [right[rows].mean() for rows in parts.values()]

    report.stage("fitting raw spins")
    alphas, with_ones = report.setting("alphas", [1e5, 1e4, 1e3, 1e2, 1.0, 1e-5], [1e5, 1e3]), np.insert(raw, 0, 1, 1)
    models = {"free intercept": (raw, True), "penalised intercept": (with_ones, False)}
    by_alpha, scores, by_temperature = report.axes("ising", 1, 3)
    for (name, (X, fit_intercept)), style in zip(models.items(), ("-", "--"), strict=True):
        path = jl.fit_path(X[train], ordered[train], alphas=alphas, fit_intercept=fit_intercept)
        columns = dict(zip(parts, np.transpose([accuracies(fit, X) for fit in path]), strict=True))
        published = [" / ".join(map(str, PUBLISHED.get(alpha, ()))) for alpha in alphas]
        title = "published, from 60 times the states" if report.quick else "published"
        report.table(f"raw spins, {name}", {"alpha": alphas, **columns, title: published})
        for colour, part in enumerate(parts):
            by_alpha.semilogx(alphas, columns[part], f"C{colour}{style}", label=part if fit_intercept else None)
    for colour, values in enumerate(np.transpose(list(PUBLISHED.values()))):
        by_alpha.plot(list(PUBLISHED), values, f"C{colour}o", alpha=0.25 if report.quick else 1)
    by_alpha.set(xlabel="alpha", ylabel="accuracy", title="Raw spins. Dashed: penalised intercept. Dots: published")
    by_alpha.legend()

    report.stage("fitting mirrored spins, and neighbour products")
    plain = jl.fit(raw[train], ordered[train], alpha=alphas[-1])
    mirrored = jl.fit(np.vstack([raw[train], -raw[train]]), np.tile(ordered[train], 2), alpha=alphas[-1])
    mended = jl.fit(products[train], ordered[train], alpha=1e3)
    fits = {
        "raw spins": (plain, raw),
        "with every state flipped too": (mirrored, raw),
        "neighbour products": (mended, products),
    }
    columns = dict(zip(parts, np.transpose([accuracies(*pair) for pair in fits.values()]), strict=True))
    largest = [np.abs(fit.coef).max() for fit, _ in fits.values()]
    report.table("symmetry", {"features": list(fits), **columns, "largest weight": largest})
    for phase, rows in {"disordered": test[~ordered[test]], "ordered": test[ordered[test]]}.items():
        scores.hist(plain.scores(raw[rows]), np.linspace(-2, 2, 81), alpha=0.6, label=phase, log=True)
    scores.axvline(0, color="black", linewidth=0.8)
    scores.set(xlabel="score", ylabel="test states", title="Raw spins: noise scatters the disordered states")
    scores.legend()

    report.stage("sampling near the critical temperature")
    near = [
        lattice.neighbour_products(lattice.sample(next(keys), T, chains, length)).mean(axis=1) for T in NEAR_CRITICAL
    ]
    # All bonds are alike, so their mean is the one feature that counts. The boundary depends on which temperatures
    # were trained on, so those are what the bootstrap draws.
    with warnings.catch_warnings(action="ignore", category=jl.SeparationWarning):  # a rare draw has only one phase
        mean_product, options = products[train].mean(axis=1)[:, None], {"n_resamples": 1000, "seed": report.seed}
        boot = jl.bootstrap(mean_product, ordered[train], alpha=0.01, cluster=T[train], **options)
    boundaries = -np.append(boot.fit.intercept, boot.intercept) / np.append(boot.fit.coef, boot.coef)
    crossings = np.interp(-boundaries, -np.median(near, axis=1), NEAR_CRITICAL)
    lower, upper = np.nanquantile(crossings[1:], [0.025, 0.975])
    report.numbers(
        "critical temperature", {"estimate": crossings[0], "lower": lower, "upper": upper, "exact": lattice.CRITICAL}
    )
    shares = [boot.fit.predict(bonds[:, None]).mean() for bonds in near]
    by_temperature.plot(NEAR_CRITICAL, shares, "o-", label="classed as ordered")
    by_temperature.axvspan(lower, upper, alpha=0.15, label="95% interval of the crossing")
    by_temperature.axvline(lattice.CRITICAL, color="black", linestyle=":", label="exact")
    by_temperature.set(xlabel="T", ylabel="share of states", title="Neighbour products")
    by_temperature.legend(loc="lower left", fontsize="small")


def check_sampler(report: Report, states: list[np.ndarray]) -> None:
    energy = [-2 * lattice.neighbour_products(spins).mean() for spins in states]
    magnetisation = np.array([spins.mean(axis=(1, 2)) for spins in states])
    columns = {
        "T": TEMPERATURES,
        "energy": energy,
        "exact energy": lattice.exact_energy(TEMPERATURES),
        "|m|": np.abs(magnetisation).mean(axis=1),
        "exact |m|": lattice.exact_magnetisation(TEMPERATURES),
        "least |m|": np.abs(magnetisation).min(axis=1),  # a stripe would bring it far below 1
        "share with m > 0": (magnetisation > 0).mean(axis=1),
    }
    report.table("sampler", columns)
    by_energy, by_magnetisation, pictures = report.axes("ising_states", 1, 3)
    fine = np.linspace(0.25, 4, 1000)
    for ax, name, exact in (
        (by_energy, "energy", lattice.exact_energy),
        (by_magnetisation, "|m|", lattice.exact_magnetisation),
    ):
        ax.plot(fine, exact(fine), label="exact, on an infinite lattice")
        ax.plot(TEMPERATURES, columns[name], "o", label="sampled")
        ax.set(xlabel="T", ylabel=f"{name} for each spin")
    by_energy.legend()
    tiles = [[np.pad(states[at][row], 1) for at in (6, 8, 11)] for row in (0, -1)]
    pictures.imshow(np.block(tiles), cmap="coolwarm")
    pictures.set(xticks=[21, 63, 105], xticklabels=[f"T = {T}" for T in TEMPERATURES[[6, 8, 11]]], yticks=[])


if __name__ == "__main__":
    main(ising)
