"""The group lasso, `prior_mean` and `standardize`, against glmnet and the conditions for an optimum."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import assert_same_fit, simulate

import jaxlogit as jl
from jaxlogit.formula import logit, logit_cv

R = json.loads(Path(__file__).with_name("family_values.json").read_text())
X, Y = simulate(300, 4)


def group_residual(fit, X, y, groups):
    """The largest distance of a group's gradient from the values that optimality allows, as a share of alpha."""
    p, coef = fit.predict_proba(X), np.asarray(fit.coef, float)
    errors = p - (y if p.ndim == 1 else np.eye(p.shape[1])[y])
    pull, worst = -(X.T @ errors) / fit.alpha - (1 - fit.l1_ratio) * coef, np.abs(errors.sum(axis=0)).max() / fit.alpha
    for group in np.unique(groups):
        own, strength = groups == group, fit.l1_ratio * np.sqrt(np.sum(groups == group))
        size = np.linalg.norm(coef[own])
        gap = np.linalg.norm(pull[own] - strength * coef[own] / size) if size else np.linalg.norm(pull[own]) - strength
        worst = max(worst, gap)
    return worst


def test_groups_across_classes_match_glmnet():
    r = R["grouped"]
    path = jl.fit_path(r["X"], r["y"], l1_ratio=1.0, alphas=r["alphas"], penalty_groups=np.arange(6))
    assert_allclose(path.coef, r["coef"], atol=1e-6)


@pytest.mark.parametrize(
    ("n", "p", "classes", "l1_ratio", "form"),
    [
        (300, 24, 2, 1.0, np.array),
        (300, 24, 3, 0.5, np.array),
        (600, 1500, 2, 1.0, scipy.sparse.csr_array),
    ],
)
def test_a_path_of_groups_meets_the_conditions(n, p, classes, l1_ratio, form):
    X, y = simulate(n, p, classes)
    X[:, 1], groups = X[:, 0], np.random.default_rng(0).integers(p // 4, size=p)
    X = form(X if form is np.array else X * (np.abs(X) > 2.3))
    path = jl.fit_path(X, y, l1_ratio=l1_ratio, penalty_groups=groups, n_alphas=3, min_ratio=0.1)
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]
    assert jl.fit(X, y, alpha=0.999 * path.alphas[0], l1_ratio=l1_ratio, penalty_groups=groups).coef.any()
    assert max(group_residual(fit, X, y, groups) for fit in path) < 3e-4  # a cost within 1e-8 allows that


def test_groups_under_a_trace_and_in_a_stream(x64):
    options = {"l1_ratio": 1.0, "penalty_groups": ["a", "b", "b", "a"]}
    low, fit, high = (jl.fit(X, Y, alpha=9 + step, **options) for step in (-1e-2, 0, 1e-2))
    coef, slope = jax.jit(lambda at: jax.jvp(lambda alpha: jl.fit(X, Y, alpha=alpha, **options).coef, (at,), (1.0,)))(
        9.0
    )
    assert_allclose(coef, fit.coef, atol=1e-7)
    assert_allclose(slope, (high.coef - low.coef) / 2e-2, rtol=1e-3, atol=1e-7)
    assert_same_fit(jl.fit_stream([(X[:100], Y[:100]), (X[100:], Y[100:])], alpha=9.0, **options), fit, 1e-5)
    assert_allclose(jl.cost(fit.params, X, Y, alpha=9.0, **options), fit.cost, rtol=1e-10)


