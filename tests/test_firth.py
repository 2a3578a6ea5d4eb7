"""Firth's cost is not convex. Its fit, tests and profiles are held to a brute-force search in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import chi2

import jaxlogit as jl


def cost(phi, terms, y):
    """Of a row of phi for each class but the first."""
    logs = log_softmax(np.column_stack([np.zeros(len(y)), terms @ phi.reshape(-1, terms.shape[1]).T]), axis=1)
    p = np.exp(logs[:, 1:])
    masses = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
    sign, log_det = np.linalg.slogdet(np.einsum("nkl,ni,nj->kilj", masses, terms, terms).reshape(phi.size, -1))
    return -logs[np.arange(len(y)), y].sum() - log_det / 2 if sign > 0 else 1e9


def least(terms, y, starts, held=None, value=0.0):
    """By BFGS from each start, with one entry held at a value."""

    def reduced(free):
        return cost(free if held is None else np.insert(free, held, value), terms, y)

    return min(minimize(reduced, start if held is None else np.delete(start, held)).fun for start in starts)


def with_an_outlier(seed, n=1000, size=9999):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(n, 3))
    y = 1 * (np.log(X[:, 0]) + rng.logistic(size=n) > 0)
    X[0, 0], y[0] = size, 1
    return X, y


def skewed(seed, n_classes=2):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(sigma=1.5, size=(rng.integers(20, 60), 3))
    return X, np.digitize(2 * np.log(X[:, 0]) + rng.logistic(size=len(X)), [0, 2][: n_classes - 1])


def against_the_first(fit):
    theta = np.vstack([fit.intercept, fit.coef.reshape(len(fit.coef), -1)])
    return (theta if theta.shape[1] == 1 else theta[:, 1:] - theta[:, :1]).T.ravel()


@pytest.mark.parametrize("size", [9999, 1e9])
@pytest.mark.parametrize("seed", range(95, 100))
def test_one_outlier_does_not_flatten_the_slope(seed, size):
    X, y = with_an_outlier(seed, size=size)
    # Its probability is 1 to within rounding, so it adds nothing to the cost or to the information.
    fit, without = jl.fit(X, y, firth=True), jl.fit(X[1:], y[1:], firth=True)
    assert fit.converged and without.coef[0] > 0.3
    assert_allclose([*fit.coef, fit.cost], [*without.coef, without.cost], 1e-6)


@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
@pytest.mark.parametrize(("n_classes", "n_samples"), [(2, 100), (3, 20)])
def test_no_worse_than_where_the_plain_fit_or_the_null_model_leads(n_classes, n_samples):
    n_branched = 0
    for seed in range(n_samples):
        X, y = skewed(seed, n_classes)
        terms, fit, plain = np.insert(X, 0, 1, axis=1), jl.fit(X, y, firth=True), against_the_first(jl.fit(X, y))
        assert_allclose(fit.cost, cost(against_the_first(fit), terms, y), 1e-9, 1e-9)
        ends = [least(terms, y, [start]) for start in (0 * plain, plain)]
        assert fit.converged and fit.cost <= min(ends) + 1e-6, seed
        n_branched += ends[0] > fit.cost + 1e-3
    assert n_branched  # or the samples would prove nothing


@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
@pytest.mark.parametrize(
    "sample", [*(with_an_outlier(seed, 60) for seed in range(4)), *map(skewed, range(6))], ids=range(10)
)
def test_profiles_and_p_values_follow_the_better_branch(sample):
    X, y = sample
    terms, table = np.insert(X, 0, 1, axis=1), jl.infer(X, y, firth=True, interval="profile")
    starts = [0 * table.estimate, table.estimate, against_the_first(jl.fit(X, y))]
    for at in range(4):
        places = 0, table.lower[at], table.upper[at]
        rises = [2 * (least(terms, y, starts, at, place) - table.fit.cost) for place in places]
        assert chi2.isf(table.p_value[at], 1) <= rises[0] + 1e-4 and min(rises[1:]) >= chi2.isf(0.05, 1) - 1e-4
        assert (table.p_value[at] < 0.05) == (table.lower[at] > 0 or table.upper[at] < 0)
    assert_allclose(table.p_value[1:], [table.lr_test(term).p_value for term in table.terms[1:]])


def test_an_interval_at_the_level_of_its_p_value_ends_at_0():
    X, y = [[0]] * 4 + [[1]] * 3, [0, 1, 0, 1, 1, 1, 1]
    table, wald = jl.infer(X, y, firth=True, interval="profile"), jl.infer(X, y, firth=True)
    assert_allclose(table.interval(level=1 - table.p_value[1])[0][1], 0, atol=1e-6)
    assert_allclose(wald.p_value, chi2.sf(wald.z**2, 1))
    assert "likelihood-ratio p-values" in str(table) and "likelihood-ratio" not in str(wald)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_row_that_is_far_out_in_every_column_lets_the_steps_end(n_classes):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, 2))
        y = np.digitize(X[:, 0] - X[:, 1] + rng.logistic(size=30), [-0.5, 1][: n_classes - 1])
        X[0] *= 1e4
        fit = jl.fit(X, y, firth=True)
        assert fit.converged and fit.steps < 500, seed


def test_an_interval_does_not_cross_a_0_that_is_rejected():
    first = [100, 17, -5, 10, 10, 8, 15, 6, -7, -9, -10, 7, 5, 4, -6, 6, -10, -3, -8, -9, -9, 2, 10, -2, 4, 9, 0, -1]
    second = [1200, -13, 0, -12, -6, 3, -10, -2, 10, 8, -11, 22, -9, -3, 2, 8, 17, -16, 1, 2, 10, -3, -10, 6, 0, -5]
    X = np.column_stack([[*first, -12, -11], [*second, -9, -12, 0, 7]])
    y = np.array(list(map(int, "110111110001110100001111110000")))
    table, terms = jl.infer(X, y, firth=True, interval="profile"), np.insert(X, 0, 1, axis=1)
    starts = [np.zeros(3), table.estimate, np.array([0, 0.3, 0])]
    rises = [2 * (least(terms, y, starts, 2, place) - table.fit.cost) for place in (-0.03, 0)]
    assert rises[0] < chi2.isf(0.05, 1) < rises[1]  # so the values that are not rejected have a gap
    assert table.p_value[2] < 0.05 and not table.lower[2] < 0 < table.upper[2]
