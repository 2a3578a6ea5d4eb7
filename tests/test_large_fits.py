"""Each of the solver's methods, on problems big or hard enough to need it."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import assert_optimal, kkt_residual, objective, simulate
from scipy.special import expit, softmax

import jaxlogit as jl
from jaxlogit.solver import plan
from jaxlogit.solver.driver import Driver
from jaxlogit.solver.plan import Form


@pytest.fixture(scope="module")
def million():
    return simulate(1_050_000, 4)


@pytest.fixture
def forms(monkeypatch):
    """The forms of curvature that a test's fits use."""
    used, run = [], Driver._run_stage
    monkeypatch.setattr(Driver, "_run_stage", lambda *given: used.append(given[1].method.form) or run(*given))
    return used


def test_float32_with_a_nearly_constant_dummy(million, either_precision):
    X, y = million[0].astype(np.float32), million[1]
    X[:, 0] = 1
    X[::50_000, 0] = 0
    X[:, 1] += 2000
    assert_optimal(jl.fit(X, y), X, y, tolerance=1e-6)


def test_a_dummy_in_three_rows_of_a_million(million, either_precision):
    X, y = million[0].copy(), million[1].copy()
    rows = [11, 500_003, 999_999]
    X[:, 0], X[rows], y[rows] = 0, [1, 0, 0, 0], [1, 1, 0]
    fit = jl.fit(X, y)
    assert_optimal(fit, X, y)
    assert_allclose(fit.predict_proba(X[rows]), 2 / 3, atol=0.03)


def test_twenty_positives_in_a_million_sorted_by_label(million, either_precision):
    y = (np.arange(len(million[0])) < 20).astype(int)
    assert_optimal(jl.fit(million[0], y), million[0], y)


def test_a_rare_column_that_separates_is_named(million):
    X, y = million[0].copy(), million[1].copy()
    X[:, 2] = 0
    X[[5, 77], 2], y[[5, 77]] = 1, 1
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(X, y)
    assert fit.separating == (2,)
    rest = np.delete(np.arange(len(y)), [5, 77])
    assert_allclose(fit.cost, jl.fit(X[rest], y[rest], alpha=1e-9).cost, rtol=1e-8)


def test_a_timestamp_and_a_sentinel_that_the_pilot_misses(million):
    X, y = million[0].copy(), million[1]
    clean = jl.fit(X[1:], y[1:])
    X[:, 0] += 1.7e9
    X[0, 1] = 999_999_999 * np.sign(clean.coef[1]) * (2 * y[0] - 1)
    fit = jl.fit(X, y)
    assert fit.converged
    assert_allclose(fit.cost, clean.cost, rtol=1e-8)


def test_columns_too_collinear_for_float32(million):
    X, y = million
    nearly = np.column_stack([X[:, :3], X[:, 0] + 1e-6 * X[:, 3]])
    assert_allclose(objective(jl.fit(nearly, y), nearly, y), jl.fit(X, y).cost, rtol=1e-8)


def test_rare_levels_in_raw_units_with_weights():
    X, y = simulate(150_000, 30)
    rng = np.random.default_rng(1)
    shares = 0.8 ** np.arange(40)
    X = np.column_stack(
        [X * 10.0 ** rng.integers(-3, 6, 30), np.eye(40)[rng.choice(40, len(y), p=shares / shares.sum())]]
    )
    weight = rng.exponential(size=len(y)) * 1e3
    assert_optimal(jl.fit(X, y, alpha=1e3, sample_weight=weight), X, y, alpha=1e3, sample_weight=weight)


def test_all_dummies_of_a_factor_in_small_integers():
    rng = np.random.default_rng(0)
    level = rng.integers(0, 30, 50_000)
    y = rng.random(len(level)) < expit(level / 15 - 1)
    fit = jl.fit(np.eye(30, dtype=np.int8)[level], y)
    assert fit.aliased == (29,) and fit.converged
    assert_allclose(fit.predict_proba(np.eye(30)), np.bincount(level, y) / np.bincount(level), atol=1e-3)


@pytest.mark.parametrize(("n", "p"), [(9000, 120), (700, 90)], ids=["sampled", "all rows"])
def test_a_block_for_each_class(forms, n, p):
    X, y = simulate(n, p, classes=10, signal=4)
    X = np.maximum(X + X[:, :1], 0)
    assert_optimal(jl.fit(X, y, alpha=1.0), X, y, alpha=1.0)
    assert forms == [Form.PER_CLASS]


def test_groups_of_classes_that_separate_do_not_read_as_converged(forms):
    X, y = simulate(9000, 120, classes=10, signal=0.5)
    X[:, 0] += 12 * (y < 5)
    with pytest.warns(jl.SeparationWarning):
        assert jl.fit(X, y).status == jl.Status.SEPARATED
    assert forms[0] == Form.PER_CLASS


