"""Influence and approximate leave-one-out, against real refits."""

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import objective, simulate

import jaxlogit as jl

X, Y = simulate(150, 4)


def refits(X, y, **options):
    return [jl.fit(X, y, sample_weight=np.arange(len(y)) != row, **options) for row in range(len(y))]


def losses(fits, X, y):
    return np.array([objective(fit, X[[row]], y[[row]]) for row, fit in enumerate(fits)])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((150, 4), {}),
        ((150, 4, 3), {"alpha": 1.0}),
        ((150, 4, 3), {"alpha": 6.0, "l1_ratio": 0.8, "bounds": (-0.3, None)}),
        ((30, 600), {"alpha": 200.0}),
    ],
    ids=["plain", "classes", "active set", "wide"],
)
def test_influence_is_near_the_refits(shape, options):
    X, y = simulate(*shape)
    found, fits = jl.influence(X + 3, y, **options), refits(X + 3, y, **options)

    def active(fit):
        return (fit.coef != 0) & (fit.coef != -0.3)

    same = np.array([np.array_equal(active(fit), active(found.fit)) for fit in fits])
    assert same.mean() > 0.5
    for name in ("coef", "intercept"):
        exact = (getattr(found.fit, name) - np.array([getattr(fit, name) for fit in fits]))[same]
        assert np.linalg.norm(getattr(found, name)[same] - exact) < 0.05 * np.linalg.norm(exact)
    exact, trained = losses(fits, X + 3, y)[same], losses([found.fit] * len(y), X + 3, y)[same]
    assert np.linalg.norm(found.loss[same] - exact) < 0.05 * np.linalg.norm(exact - trained)


def test_leverage_and_cooks_distance_match_statsmodels():
    theirs = sm.GLM(Y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13).get_influence()
    for ours in (jl.influence(X, Y), jl.influence(scipy.sparse.csr_array(X[:, [0, 1, 2, 3, 3]]), Y)):
        assert_allclose(ours.leverage, theirs.hat_matrix_diag, rtol=1e-6)
        assert_allclose(ours.distance, theirs.cooks_distance[0], rtol=1e-6)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_alo_scores_are_near_those_of_real_leave_one_out(l1_ratio):
    alphas = [0.5, 12.0, 3.0]
    cv = jl.cross_validate(X, Y, folds="alo", alphas=alphas, l1_ratio=l1_ratio)
    exact = np.array([losses(refits(X, Y, alpha=alpha, l1_ratio=l1_ratio), X, Y) for alpha in alphas])
    assert_allclose(cv.scores, exact.mean(axis=1), rtol=1e-2 if l1_ratio else 2e-3)  # refits change the active set
    assert_allclose(cv.std_err, exact.std(axis=1, ddof=1) / 150**0.5, rtol=0.02)
    assert cv.alpha == alphas[exact.mean(axis=1).argmin()] == cv.fit.alpha and "folds = alo" in str(cv)


def test_counts_are_left_out_one_at_a_time():
    rng = np.random.default_rng(0)
    trials = rng.integers(0, 4, 150)
    events, options = rng.binomial(trials, 0.2 + 0.6 * Y), {"folds": "alo", "alphas": [5.0, 0.5], "scoring": "brier"}
    counts, stacked, labels = np.r_[events, trials - events], np.vstack([X, X]), np.arange(300) < 150
    expanded = jl.cross_validate(stacked.repeat(counts, axis=0), labels.repeat(counts), **options)
    for cv in (
        jl.cross_validate(stacked, labels, sample_weight=counts, weight_kind="frequency", **options),
        jl.cross_validate(X, events / np.maximum(trials, 1), sample_weight=trials, weight_kind="trials", **options),
    ):
        assert_allclose([cv.scores, cv.std_err], [expanded.scores, expanded.std_err], rtol=1e-7)


def test_a_separated_point_is_never_chosen():
    with pytest.warns(jl.SeparationWarning):
        cv = jl.cross_validate(X, X[:, 0] > 0, folds="alo", alphas=[0.0, 1.0])
    assert np.isnan(cv.scores[0]) and cv.alpha == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "auc"}, "biased"),
        ({"groups": np.arange(150) // 3}, "groups"),
        ({"sample_weight": np.ones(150)}, "weight_kind"),
        ({"X": scipy.sparse.kron(scipy.sparse.eye_array(150), np.ones((1, 40)))}, "its limit is 5,000"),
    ],
)
def test_what_alo_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        jl.cross_validate(**{"X": X, "y": Y, "folds": "alo", **options})
