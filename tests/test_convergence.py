"""Ordinary data on which a small distance in cost once hid a wrong fit, or a wrong derivative."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import kkt_residual, objective, simulate
from scipy.optimize import brentq
from scipy.special import expit

import jaxlogit as jl


def test_a_rare_dummy_among_a_million_rows():
    X, y = simulate(1_000_000, 12)
    X[:, 11], y[:100] = np.arange(len(X)) < 100, 0
    fit = jl.fit(X.astype(np.float32), y, alpha=1e-4)
    others = X[:100, :11] @ fit.coef[:11] + fit.intercept
    assert_allclose(fit.coef[11], brentq(lambda w: expit(others + w).sum() + 1e-4 * w, -30, 0), atol=0.01)


def timestamps(n, rng):
    start, duration = 1.7e9 + 3e7 * rng.random(n), rng.exponential(600, n)
    return np.c_[start, start + duration], duration / 600 - 1 + rng.logistic(size=n)


@pytest.mark.parametrize("alpha", [1.0, 10.0])
def test_two_timestamps_beside_a_factor_with_thousands_of_levels(alpha):
    rng, n = np.random.default_rng(0), 30_000
    (times, latent), level = timestamps(n, rng), rng.integers(4249, size=n)
    dummies, y = sp.csr_array((np.ones(n), (np.arange(n), level))), rng.normal(size=4249)[level] / 2 + latent > 0
    tame = sp.hstack([dummies, np.c_[times[:, 0] - 1.7e9, np.diff(times)]], "csr")  # the penalty on these is negligible
    fit, easy = jl.fit(X := sp.hstack([dummies, times], "csr"), y, alpha=alpha), jl.fit(tame, y, alpha=alpha)
    assert fit.converged
    assert_allclose(fit.scores(X), easy.scores(tame), atol=0.01)


@pytest.mark.parametrize(("share", "is_flipped"), [(0.02, False), (0.3, False), (0.3, True), (0.7, False)])
def test_a_missing_value_code_beside_its_flag_in_float32(share, is_flipped):
    X, y = simulate(5000, 4)
    X, missing = X.astype(np.float32), np.random.default_rng(1).random(5000) < share
    X[:, 1], X[missing, 0] = missing ^ is_flipped, 0
    slope = jl.fit(X, y).coef[0]
    X[missing, 0] = -9_999_999
    fit, traced = jl.fit(X, y), jax.jit(jl.fit)(X, y)
    assert fit.converged and fit.aliased == () and abs(slope) > 0.1
    assert_allclose([fit.coef[0], traced.coef[0] if traced.converged else slope], slope, rtol=1e-3)


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_a_traced_float32_fit_is_judged_by_the_intercept_that_it_returns(is_closed_over):
    def traced(X, y):
        return jax.jit(lambda y: jl.fit(X, y))(y) if is_closed_over else jax.jit(jl.fit)(X, y)

    X, latent = timestamps(5000, rng := np.random.default_rng(1))
    X, y = X if is_closed_over else X.astype(np.float32).astype(float), 1 * (latent > 0)
    fit = jax.tree.map(lambda leaf: np.asarray(leaf, float), traced(X, y))
    assert fit.converged and objective(fit, X, y) < jl.fit(X, y).cost * (1 + 1e-6)
    year = rng.integers(1990, 2021, 5000).astype(float)
    X, y = np.c_[year, year**2], 1 * (((year - 2005) / 2) ** 2 - 3 + rng.logistic(size=5000) > 0)
    assert traced(X, y).status == jl.Status.ROUNDED  # an intercept of a million has steps of 1 / 16


def test_an_empty_cell_at_the_base_level_of_a_factor_with_forty_classes():
    rng, n = np.random.default_rng(0), 20_000
    level = rng.integers(4, size=n)
    X = np.c_[rng.normal(size=(n, 27)), np.eye(4)[level][:, 1:]]
    y = (X @ rng.normal(size=(30, 40)) * 0.2 + rng.gumbel(size=(n, 40))).argmax(axis=1)
    y[(level == 0) & (y == 0)] = 1
    with pytest.warns(jl.SeparationWarning):
        assert set(jl.fit(X, y).separating) == {27, 28, 29}


def test_the_float32_gradient_of_a_weakly_penalised_few_shot_head():
    y, (support, query) = np.arange(15) % 5, 10 * np.random.default_rng(0).normal(size=(2, 15, 256)).astype(np.float32)
    support[3] *= 60

    def loss(coef, intercept):
        return float(objective(jl.Params(coef, intercept), query.astype(float), y))

    def plain(alpha, shift):
        return loss(*jl.fit(support + shift, y, alpha=alpha).params)

    gradient = jax.jit(jax.grad(lambda S, alpha: jl.cross_entropy(jl.fit(S, y, alpha=alpha).params, query, y)))
    for alpha in 1e-4, 1e-3, 0.1:
        found = np.asarray(gradient(support, alpha), float)
        step = found / np.linalg.norm(found) / 2
        assert_allclose(np.sum(found * step), (plain(alpha, step) - plain(alpha, -step)) / 2, rtol=1e-3)


def test_a_batch_of_wide_heads_matches_plain_fits_and_their_slopes():
    y, X = np.arange(10) % 5, np.random.default_rng(0).normal(size=(4, 10, 32)).astype(np.float32)
    factors, alphas = np.ones((4, 32)), np.array([1.0, 1e-4, 0.1, 0.1])
    X[2, :, 0] *= 1e6  # a rotation would lose the other columns,
    factors[3, 1] = 0  # or could not take this one

    def total(alpha, X, factors):
        fit = jl.fit(X, y, alpha=alpha, penalty_factor=factors)
        return (fit.coef**2).sum(), fit

    slopes, fits = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(alphas, X, factors)
    for lane, (alpha, *rest) in enumerate(zip(alphas, X.astype(float), factors, strict=True)):
        (below, _), (_, best), (above, _) = (total(alpha * step, *rest) for step in (0.999, 1, 1.001))
        assert fits.converged[lane]
        assert_allclose(fits[lane].scores(X[lane]), best.scores(X[lane]), atol=0.01)
        assert_allclose(slopes[lane], (above - below) / (0.002 * alpha), rtol=2e-3)


def test_a_float32_derivative_that_rounding_swamps_is_nan():
    y, X = np.arange(10) % 2, 30 * np.random.default_rng(0).normal(size=(10, 64)).astype(np.float32)
    X[1] = X[0]
    gradient = jax.jit(jax.grad(lambda weight, alpha: jl.fit(X, y, alpha=alpha, sample_weight=weight).coef[0]))
    above, below = (jl.fit(X.astype(float), y, alpha=100, sample_weight=1 + h * np.eye(10)[0]) for h in (1e-4, -1e-4))
    assert_allclose(gradient(np.ones(10), 100.0)[0], (above.coef[0] - below.coef[0]) / 2e-4, rtol=1e-3)
    assert np.isnan(gradient(np.ones(10), 1e-3)).all()


@pytest.mark.parametrize("columns", [12, 60, 140])
def test_a_rare_dummy_in_a_batch_of_fits(columns):
    X, y = simulate(20_000, columns)
    X[:, -1], y[:10], alphas = np.arange(len(X)) < 10, 0, np.array([1e-4, 0.03])
    fits = jax.jit(jax.vmap(lambda X, alpha: jl.fit(X, y, alpha=alpha), (None, 0)))(X, alphas)
    assert fits.converged.all()
    assert_allclose(fits.coef[:, -1], [jl.fit(X, y, alpha=alpha).coef[-1] for alpha in alphas], atol=0.01)


def test_a_traced_lasso_without_a_hessian_does_not_miss_a_flat_direction(monkeypatch, x64):
    monkeypatch.setattr("jaxlogit.solver.proximal.plan._MOST_NEWTON_SIZE", 0)
    options = {"alpha": 1.0, "l1_ratio": 1.0, "penalty_factor": np.r_[0, 0, np.ones(4)]}
    (X, y), fit = simulate(400, 6), jax.jit(lambda X, y: jl.fit(X, y, **options))
    near, nearer = (np.c_[X[:, 0], X[:, 0] + gap * X[:, 1], X[:, 2:]] for gap in (1e-3, 1e-7))
    assert fit(near, y).converged and kkt_residual(fit(near, y), near, y, **options) < 1e-6
    assert not fit(nearer, y).converged or abs(fit(nearer, y).cost / fit(near, y).cost - 1) < 1e-8


def test_a_step_that_is_taken_back_spends_none_of_the_budget():
    X, y = (np.arange(2000) < 20)[:, None], (np.arange(2000) >= 10) & (np.arange(2000) < 30)
    with pytest.warns(jl.ConvergenceWarning):
        assert 2 < jl.fit(X, y, max_steps=2).coef[0] < 8  # the optimum is log 197, and the first full step is 49


@pytest.mark.parametrize("sign", [1, -1])
def test_a_dummy_that_separates_its_rows_goes_all_the_way_to_its_bound(sign):
    X, y = simulate(2000, 2)
    X[:, 0], y[:3] = sign * (np.arange(2000) < 3), 1
    fit, without = jl.fit(X, y, bounds=(-100, 100)), jl.fit(X[3:, 1:], y[3:])
    assert fit.converged
    assert_allclose(fit.coef, [100 * sign, *without.coef], 1e-7)


def test_a_trace_drops_a_float32_total_but_not_the_cube_of_a_year():
    random, fit = np.random.default_rng(0), jax.jit(jl.fit)
    for first in 2000, 2005, 2010:
        year = random.integers(first, 2025, 2000).astype(float)
        curve = ((year - year.mean()) / year.std()) ** 3 / 2 - (year - year.mean()) / year.std()
        y = 1.0 * (curve + random.logistic(size=2000) > 0)
        assert not fit(np.c_[year, year**2, year**3], y).converged
    for mean in 0, 5:
        X, y = simulate(2000, 2)
        found = fit(np.c_[X + mean, (X + mean).sum(axis=1)], 1.0 * y)
        assert found.converged
        assert_allclose(found.cost, jl.fit(X, y).cost, 1e-6)
