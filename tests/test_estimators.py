import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from oracle import kkt_residual, simulate
from sklearn import linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import get_scorer, make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # from scikit-learn's own estimators

X, Y = simulate(150, 4)
Y3 = simulate(150, 4, 3)[1]
WEIGHT = np.arange(150) % 4 * 1.0
EXACT = {"solver": "newton-cholesky", "tol": 1e-12}


@parametrize_with_checks([LogisticRegression()])
def test_conventions(estimator, check):
    check(estimator)


@parametrize_with_checks([LogisticRegressionCV()])
def test_conventions_with_a_search(estimator, check):
    check(estimator)


def assert_alike(ours, theirs, names, tolerance=1e-7):
    for name in names:
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("y", [Y, Y3], ids=["two", "three"])
@pytest.mark.parametrize(
    "options", [{}, {"C": 0.1, "class_weight": "balanced"}, {"class_weight": {1: 3}, "fit_intercept": False}]
)
def test_the_same_model(y, options):
    ours = LogisticRegression(max_iter=1, tol=0.1, solver="saga", random_state=0, **options).fit(X, y, WEIGHT)
    theirs = linear_model.LogisticRegression(**EXACT, **options).fit(X, y, WEIGHT)
    assert_alike(ours, theirs, ["coef_", "intercept_", "classes_", "n_features_in_"])
    for method in "decision_function", "predict", "predict_proba", "predict_log_proba":
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-7, strict=True)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({"penalty": "l1", "C": 0.2, "solver": "liblinear"}, {"alpha": 5, "l1_ratio": 1}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"alpha": 1, "l1_ratio": 0.3}),
        ({"penalty": "l2", "l1_ratio": None, "multi_class": "ovr", "n_jobs": -1}, {"alpha": 1}),
        ({"penalty": None, "C": 0.01}, {}),
        ({"C": np.inf, "tol": 0}, {}),
    ],
)
def test_older_spellings(options, meaning):
    model = LogisticRegression(**options).fit(X, Y)
    assert kkt_residual(jl.Params(model.coef_[0], model.intercept_[0]), X, Y, **meaning) < 1e-8


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(C=2, alpha=3), "not both"),
        (LogisticRegression(C=0), "np.inf"),
        (LogisticRegression(solver="adam"), "'lbfgs'"),
        (LogisticRegression(multi_class="ovr"), "OneVsRestClassifier"),
        (LogisticRegression(class_weight={"1": 2}), "not in class_weight"),
        (LogisticRegression(class_weight={0: -1}), "not negative"),
        (LogisticRegression(penalty="elasticnet", l1_ratio=None), "l1_ratio"),
        (LogisticRegressionCV(Cs=[1, 0]), "positive"),
        (LogisticRegressionCV(l1_ratios=[2]), "l1_ratio"),
        (LogisticRegressionCV(scoring="log_loss"), "not a valid scoring"),
    ],
)
def test_what_cannot_be_honoured(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y3)


def test_classes_are_sorted_and_keep_one_without_weight():
    labels = pd.Categorical(np.array(["b", "c", "a"])[Y3], ["c", "b", "a"])
    with pytest.warns(jl.SeparationWarning):
        model = LogisticRegression().fit(X, labels, labels != "c")
    assert model.classes_.tolist() == ["a", "b", "c"] and model.predict_proba(X)[:, 2].max() < 1e-8


def test_warm_start_and_extreme_scores():
    model = LogisticRegression(warm_start=True).fit(X, Y)
    assert model.n_iter_[0] > model.fit(X, Y).n_iter_[0]
    scores = model.decision_function(1e5 * X)
    np.testing.assert_allclose(model.predict_log_proba(1e5 * X).min(axis=1), -np.abs(scores))
    assert model.fit(X, Y3).coef_.shape == (3, 4)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"scoring": None}),
        (Y, {"scoring": "roc_auc", "refit": False}),
        (np.array(["no", "yes"])[Y], {"scoring": "f1"}),
        pytest.param(
            Y,
            {"scoring": "f1", "class_weight": "balanced"},
            marks=pytest.mark.skipif(sklearn.__version__.startswith("1.9"), reason="1.9 scores without class weights"),
        ),
        (Y, {"scoring": "neg_brier_score", "fit_intercept": False}),
        (Y3, {"scoring": "neg_log_loss"}),
    ],
)
def test_the_same_search(y, options):
    options |= {"Cs": 4, "cv": 3, "l1_ratios": [0.0], "use_legacy_attributes": False}
    ours = LogisticRegressionCV(**options).fit(X, y, WEIGHT)
    theirs = linear_model.LogisticRegressionCV(**EXACT, **options).fit(X, y, WEIGHT)
    names = ["coef_", "intercept_", "C_", "Cs_", "l1_ratio_", "l1_ratios_", "scores_", "coefs_paths_"]
    assert_alike(ours, theirs, names, 1e-6)
    assert ours.n_iter_.shape == theirs.n_iter_.shape


