"""`jl.fit` under jit and vmap."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import assert_same_fit, kkt_residual, newton_step, objective, simulate

import jaxlogit as jl

X, Y = simulate(150, 4)
CONVERGED, SEPARATED, INVALID = jl.Status.CONVERGED, jl.Status.SEPARATED, jl.Status.INVALID_INPUT


def lane(fits, index):
    return jax.tree.map(lambda array: array[index], fits)


def fit_lane(X, y, weight, offset, alpha, **options):
    return jl.fit(X, y, sample_weight=weight, offset=offset, alpha=alpha, **options)


@pytest.mark.parametrize(
    ("n_classes", "penalty", "own_X"),
    [
        (2, {}, True),
        (3, {}, False),
        (3, {"l1_ratio": 0.8, "bounds": (-0.4, None)}, True),
    ],
)
def test_every_lane_is_at_its_own_optimum(x64, n_classes, penalty, own_X):
    rng, alphas = np.random.default_rng(0), np.array([0.0, 0.5, 20.0])
    Xs, ys = map(np.stack, zip(*(simulate(150, 4, n_classes, seed) for seed in range(3)), strict=True))
    Xs = (Xs if own_X else Xs[[0, 0, 0]]) * [1, 1e4, 1e-3, 1] + [0, 0, 0, 2000]
    weights, offsets = rng.poisson(2, (3, 150)), rng.normal(size=(3, 150, 3) if n_classes > 2 else (3, 150)) / 3
    fit_all = jax.vmap(partial(fit_lane, n_classes=n_classes, **penalty), (0 if own_X else None, 0, 0, 0, 0))
    fits = jax.jit(fit_all)(Xs if own_X else Xs[0], ys, weights, offsets, alphas)
    assert fits.converged.all()
    for at in range(3):
        problem = {"alpha": alphas[at], "sample_weight": weights[at], "offset": offsets[at], **penalty}
        assert kkt_residual(lane(fits, at), Xs[at], ys[at], **problem) < 1e-8
        assert_allclose(fits.cost[at], objective(lane(fits, at), Xs[at], ys[at], **problem), rtol=1e-11)
        assert_same_fit(lane(fits, at), jl.fit(Xs[at], ys[at], **problem), 1e-8)


def test_hard_lanes_spoil_no_other_in_float32():
    ones = np.ones(150)
    fit_all = jax.jit(jax.vmap(lambda X, y, weight, alpha: jl.fit(X, y, sample_weight=weight, alpha=alpha)))

    def with_last(column):
        return np.column_stack([X[:, :3], column])

    first = np.arange(150) == 0
    lanes = {
        "plain": (X, Y, ones, 0, CONVERGED),
        "duplicate": (with_last(X[:, 0]), Y, ones, 0, CONVERGED),
        "nearly collinear": (with_last(X[:, 0] + 1e-3 * X[:, 3]), Y, ones, 0, CONVERGED),
        "outlier": (with_last(X[:, 3] + 1e6 * first), Y, ones, 0, CONVERGED),
        "padding of junk": (np.where(np.arange(150)[:, None] < 50, X, 1e15), Y, np.arange(150) < 50, 0, CONVERGED),
        "separable, with a penalty": (X, X[:, 0] > 0, ones, 1e-3, CONVERGED),
        "separable": (X, X[:, 0] > 0, ones, 0, SEPARATED),
        "partly separable": (with_last(Y * (np.arange(150) < 9)), Y, ones, 0, SEPARATED),
        "NaN in X": (with_last(np.where(first, np.nan, 1)), Y, ones, 0, INVALID),
        "label out of range": (X, np.where(first, 2, Y), ones, 0, INVALID),
        "NaN label": (X, np.where(first, np.nan, Y), ones, 0, INVALID),
        "one class": (X, 0 * Y, ones, 1, INVALID),
        "negative weight": (X, Y, 1 - 2 * first, 0, INVALID),
        "negative alpha": (X, Y, ones, -1, INVALID),
    }
    *inputs, expected = (np.array(column, np.float32) for column in zip(*lanes.values(), strict=True))
    fits = fit_all(*inputs)
    assert dict(zip(lanes, fits.status.tolist(), strict=True)) == dict(zip(lanes, expected, strict=True))
    assert fits.coef.dtype == np.float32 and fits.steps.max() < 80 and fits.coef[1, 3] == 0
    assert np.isnan(fits.coef[expected == INVALID]).all() and np.isfinite(fits.coef[expected != INVALID]).all()
    for at in np.flatnonzero(expected == CONVERGED):
        live = inputs[2][at] > 0
        gain = newton_step(lane(fits, at), inputs[0][at][live], inputs[1][at][live], alpha=inputs[3][at])[1]
        assert gain < 1e-6 * fits.cost[at]
    assert np.array_equal(fit_all(*(array[[0] * len(lanes)] for array in inputs)).coef[0], fits.coef[0])


@pytest.mark.parametrize(("p", "alpha"), [(50, 0.0), (140, 1.0)])
def test_lanes_on_shared_curvature(x64, p, alpha):
    X, y = simulate(3000, p)
    X[:, 0], y[:6] = np.arange(3000) < 6, [0, 1, 1, 1, 1, 1]
    weights = np.random.default_rng(0).poisson(1, (4, 3000))
    weights[:, :6], weights[3, 0] = 1, 0  # without that row, the rare column separates
    fit_all = jax.jit(jax.vmap(lambda X, weight: jl.fit(X, y, sample_weight=weight, alpha=alpha), (None, 0)))
    fits = fit_all(X, weights)
    assert fits.status.tolist() == [CONVERGED] * 3 + [CONVERGED if alpha else SEPARATED]
    for at in np.flatnonzero(fits.converged):
        assert newton_step(lane(fits, at), X, y, alpha, weights[at])[1] < 1e-8 * fits.cost[at]


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_a_shared_X_is_not_copied_and_keeps_its_precision_on_a_gpu(l1_ratio):
    X, y = simulate(4000, 36)

    def slope(X, weight):
        return jl.fit(X, y, sample_weight=weight, alpha=1.0, l1_ratio=l1_ratio).coef[0]

    traced = jax.jit(jax.vmap(jax.value_and_grad(slope, 1), (None, 0))).trace(X, np.ones((500, 4000)))
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 500 * 4 * X.size / 5
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line and "xf32>" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_concrete_data_keep_their_labels_names_and_digits():
    frame = pd.DataFrame(X * [100, 1, 1, 1] + [1.7e9, 0, 0, 0], columns=["time", "a", "b", "c"])
    labels, alphas = np.where(Y, "yes", "no"), jnp.array([[0.5, 1.0], [2.0, 4.0]])
    fits = jax.vmap(jax.vmap(lambda alpha: jl.fit(frame, labels, alpha=alpha, history=True, max_steps=30)))(alphas)
    fits, exact = pickle.loads(pickle.dumps(fits)), jl.fit(frame, labels, alpha=2.0)
    one = lane(fits, (1, 0))
    assert_allclose(one.coef, exact.coef, rtol=1e-4)
    assert_allclose(fits.predict_proba(frame.iloc[:, ::-1])[1, 0], exact.predict_proba(frame), atol=1e-5)
    assert np.array_equal(one.predict(frame), exact.predict(frame))
    assert one.history.cost[one.steps] == one.cost < one.history.cost[0] and np.isnan(one.history.cost[-1])
    assert np.spacing(abs(np.float32(one.intercept))) > 0.1  # so `params` alone are no optimum
    assert "2 x 2 logistic regressions on 150 rows: 4 ROUNDED" in str(fits) and "time" in str(one)


def test_an_optimizer_of_ones_own_and_labels_that_are_not_positions():
    def fit_at(rate, y):
        return jl.fit(X, y, classes=[1, -1], alpha=1.0, optimizer=optax.sgd(rate), max_steps=200)

    fits = jax.jit(jax.vmap(fit_at, (0, None)))(jnp.array([1e-5, 2e-2, 10]), 2 * Y - 1)
    assert fits.status.tolist() == [jl.Status.MAX_STEPS, CONVERGED, jl.Status.DIVERGED]
    assert_allclose(fits.coef[1], -jl.fit(X, Y, alpha=1.0).coef, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda traced: jl.fit(X, Y, max_steps=traced[0]), "max_steps cannot be traced"),
        (lambda traced: jl.fit(X, Y, sample_weight=traced), r"sample_weight has shape \(3,\)"),
        (lambda traced: jl.fit(X, Y, alpha=traced), "expected one number"),
        (lambda traced: jl.fit(X, traced), "X has 150 rows"),
        (lambda traced: jl.fit(traced, Y), r"expected \(rows, columns\)"),
        (lambda traced: jl.fit(X, jnp.ones((150, 2)) * traced[0]), "two columns"),
        (lambda traced: jl.fit(X * np.nan, Y, alpha=traced[0]), "missing value"),
    ],
)
def test_what_can_be_checked_while_tracing_is(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, jnp.ones(3))


def test_leaving_out_an_aliased_column_loses_no_progress():
    fit = jax.jit(lambda X: jl.fit(X, Y, history=True, max_steps=30))(np.c_[X, X[:, 0] - X[:, 1]])
    costs = np.asarray(fit.history.cost[: fit.steps + 1])
    assert fit.converged and fit.coef[-1] == 0 and np.diff(costs).max() < 1e-5 * costs[-1]
