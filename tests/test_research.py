"""Many labels, recorded runs and Laplace's approximation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import assert_optimal, simulate
from scipy.special import expit, log_expit, logsumexp

import jaxlogit as jl

X, Y = simulate(300, 4)
X3, Y3 = simulate(300, 4, 3)
LABELS = X @ np.random.default_rng(0).normal(size=(4, 20)) + np.random.default_rng(1).logistic(size=(300, 20)) > 0


def test_each_label_gets_its_own_optimum():
    alphas = np.geomspace(0.01, 100, 20)
    fits = jl.fit(X, LABELS, multilabel=True, alpha=alphas)
    for at, alpha in enumerate(alphas):
        assert_optimal(fits[at], X, 1 * LABELS[:, at], 1e-6, alpha=alpha)
    assert_allclose(fits.predict_proba(X)[7], fits[7].predict_proba(X))
    offset = np.arange(6000).reshape(300, 20) / 3000
    assert_allclose(fits.predict_proba(X, offset=offset)[7], fits[7].predict_proba(X, offset=offset[:, 7]))
    with pytest.raises(ValueError, match="multilabel=True"):
        jl.fit(X, LABELS)
    with pytest.raises(ValueError, match="'x' in row 0, column 20"):
        jl.fit(X, pd.DataFrame(LABELS).assign(text="x"), multilabel=True)


def test_a_series_of_alphas_is_matched_to_the_labels_by_name():
    labels, alphas = pd.DataFrame(LABELS[:, :2], columns=["a", "b"]), pd.Series({"b": 9.0, "a": 1.0})
    assert jl.fit(X, labels, multilabel=True, alpha=alphas).alpha.tolist() == [1, 9]


def test_each_label_chooses_its_own_alpha():
    options = {"alphas": [100.0, 3.0, 0.1], "folds": np.arange(300) % 2}
    searches, one = (
        jl.cross_validate(X, LABELS, multilabel=True, **options),
        jl.cross_validate(X, LABELS[:, 5], **options),
    )
    assert_allclose(searches[5].scores, one.scores, rtol=1e-6)
    assert searches.alpha[5] == one.alpha and len(set(searches.alpha)) > 1
    assert_allclose(searches.fit[5].coef, one.fit.coef, atol=1e-6)


def test_a_run_records_its_iterates_and_can_keep_the_last():
    def run(rate, keep="last"):
        return jl.minimize(
            lambda w: w**2 / 2, 1.0, optax.sgd(rate), tol=0, max_steps=3, record=lambda w, _: w, keep=keep
        )

    runs = jax.vmap(run)(jnp.array([0.5, 3.0]))
    assert runs.recorded.tolist() == [[1, 0.5, 0.25, 0.125], [1, -2, 4, -8]] and runs.params.tolist() == [0.125, -8]
    assert jax.jit(lambda rate: run(rate, "best").params)(3.0) == -2


def test_a_fit_records_and_takes_a_key_as_its_seed():
    options = {"optimizer": optax.sgd(0.01), "batch_size": 50, "max_steps": 3, "tol": 0, "keep": "last"}
    by_key, by_number = (
        jl.fit(X, Y, seed=seed, record=lambda params, _: params.coef, **options) for seed in (jax.random.key(4), 4)
    )
    assert np.array_equal(by_key.recorded, by_number.recorded) and by_key.recorded.shape == (4, 4)
    assert not by_key.recorded[0].any() and np.allclose(by_key.recorded[-1], by_key.coef)


def test_laplace_agrees_with_quadrature():
    x, grid = X[:, :1], np.linspace(-3, 3, 2001)
    posterior = jl.laplace(x, Y, alpha=2.0, fit_intercept=False)
    logs = log_expit((2 * Y - 1)[:, None] * x * grid).sum(axis=0) - grid**2 + np.log(1 / np.pi) / 2
    density = np.exp(logs - logsumexp(logs))
    assert_allclose(posterior.log_evidence, logsumexp(logs) + np.log(0.003), atol=5e-3)
    assert_allclose(posterior.covariance[-1, -1], density @ grid**2 - (density @ grid) ** 2, rtol=0.02)
    ends = expit(np.interp([0.025, 0.975], np.cumsum(density), grid))
    assert_allclose(np.ravel(posterior.predict_interval([[1.0]])[1:]), ends, atol=3e-3)


def test_the_posterior_of_three_classes_has_no_free_shift_and_a_differentiable_evidence(x64):
    posterior = jl.laplace(X3, Y3, alpha=2.0)
    hessian = jl.analytic.hessian(posterior.fit.params, X3, Y3, alpha=2.0)
    centre = np.kron(np.eye(5), np.eye(3) - 1 / 3)
    assert_allclose(centre @ posterior.covariance @ centre, np.linalg.pinv(centre @ hessian @ centre, 1e-10), atol=1e-9)
    draws = posterior.sample(jax.random.key(0), 20_000)
    flat = np.concatenate([draws.intercept, np.reshape(draws.coef, (20_000, -1))], axis=1)
    assert_allclose(np.cov(flat.T), posterior.covariance, atol=0.04 * posterior.covariance.max())
    low, high = (jl.laplace(X3, Y3, alpha=2 + step).log_evidence for step in (-1e-3, 1e-3))
    slope = jax.jit(jax.grad(lambda alpha: jl.laplace(X3, Y3, alpha=alpha).log_evidence))(2.0)
    assert_allclose(slope, (high - low) / 2e-3, rtol=1e-5)
