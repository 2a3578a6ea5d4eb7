"""What Optax, scikit-learn and JAX promise their users, kept by jaxlogit's parts."""

import jax
import jax.numpy as jnp
import optax
import pytest
import sklearn.linear_model
from numpy.testing import assert_allclose
from oracle import simulate
from sklearn.model_selection import KFold

import jaxlogit as jl
from jaxlogit.preparation import placement
from jaxlogit.sklearn import LogisticRegressionCV

X, Y = simulate(300, 4)
LASSO = jl.optim.Penalty(l1=1.0)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (jl.optim.newton(), [3, 0.5]),
        (jl.optim.preconditioned_lbfgs(), [3, 0.5]),
        (jl.optim.orthant_lbfgs(LASSO), [2, 0]),
        (jl.optim.proximal_newton(LASSO, lambda w: jnp.eye(2)), [2, 0]),
    ],
)
def test_our_optimizers_run_in_the_documented_loop_of_optax(optimizer, expected):
    def cost(w, target):
        return 1 + jnp.sum((w - target) ** 2) / 2

    @jax.jit
    def step(w, state, target):
        value, grad = optax.value_and_grad_from_state(cost)(w, target, state=state)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=cost, target=target)
        return optax.apply_updates(w, updates), state

    w, state = jnp.ones(2), jax.tree.map(jnp.asarray, optimizer.init(jnp.ones(2)))
    for _ in range(4):
        w, state = step(w, state, jnp.array([3.0, 0.5]))
    assert_allclose(w, expected, atol=1e-5)


def test_within_orthant_passes_extra_arguments_on():
    optimizer, w = jl.optim.within_orthant(optax.polyak_sgd(), LASSO), jnp.ones(1)
    assert optimizer.update(jnp.ones(1), optimizer.init(w), w, value=1.0)[0] == -0.5  # value / slope


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
        optax.contrib.sophia(0.1),
        optax.MultiSteps(optax.polyak_sgd(), 2),
    ],
)
def test_optimizers_with_needs_of_their_own_run(optimizer):
    run = jl.minimize(lambda w: jnp.sum(jnp.cosh(w - 1) - 1), jnp.zeros(2), optimizer, tol=0, max_steps=300)
    assert_allclose(run.params, 1, atol=2e-3)


def test_lookahead_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="fast and a slow copy"):
        jl.fit(X, Y, optimizer=optax.lookahead(optax.sgd(0.1), 5, 0.5))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("scoring", ["f1_macro", "top_k_accuracy", "roc_auc_ovo"])
def test_scorers_are_told_of_a_class_that_a_fold_lacks(scoring):
    X, y = simulate(300, 4, 3)
    y[[0, 110]], options = 3, {"Cs": [0.1, 1.0], "cv": KFold(3), "scoring": scoring, "use_legacy_attributes": False}
    theirs = sklearn.linear_model.LogisticRegressionCV(solver="newton-cholesky", tol=1e-10, l1_ratios=[0], **options)
    assert_allclose(LogisticRegressionCV(**options).fit(X, y).scores_, theirs.fit(X, y).scores_, rtol=1e-6)


def test_a_jitted_function_can_close_over_the_rows_that_it_predicts():
    fit, rows = jl.fit(X, Y), jnp.asarray(X)
    assert_allclose(jax.jit(lambda scale: scale * fit.predict_proba(rows))(2.0), 2 * fit.predict_proba(X), rtol=1e-5)


def test_a_backend_without_float64_is_refused(monkeypatch):
    assert placement._has_float64("cpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "metal")
    with pytest.raises(ValueError, match="needs float64"):
        jl.fit(X, Y)
