"""Seeded tables like those that people hold, fitted by each of the solver's routes.

Lower thresholds make small tables take the routes of large ones.

python tests/random_tables.py ROUTE FIRST LAST [ROWS] prints each seed in that range whose fit is at fault.
"""

import sys
import warnings
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import jax
import numpy as np
import optax
import scipy.sparse
from random_problems import Objective, judge, report

import jaxlogit as jl
from jaxlogit.solver import plan

KINDS = "timestamps", "balances", "missing code", "polynomial", "nested", "empty cell", "rare", "income", "total"
COLUMNS = 12
DERIVATIVE_TOLERANCE = 1e-2  # of the scores, relative
FIRST_BOUNDED = 3000  # seed


def draw(seed, n=None):
    """X, y, options and the kinds of columns. Each kind replaces three ordinary columns."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    n, K = n or pick(400, 3000), pick(2, 2, 3)
    X, weight = rng.standard_normal((n, COLUMNS)), np.ones(n)
    effects = X.copy()  # what the labels depend on
    kinds, ruled_out = rng.choice(KINDS, pick(1, 1, 2, 3), replace=False).tolist(), np.zeros(n, bool)
    for at, kind in zip(range(0, COLUMNS, 3), kinds, strict=False):
        part = slice(at, at + 3)
        (a, b, c), level = X[:, part].T.copy(), rng.integers(4, size=n)
        if kind == "timestamps":
            start, duration = 1.7e9 + 3e7 * rng.random(n), rng.exponential(pick(600, 1e5), n)
            X[:, part], effects[:, at] = np.c_[start, start + duration, c], duration / duration.mean()
        elif kind == "balances":
            before = np.round(rng.lognormal(pick(7, 12), 1.5, n), 2)
            X[:, part] = np.c_[before, before + np.round(30 * a, 2), c]
        elif kind == "missing code":
            missing = rng.random(n) < pick(0.02, 0.3, 0.7)
            X[:, part] = np.c_[np.where(missing, pick(-999, -9_999_999), a), missing ^ pick(False, True), c]
        elif kind == "polynomial":
            value = np.round(pick(45, 2005) + 9 * a)
            X[:, part], effects[:, at + 1] = np.c_[value, value**2, pick(c, value**3)], a**2
        elif kind == "nested":
            X[:, part] = effects[:, part] = np.c_[level == 0, level == 1, level < 2]
        elif kind == "empty cell":
            X[:, part] = effects[:, part] = np.eye(4)[level][:, 1:]
            ruled_out |= level == pick(0, 1)
        elif kind == "rare":
            X[:, at] = rare = np.isin(np.arange(n), rng.integers(n, size=pick(2, 10)))
            weight[rare], ruled_out = pick(1, 1e-3), ruled_out | (rare & pick(False, True))
        elif kind == "income":
            X[:, at] = np.round(np.exp(10 + 1.5 * a))
        elif kind == "total":
            X[:, at + 2] = a + b
    scores = effects @ rng.standard_normal((COLUMNS, K)) * pick(0.2, 0.5, 1.5) + rng.gumbel(size=(n, K))
    scores[ruled_out, 0] = -np.inf
    y = scores.argmax(axis=1)
    y[np.flatnonzero(~ruled_out)[:K]] = range(K)
    options = {"alpha": pick(0.0, 0.0, 1e-4, 0.01, 1.0, 10.0), "l1_ratio": pick(0, 0, 0, 1), "sample_weight": weight}
    X = X.astype(pick(np.float32, np.float64))
    if seed >= FIRST_BOUNDED and rng.random() < 0.15:
        options["bounds"] = pick((0, None), (-0.3, 0.3), (None, np.where(np.arange(COLUMNS) % 2, np.inf, 0)))
    return X, y, options, kinds


def _only(form):
    """Plan as if nothing richer than that form of curvature fitted in memory, or as if only a sample of rows paid."""
    planned = plan._method

    def method(own, shape):
        found = planned(own, shape)
        if form is plan.Form.JOINT:
            return found._replace(sample=min(6 * shape.size, shape.rows), price=3) if own is form else found
        allowed = own in (form, plan.Form.DIAGONAL) or (shape.scores == 1 and form is not plan.Form.DIAGONAL)
        return found if allowed else None

    return {"jaxlogit.solver.plan._method": method}


@cache
def _traced(K, l1_ratio, is_batched):
    def fit(X, y, alpha, sample_weight):
        return jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio, sample_weight=sample_weight, n_classes=K)

    def first_of_two(X, y, alpha, sample_weight):
        fits = jax.vmap(partial(fit, X, y, alpha))(sample_weight * np.array([[1], [2]]))
        return jax.tree.map(lambda leaf: leaf[0], fits)

    return jax.jit(first_of_two if is_batched else fit)


def fit_traced(X, y, l1_ratio, is_batched=False, **options):
    with jax.enable_x64(X.dtype == np.float64):
        return jax.device_get(_traced(int(y.max()) + 1, l1_ratio, is_batched)(X, y, **options))


@cache
def _differentiated(K, l1_ratio):
    def coef_and_fit(X, y, alpha, sample_weight):
        return (fit := _traced(K, l1_ratio, False)(X, y, alpha, sample_weight)).coef, fit

    return jax.jit(
        lambda X, y, alpha, weight, by_weight: jax.jvp(partial(coef_and_fit, X, y, alpha), [weight], [by_weight], True)
    )


def derivative_fault(X, y, options, resolution):
    """Judge how the centred scores move as the weights do. A derivative may be NaN, but never finite and wrong."""
    alpha, l1_ratio, weight = options.values()
    by_weight = weight * np.random.default_rng(0).standard_normal(len(y))
    with jax.enable_x64(X.dtype == np.float64):
        _, found, fit = jax.device_get(_differentiated(int(y.max()) + 1, l1_ratio)(X, y, alpha, weight, by_weight))
    if not fit.converged or np.isnan(found).any():
        return None, jl.Status.STALLED if fit.converged else jl.Status(int(fit.status))
    objective = Objective(X, y, len(fit.classes), **options)
    expected = objective.derivative(objective.stacked(fit), by_weight, resolution)[1:]
    found, expected = ((X - X.mean(axis=0, dtype=float)) @ coef.reshape(COLUMNS, -1) for coef in (found, expected))
    found, expected = (moves - moves.mean(axis=1, keepdims=True) * (moves.shape[1] > 1) for moves in (found, expected))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return f"the derivative is off by {error:.0e}" if error > DERIVATIVE_TOLERANCE else None, jl.Status.CONVERGED


def fit_streamed(X, y, sample_weight, **options):
    return jl.fit_stream([(X, y, sample_weight)], **options)


def fit_by_own_loss(X, y, **options):
    loss = optax.softmax_cross_entropy if y.max() > 1 else optax.sigmoid_binary_cross_entropy
    return jl.fit(X, y, loss=loss, **options)


def fit_in_groups(X, y, **options):
    """With two classes, groups of one column are the lasso."""
    is_lasso = options["l1_ratio"] and y.max() == 1 and "bounds" not in options
    return jl.fit(X, y, penalty_groups=np.arange(COLUMNS) if is_lasso else None, **options)


def fit_on_a_path(X, y, alpha, **options):
    return jl.fit_path(X, y, alphas=(alpha or 1e-3) * np.array([1000, 100, 10, bool(alpha)]), **options)[-1]


def fit_on_a_device(X, y, **options):
    with jax.enable_x64(True):
        return jax.device_get(jl.fit(jax.device_put(X), y, **options))


def fit_sharded(X, y, sample_weight, **options):
    """Over all devices. To have several on a CPU, set JAX_NUM_CPU_DEVICES."""
    with jax.enable_x64(True):
        X, y, sample_weight = jl.shard_rows(X, y, sample_weight=sample_weight)
        return jax.device_get(jl.fit(X, y, sample_weight=sample_weight, **options))


LARGE = {"jaxlogit.preparation.placement.SMALL": 0}
ROUTES = {
    "plain": (jl.fit, {}),
    "float32 products": (jl.fit, LARGE),
    "sampled": (jl.fit, LARGE | _only(plan.Form.JOINT)),
    "many classes": (jl.fit, LARGE | _only(plan.Form.PER_CLASS)),
    "many columns": (jl.fit, LARGE | _only(plan.Form.DIAGONAL)),
    "many terms": (
        jl.fit,
        LARGE
        | {"jaxlogit.solver.proximal.plan._MOST_NEWTON_SIZE": 0, "jaxlogit.solver.proximal.plan.MOST_PATIENCE": 100},
    ),
    "own loss": (fit_by_own_loss, {}),
    "groups": (fit_in_groups, {}),
    "path": (fit_on_a_path, LARGE),
    "device": (fit_on_a_device, LARGE | {"jaxlogit.inputs.features.reading._stays_in_place": lambda X: True}),
    "sharded": (fit_sharded, LARGE),
    "sparse": (lambda X, y, **options: jl.fit(scipy.sparse.csr_array(X), y, **options), LARGE),
    "streamed": (fit_streamed, {"jaxlogit.streaming.reservoir.MOST_ROWS": 256}),
    "traced": (fit_traced, {}),
    "batched": (partial(fit_traced, is_batched=True), {}),
    "derivative": (None, {}),
}
TRACED = "traced", "batched", "derivative"


def fault(seed, route="plain", n=None):
    """What is wrong with that route's fit, or None; and how the fit ended. A traced fit may fail, if it says so."""
    (X, y, options, kinds), (fit_by_route, patches) = draw(seed, n), ROUTES[route]
    if route in TRACED:  # each kind of bound would compile
        options.pop("bounds", None)
    shown = {name: value if np.isscalar(value) else "..." for name, value in options.items() if name != "sample_weight"}
    description = f"{X.shape} {X.dtype}, {y.max() + 1} classes, {kinds}, {shown}"
    is_narrow = X.dtype == np.float32
    is_rounded_sum = is_narrow and "total" in kinds
    tolerance, resolution = 1e-6 if is_narrow else 1e-8, 2e-7 if is_rounded_sum else 1e-11
    if route == "derivative":
        found, status = derivative_fault(X, y, options, resolution)
        return found and f"{found}: {description}", status
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=UserWarning):
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        try:
            fit = fit_by_route(X, y, **options)
        except jl.ConvergenceError as error:
            return f"{error.fit.status} after {error.fit.steps} steps: {description}", error.fit.status
    status = jl.Status(int(fit.status))
    if fit.aliased is None and status not in (jl.Status.CONVERGED, jl.Status.SEPARATED):
        return None, status
    # In so few rows, the rounding of float32 scores does not average out of the reported cost.
    cost_rounding = 1e-4 if (is_narrow and route != "plain") or route == "path" else 0
    if fit.aliased is None and status is jl.Status.SEPARATED and is_narrow:
        tolerance = np.inf  # it has not converged, so only its status is a claim
    found = judge(fit, X, y, options, tolerance, resolution, not is_rounded_sum, cost_rounding)
    return found and f"{found}: {description}", status


if __name__ == "__main__":
    first, last, *rows = map(int, sys.argv[2:])
    report(partial(fault, route=sys.argv[1], n=rows[0] if rows else None), range(first, last))
