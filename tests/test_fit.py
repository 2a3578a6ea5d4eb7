"""The default fit finds the optimum, as other programs and an exact Newton step confirm."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_optimal, assert_same_fit, newton_step, objective, simulate
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl
from jaxlogit.preparation import placement
from jaxlogit.solver import passes

R = json.loads(Path(__file__).with_name("reference_values.json").read_text())
pytestmark = pytest.mark.usefixtures("either_precision")


@pytest.mark.parametrize("name", ["mtcars", "infert", "infert_with_offset", "menarche_counts"])
def test_coefficients_match_r_glm(name):
    case = R[name]
    fit = jl.fit(case["X"], case["y"], sample_weight=case["weight"], offset=case["offset"])
    assert_allclose(np.r_[fit.intercept, fit.coef], case["estimate"], rtol=1e-9)


def test_many_classes_match_r_multinom():
    case = R["housing"]
    fit = jl.fit(case["X"], case["y"], sample_weight=case["weight"])
    table = np.vstack([fit.intercept, fit.coef])
    assert_allclose(table[:, 1:] - table[:, :1], case["estimate"], atol=1e-6)
    assert_allclose(table.sum(axis=1), 0, atol=1e-12)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_the_objective_is_scikit_learns(load):
    X, y = load(return_X_y=True)
    strength = {"alpha": 4.0} if "alpha" in LogisticRegression().get_params() else {"C": 0.25}
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-13, **strength).fit(X, y)
    fit = jl.fit(X, y, alpha=4.0)
    assert_allclose(fit.coef, peer.coef_.T.squeeze(), rtol=1e-6, atol=1e-9)
    assert (fit.predict(X) == peer.predict(X)).all()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_every_option_together(classes, fit_intercept):
    X, y = simulate(classes=classes)
    rng = np.random.default_rng(1)
    options = {
        "alpha": 3.0,
        "sample_weight": rng.random(300),
        "offset": rng.normal(size=300 if classes == 2 else (300, 3)),
        "penalty_factor": np.array([0, 1, 2, 50.0]),
        "fit_intercept": fit_intercept,
    }
    fit = jl.fit(X + 3, y, **options)
    assert np.abs(newton_step(fit, X + 3, y, **options)[0]).max() < 1e-9
    assert_allclose(fit.cost, objective(fit, X + 3, y, **options), rtol=1e-12)
    assert fit_intercept or not np.any(fit.intercept)


def test_an_intercept_alone():
    assert_allclose(jl.fit(np.zeros((10, 0)), [1] * 7 + [0] * 3).intercept, np.log(7 / 3))


def test_results_follow_the_kind_of_input(either_precision):
    X, y = simulate()
    host, device = jl.fit(X, y), jl.fit(jnp.asarray(X), jnp.asarray(y))
    assert isinstance(host.coef, np.ndarray) and host.predict_proba(X).dtype == np.float64
    assert isinstance(device.coef, jax.Array) and device.coef.dtype == (np.float64 if either_precision else np.float32)
    assert_same_fit(host, device, 1e-6)
    for predict in (host.predict_proba, device.predict_proba, jax.jit(host.predict_proba)):
        assert isinstance(predict(jnp.asarray(X)), jax.Array)
        assert_allclose(predict(jnp.asarray(X)), host.predict_proba(X), rtol=1e-5)


def test_a_fit_with_an_offset_needs_one_to_predict():
    X, y = simulate()
    fit = jl.fit(X, y, offset=X[:, 0])
    with pytest.raises(ValueError, match="offset"):
        fit.predict(X)
    assert_allclose(fit.predict_proba(X, offset=X[:, 0]), jl.fit(X, y).predict_proba(X), rtol=1e-9)


@pytest.mark.parametrize("factor", [1, 1.1, 1e6])
def test_any_start_leads_to_the_optimum(factor):
    X, y = simulate()
    best = jl.fit(X, y)
    again = jl.fit(X, y, init=jl.Params(factor * best.coef, best.intercept))
    assert_same_fit(again, best)
    assert factor != 1 or again.steps <= 1


def test_history_follows_the_cost_down():
    X, y = simulate()
    fit = jl.fit(100 * X + 50, y, history=True)
    assert len(fit.history.cost) == len(fit.history.gradient_norm) == fit.steps + 1
    assert np.all(np.diff(fit.history.cost) <= 1e-12) and fit.history.cost[-1] == fit.cost
    assert_allclose(fit.history.gradient_norm[0], np.linalg.norm((y.mean() - y) @ (100 * X + 50)))


def test_a_step_budget_that_falls_short_warns():
    X, y = simulate()
    with pytest.warns(jl.ConvergenceWarning, match="max_steps"):
        fit = jl.fit(X, y, max_steps=1)
    assert (fit.status, fit.steps, fit.converged) == (jl.Status.MAX_STEPS, 1, False)
    assert jl.fit(X, y).cost < fit.cost < 300 * np.log(2)


def test_failure_of_the_default_solver_raises_with_the_last_iterate(monkeypatch):
    monkeypatch.setattr("jaxlogit.fitting.default.MAX_STEPS", 2)
    with pytest.raises(jl.ConvergenceError) as caught:
        jl.fit(*simulate())
    assert pickle.loads(pickle.dumps(caught.value)).fit.steps == 2


def test_a_looser_tolerance_is_met_sooner():
    X, y = simulate()
    rough = jl.fit(X, y, tol=1e-3)
    assert_optimal(rough, X, y, tolerance=1e-3)
    assert rough.steps < jl.fit(X, y).steps


def test_a_fit_prints_briefly_and_survives_pickling():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    fit = pickle.loads(pickle.dumps(jl.fit(X, np.where(y, "benign", "malignant"), alpha=1.0)))
    assert all(part in repr(fit) for part in ("CONVERGED", "the event is 'malignant'", "mean radius"))
    assert len(repr(fit).splitlines()) < 20
    assert fit.predict(X[:1]).tolist() == ["malignant"]


def test_similar_fits_share_compiled_code(compilations):
    jl.fit(*simulate(500, 4))
    compilations.clear()
    for seed, n in enumerate(range(100, 2100, 20)):
        weight = None if seed % 2 else np.arange(n)
        assert jl.fit(*simulate(n, 4, seed=seed), alpha=seed % 3, sample_weight=weight).converged
    assert len(compilations) <= 1 and len(jax.live_arrays()) < 200


@pytest.mark.parametrize(("shape", "l1_ratio"), [((4000, 100, 5), 0), ((200, 6000), 1), ((100, 6000, 3), 1)])
def test_float32_products_are_never_left_to_tf32(monkeypatch, shape, l1_ratio):
    lines, jit = [], passes.compiled

    def lowering(function, *options):
        def lower(*arguments, **static):
            traced = jit(function, *options).trace(*arguments, **static)
            lines.extend(traced.lower(lowering_platforms=("cuda",)).as_text().splitlines())
            return jit(function, *options)(*arguments, **static)

        return lower

    monkeypatch.setattr(passes, "compiled", lowering)
    monkeypatch.setattr(placement, "_is_on_host", lambda data: False)
    jl.fit(*simulate(*shape), alpha=1.0, l1_ratio=l1_ratio)
    products = [line for line in lines if "dot_general" in line and "xf32>" in line]
    assert products and all("HIGHEST" in line for line in products)
