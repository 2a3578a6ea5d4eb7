"""A loss of one's own, through every interface, against R, statsmodels and the default loss."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import assert_same_fit, simulate

import jaxlogit as jl
from jaxlogit.formula import logit
from jaxlogit.losses import cloglog, cross_entropy, probit

R = json.loads(Path(__file__).with_name("family_values.json").read_text())
X, Y = simulate(300, 4)
X3, Y3 = simulate(300, 4, 3)


def robust(scores, targets, q=0.7):
    return (1 - jnp.exp(-q * cross_entropy(scores, targets))) / q


def probit_residuals(fit, X, y):
    """Minus the derivative of each row's loss by its score."""
    sign, s = 2 * y - 1, X @ np.asarray(fit.coef, float) + float(fit.intercept)
    return sign * np.exp(scipy.stats.norm.logpdf(s) - scipy.stats.norm.logcdf(sign * s))


@pytest.mark.parametrize("name", ["probit", "cloglog"])
def test_tables_of_other_links_match_r(name):
    table = logit(
        "case ~ age + parity + induced + spontaneous", pd.DataFrame(R["infert"]), loss=getattr(jl.losses, name)
    )
    for column, expected in R[name].items():
        assert_allclose(getattr(table, column), expected, rtol=1e-6, err_msg=column)
    with pytest.raises(ValueError, match="no log-odds"):
        table.odds_ratios()


def test_the_links_are_right_in_the_tails(x64):
    s = np.array([-1e4, -300, -40, -6, 0, 6, 40, 300])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda s: probit(s[None], jnp.ones(1))[0])))(s)
    assert_allclose(value, -scipy.special.log_ndtr(s), rtol=1e-9, atol=1e-300)
    assert_allclose(slope, -np.sqrt(2 / np.pi) / scipy.special.erfcx(-s / np.sqrt(2)), rtol=1e-7, atol=1e-300)
    assert_allclose(cloglog(s[:3], np.ones(3)), -s[:3], rtol=1e-12)
    assert_allclose(cloglog(s[3:6], np.ones(3)), -np.log(-np.expm1(-np.exp(s[3:6]))), rtol=1e-9, atol=1e-170)
    assert_allclose(cloglog(s[3:6], np.zeros(3)), np.exp(s[3:6]), rtol=1e-12)


@pytest.mark.parametrize(
    ("data", "loss"), [((X, Y), optax.sigmoid_binary_cross_entropy), ((X3, Y3), optax.softmax_cross_entropy)]
)
def test_the_losses_of_optax_give_the_default_fit_and_sandwich_errors(data, loss):
    assert_same_fit(jl.fit(*data, loss=loss, alpha=1.0), jl.fit(*data, alpha=1.0), 1e-7)
    assert_allclose(jl.infer(*data, loss=loss).std_err, jl.infer(*data, covariance="HC0").std_err, rtol=1e-6)
    assert "a loss of its own" in repr(jl.infer(*data, loss=loss))
    with pytest.raises(ValueError, match="not known to be a likelihood"):
        jl.infer(*data, loss=loss, covariance="classical")


def test_a_loss_that_is_not_convex_ends_at_a_local_minimum_and_grad_reaches_what_it_closes_over(x64):
    y = np.where(np.arange(300) % 9, Y, 1 - Y)

    def cost(theta, q):
        return jl.cost(jl.Params(theta[1:], theta[0]), X, y, alpha=1.0, loss=lambda s, t: robust(s, t, q))

    fit = jl.fit(X, y, alpha=1.0, loss=robust)
    theta = np.r_[fit.intercept, fit.coef]
    slope, (hessian, by_q) = jax.jit(lambda *at: (jax.grad(cost)(*at), jax.jacfwd(jax.grad(cost), (0, 1))(*at)))(
        theta, 0.7
    )
    assert fit.converged and np.abs(slope).max() < 1e-7 and np.linalg.eigvalsh(hessian).min() > 0
    found = jax.jit(jax.grad(lambda q: jl.fit(X, y, alpha=1.0, loss=lambda s, t: robust(s, t, q)).coef[0]))(0.7)
    assert_allclose(found, -np.linalg.solve(hessian, by_q)[1], rtol=1e-6)


def test_a_loss_follows_the_values_that_it_closes_over():
    for weight in 2.0, np.float64(5):
        fit = jl.fit(X, Y, loss=lambda s, t, weight=weight: (1 + (weight - 1) * t) * cross_entropy(s, t))
        assert_same_fit(fit, jl.fit(X, Y, sample_weight=np.where(Y, weight, 1)), 1e-7)


def test_probit_goes_through_paths_searches_streams_and_resamples():
    expected = sm.Probit(Y, sm.add_constant(X)).fit(disp=False).params
    stream = jl.fit_stream([(X[:100], Y[:100]), (X[100:], Y[100:])], loss=probit)
    assert_allclose(np.r_[stream.intercept, stream.coef], expected, atol=1e-6)
    search = jl.cross_validate(X, Y, loss=probit, l1_ratio=1.0, alphas=[30.0, 3.0], folds=2)
    for fit in search.path:
        pull = probit_residuals(fit, X, Y) @ X / fit.alpha
        assert_allclose(pull, np.where(fit.coef == 0, np.clip(pull, -1, 1), np.sign(fit.coef)), atol=1e-6)
    assert_allclose(fit.predict_proba(X), scipy.stats.norm.cdf(fit.scores(X)), rtol=1e-9)
    boot = jl.bootstrap(X, Y, loss=probit, n_resamples=40)
    assert_allclose(boot.coef[7], jl.fit(X, Y, loss=probit, sample_weight=boot.weights(7)).coef, atol=1e-5)


@pytest.mark.parametrize("form", [np.float32, scipy.sparse.csr_array])
def test_probit_reaches_the_optimum_of_a_larger_problem(form):
    X, y = simulate(20_000, 150)
    X = form(X * (np.abs(X) > 1))
    fit = jl.fit(X, y, loss=probit, alpha=1.0)
    assert fit.converged
    # The curvature along any direction is over 1,000, so this bounds the cost above the optimum.
    assert np.sum((probit_residuals(fit, X, y) @ X - fit.coef) ** 2) / 2000 < 1e-7 * fit.cost


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("probit", "such as jl.losses.probit"),
        (lambda s, t: jnp.sum((s - t) ** 2), "for one row it gives"),
        (lambda s, t: -t * jnp.log(s), "not finite"),
        (lambda s, t: jnp.maximum(0, 1 - (2 * t - 1) * s), "no curvature"),
        (lambda s, t: jnp.logaddexp(0, -t * s), "Targets are 0 and 1"),
    ],
)
def test_a_loss_that_cannot_be_fitted_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        jl.fit(X, Y, loss=loss)
