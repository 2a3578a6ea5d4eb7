"""Seeded hard problems, and a judge in NumPy that tries to improve on a fit.

python tests/random_problems.py FIRST LAST prints each seed in that range whose fit is at fault.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.optimize import linprog

import jaxlogit as jl

KINDS = "units", "shift", "collinear", "copy", "constant", "dummies", "rare", "outlier", "heavy", "separator"


def draw(seed, narrow=False):
    """X, y, options and a description. `narrow` keeps to shapes that share their compiled code with other tests."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    n, p, K = pick(8, 30, 200, 200, 1500), pick(4, 4, 12, 40), pick(2, 2, 3)
    n, p = (n, 4) if narrow else pick((300_000, 4), (100, 700), (30_000, 40)) if rng.random() < 0.06 else (n, p)
    X = (
        rng.standard_normal((n, p))
        @ np.linalg.cholesky(pick(0, 0.5, 0.99) ** np.abs(np.subtract.outer(*[range(p)] * 2))).T
    )
    scores = X @ rng.standard_normal((p, K)) * pick(0.3, 1, 1, 10) / p**0.5 + np.eye(K)[0] * pick(0, 0, np.log(n / 5))
    y = (scores + rng.gumbel(size=(n, K))).argmax(axis=1)
    y[:K], kinds = range(K), rng.choice(KINDS, pick(0, 1, 1, 2, 3), replace=False).tolist()
    for kind in kinds:
        a, b, c = rng.choice(p, 3, replace=False)
        if kind == "units":
            X = X * 10.0 ** rng.integers(-8, 9, p)
        elif kind == "heavy":
            X = X / np.abs(rng.standard_normal((n, 1)))
        elif kind == "outlier":
            X[rng.integers(n), a] = pick(-1, 1) * pick(1e4, 1e8) * X[:, a].std()
        elif kind == "dummies":
            X[:, [a, b, c]] = np.eye(3)[rng.integers(3, size=n)]
        else:
            X[:, a] = {
                "shift": X[:, a] + pick(1e3, 1e7) * X[:, a].std(),
                "collinear": X[:, b] + pick(1e-3, 1e-5, 1e-7) * X[:, b].std() * X[:, a] / (X[:, a].std() or 1),
                "copy": 2 * X[:, b],
                "constant": pick(0, 1, 7),
                "rare": np.isin(np.arange(n), rng.integers(n, size=3)),
                "separator": (y == 1) & (rng.random(n) < 0.3),
            }[kind]
    options = {"alpha": pick(0, 0, 1e-4, 0.01, 1, 1, 30, 1e6), "l1_ratio": pick(0, 0, 0, 0.5, 1, 1)}
    if rng.random() < 0.3:
        options["sample_weight"] = pick(rng.integers(4, size=n), rng.lognormal(0, 2, n)) * pick(1, 1, 1e-3, 1e3)
        options["sample_weight"][:K] = options["sample_weight"].max() or 1
    extras = {
        "fit_intercept": False,
        "penalty_factor": rng.choice([0, 0.1, 1, 1, 10], p),
        "bounds": pick((0, None), (-0.1, 0.1), (None, np.where(np.arange(p) % 2, np.inf, 0))),
        "offset": rng.standard_normal((n, K) if K > 2 else n),
    }
    options |= {
        name: value for name, value in extras.items() if rng.random() < 0.12 and not (narrow and name == "offset")
    }
    y = pick(y, y, y, y, y, y if K > 2 else 0.9 * y + 0.05 * (rng.random(n) < 0.5))
    form = pick("array", "array", "array", "float32", "frame", "array" if narrow else "sparse")
    X = X.astype(np.float32) if form == "float32" else X
    shown = {name: value if np.isscalar(value) else "..." for name, value in options.items()}
    return X, y, options, form, f"{n} x {p}, {K} classes, {form}, {kinds}, {shown}"


def newton_step(root, grad, free, resolution):
    norms, step = np.linalg.norm(root[:, free.ravel()], axis=0) + 1e-150, np.zeros(grad.shape)
    _, sizes, axes = np.linalg.svd(root[:, free.ravel()] / norms, full_matrices=False)
    axes = axes[sizes > resolution] / sizes[sizes > resolution, None]  # beyond that, columns count as aliased
    step[free] = -axes.T @ (axes @ (grad[free] / norms)) / norms
    return step


