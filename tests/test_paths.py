"""`jl.fit_path`."""

import _thread
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import tqdm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_fit, kkt_residual, objective, simulate

import jaxlogit as jl

X, y = simulate(200, 6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "bounds", [None, (0, None), ([-1, -1, 0.2, -1, -1, -1], 1)], ids=["free", "positive", "forced"]
)
def test_the_first_alpha_is_the_least_that_holds_every_weight_still(classes, bounds):
    rng, (X, y) = np.random.default_rng(1), simulate(200, 6, classes)
    options = {
        "l1_ratio": 0.7,
        "sample_weight": rng.integers(4, size=200),
        "offset": rng.normal(size=(200, 3) if classes == 3 else 200),
        "penalty_factor": np.array([0, 2, 1, 1, 0.5, 1]),
        "bounds": bounds,
    }
    path = jl.fit_path(X, y, n_alphas=4, **options)
    at_rest = jl.fit(X, y, alpha=1e9, **options).coef[1:]
    assert_array_equal(path.coef[0, 1:], at_rest)
    assert_array_equal(jl.fit(X, y, alpha=path.alphas[0], **options).coef[1:], at_rest)
    assert np.any(jl.fit(X, y, alpha=path.alphas[0] * (1 - 1e-6), **options).coef[1:] != at_rest)
    assert max(kkt_residual(fit, X, y, alpha=fit.alpha, **options) for fit in path) < 1e-8


def test_the_ridge_grid_runs_from_nearly_null_to_nearly_unpenalised():
    raw = X * np.geomspace(0.01, 1000, 6)
    path, free = jl.fit_path(raw, y), jl.fit(raw, y)
    assert path.converged.all() and np.all(np.diff(path.alphas) < 0)
    assert np.std(raw @ path.coef[0]) < 0.1 * np.std(raw @ free.coef)
    assert path.cost[-1] < 1.1 * free.cost


def test_alphas_keep_their_order_and_may_be_zero():
    alphas = np.array([1.0, 0.0, 30.0, 1.0])
    path = jl.fit_path(X, y, alphas=alphas, l1_ratio=1.0)
    assert_array_equal(path.alphas, alphas)
    for fit, alpha in zip(path, alphas, strict=True):
        assert_same_fit(fit, jl.fit(X, y, alpha=alpha, l1_ratio=1.0))


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_weights_and_sparse_x_give_the_same_grid_and_path(l1_ratio):
    counts, thin = np.arange(200) % 3, X * (np.abs(X) > 0.5)
    options, rows = {"l1_ratio": l1_ratio, "n_alphas": 9}, np.repeat(np.arange(200), counts)
    repeated = jl.fit_path(thin[rows], y[rows], offset=X[rows, 0], **options)
    for form in np.asarray, sp.csr_array:
        weighted = jl.fit_path(form(thin), y, sample_weight=counts, offset=X[:, 0], **options)
        assert_allclose(weighted.alphas, repeated.alphas, rtol=1e-12)
        assert_same_fit(weighted, repeated)


def test_a_wide_path_grows_its_working_set_in_a_handful_of_compilations(compilations):
    X, y = simulate(120, 10_000)
    path = jl.fit_path(X, y, l1_ratio=1.0)
    assert path.converged.all() and path.n_nonzero[-1] > 64 and len(compilations) <= 6
    for fit in list(path)[::9]:
        assert kkt_residual(fit, X, y, alpha=fit.alpha, l1_ratio=1.0) ** 2 < 1e-9 * fit.cost
        assert_allclose(fit.cost, objective(fit, X, y, alpha=fit.alpha, l1_ratio=1.0), rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 400, 3), (500, 120, 7)], ids=["wide", "many terms"])
def test_ridge_paths(shape):
    X, y = simulate(*shape)
    X[:, 1] *= 1e6
    options = {"penalty_factor": np.r_[0, np.linspace(0.5, 2, X.shape[1] - 1)]}
    for fit in jl.fit_path(X + 5, y, alphas=[100, 10, 1], **options):
        assert fit.converged and kkt_residual(fit, X + 5, y, alpha=fit.alpha, **options) < 1e-6


def test_each_point_has_its_own_status():
    with pytest.warns(jl.SeparationWarning, match="At 1 of 2 alphas"):
        path = jl.fit_path(X, X[:, 0] > 0, alphas=[1.0, 0.0], l1_ratio=1.0)
    assert path.status.tolist() == [jl.Status.CONVERGED, jl.Status.SEPARATED] and path[1].separating[0] == 0
    with pytest.warns(jl.ConvergenceWarning, match="max_steps"):
        path = jl.fit_path(X, y, alphas=[1e3, 1.0], l1_ratio=1.0, max_steps=2)
    assert path.status.tolist() == [jl.Status.CONVERGED, jl.Status.MAX_STEPS]


def test_points_predict_by_name_after_pickling():
    frame, labels = pd.DataFrame(X, columns=list("abcdef")), np.where(y, "yes", "no")
    path = pickle.loads(pickle.dumps(jl.fit_path(frame, labels, alphas=[9.0, 3.0], l1_ratio=1.0)))
    expected = jl.fit(frame, labels, alpha=3.0, l1_ratio=1.0).predict(frame)
    assert_array_equal(path[-1].predict(frame[list("fedcba")]), expected)
    assert_array_equal(path.predict(frame)[1], expected)
    assert "2 converged" in repr(path)


@pytest.mark.parametrize("search", [jl.fit_path, jl.cross_validate])
def test_progress_and_ctrl_c(search, capsys, monkeypatch):
    search(X, y, l1_ratio=1.0)
    assert capsys.readouterr().err == ""
    search(X, y, l1_ratio=1.0, progress=True)
    assert "100%" in capsys.readouterr().err
    counts = []
    monkeypatch.setattr(
        tqdm.tqdm, "update", lambda _, n: (counts.append(n), len(counts) > 1 or _thread.interrupt_main())
    )
    with pytest.raises(KeyboardInterrupt):
        search(X, y, l1_ratio=1.0, n_alphas=20_000, progress=True)
    assert 0 < sum(counts) < 20_000


BAD = [
    ({"alphas": 10}, "n_alphas"),
    ({"alphas": []}, "one or more"),
    ({"alphas": [1, -1]}, "not negative"),
    ({"min_ratio": 2}, "min_ratio"),
    ({"n_alphas": 10**8}, "limit"),
    ({"penalty_factor": 0}, "No column is penalised"),
    ({"progress": "yes"}, "progress"),
    ({"X": np.where(np.arange(200)[:, None] == 150, np.nan, X), "l1_ratio": 1}, "row 150"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.fit_path(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_timestamps_do_not_keep_a_telling_column_out_of_the_default_path(l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((150, 4))
    y = 3 * X[:, 0] + X[:, 1] + rng.logistic(size=150) > 0
    X[:, 1:] = 1.8e9 + 1e7 * X[:, 1:]
    assert_allclose(jl.fit_path(X, y, l1_ratio=l1_ratio).coef[-1], jl.fit(X, y).coef, rtol=0.1, atol=1e-9)
