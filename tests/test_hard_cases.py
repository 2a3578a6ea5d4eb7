"""Small data that break other solvers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import assert_optimal, assert_same_fit, simulate
from scipy.special import softmax
from sklearn.datasets import load_iris

import jaxlogit as jl

pytestmark = pytest.mark.usefixtures("either_precision")
both_kinds = pytest.mark.parametrize("classes", [2, 3])


@both_kinds
@pytest.mark.parametrize("factor", [1e8, 1e-8, 1e150, 1e-150])
def test_a_columns_units_only_rescale_its_coefficient(classes, factor):
    X, y = simulate(classes=classes)
    units = np.array([1, factor, 1, 1])
    plain, scaled = jl.fit(X, y), jl.fit(X * units, y)
    assert_allclose(scaled.coef.T * units, plain.coef.T, rtol=1e-9)
    assert_allclose(scaled.predict_proba(X * units), plain.predict_proba(X), rtol=1e-9)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_raw_units(alpha):
    X, y = simulate()
    X = np.column_stack([40_000 + 13_000 * X[:, 0], X[:, 1] > 0, 1.7e9 + 1e3 * X[:, 2], 1e-5 * X[:, 3]])
    assert_optimal(jl.fit(X, y, alpha=alpha), X, y, alpha=alpha)


def test_raw_powers_of_a_year():
    X, y = simulate()
    year = np.round(2000 + 8 * X[:, 0])
    raw, tame = (np.vander(values, 5)[:, :4] for values in (year, (year - 2000) / 8))
    fit = jl.fit(raw, y)
    assert fit.aliased == ()
    assert_allclose(fit.predict_proba(raw), jl.fit(tame, y).predict_proba(tame), atol=1e-5)


@pytest.mark.parametrize("size", [1e6, 1e12, 1e22])
def test_one_huge_value_does_not_freeze_its_column(size):
    X, y = simulate()
    clean = jl.fit(X[1:], y[1:])
    X[0, 1] = size * np.sign(clean.coef[1]) * (2 * y[0] - 1)
    assert_same_fit(jl.fit(X, y), clean)


@both_kinds
def test_integer_weights_repeat_rows_and_zero_weights_drop_them(classes):
    X, y = simulate(classes=classes)
    weight = np.arange(300) % 4
    repeated = jl.fit(X.repeat(weight, axis=0), y.repeat(weight), alpha=2.0)
    X[0], y[4] = 1e30, 17
    weighted = jl.fit(X, y, alpha=2.0, sample_weight=weight)
    assert_same_fit(weighted, repeated)
    assert_allclose(weighted.cost, repeated.cost)


@pytest.mark.parametrize("weight", [1e-100, 1e100])
def test_the_scale_of_the_weights_does_not_matter(weight):
    X, y = simulate()
    assert_same_fit(jl.fit(X, y, alpha=weight, sample_weight=np.full(300, weight)), jl.fit(X, y, alpha=1.0))


@pytest.mark.parametrize("alpha", [1e14, 1e300])
def test_a_huge_alpha_leaves_the_base_rate(alpha):
    assert_allclose(jl.fit(simulate()[0], np.arange(300) < 210, alpha=alpha).intercept, np.log(0.7 / 0.3), rtol=1e-9)


@pytest.mark.parametrize("size", [40, 1e4])
def test_an_offset_that_saturates_the_start(size):
    X, y = simulate()
    assert_allclose(jl.fit(X, y, offset=size * X[:, 0]).coef, jl.fit(X, y).coef - [size, 0, 0, 0], atol=1e-8)


def test_fractions_with_trial_counts_are_the_binomial_fit():
    X, rng = simulate()[0], np.random.default_rng(0)
    events, others = rng.integers(0, 4, 300), rng.integers(1, 4, 300)
    expanded = jl.fit(np.vstack([X, X]), np.repeat([1, 0], 300), sample_weight=np.r_[events, others])
    assert_same_fit(jl.fit(X, events / (events + others), sample_weight=events + others), expanded)


def test_exact_probabilities_give_back_their_parameters():
    X, coef = simulate()[0], np.arange(12.0).reshape(4, 3) % 5 / 4
    assert_allclose(jl.fit(X, softmax(X @ coef, axis=1)).coef, coef - coef.mean(axis=1, keepdims=True), atol=1e-9)


def test_complete_separation():
    X, y = load_iris(return_X_y=True, as_frame=True)
    with pytest.warns(jl.SeparationWarning, match="alpha.*petal"):
        fit = jl.fit(X, y == 0)
    assert fit.status == jl.Status.SEPARATED and not fit.converged
    assert np.isfinite(fit.coef).all() and fit.cost < 1e-10
    assert_allclose(fit.predict_proba(X), y == 0, atol=1e-10)
    assert_optimal(jl.fit(X, y == 0, alpha=1e-6), X, 1 * (y == 0), alpha=1e-6)


def test_one_class_of_three_separates():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(X, y)
    assert_allclose(fit.coef[:, 2] - fit.coef[:, 1], jl.fit(X[50:], y[50:]).coef, rtol=1e-7)


@pytest.mark.parametrize("coding", [0, 1], ids=["its own level", "the reference level"])
def test_one_column_separates_in_part(coding):
    X, y = simulate()
    X, special = pd.DataFrame(X, columns=list("abcd")), np.arange(300) < 12
    y[special], X["d"] = 1, special != coding
    with pytest.warns(jl.SeparationWarning, match="'d'"):
        fit = jl.fit(X, y)
    limit = jl.fit(X[~special].assign(d=X.a[~special] * 0), y[~special])
    assert fit.separating == ("d",)
    assert_allclose(fit.coef[:3], limit.coef[:3], rtol=1e-7)
    assert_allclose(fit.cost, limit.cost, rtol=1e-9)
    assert_allclose(fit.predict_proba(X[special]), 1, atol=1e-8)


def test_an_unpenalised_column_can_separate():
    X, y = simulate()
    X[:, 0] = y * (np.arange(300) < 30)
    with pytest.warns(jl.SeparationWarning):
        assert jl.fit(X, y, alpha=1.0, penalty_factor=[0, 1, 1, 1]).separating == (0,)


def test_classes_that_barely_overlap_are_not_separated():
    X = np.r_[np.linspace(-1, -0.1, 20), 1e-4, 0, np.linspace(0.1, 1, 20)][:, None]
    y = np.repeat([0, 1], 21)
    assert_optimal(jl.fit(X, y), X, y)


def test_a_listed_class_without_rows():
    X, y = simulate()
    with pytest.warns(jl.SeparationWarning, match="No row has the class 2"):
        fit = jl.fit(X, y, n_classes=3)
    assert_allclose(fit.predict_proba(X)[:, 1], jl.fit(X, y).predict_proba(X), atol=1e-8)


@both_kinds
@pytest.mark.parametrize(
    "extra",
    [lambda X: X[:, 0], lambda X: 0 * X[:, 0] + 0.1, lambda X: 1 - X[:, 2], lambda X: 1e6 * X[:, 0] - X[:, 1] / 3],
)
def test_an_aliased_column_is_named_and_changes_no_probability(classes, extra):
    X, y = simulate(classes=classes)
    X[:, 2] = X[:, 2] > 0
    X[:, 3] = 0
    with_zeros = jl.fit(X, y)
    X[:, 3] = extra(X)
    fit = jl.fit(X, y)
    assert fit.converged and fit.aliased == (3,) and not np.any(fit.coef[3])
    assert_same_fit(fit, with_zeros, 1e-8)
    assert_optimal(fit, X, y)


def test_a_penalty_shares_the_weight_between_duplicates():
    X, y = simulate()
    X[:, 3] = X[:, 0]
    fit = jl.fit(X, y, alpha=1.0)
    assert fit.aliased == ()
    assert_allclose(fit.coef[3], fit.coef[0], rtol=1e-9)


def test_more_columns_than_rows():
    X, y = simulate(12, 30)
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(X, y)
    assert fit.aliased == tuple(range(11, 30))
    assert_allclose(fit.predict_proba(X), y, atol=1e-10)
    fractions = np.linspace(0.1, 0.9, 12)
    assert_allclose(jl.fit(X, fractions).predict_proba(X), fractions, atol=1e-8)


@pytest.mark.parametrize("share", [5e-11, 1.4e-10, 3e-10, 1e-8])
def test_an_aliased_column_does_not_explain_a_later_one(share):
    X, y = simulate(500, 2)
    fit = jl.fit(np.c_[X[:, 0], X[:, 0] + share * X[:, 1], X[:, 1]], y)
    assert len(fit.aliased) == 1
    assert_allclose(fit.cost, jl.fit(X, y).cost, 1e-6)


@pytest.mark.parametrize("seconds", [0.5, 10, 600])
def test_a_duration_is_aliased_with_its_two_timestamps(seconds):
    X, y = simulate(500, 2)
    start, duration = 1.7e9 + 1e7 * X[:, 0], seconds * (5 + X[:, 1])
    fit = jl.fit(np.c_[start, start + duration, duration], y)
    assert fit.converged and fit.aliased == (2,)
    assert_allclose(fit.cost, jl.fit(X, y).cost, 1e-6)


def test_float32_sums_of_many_columns_are_aliased():
    X, y = simulate(600, 40)
    X = np.exp(X).astype(np.float32)
    totals = X @ np.random.default_rng(0).normal(size=(40, 20)).astype(np.float32)
    assert jl.fit(np.c_[X, totals], y).aliased == tuple(range(40, 60))


def test_a_separating_level_is_named_although_it_is_also_the_aliased_one():
    X, y = simulate(3000)
    level = np.where(np.arange(3000) < 9, 4, np.arange(3000) % 4)
    y[level == 4] = 0
    X = np.column_stack([X, np.eye(5)[level]])
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(X, y)
    assert fit.aliased == fit.separating == (8,)
    assert_allclose(jl.predict_proba(fit.params, X), fit.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("size", [1e9, 1e19])
def test_a_vanishing_gradient_beside_a_huge_outlier_is_no_optimum(size):
    X, y = simulate(150, 4)
    clean = jl.fit(X[1:], y[1:])
    X[0, 1] = size * np.sign(clean.coef[1]) * (2 * y[0] - 1)  # so the row costs nothing at the others' optimum
    assert_allclose(jl.fit(X, y).cost, clean.cost, rtol=1e-8)
