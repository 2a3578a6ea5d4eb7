"""`jl.cross_validate`, against separate fits scored by scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_fit, simulate
from sklearn import metrics
from sklearn.model_selection import GroupKFold, KFold

import jaxlogit as jl
from jaxlogit.inputs.reading import read_data
from jaxlogit.selection.folds import read_splits

X, y = simulate(200, 6)
LASSO = {"alphas": [2.0, 12.0, 0.3], "l1_ratio": 1.0}
JUDGES = {
    "log_loss": metrics.log_loss,
    "brier": metrics.brier_score_loss,
    "accuracy": lambda y, p, **weight: metrics.accuracy_score(y, p >= 0.5 if p.ndim == 1 else p.argmax(1), **weight),
    "auc": lambda y, p, **weight: metrics.roc_auc_score(y, p, multi_class="ovr", **weight),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("scoring", JUDGES)
def test_scores_are_those_of_separate_fits(scoring, classes):
    rng, (X, y) = np.random.default_rng(0), simulate(200, 6, classes)
    weight, offset = rng.uniform(0.5, 2, 200), rng.normal(size=(200, 3) if classes == 3 else 200)
    cv = jl.cross_validate(X, y, folds=KFold(3), scoring=scoring, sample_weight=weight, offset=offset, **LASSO)
    for fold, (train, test) in enumerate(KFold(3).split(X)):
        for at, alpha in enumerate(np.array(LASSO["alphas"]) * weight[train].sum() / weight.sum()):
            fit = jl.fit(X[train], y[train], alpha=alpha, l1_ratio=1, sample_weight=weight[train], offset=offset[train])
            expected = JUDGES[scoring](
                y[test], fit.predict_proba(X[test], offset=offset[test]), sample_weight=weight[test]
            )
            assert_allclose(cv.fold_scores[at, fold], expected, rtol=1e-8)
    assert cv.scores[cv.index] == (max if scoring in ("accuracy", "auc") else min)(cv.scores)
    assert_same_fit(cv.fit, jl.fit(X, y, alpha=cv.alpha, l1_ratio=1.0, sample_weight=weight, offset=offset))


def test_several_l1_ratios():
    cv = jl.cross_validate(X, y, l1_ratio=[0.0, 0.5, 1.0], n_alphas=8)
    alone = [jl.cross_validate(X, y, l1_ratio=ratio, n_alphas=8) for ratio in cv.l1_ratios]
    assert_allclose(cv.scores, [one.scores for one in alone], rtol=1e-9)
    best = min(alone, key=lambda one: one.scores.min())
    assert (cv.l1_ratio, cv.alpha, cv.alpha_1se) == (best.l1_ratio, best.alpha, best.alpha_1se)
    assert_same_fit(cv.fit_1se, best.fit_1se)


def test_wide_ridge_and_sparse_x():
    wide, labels = simulate(30, 400, 3)
    folds = np.arange(30) % 2
    cv = jl.cross_validate(wide, labels, folds=folds, alphas=[300.0, 30.0, 3.0])
    fit = jl.fit(wide[1::2], labels[1::2], alpha=15.0)
    assert_allclose(cv.fold_scores[1, 0], metrics.log_loss(labels[::2], fit.predict_proba(wide[::2])), rtol=1e-7)
    assert_same_fit(cv.fit, jl.fit(wide, labels, alpha=cv.alpha), 1e-7)
    assert_allclose(jl.cross_validate(sp.csc_array(X), y, **LASSO).scores, jl.cross_validate(X, y, **LASSO).scores)


@pytest.mark.parametrize("scoring", JUDGES)
def test_weights_are_repeated_rows_and_fractions_are_counts(scoring):
    counts, folds = np.arange(200) % 3, np.arange(200) % 4
    rows = np.repeat(np.arange(200), counts)
    weighted = jl.cross_validate(X, y, folds=folds, sample_weight=counts, scoring=scoring, **LASSO)
    repeated = jl.cross_validate(X[rows], y[rows], folds=folds[rows], scoring=scoring, **LASSO)
    assert_allclose([weighted.scores, weighted.std_err], [repeated.scores, repeated.std_err], rtol=1e-8)
    twice = jl.cross_validate(X[np.arange(200) % 100], y, folds=folds, scoring=scoring, **LASSO)
    shares = (y[:100] + y[100:]) / 2
    merged = jl.cross_validate(X[:100], shares, folds=folds[:100], sample_weight=2, scoring=scoring, **LASSO)
    assert_allclose(merged.scores, twice.scores, rtol=1e-8)


def test_rows_of_no_weight_do_not_change_the_shuffle():
    kept = np.arange(200) % 7 > 0
    dropped = jl.cross_validate(X[kept], y[kept], **LASSO)
    assert_allclose(jl.cross_validate(X, y, sample_weight=kept, **LASSO).fold_scores, dropped.fold_scores)


def test_default_folds_are_stratified_seeded_and_keep_groups_whole():
    labels = np.repeat([0, 1, 2], [150, 45, 5])

    def folds(seed, groups=None):
        return [split.test for split in read_splits(5, groups, seed, read_data(X, labels), X, labels)]

    assert all(np.bincount(labels[test]).tolist() == [30, 9, 1] for test in folds(0))
    assert_array_equal(np.sort(np.concatenate(folds(0))), np.arange(200))
    assert np.array_equal(folds(0), folds(0)) and not np.array_equal(folds(0), folds(1))
    groups = np.array([f"clinic {row % 25}" for row in range(200)])
    assert [len(set(groups[test])) for test in folds(0, groups)] == [5] * 5
    assert jl.cross_validate(X, y, folds=GroupKFold(3), groups=groups, **LASSO).fold_scores.shape == (3, 3)


def test_a_class_that_a_fold_cannot_train_on():
    labels, folds = np.where(np.arange(200) == 0, 2, y), np.arange(200) % 2
    with pytest.warns(UserWarning, match=r"no training row of a class \(2\)"):
        cv = jl.cross_validate(X, labels, folds=folds, **LASSO)
    assert cv.missing_classes == {0: (2,)} and cv.fit.converged
    # Under pure L1, two of three classes are penalised as a model of two classes is.
    without = jl.fit(X[1::2], y[1::2], alpha=1.0, l1_ratio=1.0)
    assert_allclose(cv.fold_scores[0, 0], metrics.log_loss(y[2::2], without.predict_proba(X[2::2])), rtol=1e-7)


def test_rows_labelled_minus_one_are_never_tested():
    cv = jl.cross_validate(X, y, folds=np.arange(200) % 3 - 1, **LASSO)
    assert [rows[:2].tolist() for rows in cv.test_rows] == [[1, 4], [2, 5]]


@pytest.mark.parametrize("l1_ratio", [1.0, 1e-6, 0.0])
def test_the_default_grid_reaches_the_best_alpha_in_raw_units(l1_ratio):
    raw = X * [1e6, 1, 1, 1, 1, 1]
    cv = jl.cross_validate(raw, y, l1_ratio=l1_ratio)
    assert cv.scores.min() < 1.01 * jl.cross_validate(X, y, l1_ratio=l1_ratio).scores.min()
    assert "least one tried" in repr(jl.cross_validate(X, y, alphas=[1e3, 1e4]))


def test_a_fold_that_cannot_be_scored():
    folds = np.where((y == 0) & (np.arange(200) < 30), 2, np.arange(200) % 2)
    with pytest.warns(UserWarning, match="leave out fold 2"):
        cv = jl.cross_validate(X, y, folds=folds, scoring="auc", **LASSO)
    assert np.isnan(cv.fold_scores[:, 2]).all() and np.isfinite(cv.scores).all()


BAD = [
    ({"folds": 1}, "folds must be"),
    ({"folds": KFold}, "such as KFold"),
    ({"folds": (np.arange(100), np.arange(100, 200))}, "in a list"),
    ({"groups": "clinic"}, "not its name"),
    ({"folds": 201}, "as many rows"),
    ({"groups": np.arange(200) % 3}, "as many groups"),
    ({"groups": [1, 2]}, "groups has shape"),
    ({"folds": [(np.arange(150), np.arange(100, 200))]}, "row 100 in both"),
    ({"folds": [([0, 1], [200])]}, "positions from 0 to 199"),
    ({"folds": iter([])}, "only once"),
    ({"folds": y}, "No fold can be scored"),
    ({"scoring": "f1"}, "log_loss"),
    ({"l1_ratio": [0.5, 2]}, "l1_ratio"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.cross_validate(X, y, **arguments)


@pytest.mark.parametrize("options", [{}, {"folds": "alo"}, {"l1_ratio": 1}], ids=["folds", "alo", "lasso"])
def test_a_default_search_goes_on_past_a_best_point_at_its_edge(options):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 2000).astype(float)
    rows, labels = np.c_[year, year**2], ((year - 2005) / 6) ** 2 - 1.5 + rng.logistic(size=2000) > 0
    cv = jl.cross_validate(rows, labels, n_alphas=30, **options)
    assert cv.alphas.shape == (30,) and cv.scores.min() < jl.fit(rows, labels).cost / 2000 + 0.01
