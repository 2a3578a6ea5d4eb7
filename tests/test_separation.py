"""The exact diagnosis of separation."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import simulate
from scipy.optimize import linprog
from sklearn.datasets import load_iris

import jaxlogit as jl
from jaxlogit.diagnostics import cone


def limits_by_brute_force(X, y, n_classes):
    """Two linear programs for each coefficient, on all rows: 0, ±infinity or NaN."""
    terms, coding = np.column_stack([np.ones(len(X)), X]), np.eye(n_classes)[:, 1:]
    walls = np.array([np.kron(coding[own] - other, row) for row, own in zip(terms, y, strict=True) for other in coding])
    up, down = (
        np.array(
            [
                linprog(-side * unit, -walls, np.zeros(len(walls)), bounds=(-1, 1)).fun < -1e-7
                for unit in np.eye(walls.shape[1])
            ]
        )
        for side in (1, -1)
    )
    return np.select([up & down, up, down], [np.nan, np.inf, -np.inf], 0)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_random_small_tables(n_classes):
    rng, kinds = np.random.default_rng(0), set()
    for _ in range(40):
        X = np.column_stack([rng.integers(2, size=(14, 2)), rng.integers(5, size=14) + 100])
        y = np.r_[np.arange(n_classes), rng.integers(n_classes, size=14 - n_classes)]
        y[3:] *= (X[3:, 0] == 1) | (rng.random() < 0.5)
        expected = limits_by_brute_force(X, y, n_classes)
        with warnings.catch_warnings(action="ignore", category=jl.SeparationWarning):
            table, fit = jl.infer(X, y), jl.fit(X, y)
        estimate = table.estimate.T.ravel()
        assert_allclose(np.where(np.isfinite(estimate), 0, estimate), expected)
        assert np.array_equal(np.isnan(table.p_value.T.ravel()), expected != 0)
        assert sorted(fit.separating) == np.flatnonzero((expected != 0).reshape(-1, 4)[:, 1:].any(axis=0)).tolist()
        kinds |= set(map(str, expected))
    assert kinds == {"0.0", "inf", "-inf", "nan"}


def test_the_other_estimates_are_those_of_the_remaining_rows():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(jl.SeparationWarning, match="firth=True"):
        table = jl.infer(X, y, reference=1, interval="profile")
    rest = jl.infer(X[50:], y[50:], interval="profile")
    assert_allclose(table.to_frame().loc[2], rest.to_frame(), rtol=1e-6)
    assert np.isnan(table.estimate[:, 0]).all() and "not identified" in str(table)
    with pytest.raises(ValueError, match="finite estimates"):
        table.wald_test()


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_level_with_no_failure(form):
    X, y = simulate(150, 4)
    X[:, 0], y[:10] = np.arange(150) < 10, 1
    with pytest.warns(jl.SeparationWarning, match="involved: 0"):
        table = jl.infer(form(X), y, covariance="HC3")
    rest = jl.infer(X[10:, 1:], y[10:], covariance="HC3")
    assert_allclose(np.delete(table.to_frame(), 1, axis=0), rest.to_frame(), rtol=1e-7)
    assert table.estimate[1] == np.inf and "+inf" in str(table)
    assert np.isnan(table.predict_interval(form(X[9:11])).lower).tolist() == [True, False]


def test_the_program_frees_rows_that_are_only_nearly_certain():
    X, y = simulate(150, 4)
    X[:, 0], y[:10] = np.arange(150) < 10, 1
    X[10:12, 1], X[10:12, 3], X[12:, 3], y[10:12] = 10, [1, -1], 0, 1
    X[:10, 3] = 0  # two far rows pull the last column opposite ways, so it has a finite optimum
    with pytest.warns(jl.SeparationWarning, match="involved: 0\\."):
        assert np.isfinite(jl.infer(X, y).estimate).tolist() == [True, False, True, True, True]


@pytest.mark.filterwarnings("ignore::jaxlogit.ConvergenceWarning")
def test_a_budget_that_ends_on_the_way_to_a_distant_optimum_is_not_converged():
    X, y = simulate(200, 2)
    X[:, 1] = np.isin(np.arange(200), np.flatnonzero(y)[:5])
    options = {"alpha": 1e-14, "penalty_factor": [0, 1]}
    best = jl.fit(X, y, **options)
    fits = [jl.fit(X, y, max_steps=budget, **options) for budget in range(15, best.steps + 1)]
    assert best.converged and fits[-1].converged
    assert all(abs(fit.coef[1] - best.coef[1]) < 0.03 for fit in fits if fit.converged)


def test_one_separated_row_among_many_in_float32():
    X, y = simulate(60_000, 20)
    X[:, 0] = np.arange(60_000) == 7
    with pytest.warns(jl.SeparationWarning, match="involved: 0\\."):
        assert jl.fit(X.astype(np.float32), y).status == jl.Status.SEPARATED
        assert np.isinf(jl.infer(X.astype(np.float32), y).estimate).sum() == 1


def test_more_columns_than_rows():
    with pytest.warns(jl.SeparationWarning):
        table = jl.infer(*simulate(12, 30))
    assert len(table.fit.aliased) == 19 and not np.isfinite(table.estimate).any() and table.deviance == 0


def test_ordinary_fits_run_no_program_and_huge_ones_say_that_they_diverge(monkeypatch):
    X, y = simulate(150, 4)
    monkeypatch.setattr(cone, "_MOST_WALL_ENTRIES", -1)
    assert jl.infer(X, y).fit.converged
    with pytest.warns(jl.SeparationWarning, match="diverges.*too large.*alpha"):
        assert jl.fit(X, X[:, 0] > 0).status == jl.Status.SEPARATED
    with pytest.raises(ValueError, match="too large"):
        jl.infer(X, X[:, 0] > 0)


@pytest.mark.parametrize("options", [{"alpha": 1.0}, {"bounds": (0, 1)}, {"history": True}])
def test_what_firth_cannot_be_combined_with(options):
    with pytest.raises(ValueError, match="firth=True"):
        jl.fit(*simulate(150, 4), firth=True, **options)
