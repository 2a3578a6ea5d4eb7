"""Fits on a GPU agree with float64 fits on the CPU. Skipped without a card."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import objective, simulate

import jaxlogit as jl

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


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
