"""The bootstrap and the permutation test."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import kkt_residual, newton_step, simulate
from scipy.special import logit

import jaxlogit as jl

X, Y = simulate(150, 4)


def resample(boot, index):
    return jl.Params(boot.coef[index], boot.intercept[index])


@pytest.mark.parametrize(("n_classes", "options"), [(2, {}), (3, {"alpha": 4.0, "l1_ratio": 1.0})])
def test_each_resample_is_an_optimum(n_classes, options):
    X, y = simulate(150, 4, n_classes)
    boot = jl.bootstrap(X, y, n_resamples=300, **options)
    assert boot.coef.shape == (300, *boot.fit.coef.shape) and boot.converged.all()
    for index in (0, 150, -1):
        assert boot.weights(index).sum() == 150
        assert kkt_residual(resample(boot, index), X, y, sample_weight=boot.weights(index), **options) < 1e-6


def test_a_wide_table():
    X, y = simulate(30, 600)
    boot = jl.bootstrap(X, y, alpha=5.0, n_resamples=20, interval="bca")
    assert newton_step(resample(boot, 3), X, y, 5.0, boot.weights(3))[1] < 1e-8 * boot.fit.cost
    assert np.isfinite(boot.lower).all() and boot.lower.shape == (601,)


def test_the_chunk_size_changes_nothing_and_the_seed_does():
    usual, chunked = (jl.bootstrap(X, Y, n_resamples=40, chunk_size=size) for size in (None, 7))
    assert_allclose(chunked.coef, usual.coef, rtol=0, atol=1e-12)
    assert not np.allclose(jl.bootstrap(X, Y, n_resamples=40, seed=1).coef, usual.coef, atol=0.01)
    usual, chunked = (jl.permutation_test(X, Y, n_permutations=40, chunk_size=size) for size in (None, 7))
    assert_allclose(chunked.null, usual.null, rtol=0, atol=1e-10)


def test_standard_errors_approach_the_sandwich():
    model, clusters = sm.Logit(np.tile(Y, 4), sm.add_constant(np.tile(X, (4, 1)))), np.tile(np.arange(150), 4)
    by_row = jl.bootstrap(X, Y, sample_weight=np.full(150, 4), weight_kind="frequency", n_resamples=4000)
    assert_allclose(by_row.std_err, model.fit(disp=0, cov_type="HC0").bse, rtol=0.06)
    # Whole clusters of four equal rows are the 150 rows themselves.
    by_cluster = jl.bootstrap(model.exog[:, 1:], model.endog, cluster=clusters, n_resamples=50, interval="bca")
    for weights in ({}, {"sample_weight": np.full(150, 4.0), "weight_kind": "sampling"}):
        alone = jl.bootstrap(X, Y, n_resamples=50, interval="bca", **weights)
        assert_allclose(by_cluster.coef, alone.coef, atol=1e-6)
        assert_allclose(by_cluster.upper, alone.upper, atol=1e-6)


def test_trials_are_drawn_one_by_one():
    dose, trials, events = np.arange(4.0)[:, None], np.array([200, 300, 250, 150]), np.array([40, 110, 140, 115])
    boot = jl.bootstrap(dose, events / trials, sample_weight=trials, weight_kind="trials", n_resamples=4000)
    exact = sm.GLM(np.column_stack([events, trials - events]), sm.add_constant(dose), sm.families.Binomial()).fit()
    assert_allclose(boot.std_err, exact.bse, rtol=0.05)


def test_intervals_match_scipy_on_the_same_draws():
    y = np.arange(150) < 20
    boot = jl.bootstrap(X, y, penalty_factor=np.ones(4), alpha=1e12, n_resamples=3000)
    draws = np.round(boot.intercept, 7)

    def statistic(sample, axis):
        return np.round(logit(sample.mean(axis=axis)), 7)

    given = type("Draws", (), {"bootstrap_distribution": draws})
    for method, level in itertools.product(("percentile", "bca"), (0.8, 0.95)):
        theirs = scipy.stats.bootstrap(
            (y,), statistic, n_resamples=0, bootstrap_result=given, method=method, confidence_level=level
        )
        assert_allclose(np.array(boot.interval(method, level=level))[:, 0], theirs.confidence_interval, atol=1e-6)
    assert boot.interval("bca")[0][0] > boot.lower[0]


def test_separated_resamples_are_counted_and_reach_the_intervals():
    frame, y = pd.DataFrame(X, columns=["rare", "a", "b", "c"]), Y.copy()
    frame["rare"], y[:12] = np.arange(150) < 12, np.arange(12) > 1
    with pytest.warns(jl.SeparationWarning, match="of 200 resamples .* 'rare'\\."):
        boot = jl.bootstrap(frame, y, n_resamples=200)
    lacks_a_failure = np.array([boot.weights(index)[:2].sum() == 0 for index in range(200)])
    assert np.array_equal(boot.status == jl.Status.SEPARATED, lacks_a_failure) and boot.n_separated > 10
    assert np.array_equal(boot.coef[:, 0] == np.inf, lacks_a_failure) and np.isfinite(boot.coef[:, 1:]).all()
    assert np.isinf(boot.upper).tolist() == [False, True, False, False, False] and np.isfinite(boot.lower).all()
    assert f"{boot.n_separated} SEPARATED" in str(pickle.loads(pickle.dumps(boot)))


@pytest.mark.filterwarnings("ignore")
def test_a_separated_resample_has_the_signs_that_its_table_has():
    X_few, y = X[:16], np.r_[X[:15, 0] > 0, X[15, 0] <= 0]
    boot, n_unsigned = jl.bootstrap(X_few, y, n_resamples=12), 0
    for index in np.flatnonzero(boot.status == jl.Status.SEPARATED):
        limits = jl.infer(X_few, y, sample_weight=boot.weights(index), weight_kind="frequency").estimate
        np.testing.assert_array_equal(np.r_[boot.intercept[index], boot.coef[index]], limits)
        n_unsigned += np.isnan(limits).sum()
    assert n_unsigned > 5


def test_terms_that_a_resample_does_not_determine():
    # The reference level has two rows. Without them the intercept and the other level's dummy are one column.
    X_rare, y = np.column_stack([np.arange(150) >= 2, X[:, 1:3], X[:, 2]]), Y.astype(float)
    y[:2] = 0.5
    with pytest.warns(UserWarning, match="NaN there .*: 'intercept', 'x0'\\."):
        boot = jl.bootstrap(X_rare, y, n_resamples=60)
    lacking = np.array([boot.weights(index)[:2].sum() == 0 for index in range(60)])
    assert np.array_equal(np.isnan(boot.intercept), lacking) and np.array_equal(np.isnan(boot.coef[:, 0]), lacking)
    assert np.isnan(boot.std_err).tolist() == np.isnan(boot.lower).tolist() == [False] * 4 + [True]


def test_a_resample_with_one_class():
    with pytest.warns(jl.SeparationWarning, match="'intercept'"):
        boot = jl.bootstrap(X, np.arange(150) < 2, alpha=1.0, n_resamples=40)
    assert np.array_equal(boot.intercept == -np.inf, [boot.weights(index)[:2].sum() == 0 for index in range(40)])


def test_permutations_give_fishers_exact_p_value():
    table = np.array([[9, 4], [4, 9]])
    cells = {"X": [[0], [0], [1], [1]], "y": [0, 1, 0, 1], "sample_weight": table.ravel(), "weight_kind": "frequency"}
    found = jl.permutation_test(**cells, n_permutations=6000)
    assert_allclose(found.p_value, scipy.stats.fisher_exact(table).pvalue, atol=0.013)
    assert_allclose(found.statistic, scipy.stats.chi2_contingency(table, False, "log-likelihood").statistic)


def test_a_p_value_is_never_zero_and_strata_hold_a_confounder():
    assert jl.permutation_test(X, Y, n_permutations=99).p_value == 0.01
    site = X[:, 0] > 0
    y = np.random.default_rng(3).random(150) < np.where(site, 0.8, 0.2)
    assert jl.permutation_test(site[:, None], y, n_permutations=99).p_value == 0.01
    assert jl.permutation_test(site[:, None], y, n_permutations=99, strata=site).p_value == 1


def test_progress_counts_every_resample(capsys):
    jl.bootstrap(X, Y, n_resamples=300, progress=True)
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jl.bootstrap, {"sample_weight": np.ones(150)}, "say what the weights mean"),
        (jl.influence, {"sample_weight": np.full(150, 0.5), "weight_kind": "frequency"}, "whole numbers"),
        (jl.permutation_test, {"weight_kind": "survey"}, "weight_kind must be"),
        (jl.bootstrap, {"cluster": np.zeros(150)}, "only one label"),
        (jl.bootstrap, {"cluster": "site"}, "not its name"),
        (jl.bootstrap, {"level": 95}, "between 0 and 1"),
        (jl.bootstrap, {"interval": "basic"}, "'percentile' or 'bca'"),
        (jl.bootstrap, {"n_resamples": 10**9}, "the limit is"),
        (jl.permutation_test, {"strata": np.arange(150)}, "nothing to shuffle"),
        (jl.permutation_test, {"sample_weight": np.full(150, 1e8), "weight_kind": "frequency"}, "the limit is"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(X, Y, **options)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_bootstrap_gives_no_sign_to_a_term_that_could_take_either(classes):
    rows, labels = simulate(100, 3, classes)
    rows = np.c_[rows, labels]
    with pytest.warns(jl.SeparationWarning):
        boot = jl.bootstrap(rows, labels, n_resamples=10)
    assert np.isnan([boot.estimate[1:4], boot.lower[1:4], boot.upper[1:4]]).all()
    assert np.ravel(boot.estimate[4])[-1] == np.inf
