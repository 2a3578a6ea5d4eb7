"""The pure functions: identities from the textbook, and values far into the tails."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from oracle import objective, simulate
from scipy.special import expit, softmax

import jaxlogit as jl

N, P, K = 7, 3, 4
pytestmark = pytest.mark.usefixtures("x64")
any_score = st.floats(-700, 700)
gradient, hessian_of, cost = jax.jit(jax.grad(jl.cost)), jax.jit(jax.hessian(jl.cost)), jax.jit(jl.cost)


def numbers(shape, low, high):
    return arrays(np.float64, shape, elements=st.floats(low, high).map(lambda x: x if abs(x) > 1e-20 else 0.0))


@st.composite
def problems(draw, n_classes=None):
    shape = () if (n_classes or draw(st.sampled_from([2, K]))) == 2 else (K,)
    params = jl.Params(draw(numbers((P, *shape), -3, 3)), draw(numbers(shape, -3, 3)))
    y = draw(arrays(np.int64, N, elements=st.integers(0, K - 1)) if shape else numbers(N, 0, 1))
    options = {
        "alpha": draw(numbers((), 0, 10)),
        "l1_ratio": draw(numbers((), 0, 1)),
        "sample_weight": draw(numbers(N, 0, 5)),
        "offset": draw(numbers((N, *shape), -5, 5)),
        "penalty_factor": draw(numbers(P, 0, 2)),
    }
    return params, draw(numbers((N, P), -10, 10)), y, options


def stacked(params):
    return np.concatenate([np.asarray(params.intercept)[None], params.coef])


@given(problems(n_classes=2))
def test_gradient_is_the_sum_of_residuals_times_rows(problem):
    params, X, y, _ = problem
    rows = np.column_stack([np.ones(N), X])
    f = expit(rows @ stacked(params))
    assert np.all(np.abs(stacked(gradient(params, X, y)) - (f - y) @ rows) <= 1e-12 * ((f + y) @ np.abs(rows)))


@given(problems())
def test_gradient_equals_the_analytic_one_with_every_option(problem):
    params, X, y, options = problem
    size = options["sample_weight"] @ np.abs(np.column_stack([np.ones(N), X])) + 8 * options["alpha"]
    difference = stacked(gradient(params, X, y, **options)) - stacked(jl.analytic.gradient(params, X, y, **options))
    assert np.all(np.abs(difference.T) <= 1e-12 * size)


@given(problems())
def test_hessian_equals_its_formula_and_is_positive_semidefinite(problem):
    params, X, y, options = problem
    blocks, width = hessian_of(params, X, y, **options), np.size(params.intercept)
    autodiff = np.block([[np.reshape(blocks[i][j], (width * P ** (1 - i), -1)) for j in (1, 0)] for i in (1, 0)])
    formula = np.asarray(jl.analytic.hessian(params, X, y, **options))
    size = 1 + np.abs(formula).max()
    assert_allclose(autodiff, formula, rtol=0, atol=1e-12 * size)
    assert np.linalg.eigvalsh(autodiff).min() >= -1e-12 * size


@given(any_score)
def test_sigmoid_is_symmetric(s):
    assert abs(1 - jl.sigmoid(s) - jl.sigmoid(-s)) <= 3e-16
    assert_allclose(jl.sigmoid(s), expit(s), rtol=1e-14)


@given(any_score)
def test_sigmoid_derivative_is_f_times_one_minus_f(s):
    assert_allclose(jax.grad(jl.sigmoid)(s), expit(s) * expit(-s), rtol=1e-13)


@given(problems(), st.floats(0, 1), st.integers(0, 100))
def test_cost_is_convex(problem, share, seed):
    here, X, y, options = problem
    rng = np.random.default_rng(seed)
    there = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), here)
    between = jax.tree.map(lambda a, b: share * a + (1 - share) * b, here, there)
    chord = share * cost(here, X, y, **options) + (1 - share) * cost(there, X, y, **options)
    assert cost(between, X, y, **options) <= chord * (1 + 1e-12) + 1e-300


@given(problems(n_classes=2), numbers(P, -2, 2))
def test_two_class_softmax_equals_the_sigmoid(problem, shift):
    params, X, y, _ = problem
    both = jl.Params(np.column_stack([shift, shift + params.coef]), np.array([0, params.intercept]))
    assert_allclose(jl.predict_proba(both, X)[:, 1], jl.predict_proba(params, X), rtol=1e-12)
    assert_allclose(cost(both, X, np.column_stack([1 - y, y])), cost(params, X, y), rtol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
def test_values_match_scipy(classes):
    X, y = simulate(20, 3, classes)
    rng, shape = np.random.default_rng(1), () if classes == 2 else (classes,)
    params = jl.Params(rng.normal(size=(3, *shape)), rng.normal(size=shape))
    weight, offset, factor = rng.random(20), rng.normal(size=(20, *shape)), np.array([0, 1, 2.0])
    s = X @ params.coef + params.intercept + offset
    assert_allclose(jl.scores(params, X, offset=offset), s)
    assert_allclose(jl.predict_proba(params, X, offset=offset), softmax(s, axis=1) if shape else expit(s))
    assert_allclose(jl.predict(params, X, offset=offset), s.argmax(axis=1) if shape else s >= 0)
    assert_allclose(jl.log_likelihood(params, X, y), -objective(params, X, y))
    assert_allclose(jl.likelihood(params, X, y), math.exp(-objective(params, X, y)))
    options = {"sample_weight": weight, "offset": offset, "penalty_factor": factor}
    expected = objective(params, X, y, alpha=3 * 0.75, **options) + 3 * 0.25 * np.sum(factor * np.abs(params.coef.T))
    assert_allclose(jl.cost(params, X, y, alpha=3, l1_ratio=0.25, **options), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("as_softmax", [False, True])
@pytest.mark.parametrize("label", [0, 1])
def test_cost_gradient_and_curvature_are_right_in_the_tails(dtype, as_softmax, label):
    def loss(s):
        params = jl.Params(jnp.array([[0, s]]), 0.0) if as_softmax else jl.Params(s[None], 0.0)
        return jl.cross_entropy(params, jnp.ones((1, 1), dtype), jnp.array([label]))

    s, sign = np.array([0, 40, -40, 1e4, -1e4]), 1 - 2 * label
    found = [jax.jit(jax.vmap(f))(s.astype(dtype)) for f in (loss, jax.grad(loss), jax.grad(jax.grad(loss)))]
    expected = [np.logaddexp(0, sign * s), sign * expit(sign * s), expit(s) * expit(-s)]
    assert {values.dtype for values in found} == {np.dtype(dtype)}
    assert_allclose(found, expected, rtol=20 * np.finfo(dtype).eps)


def test_a_score_of_zero_predicts_the_event():
    assert jl.predict(jl.Params(np.ones(1), 0.0), np.array([[0.0], [-1e-300]])).tolist() == [1, 0]


@pytest.mark.parametrize("classes", [2, 3])
def test_functions_transform_with_strict_promotion(classes):
    X, y = simulate(20, 3, classes)
    shape = () if classes == 2 else (classes,)
    params = jl.Params(np.random.default_rng(2).normal(size=(3, *shape)), np.zeros(shape))
    with jax.numpy_rank_promotion("raise"):
        by_row = jax.jit(jax.vmap(jl.cross_entropy, (None, 0, 0)))(params, X, y)
        by_X = jax.grad(jl.cost, argnums=1)(params, X, y)
        by_alpha = jax.vmap(lambda alpha: jl.cost(params, X, y, alpha=alpha))(np.array([0.0, 2.0]))
    assert_allclose(by_row.sum(), objective(params, X, y))
    assert_allclose(by_alpha, [objective(params, X, y, alpha=alpha) for alpha in (0, 2)])
    residual = jl.predict_proba(params, X) - (np.eye(classes)[y] if shape else y)
    assert_allclose(by_X, residual.reshape(20, -1) @ params.coef.reshape(3, -1).T, atol=1e-14)


@pytest.mark.parametrize(
    ("shape", "y"),
    [
        ((), [0, 2]),
        ((), [-1, 1]),
        ((), [np.nan, 1]),
        ((3,), [0, 3]),
        ((3,), [-1, 0]),
        ((3,), [0.5, 1]),
        ((3,), [[1, 1, 0]] * 2),
    ],
)
def test_a_label_out_of_range_makes_the_cost_nan(shape, y):
    assert np.isnan(cost(jl.Params(np.ones((1, *shape)), 0.0), np.ones((2, 1)), np.array(y)))


def test_shapes_never_broadcast_silently():
    (X, y), params = simulate(5, 2), jl.Params(np.ones(2), 0.0)
    assert jl.cost(params, X, y[:, None], sample_weight=np.ones((5, 1))) == jl.cost(params, X, y)
    for name, value in {"offset": np.ones((5, 5)), "sample_weight": np.ones(1), "penalty_factor": np.ones(3)}.items():
        with pytest.raises(ValueError, match=name):
            jl.cost(params, X, y, **{name: value})
    with pytest.raises(ValueError, match="y has shape"):
        jl.cost(params, X, y[:1])


def test_products_ask_for_full_precision():
    X, y = simulate(5, 2, 3)
    text = gradient.lower(jl.Params(np.ones((2, 3), np.float32), 0.0), X.astype(np.float32), y).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_solver_takes_its_gradient_and_curvature_from_the_loss():
    def probit(s, y):
        return -y * jax.scipy.special.log_ndtr(s) - (1 - y) * jax.scipy.special.log_ndtr(-s)

    X, y = simulate(300, 4)
    fit, expected = jl.fit(X, y, loss=probit), sm.Probit(y, sm.add_constant(X)).fit(disp=False)
    np.testing.assert_allclose(np.r_[fit.intercept, fit.coef], expected.params, atol=1e-8)
    assert fit.converged and fit.steps < 8  # with the logistic curvature it would not be Newton's method