class Objective:
    """Of the intercept stacked on the weights, (1 + p, scores), in extended precision."""

    def __init__(
        self,
        X,
        y,
        K,
        alpha,
        l1_ratio,
        sample_weight=1.0,
        offset=0.0,
        penalty_factor=1.0,
        bounds=None,
        fit_intercept=True,
    ):
        self.weight, p = np.broadcast_to(sample_weight, len(X)).astype(float), X.shape[1]
        self.centre = fit_intercept * np.median(X[self.weight > 0], axis=0).astype(np.longdouble)
        self.terms = np.column_stack([np.full(len(X), fit_intercept), X - self.centre])
        self.shares = np.eye(K)[y] if K > 2 else np.column_stack([1 - y, y])
        self.offset = np.reshape(offset, (len(X), -1)) if np.ndim(offset) else 0
        strength = np.r_[0, alpha * penalty_factor * np.ones(p)][:, None]
        self.l1, self.l2 = l1_ratio * strength, (1 - l1_ratio) * strength
        sides = [
            side * np.inf if bound is None else bound
            for side, bound in zip((-1, 1), bounds or (None, None), strict=True)
        ]
        self.lower, self.upper = (
            np.r_[side * np.inf, bound * np.ones(p)][:, None] for side, bound in zip((-1, 1), sides, strict=True)
        )

    def stacked(self, params):
        coef = np.asarray(params.coef).reshape(len(self.centre), -1).astype(np.longdouble)
        return np.vstack([np.asarray(params.intercept) + self.centre @ coef, coef])

    def scores(self, theta):
        """Of the rows that count, without the shift across classes."""
        s = (self.terms @ theta + self.offset)[self.weight > 0]
        return s - s.mean(axis=1, keepdims=True) * (s.shape[1] > 1)

    def logs(self, theta):
        s = self.terms @ theta + self.offset
        s = np.hstack([0 * s, s]) if s.shape[1] == 1 else s
        s = (s - s.max(axis=1, keepdims=True)).astype(float)
        return s - np.log1p(np.sort(np.exp(s))[:, :-1].sum(axis=1, keepdims=True))

    def __call__(self, theta):
        return float(
            np.sum(self.l1 * np.abs(theta) + self.l2 * theta**2 / 2)
            - self.weight @ (self.shares * self.logs(theta)).sum(axis=1)
        )

    def improved(self, theta, resolution):
        """By a Newton step on the terms that the optimality conditions let move, from a QR of the rows."""
        m, terms, P = theta.shape[1], self.terms.astype(float), np.exp(self.logs(theta))
        smooth = (self.terms.T @ (self.weight[:, None] * (P - self.shares)[:, -m:]) + self.l2 * theta).astype(float)
        sign = np.where(theta != 0, np.sign(theta), -np.sign(smooth))
        grad, resting = smooth + self.l1 * sign, (theta == 0) & (np.abs(smooth) <= self.l1)
        moving = ~(resting | ((theta <= self.lower) & (grad >= 0)) | ((theta >= self.upper) & (grad <= 0)))
        rows = self.hessian_root(P)
        lower = np.where((self.l1 > 0) & (sign > 0), np.maximum(self.lower, 0), self.lower)
        upper = np.where((self.l1 > 0) & (sign < 0), np.minimum(self.upper, 0), self.upper)
        trials, inside = [theta], moving & (lower < theta) & (theta < upper)
        for free in [moving, inside][: 1 + (inside != moving).any()]:
            step = newton_step(rows, grad, free, resolution)
            is_feasible = np.array_equal(theta + step, np.clip(theta + step, lower, upper))
            if is_feasible and np.abs(terms @ step).max() < 0.01:  # so short a step is exact
                trials.append(theta + step)
                continue
            with np.errstate(all="ignore"):
                first_wall = np.min(
                    np.where(step != 0, (np.where(step < 0, lower, upper) - theta) / step, 1), initial=1
                )
                trials += [np.clip(theta + size * step, lower, upper) for size in (first_wall, 1e-4, 0.03, 0.3, 1, 8)]
        with np.errstate(all="ignore"):
            return min(trials, key=lambda trial: np.nan_to_num(self(trial), nan=np.inf))

    def hessian_root(self, P):
        """R with RᵀR the Hessian, from a QR of the rows."""
        m = 1 if P.shape[1] == 2 else P.shape[1]
        roots = np.sqrt(P[:, :1] * P[:, 1:])[:, None] if m == 1 else np.sqrt(P)[:, :, None] * (np.eye(m) - P[:, None])
        rows = np.einsum("n,nkl,nj->nkjl", self.weight**0.5, roots, self.terms.astype(float))
        return np.linalg.qr(np.vstack([rows.reshape(-1, m * len(self.l2)), np.diag(np.sqrt(self.l2.repeat(m)))]), "r")

    def derivative(self, theta, by_weight, resolution):
        """How an optimum moves as the rows' weights do, by the implicit function theorem."""
        P, free = np.exp(self.logs(theta)), (theta != 0) | (self.l1 == 0)
        pull = (self.terms.T @ (by_weight[:, None] * (P - self.shares)[:, -theta.shape[1] :])).astype(float)
        return newton_step(self.hessian_root(P), pull, free, resolution)

    def is_separated(self):
        """Whether some direction that is free of the penalty and the bounds raises a margin and lowers none."""
        K, live = self.shares.shape[1], self.weight > 0
        free = ((self.l1 + self.l2)[:, 0] == 0) & self.terms[live].any(axis=0)
        terms, (rows, own) = self.terms[live][:, free].astype(float), np.nonzero(self.shares[live])
        if not free[1:].any() and (not free[0] or self.shares[live].any(axis=0).all()):
            return False
        terms /= np.abs(terms).max(axis=0)
        margins = np.einsum("rok,rj->rojk", np.eye(K)[own][:, None] - np.eye(K), terms[rows])[..., K == 2 :]
        margins = margins.reshape(len(rows) * K, -1)
        box = np.column_stack([-1.0 * np.isinf(self.lower[free]), np.isinf(self.upper[free])]).repeat(
            K - (K == 2), axis=0
        )
        return -linprog(-margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=box).fun > 1e-6