def test_a_scorer_that_names_a_class_sees_the_callers_labels():
    scorer = make_scorer(recall_score, pos_label=1)
    search = LogisticRegressionCV(alphas=[1.0], scoring=scorer).fit(X, Y + 1)
    np.testing.assert_allclose(search.scores_.ravel(), cross_val_score(LogisticRegression(), X, Y + 1, scoring=scorer))


def test_the_log_loss_of_an_outlier_is_clipped():
    wild = np.vstack([1e3 * (1 - 2 * Y[0]) * jl.fit(X, Y).coef, X[1:]])
    search = LogisticRegressionCV(alphas=[1.0], scoring="neg_log_loss").fit(wild, Y)
    expected = cross_val_score(LogisticRegression(), wild, Y, scoring="neg_log_loss")
    np.testing.assert_allclose(search.scores_.ravel(), expected, 1e-6)


def test_the_legacy_layout():
    options = {"Cs": 2, "cv": 3, "l1_ratios": [0.0], "scoring": "neg_log_loss", "use_legacy_attributes": True}
    ours, theirs = LogisticRegressionCV(**options), linear_model.LogisticRegressionCV(**EXACT, **options)
    assert_alike(ours.fit(X, Y3), theirs.fit(X, Y3), ["C_", "l1_ratio_"])
    for name in "scores_", "coefs_paths_":
        np.testing.assert_allclose(getattr(ours, name)[2], getattr(theirs, name)[2], atol=1e-6, strict=True)


def test_metadata_routing():
    groups = np.arange(150) % 3
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        LogisticRegressionCV(cv=GroupKFold(3)).fit(X, Y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=True)
        search = LogisticRegressionCV(alphas=[2.0], cv=GroupKFold(3), scoring=scorer).fit(X, Y, WEIGHT, groups=groups)
        model = LogisticRegression(alpha=2.0).set_fit_request(sample_weight=True)
        params = {"sample_weight": WEIGHT, "groups": groups}
        expected = cross_val_score(model, X, Y, cv=GroupKFold(3), scoring=scorer, params=params)
    np.testing.assert_allclose(search.scores_[:, 0, 0], expected, 1e-7)


def test_inside_other_estimators(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    lasso = SelectFromModel(LogisticRegression(alpha=15.0, l1_ratio=1.0)).fit(frame, Y)
    kept = frame.columns[jl.fit(X, Y, alpha=15.0, l1_ratio=1.0).coef != 0]
    assert lasso.get_feature_names_out().tolist() == kept.tolist() and 0 < len(kept) < 4
    ours, theirs = (
        CalibratedClassifierCV(make_pipeline(StandardScaler(), kind(**EXACT))).fit(frame, Y)
        for kind in (LogisticRegression, linear_model.LogisticRegression)
    )
    joblib.dump(pickle.loads(pickle.dumps(ours)), tmp_path / "model")
    np.testing.assert_allclose(joblib.load(tmp_path / "model").predict_proba(frame), theirs.predict_proba(frame), 1e-5)


def test_grid_search_in_processes():
    ours, theirs = (
        GridSearchCV(kind(**EXACT), {"C": [0.01, 1.0]}, scoring="neg_log_loss", n_jobs=n_jobs).fit(X, Y).cv_results_
        for kind, n_jobs in ((LogisticRegression, 2), (linear_model.LogisticRegression, 1))
    )
    np.testing.assert_allclose(ours["mean_test_score"], theirs["mean_test_score"], 1e-7)


def test_clones_and_batches_compile_nothing(compilations):
    model = LogisticRegression().fit(X, Y)
    compilations.clear()
    GridSearchCV(model, {"alpha": [0.1, 10.0], "class_weight": [None, "balanced"]}).fit(X, Y)
    assert [len(model.predict_proba(X[:size])) for size in range(1, 40)] == list(range(1, 40))
    assert not compilations
