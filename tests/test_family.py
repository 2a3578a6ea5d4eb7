"""Ordered classes and the conditional logit, against R and hand-derived gradients."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import simulate

import jaxlogit as jl
from jaxlogit.formula import logit

R = json.loads(Path(__file__).with_name("family_values.json").read_text())
INFERT, HOUSING = pd.DataFrame(R["infert"]), pd.DataFrame(R["housing"])
for name in "Sat", "Infl", "Type", "Cont":
    HOUSING[name] = pd.Categorical(HOUSING[name], HOUSING[name].unique(), ordered=name == "Sat")
X, Y = simulate(300, 4)
LEVEL = np.digitize(X @ [1, -1, 0.5, 0] + np.random.default_rng(1).logistic(size=300), [-1, 0, 2])
SETS = np.arange(300) // 3


def ordinal_slopes(fit, X, y):
    with jax.enable_x64(True):
        return map(np.asarray, jax.jit(jl.analytic.ordinal_gradient)(fit.coef, fit.thresholds, X, y))


def test_ordered_classes_match_polr():
    table = logit("Sat ~ Infl + Type + Cont", HOUSING, ordinal=True, sample_weight="Freq", weight_kind="frequency")
    assert table.terms[:2] == ("Low|Medium", "Medium|High")
    assert_allclose(table.estimate, R["ordinal"]["estimate"], atol=1e-6)
    assert_allclose(table.std_err, R["ordinal"]["std_err"], atol=1e-6)
    assert_allclose(table.log_likelihood, R["ordinal"]["log_likelihood"], rtol=1e-10)
    assert_allclose(table.predict_proba(HOUSING[:6]), R["ordinal"]["fitted"], atol=1e-6)
    cells = [table.predictions({"Cont": level}).estimate for level in ("Low", "High")]
    assert_allclose(table.marginal_effects("Cont").estimate, cells[1] - cells[0], atol=1e-12)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_an_ordinal_lasso_meets_its_conditions(form):
    fit = jl.fit(form(X), LEVEL, ordinal=True, alpha=12.0, l1_ratio=1.0)
    by_coef, by_threshold = ordinal_slopes(fit, X, LEVEL)
    assert 0 < np.count_nonzero(fit.coef) < 4 and np.abs(by_threshold).max() < 1e-6
    assert_allclose(by_coef, np.where(fit.coef == 0, np.clip(by_coef, -12, 12), -12 * np.sign(fit.coef)), atol=1e-6)


def test_thresholds_stay_ordered_around_a_level_with_one_row_and_an_empty_level_is_named():
    y = np.where(np.arange(300) == np.argmax(LEVEL == 1), 1, np.where(LEVEL == 1, 0, LEVEL))
    fit = jl.fit(X, y, ordinal=True)
    assert np.all(np.diff(fit.thresholds) > 0) and max(np.abs(part).max() for part in ordinal_slopes(fit, X, y)) < 1e-6
    with pytest.raises(ValueError, match="'fair'"):
        jl.fit(X, np.where(Y, "good", "poor"), ordinal=True, classes=["poor", "fair", "good"])


def test_an_ordinal_fit_is_differentiable(x64):
    slope = jax.jit(jax.grad(lambda alpha: jl.fit(X, LEVEL, ordinal=True, alpha=alpha).thresholds[2]))(2.0)
    low, high = (jl.fit(X, LEVEL, ordinal=True, alpha=2 + step).thresholds[2] for step in (-1e-3, 1e-3))
    assert_allclose(slope, (high - low) / 2e-3, rtol=1e-4)


@pytest.mark.parametrize(("name", "strata"), [("matched", "stratum"), ("pooled", "pooled.stratum")])
def test_the_conditional_logit_matches_clogit(name, strata):
    table = jl.infer(INFERT[["spontaneous", "induced", "parity"]], INFERT.case, strata=INFERT[strata])
    assert_allclose(table.estimate[:2], R[name]["estimate"], rtol=1e-7)
    assert_allclose(table.std_err[:2], R[name]["std_err"], rtol=1e-7)
    assert_allclose(table.log_likelihood, R[name]["log_likelihood"], rtol=1e-10)
    assert np.isnan(table.estimate[2]) and "aliased" in repr(table)  # the sets were matched on parity
    assert name == "pooled" or round(table.odds_ratio[0], 2) == 7.29


def test_strata_without_information_are_reported_and_change_nothing():
    is_mixed = np.repeat(np.ptp(Y.reshape(-1, 3), axis=1) > 0, 3)
    order = np.random.default_rng(0).permutation(300)
    fit = jl.fit(X[order], Y[order], strata=SETS[order], alpha=1.0)
    assert sorted(fit.uninformative_strata) == sorted(set(SETS[~is_mixed])) and fit.intercept == 0
    pull = np.zeros(4)
    for rows in np.flatnonzero(is_mixed).reshape(-1, 3):  # of three rows, one differs from the others
        sign = 1 if Y[rows].sum() == 1 else -1
        pull += sign * ((Y[rows] == (sign > 0)) - scipy.special.softmax(sign * X[rows] @ fit.coef)) @ X[rows]
    assert_allclose(pull, fit.coef, atol=1e-7)
    with pytest.raises(ValueError, match="No stratum has both"):
        jl.fit(X, Y, strata=np.arange(300))


EVENTS, STRATA = np.array([1, 0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 1]), np.array(list("aaabbbbbccdd"))


@jax.jit
def both_gradients(w, thresholds, X):
    ordinal = jax.grad(lambda w, t: jnp.sum(jl.losses.ordinal(X @ w, t, LEVEL[:12])), (0, 1))(w, thresholds)
    conditional = jax.grad(lambda w: jnp.sum(jl.losses.conditional(X @ w, EVENTS, STRATA)))(w)
    by_hand = (
        *jl.analytic.ordinal_gradient(w, thresholds, X, LEVEL[:12]),
        jl.analytic.conditional_gradient(w, X, EVENTS, STRATA),
    )
    return jnp.concatenate([*ordinal, conditional]), jnp.concatenate(by_hand)


@given(st.integers(0, 2**31), st.floats(0.01, 3))
def test_autodiff_agrees_with_the_hand_derived_gradients(seed, size):
    random = np.random.default_rng(seed)
    thresholds = np.cumsum(random.uniform(0.01, 2, 3)) - 2
    with jax.enable_x64(True):
        found, expected = both_gradients(size * random.normal(size=2), thresholds, random.normal(size=(12, 2)))
    assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


def test_a_frequency_counts_copies_of_a_stratum_in_the_bootstrap():
    options = {"strata": SETS, "sample_weight": np.full(300, 25), "weight_kind": "frequency"}
    boot = jl.bootstrap(X, Y, n_resamples=60, **options)
    assert_allclose(boot.std_err[-4:], jl.infer(X, Y, **options).std_err, rtol=0.3)
    assert "intercept" not in repr(boot)


def test_an_aliased_column_leaves_the_resampled_thresholds_known():
    plain, twice = (jl.bootstrap(own, LEVEL, ordinal=True, n_resamples=40) for own in (X, np.c_[X, X[:, 0]]))
    assert_allclose(twice.std_err[:-1], plain.std_err, rtol=1e-4)


def test_a_fold_is_standardised_on_its_own_rows():
    rows, options = np.arange(300), {"ordinal": True, "standardize": True}
    wild = X * np.where(rows < 200, 1, 5)[:, None]
    search = jl.cross_validate(wild, LEVEL, alphas=[30.0], folds=[(rows[:200], rows[200:])] * 2, **options)
    p = jl.fit(wild[:200], LEVEL[:200], alpha=20.0, **options).predict_proba(wild[200:])
    assert_allclose(search.scores, -np.log(p[np.arange(100), LEVEL[200:]]).mean(), rtol=1e-5)
