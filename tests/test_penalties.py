"""L1 and bounds: the KKT conditions hold, by a check that shares nothing with the solver."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_fit, kkt_residual, objective, simulate
from scipy.special import logit
from sklearn.linear_model import Lasso

import jaxlogit as jl
from jaxlogit.optim.proximal import quadratic

X, y = simulate(200, 6)
LASSO = {"alpha": 8.0, "l1_ratio": 1.0}


@given(st.integers(0, 10**6), st.sampled_from([2, 3]), st.sampled_from([0, 0.1, 0.9, 1]), st.integers(0, 2**5 - 1))
def test_kkt_conditions(seed, classes, l1_ratio, switches):
    rng, (X, y) = np.random.default_rng(seed), simulate(200, 6, classes, seed)
    X = (X + switches % 2 * 3 * X[:, :1]) * 10 ** rng.uniform(-2, 3, 6) + rng.normal(size=6)
    options = {
        "alpha": 10 ** rng.uniform(-3, 2),
        "l1_ratio": l1_ratio,
        "offset": rng.normal(size=(200, 3) if classes == 3 else 200),
        "sample_weight": rng.integers(4, size=200) if switches & 2 else 1.0,
        "penalty_factor": rng.choice([0.5, 1, 3], 6) if switches & 4 else 1.0,
        "bounds": (rng.choice([-np.inf, -0.01, 0, 0.001], 6), rng.choice([0.01, np.inf], 6)) if switches & 8 else None,
        "fit_intercept": not switches & 16,
    }
    fit = jl.fit(X, y, **options)
    assert fit.converged and kkt_residual(fit, X, y, **options) < 1e-8
    assert_allclose(fit.cost, objective(fit, X, y, **options), rtol=1e-10)


def test_a_closed_form(either_precision):
    # With one dummy, the lasso moves alpha events from the group with the higher rate to the other.
    X = np.eye(6)[0] * np.repeat([0.0, 1.0], 100)[:, None]
    y = np.r_[np.arange(100) < 20, np.arange(100) < 70]
    fit = jl.fit(X, y, alpha=5.0, l1_ratio=1.0)
    assert_allclose([fit.intercept, fit.intercept + fit.coef[0]], logit([0.25, 0.65]), rtol=1e-10)
    assert not fit.coef[1:].any() and not jl.fit(X, y, alpha=25.0, l1_ratio=1.0).coef.any()
    assert_allclose(jl.fit(X, y, alpha=1e12, l1_ratio=1.0).intercept, logit(0.45), rtol=1e-10)


def test_weights_are_repeated_or_dropped_rows():
    counts = np.arange(200) % 3
    repeated = jl.fit(np.repeat(X, counts, axis=0), np.repeat(y, counts), **LASSO)
    assert_same_fit(jl.fit(X, y, sample_weight=counts, **LASSO), repeated)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_extreme_units_with_a_matching_factor(scale):
    units = np.r_[scale, np.ones(5)]
    fit = jl.fit(X * units + np.eye(6)[1] * 1e6, y, penalty_factor=units, **LASSO)
    assert_allclose(fit.coef * units, jl.fit(X, y, **LASSO).coef, rtol=1e-7)


def test_an_outlier_does_not_hide_a_column():
    clean = jl.fit(X[1:], y[1:], **LASSO)
    column, spoilt = np.abs(clean.coef).argmax(), X.copy()
    spoilt[0, column] = 1e10 * np.sign(clean.coef[column]) * (2 * y[0] - 1)
    assert_same_fit(jl.fit(spoilt, y, **LASSO), clean, 1e-7)


def test_duplicate_columns_share_one_weight():
    single, double = jl.fit(X * [1, 1, 1, 0, 0, 0], y, **LASSO), jl.fit(X[:, [0, 1, 2, 0, 1, 2]], y, **LASSO)
    assert_allclose(double.coef[:3] + double.coef[3:], single.coef[:3], atol=1e-9)


def test_classes_are_centred_on_the_median():
    X, y = simulate(200, 6, classes=4, signal=4)
    fit = jl.fit(X, y, alpha=0.5, l1_ratio=1.0)
    assert kkt_residual(fit, X, y, alpha=0.5, l1_ratio=1.0) < 1e-8
    assert_allclose(np.r_[np.median(fit.coef, axis=1), fit.intercept.sum()], 0, atol=1e-12)


def test_a_weak_lasso_on_correlated_columns_with_classes():
    # Every column then has a weight in every class, and the Hessian is singular along each one's shift.
    X, y = simulate(200, 6, classes=4)
    X = 0.01 * X + X[:, :1]
    fit = jl.fit(X, y, alpha=1e-3, l1_ratio=1.0)
    assert fit.steps < 12 and kkt_residual(fit, X, y, alpha=1e-3, l1_ratio=1.0) < 1e-9


def test_only_unpenalised_columns_separate_and_a_bound_stops_them():
    rare = np.c_[X[:, :5], (y == 1) & (np.arange(200) < 20)]
    factors = np.r_[np.ones(5), 0]
    assert jl.fit(rare, y, **LASSO).converged
    for options in {"penalty_factor": factors, **LASSO}, {"bounds": (0, None)}:
        with pytest.warns(jl.SeparationWarning, match="involved: 5"):
            fit = jl.fit(rare, y, **options)
        assert fit.status == jl.Status.SEPARATED and kkt_residual(fit, rare, y, **options) < 1e-6
    walled = jl.fit(rare, y, bounds=(None, 3))
    assert walled.converged and walled.coef[5] == 3


def test_aliased_unpenalised_columns_are_named():
    frame = pd.DataFrame(X[:, [0, 1, 2, 3, 4, 0]], columns=list("abcdef"))
    factors = pd.Series([0, 1, 1, 1, 1, 0], index=list("fbcdea"))
    fit = jl.fit(frame, y, penalty_factor=factors, **LASSO)
    with pytest.raises(ValueError, match="no value for 'a'"):
        jl.fit(frame, y, penalty_factor=factors[:5], **LASSO)
    assert fit.aliased == ("f",) and fit.coef[5] == 0 != fit.coef[0]


def test_history_budget_and_warm_start():
    fit = jl.fit(X, y, history=True, **LASSO)
    assert fit.history.cost.shape == (fit.steps + 1,) and np.all(np.diff(fit.history.cost) < 1e-12)
    assert fit.history.gradient_norm[-1] < 1e-6 < fit.history.gradient_norm[0]
    assert_allclose(fit.history.cost[-1], fit.cost)
    assert jl.fit(X, y, init=fit, **LASSO).steps == 0
    with pytest.warns(jl.ConvergenceWarning, match="max_steps"):
        short = jl.fit(X, y, max_steps=1, **LASSO)
    assert short.status == jl.Status.MAX_STEPS
    assert_allclose([short.cost, objective(short, X, y, **LASSO)], fit.history.cost[1])


LARGE = {
    "tall, with a column that three rows have": ((60_000, 20), 0.01, 1.0),
    "wide, with classes": ((60, 5000, 4), 1.0, 1.0),
    "too many weights for a Hessian": ((1500, 500, 10), 2.0, 0.5),
}


@pytest.mark.parametrize(("shape", "alpha", "l1_ratio"), LARGE.values(), ids=LARGE)
def test_large_problems(shape, alpha, l1_ratio):
    X, y = simulate(*shape)
    X[:, 0] = np.isin(np.arange(len(y)), np.flatnonzero(y == 1)[:3])
    fit = jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio)
    cost = objective(fit, X, y, alpha=alpha, l1_ratio=l1_ratio)
    assert fit.converged and kkt_residual(fit, X, y, alpha=alpha, l1_ratio=l1_ratio) ** 2 < 1e-9 * cost
    assert_allclose(fit.cost, cost, rtol=1e-12)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.01), optax.adam(0.02)], ids=["sgd", "adam"])
def test_a_first_order_optimizer_ends_with_exact_zeros(optimizer):
    options = {"alpha": 16.0, "l1_ratio": 0.8, "bounds": (-0.3, 0.3)}
    fit, best = jl.fit(X, y, optimizer=optimizer, **options), jl.fit(X, y, **options)
    assert fit.converged and (best.coef == 0).any() and (np.abs(best.coef) == 0.3).any()
    assert_array_equal(fit.coef == 0, best.coef == 0)
    assert_same_fit(fit, best, 1e-4)


def test_optimizers_that_cannot_reach_zeros_are_refused():
    with pytest.raises(ValueError, match="smooth cost"):
        jl.fit(X, y, optimizer=optax.lbfgs(), **LASSO)
    with pytest.raises(ValueError, match="mini-batches"):
        jl.fit(X, y, optimizer=optax.sgd(0.01), batch_size=10, **LASSO)


@pytest.mark.parametrize("name", ["proximal_newton", "orthant_lbfgs"])
def test_the_transformations_work_in_a_plain_optax_loop(name, x64):
    def cost(w):
        return jl.cross_entropy(jl.Params(w[1:], w[0]), X, y)

    penalty = jl.optim.Penalty(l1=np.r_[0, np.full(6, 8.0)])
    optimizer = getattr(jl.optim, name)(penalty, *[jax.hessian(cost)] * (name == "proximal_newton"))

    @jax.jit
    def step(w, state):
        updates, state = optimizer.update(jax.grad(cost)(w), state, w, value=cost(w), value_fn=cost)
        return optax.apply_updates(w, updates), state

    w, state = np.zeros(7), optimizer.init(np.zeros(7))
    for _ in range(25):
        w, state = step(w, state)
    assert kkt_residual(jl.Params(w[1:], w[0]), X, y, **LASSO) < 1e-8


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_cpu_visits_the_weights_one_by_one(platform):
    hessian, table, w = np.eye(777, dtype=np.float32), np.ones((777, 5), np.float32), np.zeros(777, np.float32)
    text = jax.jit(quadratic.sweep).trace(hessian, table, w, w).lower(lowering_platforms=(platform,)).as_text()
    assert ("dense<777>" in text) == (platform == "cpu")


def test_steps_on_all_weights_at_once_reach_the_lasso_of_a_quadratic(x64):
    rows = np.cumsum(simulate(60, 12)[0], axis=1)
    hessian, pull, w = rows.T @ rows, rows.T @ np.sin(np.arange(60)), np.zeros(12)
    table, grad = np.column_stack([np.diagonal(hessian), *np.tile([[4], [0], [-np.inf], [np.inf]], 12)]), -pull
    for _ in range(60):
        w, grad = jax.jit(quadratic._at_once)(hessian, table, w, grad)
    expected = Lasso(4 / 60, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(rows, np.sin(np.arange(60))).coef_
    np.testing.assert_allclose(w, expected, atol=1e-6)
    assert np.array_equal(w == 0, expected == 0) and (w == 0).any()