def test_a_formula_keeps_or_drops_whole_terms():
    frame = pd.DataFrame({"y": Y, "x": X[:, 0], "noise": np.arange(300) % 5, "band": np.digitize(X[:, 3], [-1, 0, 1])})
    options = {"l1_ratio": 1.0, "penalty_groups": "terms"}
    search = logit_cv("y ~ x + C(noise) + C(band)", frame, n_alphas=8, folds=3, **options)
    used = search.path.coef != 0
    assert np.all(used[:, 1:5] == used[:, 1:2]) and np.all(used[:, 5:] == used[:, 5:6]) and len(set(used[:, 1])) == 2
    again = logit("y ~ x + C(noise) + C(band)", frame, alpha=search.alpha, standardize=True, **options)
    assert_allclose(search.fit.predict_proba(frame), again.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_standardize_matches_the_default_of_glmnet(form):
    r = R["standardized"]
    options = {"l1_ratio": 0.5, "sample_weight": r["sample_weight"], "standardize": True}
    path = jl.fit_path(form(np.array(r["X"], float)), r["y"], alphas=r["alphas"], **options)
    assert_allclose(path.coef, r["coef"], atol=1e-7)
    assert_allclose(path.intercept, r["intercept"], atol=1e-6)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_a_prior_mean_is_an_offset(l1_ratio):
    prior, options = np.array([1.0, -0.8, 0.0, 3.0]), {"alpha": 8.0, "l1_ratio": l1_ratio}
    fit, moved = jl.fit(X, Y, prior_mean=prior, **options), jl.fit(X, Y, offset=X @ prior, **options)
    assert_allclose(fit.coef, prior + moved.coef, atol=1e-9)
    assert_allclose(fit.predict_proba(X), moved.predict_proba(X, offset=X @ prior), atol=1e-9)


def test_a_fit_is_differentiable_in_its_prior_mean(x64):
    found = jax.jit(jax.jacfwd(lambda prior: jl.fit(X, Y, alpha=8.0, prior_mean=prior).coef))(np.ones(4))
    hessian = jl.analytic.hessian(jl.fit(X, Y, alpha=8.0, prior_mean=np.ones(4)).params, X, Y, alpha=8.0)
    assert_allclose(found, 8 * np.linalg.inv(hessian)[1:, 1:], atol=1e-8)


def test_a_prior_mean_is_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
    table = logit("y ~ a + b + c", frame)
    for prior in table, table.fit, table.to_frame().estimate:
        assert_allclose(
            logit("y ~ c + a + b", frame, alpha=5.0, prior_mean=prior).coef, table.coef[[2, 0, 1]], atol=1e-7
        )
    with pytest.raises(ValueError, match="no value for 'd'"):
        jl.fit(frame[["b", "c", "d"]], Y, alpha=5.0, prior_mean=table)


def test_a_prior_mean_is_matched_to_the_classes_and_needs_the_same_knots():
    for own, order in ((X, Y), [1, 0]), (simulate(300, 4, 3), [2, 0, 1]):
        prior = jl.fit(*own)
        fit = jl.fit(*own, classes=order, alpha=5.0, prior_mean=prior)
        assert_allclose(fit.coef, prior.coef[:, order] if len(order) > 2 else -prior.coef, atol=1e-6)
    frame = pd.DataFrame({"y": Y, "x": X[:, 0]})
    prior = logit("y ~ bs(x, df=4)", frame)
    assert_allclose(logit("y ~ bs(x, df=4)", frame, alpha=5.0, prior_mean=prior).coef, prior.coef, atol=1e-6)
    with pytest.raises(ValueError, match="other knots"):
        logit("y ~ bs(x, df=4)", frame[:150], alpha=5.0, prior_mean=prior)


def test_wide_correlated_groups_are_fitted_from_a_few(monkeypatch):
    random, products = np.random.default_rng(0), []
    X = random.normal(size=(1000, 3000)) + 2 * random.normal(size=(1000, 3)) @ random.normal(size=(3, 3000))
    y, groups = X[:, :300].sum(axis=1) / 50 + random.logistic(size=1000) > 0, np.arange(3000) // 5
    top = np.linalg.norm((X.T @ (y - y.mean())).reshape(-1, 5), axis=1).max() / 5**0.5
    monkeypatch.setattr("jaxlogit.solver.proximal.working_set.misfit_hessian_times", products.append)
    fit = jl.fit(X, y, alpha=0.3 * top, l1_ratio=1.0, penalty_groups=groups)
    pulls = np.linalg.norm((X.T @ (y - fit.predict_proba(X))).reshape(-1, 5), axis=1) / (0.3 * top * 5**0.5)
    is_used = fit.coef.reshape(-1, 5).any(axis=1)
    assert fit.converged and not products  # conjugate gradients on all the columns would take thousands
    assert is_used.any() and np.allclose(pulls[is_used], 1, atol=1e-3) and np.all(pulls[~is_used] <= 1 + 1e-3)
