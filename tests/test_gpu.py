"""Fits on a GPU agree with float64 fits on the CPU. Skipped without a card, unless --rehearse is given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import objective, simulate

import jaxlogit as jl
from jaxlogit.inputs import arrays
from jaxlogit.inputs.features import read_features, reading
from jaxlogit.optim.proximal import quadratic
from jaxlogit.preparation import placement
from jaxlogit.sklearn import LogisticRegressionCV
from jaxlogit.solver import passes
from jaxlogit.streaming import reservoir
from jaxlogit.tracing import is_tracing


@pytest.fixture(autouse=True, scope="module")
def card(request):
    if jax.default_backend() == "gpu":
        yield
        return
    if not request.config.getoption("--rehearse"):
        pytest.skip("needs a GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_stays_in_place", lambda X: True)
        patch.setattr(placement, "_is_accelerated", lambda data: bool(data.X.spread) or is_tracing())
        patch.setattr(quadratic, "_in_turn", quadratic._at_once)
        patch.setitem(arrays._DLPACK_PLATFORMS, 1, "cpu")
        jax.clear_caches()
        yield
    jax.clear_caches()


def on_cpu(function, *arguments, **options):
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        return function(*arguments, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(300, 4, 2), (300_001, 30, 2), (9000, 120, 10), (100, 12_000, 2)])
def test_a_fit_stays_on_the_card_and_matches_the_cpu(shape, dtype):
    X, y = simulate(*shape)
    X = (X * np.geomspace(0.1, 100, X.shape[1]) + 30).astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        best = jl.fit(X.astype(np.float64), y, alpha=1.0, tol=1e-10)
    with jax.enable_x64(True):
        on_card = jnp.asarray(X)
        fit = jl.fit(on_card, y, alpha=1.0)
        assert fit.coef.devices() == fit.predict_proba(on_card).devices() == on_card.devices()
    for result in fit, jl.fit(X, y, alpha=1.0):
        assert_allclose(
            [result.cost, objective(result, X, y, alpha=1.0)], best.cost, rtol=1e-8 if dtype is np.float64 else 1e-6
        )


@pytest.mark.parametrize(
    ("shape", "most_launches", "most_downloads"),
    [((300, 4, 2), 15, 33), ((300_001, 30, 2), 13, 33), ((9000, 120, 10), 23, 170)],
)
def test_a_fit_seldom_waits_for_the_card(shape, most_launches, most_downloads, monkeypatch):
    X, y = simulate(*shape)
    X, y = jnp.asarray(X * np.geomspace(0.1, 100, X.shape[1]) + 30, np.float32), jnp.asarray(y)
    launches, downloads, compiled, asarray = [], [], passes.compiled, np.asarray

    def counted_launch(function, *options):
        return lambda *arrays, **static: launches.append(function) or compiled(function, *options)(*arrays, **static)

    def counted_download(array, *others, **options):
        downloads.extend([array.nbytes] if isinstance(array, jax.Array) else [])
        return asarray(array, *others, **options)

    monkeypatch.setattr(passes, "compiled", counted_launch)
    monkeypatch.setattr(np, "asarray", counted_download)
    with jax.enable_x64(True):
        assert jl.fit(X, y, alpha=1.0).converged
    assert 0 < len(launches) <= most_launches and 0 < len(downloads) <= most_downloads
    assert sum(downloads) <= y.nbytes + 1000 * shape[1] * shape[2]  # the labels, and nothing else for each row


@pytest.mark.parametrize("form", [jnp.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(60_000, 30, 2), (100, 12_000, 3)])
def test_a_path_matches_the_cpu(shape, form):
    X, y = simulate(*shape)
    X = (X * (np.abs(X) > 1)).astype(np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        best = jl.fit_path(X.astype(np.float64), y, l1_ratio=0.9, n_alphas=10, tol=1e-10)
    path = jl.fit_path(form(X), y, alphas=best.alphas, l1_ratio=0.9)
    assert_allclose([objective(fit, X, y, alpha=fit.alpha, l1_ratio=0.9) for fit in path], best.cost, rtol=1e-6)


def test_checks_and_diagnoses_reach_data_on_the_card():
    X, y = simulate(5000, 4)
    X = jnp.asarray(X)
    with pytest.raises(ValueError, match="row 4321, column 2"):
        jl.fit(X.at[4321, 2].set(jnp.nan), y)
    assert jl.fit(X.at[:, 3].set(X[:, 0]), y).aliased == (3,)
    assert jl.fit(X, y, optimizer=optax.lbfgs()).converged
    assert jl.check_gradient(jl.cost, jl.Params(jnp.ones(4), 0.0), X, y, reference=jl.analytic.gradient).ok


def test_batches_and_derivatives_match_the_cpu():
    X, y = simulate(3000, 60)
    alphas = np.array([0.5, 50.0])

    def slopes():
        by_alpha = jax.jit(jax.vmap(jax.grad(lambda alpha: jl.fit(X, y, alpha=alpha).coef[0])))(alphas)
        return np.concatenate([by_alpha, jl.bootstrap(X, y, n_resamples=50).std_err])

    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        expected = slopes()
    np.testing.assert_allclose(slopes(), expected, rtol=2e-3)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_arrays_of_other_libraries_stay_on_the_card(library):
    module, (X, y) = pytest.importorskip(library), simulate(5000, 4)
    place = {"device": "cuda"} if library == "torch" and jax.default_backend() == "gpu" else {}
    rows, labels = module.asarray(X, **place), module.asarray(y, **place)
    address = rows.data_ptr() if library == "torch" else rows.data.ptr
    if address % 64 == 0:
        assert read_features(rows).accelerated.unsafe_buffer_pointer() == address
    fit, expected = jl.fit(rows[:, :3], labels), on_cpu(jl.fit, X[:, :3], y)
    assert_allclose(fit.coef, expected.coef, 1e-9)
    assert isinstance(fit.predict_proba(rows[:, :3]), jax.Array)
    assert_allclose(fit.predict_proba(rows[:, :3]), expected.predict_proba(X[:, :3]), 1e-5)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_slice_of_rows_need_not_be_aligned(library):
    module, (X, y) = pytest.importorskip(library), simulate(5000, 5)
    place = {"device": "cuda"} if library == "torch" and jax.default_backend() == "gpu" else {}
    rows, labels = module.asarray(X.astype(np.float32), **place), module.asarray(y, **place)
    fit, expected = jl.fit(rows[801:], labels[801:]), on_cpu(jl.fit, X[801:], y[801:])
    assert_allclose(fit.predict_proba(rows[1:4]), expected.predict_proba(X[1:4]), 1e-5)


def test_rows_are_left_out_of_a_wide_ridge_fit():
    X, y = simulate(40, 6000)

    def both(X):
        search = jl.cross_validate(X, y, folds="alo", alphas=[100.0, 10.0])
        return np.concatenate([jl.influence(X, y, alpha=10.0).loss, search.scores])

    with jax.enable_x64(True):
        assert_allclose(both(jnp.asarray(X)), on_cpu(both, X), 1e-4)


@pytest.mark.parametrize("n_rows", [3000, 200_000])
def test_a_table_is_stored_with_rows_from_the_card(n_rows, tmp_path):
    X, y = simulate(n_rows, 6)
    X[:, 0] = X[:, 0] > 0
    with jax.enable_x64(True):
        table, expected = jl.infer(jnp.asarray(X), y), on_cpu(jl.infer, X, y)
    jl.save(table, tmp_path / "table.npz", rows=True)
    for found in table, jl.load(tmp_path / "table.npz"):
        assert_allclose(found.marginal_effects().to_frame(), expected.marginal_effects().to_frame(), 1e-5, 1e-12)


def test_lasso_lanes_match_the_cpu():
    X, y = simulate(200, 12)
    alphas = np.array([0.0, 0.5, 5.0, 50.0])
    fits = jax.vmap(lambda alpha: jl.fit(X, y, alpha=alpha, l1_ratio=1.0))(alphas)
    expected = on_cpu(jl.fit_path, X, y, alphas=alphas, l1_ratio=1.0)
    assert fits.converged.all() and np.array_equal(fits.coef == 0, expected.coef == 0)
    assert_allclose(fits.cost, expected.cost, 2e-6)


JOBS = {
    "bounds": lambda X, y: jl.fit(X, y, alpha=9.0, l1_ratio=0.5, bounds=(0, 1), penalty_factor=np.arange(6)).coef,
    "search": lambda X, y: jl.cross_validate(X, y, l1_ratio=1.0, n_alphas=8).scores,
    "leave one out": lambda X, y: jl.cross_validate(X, y, folds="alo", n_alphas=4).scores,
    "table": lambda X, y: jl.infer(X, y, covariance="HC1", cluster=np.arange(len(y)) % 50).std_err,
    "test": lambda X, y: jl.infer(X, y).lr_test("x1").statistic,
    "firth": lambda X, y: jl.infer(X[:300], y[:300], firth=True, interval="profile").lower,
    "bootstrap": lambda X, y: jl.bootstrap(X[:3000], y[:3000], n_resamples=50).std_err,
    "permutations": lambda X, y: jl.permutation_test(X[:3000], y[:3000], n_permutations=20).null,
    "influence": lambda X, y: jl.influence(X[:3000], y[:3000]).leverage,
    "estimator": lambda X, y: LogisticRegressionCV(alphas=3, scoring="neg_log_loss").fit(X, y).predict_proba(X),
    "stream": lambda X, y: jl.fit_stream([(X[:999], y[:999]), (X[999:], y[999:])], alpha=9.0, l1_ratio=1.0).cost,
    "perceptron": lambda X, y: jl.fit_perceptron(X[:50], np.asarray(X[:50, 0]) > 0).predict(X[:50]),
}


@pytest.mark.parametrize("name", JOBS)
def test_every_other_job_matches_the_cpu(name, monkeypatch):
    monkeypatch.setattr(reservoir, "MOST_ROWS", 5000)
    X, y = simulate(200_000, 6)
    with jax.enable_x64(True):
        assert_allclose(JOBS[name](jnp.asarray(X), y), on_cpu(JOBS[name], X, y), rtol=1e-4, atol=1e-4)
