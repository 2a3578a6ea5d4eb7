"""A sparse X gives the fit of its dense form, and is never made dense."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_fit, objective, simulate
from scipy.special import expit

import jaxlogit as jl
from jaxlogit.design import pack


def thinned(n=200, p=6, classes=2, seed=0, density=0.4):
    X, y = simulate(n, p, classes, seed)
    return X * (np.random.default_rng(seed).random(X.shape) < density), y


def messy(X):
    """With repeated and unsorted entries, explicit zeros and 64-bit indices."""
    n, p = X.shape
    columns = np.tile(np.r_[np.arange(p)[::-1], np.arange(p)], n).astype(np.int64)
    values = np.c_[X[:, ::-1] * 0.25, X * 0.75].ravel()
    return sp.csr_array((values, columns, np.arange(n + 1, dtype=np.int64) * 2 * p), shape=X.shape)


X, y = thinned()
FORMS = {
    **{name: getattr(sp, name) for name in ("csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array")},
    "bsr_array": sp.bsr_array,
    "messy rows": messy,
    "messy columns": lambda X: messy(X.T).T,
    "pandas": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_format(form):
    given, dense = form(X), jl.fit(X, y, alpha=1.0)
    stored = {name: getattr(given, name).copy() for name in ("data", "indices") if hasattr(given, "indptr")}
    fit = jl.fit(given, y, alpha=1.0)
    assert_same_fit(fit, dense)
    assert_allclose(fit.predict_proba(given), dense.predict_proba(X))
    for name, before in stored.items():
        assert_array_equal(getattr(given, name), before)


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 1.0]), st.sampled_from([bool, np.int8, np.float32, float]))
def test_sparse_equals_dense(seed, l1_ratio, dtype):
    rng, (X, y) = np.random.default_rng(seed), thinned(seed=seed)
    X[rng.random(200) < 0.1], X[:, rng.integers(6)] = 0, 0
    X = (X * 10 ** rng.uniform(0, 1.5, 6)).astype(dtype)
    options = {"alpha": rng.uniform(0.1, 10), "l1_ratio": l1_ratio, "sample_weight": rng.integers(3, size=200)}
    assert_same_fit(jl.fit(sp.csr_array(X), y, **options), jl.fit(X, y, **options), 1e-8)


def test_repeated_booleans_count_once():
    words = sp.csr_array((np.ones(3, bool), [0, 0, 0], [0, 0, 2, 3]), shape=(3, 1))
    params = jl.Params(np.ones(1), 0.0)
    assert jl.scores(params, words).tolist() == [0, 1, 1] and words.nnz == 3
    fit = jl.fit(words, [0, 1, 1], alpha=1.0)
    assert_allclose(fit.predict_proba(words), fit.predict_proba(words.toarray()))


def test_a_timestamp_and_extreme_units():
    X, y = thinned()
    X[:, 0], X[:, 1] = 1.7e9 + np.arange(200), X[:, 1] * 1e30
    fit, dense = jl.fit(sp.csr_array(X), y), jl.fit(X, y)
    assert_allclose(fit.coef, dense.coef, rtol=1e-8)


def test_diagnoses_and_bad_values():
    spoilt = np.c_[X[:, :4], X[:, 0], (y == 1) & (np.arange(200) < 9)]
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(sp.csr_array(spoilt), y)
    assert fit.aliased == (4,) and fit.separating == (5,)
    spoilt[7, 2] = np.nan
    for call in lambda X: jl.fit(X, y), fit.predict:
        with pytest.raises(ValueError, match="row 7, column 2"):
            call(sp.csc_array(spoilt))


def test_one_hot_columns_with_many_classes():
    rng = np.random.default_rng(0)
    levels = np.minimum(rng.geometric(0.1, (20_000, 2)), 40) + np.array([-1, 39])
    X = sp.csr_array((np.ones(40_000), levels.ravel(), np.arange(0, 40_001, 2)), shape=(20_000, 80))
    y = (X @ rng.normal(size=(80, 3)) + rng.gumbel(size=(20_000, 3))).argmax(axis=1)
    fit, dense = jl.fit(X, y, alpha=0.1), jl.fit(X.toarray(), y, alpha=0.1)
    assert_allclose([fit.cost, objective(fit, X.toarray(), y, alpha=0.1)], dense.cost, rtol=1e-8)


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1.0, 0.0), (0.3, 1.0), (20.0, 1.0)])
def test_a_matrix_too_large_to_write_out(alpha, l1_ratio):
    # Dense, it would take 80 GB. One row and one column are full.
    rng, n, p = np.random.default_rng(0), 50_000, 200_000
    X = sp.csr_array((rng.random(5 * n), (p * rng.random(5 * n) ** 4).astype(int), np.arange(n + 1) * 5), shape=(n, p))
    X = sp.hstack([sp.vstack([X[1:], rng.random((1, p)) / 100]), rng.normal(size=(n, 1))], format="csr")
    y = X @ rng.normal(size=p + 1) + rng.logistic(size=n) > 0
    fit = jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio)
    errors = expit(X @ fit.coef + fit.intercept) - y
    pull = -X.T @ errors - alpha * (1 - l1_ratio) * fit.coef
    allowed = alpha * l1_ratio * np.where(fit.coef == 0, np.clip(pull / alpha, -1, 1), np.sign(fit.coef))
    assert fit.converged and fit.coef.any()
    assert np.sum((pull - allowed) ** 2 / (X.power(2).sum(axis=0) + alpha)) + errors.sum() ** 2 / n < 1e-8 * fit.cost
    with pytest.raises(ValueError, match="batch_size"):
        jl.fit(X, y, optimizer=optax.sgd(0.1), batch_size=1000)


def test_optimizers_and_pure_functions(x64):
    best, sparse = jl.fit(X, y, alpha=1.0), sp.coo_array(X)
    assert_same_fit(jl.fit(sparse, y, alpha=1.0, optimizer=jl.optim.newton()), best, 1e-6)
    params = jl.Params(np.arange(6.0), 1.0)
    assert_allclose(jl.scores(params, sparse), X @ params.coef + 1)
    assert_allclose(jax.grad(jl.cost)(params, sparse, y).coef, jl.analytic.gradient(params, X, y).coef)


def test_products_that_are_taken_in_groups(x64):
    rng = np.random.default_rng(0)
    matrix, right = sp.random_array((300, 90), density=0.3, format="csr", rng=rng), rng.normal(size=(90, 2000))
    chunks = jax.device_put(pack(matrix, np.float64, 300))
    assert_allclose(jax.jit(type(chunks).times)(chunks, right), matrix @ right, atol=1e-12)
    assert_array_equal(chunks.dense(np.array([7, 299, 7]), 90), matrix[[7, 299, 7]].toarray())


def test_nested_factors_with_more_levels_than_can_be_written_out(monkeypatch):
    monkeypatch.setattr("jaxlogit.inputs.features.table._MOST_WRITTEN", 0)
    rows, rng = np.arange(4000), np.random.default_rng(0)
    store, share = rows // 10, (rows // 10 % 7 + 1) / 10
    dummies = [sp.eye_array(400, format="csr")[level][:, 1:size] for level, size in ((store % 3, 3), (store, 400))]
    X = sp.hstack([*dummies, rng.normal(size=(400, 5))[store]], "csr")
    fit = jl.fit(X, rows % 10 < 10 * share - 0.5)
    assert fit.converged and len(fit.aliased) == 7
    assert_allclose(fit.predict_proba(X), share, atol=1e-3)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_empty_columns_are_left_out_and_change_nothing(l1_ratio):
    X, y = simulate(150, 4)
    columns, lower = [7, 30_000, 30_001, 99_999], np.where(np.arange(100_000) == 50_000, 0.5, -np.inf)
    spread = sp.csr_array((X.ravel(), np.tile(columns, 150), np.arange(151) * 4), (150, 100_000))
    options, expected = {"l1_ratio": l1_ratio, "bounds": (lower, None)}, np.maximum(lower, 0)
    expected[columns] = jl.fit(X, y, alpha=2.0, l1_ratio=l1_ratio).coef
    for fit in jl.fit(spread, y, alpha=2.0, **options), jl.fit_path(spread, y, alphas=[9.0, 2.0], **options)[1]:
        np.testing.assert_allclose(fit.coef, expected, atol=1e-4)