def fault(seed, narrow=False):
    """What is wrong with the default fit to that problem, or None; and how the fit ended."""
    X, y, options, form, description = draw(seed, narrow)
    given = pd.DataFrame(X) if form == "frame" else scipy.sparse.csr_array(X) if form == "sparse" else X
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the status says the same
            fit = jl.fit(given, y, **options)
    except jl.ConvergenceError as error:
        return f"{error.fit.status} after {error.fit.steps} steps: {description}", error.fit.status
    resolution = 2e-7 if form == "float32" and fit.aliased else 1e-9  # what the rounding of X could account for
    # Otherwise the linear program cannot tell.
    is_tame = resolution == 1e-9 and not any(kind in description for kind in ("outlier", "collinear", "heavy"))
    found = judge(fit, X, y, options, 1e-6 if form == "float32" else 1e-8, resolution, is_tame)
    return found and f"{found}: {description}", fit.status


def judge(fit, X, y, options, tolerance, resolution=1e-9, is_tame=True, cost_rounding=0):
    """What is wrong with the parameters that a fit returned, with its cost or with its status; or None."""
    objective, status = Objective(X, y, len(fit.classes), **options), jl.Status(int(fit.status))
    theta = returned = objective.stacked(fit)
    if status is jl.Status.ROUNDED:
        return None if (np.abs(objective.centre) @ np.abs(theta[1:])).max() > 1e12 else "wrongly ROUNDED"
    cost = least = objective(best := theta)
    for _ in range(25 if X.size < 10**5 else 2):
        if not (lower := objective(theta := objective.improved(theta, resolution))) < least * (1 - 1e-13):
            break
        least, best = lower, theta
    allowed = tolerance * least + 1e-9 * objective.weight.mean() * (not fit.converged)
    if cost - least > allowed or abs(fit.cost - cost) > allowed + cost_rounding * cost:
        return f"{status}, {cost / least - 1:.0e} above {least:.3g}, off by {fit.cost / cost - 1:.0e}"
    can_tell = (is_tame or (objective.l1 + objective.l2)[1:].all()) and X.size < 10**5
    if can_tell and objective.is_separated() == fit.converged:
        return f"wrongly {status} at {cost:.1e}"
    found, right = objective.scores(returned), objective.scores(best)
    if fit.converged and (miss := np.max(np.abs(found - right) / np.maximum(0.01, 1e-3 * np.abs(right)))) > 1:
        return f"a score is off by {miss:.1f} times its allowance, at {cost / least - 1:.0e} above"
    return None


def report(fault, seeds):
    endings = Counter()
    for seed in seeds:
        found, status = fault(seed)
        endings[str(status), "at fault" if found else "right"] += 1
        if found:
            print(seed, found, flush=True)
    print(dict(endings))


if __name__ == "__main__":
    report(fault, range(*map(int, sys.argv[1:])))
