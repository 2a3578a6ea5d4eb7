"""Derivatives through the optimum, against finite differences of untraced fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import simulate

import jaxlogit as jl

pytestmark = pytest.mark.usefixtures("x64")


def summary(fit, X):
    """One number that depends on every output."""
    return (jl.scores(fit.params, X[:7]) ** 2).sum() + fit.intercept.sum() + fit.cost / 10


def difference(function, at, step=1e-5):
    return (function(at + step) - function(at - step)) / (2 * step)


@pytest.mark.parametrize(("n_classes", "kinked"), [(2, True), (3, False), (4, True)])
def test_every_input_forwards_and_backwards(n_classes, kinked):
    (X, y), rng = simulate(150, 4, n_classes), np.random.default_rng(1)
    inputs = {
        "X": X * [1, 30, -10, 1] + [0, 0, 5, 0],
        "sample_weight": rng.uniform(0.5, 8, 150),
        "offset": rng.normal(size=(150, n_classes) if n_classes > 2 else 150) / 4,
        "alpha": np.array(12.0),
        "penalty_factor": np.array([1.0, 0.5, 1.5, 6.0]),
    } | ({"l1_ratio": np.array(0.7), "bounds": (np.array(-0.002), None)} if kinked else {})

    def outcome(inputs):
        return summary(jl.fit(y=y, **inputs), X)

    if kinked:
        coef = jl.fit(y=y, **inputs).coef
        assert (coef == 0).any() and (coef == -0.002).any() and (coef > 0).any()
    along_all = jax.tree.map(lambda array: rng.normal(size=array.shape), inputs)
    backward, forward = jax.jit(lambda at: (jax.grad(outcome)(at), jax.jvp(outcome, (at,), (along_all,))[1]))(inputs)
    total = 0
    for name, along in along_all.items():
        expected = difference(
            lambda t, name=name, along=along: outcome(
                inputs | {name: jax.tree.map(lambda a, b: a + t * b, inputs[name], along)}
            ),
            0.0,
            1e-6,
        )
        assert_allclose(np.vdot(*jax.tree.leaves((backward[name], along))), expected, rtol=2e-5, err_msg=name)
        total += expected
    assert_allclose(forward, total, rtol=2e-5)


def test_a_failed_fit_has_no_derivative_and_spoils_no_other():
    X, y = simulate(150, 4)
    labels, alphas = np.stack([y, y[::-1], X[:, 0] > 0, 2 * y]), np.array([0.5, 3.0, 0.0, 1.0])

    def slope(alpha, y):
        return jl.fit(X, y, alpha=alpha).coef[0]

    def sum_of_converged(extra):
        fits = jax.vmap(lambda alpha, y: jl.fit(X, y, alpha=alpha + extra))(alphas, labels)
        return jnp.where(fits.converged, fits.coef[:, 0], 0).sum()

    expected = [difference(lambda alpha, at=at: slope(alpha, labels[at]), alphas[at]) for at in (0, 1)]
    for derivative in (jax.grad, jax.jacfwd):
        assert_allclose(jax.jit(jax.vmap(derivative(slope)))(alphas, labels), [*expected, np.nan, np.nan], rtol=1e-6)
    assert_allclose(jax.grad(sum_of_converged)(0.0), sum(expected), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_lasso_on_every_dummy_of_a_factor(dtype):
    X, y = simulate(150, 4)
    X[:, :2] = np.eye(2)[1 * (X[:, 1] > 0)]

    def loss(alpha):
        return jl.cross_entropy(jl.fit(X, y, alpha=alpha, l1_ratio=1.0).params, X, y)

    expected = difference(loss, 1.0)
    with jax.enable_x64(dtype == np.float64):
        assert_allclose(jax.grad(loss)(1.0), expected, rtol=1e-3)


def test_a_weak_ridge_shares_the_derivative_between_equal_columns_under_bounds():
    X, y = simulate(2000, 3)
    X[:, 1] = X[:, 0]
    with jax.enable_x64(False):
        slope = jax.jacfwd(lambda w: jl.fit(X, y, alpha=1e-4, bounds=(-10, 10), offset=w * X[:, 0]).coef)(0.0)
    assert_allclose(slope, [-0.5, -0.5, 0], atol=0.05)


def test_second_derivatives_beside_an_aliased_column():
    X, y = simulate(150, 4)
    X[:, 3] = X[:, 2]

    def outcome(alpha, max_steps=None):
        return summary(jl.fit(X, y, alpha=alpha, penalty_factor=[1, 1, 0, 0], max_steps=max_steps), X)

    second = jax.hessian(outcome)
    assert_allclose(second(2.0), (outcome(2.001) - 2 * outcome(2.0) + outcome(1.999)) / 1e-6, rtol=1e-4)
    assert np.isnan(second(2.0, 1))


@pytest.mark.parametrize(
    ("sparse", "l1_ratio"),
    [(True, 0.0), (False, 1.0)],
    ids=["sparse ridge", "wide lasso"],
)
def test_a_large_hessian_is_never_formed(sparse, l1_ratio):
    X, y = simulate(120, 20_000)
    X = scipy.sparse.csr_array(X * (X > 2.5)) if sparse else X

    def outcome(alpha):
        return summary(jl.fit(X, y, alpha=alpha, l1_ratio=l1_ratio, tol=1e-14), X)

    compiled = jax.jit(jax.grad(outcome)).lower(8.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 20_000**2 / 20
    assert_allclose(compiled(8.0), difference(outcome, 8.0, 1e-3), rtol=1e-3)