def test_shared_axes_for_many_classes(forms, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_FACTOR_ENTRIES", 1000)
    monkeypatch.setattr(plan, "_MOST_JOINT_WIDTH", 100)
    X, y = simulate(3000, 20, classes=25, signal=3)
    assert_optimal(jl.fit(X, y, alpha=1.0), X, y, alpha=1.0)
    assert forms == [Form.SHARED]


@pytest.mark.parametrize("classes", [2, 3])
def test_wide_and_badly_conditioned(forms, classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 60)) * np.geomspace(1e3, 1e-2, 60) @ rng.normal(size=(60, 2000))
    y = np.arange(60) % classes
    fit = jl.fit(X, y, alpha=1.0)
    # The weights lie in the span of the rows, where an exact Newton step is affordable.
    span = np.linalg.qr(X.T)[0]
    reduced = jl.Params(span.T @ fit.coef, fit.intercept)
    assert_allclose(span @ reduced.coef, fit.coef, atol=1e-8)
    assert_allclose(fit.cost, jl.fit(X @ span, y, alpha=1.0).cost, rtol=1e-8)
    assert Form.ROW_SPACE in forms


def test_200_000_columns_need_no_hessian(forms):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((30, 200_000), np.float32), np.arange(30) % 3
    fit = jl.fit(X, y, alpha=1e3)
    gradient = X.T @ (softmax(fit.scores(X), axis=1) - np.eye(3)[y]) + 1e3 * fit.coef
    assert fit.converged and np.sum(gradient**2) / 2e3 < 1e-6 * fit.cost
    assert Form.JOINT not in forms


@pytest.mark.parametrize("order", ["as drawn", "by label", "by a column"])
def test_a_tall_lasso_does_not_depend_on_its_first_rows(million, order):
    X, y = million
    rows = {"as drawn": slice(None), "by label": np.argsort(y), "by a column": np.argsort(X[:, 0])}[order]
    fit = jl.fit(X[rows], y[rows], alpha=2e4, l1_ratio=1.0)
    assert fit.converged and kkt_residual(fit, X, y, alpha=2e4, l1_ratio=1.0) ** 2 < 1e-8 * fit.cost
    assert fit.steps <= 2 or order != "as drawn"


def test_two_columns_that_differ_only_in_four_events_separate():
    X, y = simulate(60_000, 3)
    X[:, 2], y[:4] = X[:, 1] + (np.arange(len(y)) < 4), 1
    with pytest.warns(jl.SeparationWarning):
        assert set(jl.fit(X, y).separating) == {1, 2}


def test_separation_beside_an_outlier():
    X, y = simulate(60_000, 3)
    X[5, 0], X[:, 2], y[5], y[-3:] = 1e9 * np.sign(jl.fit(X, y).coef[0]), 0, 0, 0
    X[-3:, 2] = 1, 1e3, 1e6
    with pytest.warns(jl.SeparationWarning):
        assert jl.fit(X, y).separating == (2,)


def factors(levels, n=20_000):
    """All dummies of each, which leaves a direction that only the penalty holds."""
    rng = np.random.default_rng(2)
    blocks = [sp.eye_array(count, format="csr")[np.minimum(rng.zipf(1.3, n), 10 * count) % count] for count in levels]
    X = sp.hstack(blocks, "csr")
    return X, 1 * (rng.random(n) < expit(X @ rng.standard_normal(X.shape[1])))


def gain_along_the_factors(fit, levels, alpha, l1_ratio):
    """Shifting a factor's weights into the intercept changes no score. The best shift is their mean, or median."""
    blocks = np.split(fit.coef, np.cumsum(levels)[:-1])
    if l1_ratio:
        return alpha * sum(np.abs(w).sum() - np.abs(w - np.median(w)).sum() for w in blocks)
    return alpha * sum(len(w) * w.mean() ** 2 / 2 for w in blocks)


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1e-3, 0), (1e-5, 1)])
def test_a_weak_penalty_on_all_dummies(alpha, l1_ratio):
    X, y = factors(levels := (300, 50, 600))
    fit = jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio)
    assert fit.converged and gain_along_the_factors(fit, levels, alpha, l1_ratio) <= 1e-8 * fit.cost


def test_a_weak_penalty_on_too_many_dummies_for_a_hessian():
    X, y = factors(levels := (3000, 50, 2000), n=300_000)
    for fit in jl.fit(X, y, alpha=0.01), jl.fit_stream([(X, y)], alpha=0.01):
        assert fit.converged and gain_along_the_factors(fit, levels, 0.01, 0) <= 1e-8 * fit.cost
