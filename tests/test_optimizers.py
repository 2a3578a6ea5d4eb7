"""Optax optimizers in `jl.fit` and `jl.minimize`, and the project's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import assert_optimal, objective, simulate
from scipy.special import expit

import jaxlogit as jl

X, Y = simulate()
ROWS = np.column_stack([np.ones(300), X])
OPTIMIZERS = {
    "sgd": optax.sgd(0.01),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "chain": optax.chain(optax.clip_by_global_norm(50.0), optax.sgd(optax.linear_schedule(0, 0.005, 9), momentum=0.5)),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30)),
    "by leaf": optax.partition({"w": optax.adam(0.05), "b": optax.sgd(0.01)}, jl.Params("w", "b")),
    "newton": jl.optim.newton(),
    "damped newton": optax.chain(jl.optim.newton(), optax.scale(0.5)),
    "own lbfgs": jl.optim.preconditioned_lbfgs(),
}


def rosenbrock(w):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_reaches_the_optimum(name):
    assert_optimal(jl.fit(X, Y, alpha=1.0, optimizer=OPTIMIZERS[name]), X, Y, alpha=1.0)


@pytest.mark.parametrize("name", ["adam", "newton"])
def test_many_classes_end_centred(name, either_precision):
    rows, y = simulate(classes=3)
    fit = jl.fit(rows, y, optimizer=OPTIMIZERS[name])
    assert_optimal(fit, rows, y)
    assert_allclose(fit.coef.sum(axis=1), 0, atol=1e-12)


def test_sgd_is_the_textbooks_gradient_descent(either_precision):
    with pytest.warns(jl.ConvergenceWarning, match="max_steps"):
        fit = jl.fit(X, Y, optimizer=OPTIMIZERS["sgd"], max_steps=3, history=True)
    w, costs, norms = np.zeros(5), [], []
    for _ in range(4):
        gradient, last = (expit(ROWS @ w) - Y) @ ROWS, w
        costs.append(objective(jl.Params(w[1:], w[0]), X, Y))
        norms.append(np.linalg.norm(gradient))
        w = w - 0.01 * gradient
    assert (fit.status, fit.steps) == (jl.Status.MAX_STEPS, 3)
    assert_allclose(np.r_[fit.intercept, fit.coef], last, rtol=1e-12)
    assert_allclose(fit.history, [costs, norms], rtol=1e-12)


@pytest.mark.parametrize(("rate", "alpha"), [(10.0, 0.0), (10.0, 1.0)], ids=["oscillates", "overflows"])
def test_a_step_size_that_diverges(rate, alpha, either_precision):
    with pytest.warns(jl.ConvergenceWarning, match="learning rate"):
        fit = jl.fit(X, Y, alpha=alpha, optimizer=optax.sgd(rate), max_steps=1000)
    assert fit.status == jl.Status.DIVERGED and np.isfinite(fit.coef).all()
    assert_allclose(fit.cost, objective(fit, X, Y, alpha=alpha))


@pytest.mark.parametrize(("rate", "units"), [(1e-18, 1), (0.01, np.array([1, 1, 1e-8, 1]))])
def test_small_steps_are_not_convergence(rate, units):
    with pytest.warns(jl.ConvergenceWarning):
        assert not jl.fit(X * units, Y, optimizer=optax.sgd(rate), max_steps=500).converged


def test_separable_data_never_read_as_converged():
    with pytest.warns((jl.SeparationWarning, jl.ConvergenceWarning)):
        assert not jl.fit(X, X[:, 0] > 0, optimizer=OPTIMIZERS["lbfgs"], max_steps=300).converged


def test_mini_batches_are_seeded_and_approach_the_optimum():
    options = {"alpha": 30.0, "sample_weight": np.arange(300) % 3, "offset": X[:, 0]}
    optimizer = optax.sgd(optax.exponential_decay(2e-3, 100, 0.5))
    fits = [
        jl.fit(X, Y, optimizer=optimizer, batch_size=32, seed=seed, tol=1e-4, history=True, **options)
        for seed in (0, 0, 1)
    ]
    assert_optimal(fits[0], X, Y, tolerance=1e-4, **options)
    assert np.array_equal(fits[0].coef, fits[1].coef) and not np.array_equal(fits[0].coef, fits[2].coef)
    assert len(fits[0].history.cost) == fits[0].steps + 1


def test_one_batch_of_all_rows_is_the_full_gradient():
    batched, full = (jl.fit(X, Y, alpha=5.0, optimizer=OPTIMIZERS["sgd"], batch_size=size) for size in (999, None))
    assert batched.steps == full.steps
    assert_allclose(batched.coef, full.coef)


@pytest.mark.parametrize("name", ["newton", "own lbfgs", "lbfgs"])
def test_minimize_a_cost_that_is_not_convex(name):
    result = jl.minimize(rosenbrock, np.array([-1.2, 1.0]), OPTIMIZERS[name])
    assert result.converged and result.params.dtype == np.float64
    assert_allclose(result.params, 1, atol=1e-7)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_minimize_keeps_float32_parameters(shape, either_precision):
    X, Y = simulate(classes=3 if shape else 2)
    start = jl.Params(jnp.zeros((4, *shape), jnp.float32), np.zeros(shape, int))
    result = jl.minimize(jl.cost, start, OPTIMIZERS["own lbfgs"], args=(X.astype(np.float32), Y))
    assert result.converged and result.params.coef.dtype == np.float32
    assert_allclose(objective(result.params, X, Y), jl.fit(X, Y).cost, rtol=1e-6)


def test_minimize_sweeps_learning_rates_under_vmap():
    def run(rate):
        return jl.minimize(jl.cost, jl.Params(jnp.zeros(4), 0.0), optax.sgd(rate), args=(X, Y), max_steps=200)

    statuses = jax.vmap(run)(jnp.array([1e-6, 1e-2, 10])).status
    assert statuses.tolist() == [jl.Status.MAX_STEPS, jl.Status.CONVERGED, jl.Status.DIVERGED]


def test_minimize_refuses_a_start_that_is_not_finite():
    with pytest.raises(ValueError, match="nan"):
        jl.minimize(jnp.log, -1.0, OPTIMIZERS["sgd"])


def test_newton_is_an_ordinary_optax_transformation(x64):
    def cost(w):
        return jl.cost(jl.Params(w[1:], w[0]), X, Y)

    optimizer, w = jl.optim.newton(), jnp.zeros(5)
    updates, _ = optimizer.update(jax.grad(cost)(w), optimizer.init(w), w, value=cost(w), value_fn=cost)
    assert_allclose(updates, np.linalg.solve(ROWS.T @ ROWS / 4, (Y - 0.5) @ ROWS))


@pytest.mark.parametrize("scale", [1e-4, 1, 1e9])
def test_the_line_search_meets_wolfes_conditions_from_any_length(scale, x64):
    def cost(w):
        return jnp.logaddexp(0, 1 - w) + jnp.logaddexp(0, w - 5)

    search, w = jl.optim.with_line_search(optax.scale(scale)), jnp.zeros(())
    slope = jax.grad(cost)(w)
    step, _ = search.update(slope, search.init(w), w, value=cost(w), value_fn=cost)
    assert cost(step) <= cost(w) + 0.1 * step * slope and jax.grad(cost)(step) >= 0.9 * slope


def test_newton_refuses_a_hessian_that_is_too_large():
    with pytest.raises(ValueError, match="6,000 x 6,000"):
        jl.minimize(jnp.sum, jnp.zeros(6000), jl.optim.newton())


def test_no_tolerance_runs_the_whole_budget_without_a_warning():
    start, frame = jl.Params(np.zeros(4), 0.0), pd.DataFrame(X)
    own = jl.minimize(jl.cost, start, OPTIMIZERS["sgd"], args=(frame, pd.Series(Y)), tol=0, max_steps=200)
    fit = jl.fit(frame, Y, optimizer=OPTIMIZERS["sgd"], tol=0, max_steps=200)
    assert own.steps == fit.steps == 200
    assert_allclose(own.params.coef, fit.coef)


@pytest.mark.parametrize("method", ["newton", "lbfgs"])
def test_a_proximal_step_takes_numpy_arrays_and_a_python_value(method):
    def cost(w):
        return jnp.sum((w - jnp.array([3.0, 0.5])) ** 2) / 2

    penalty, w = jl.optim.Penalty(l1=1.0), np.ones(2)
    optimizer = (
        jl.optim.proximal_newton(penalty, jax.hessian(cost)) if method == "newton" else jl.optim.orthant_lbfgs(penalty)
    )
    step, _ = optimizer.update(w - [3.0, 0.5], optimizer.init(w), w, value=float(cost(w)), value_fn=cost)
    np.testing.assert_allclose(w + step, [2, 0], atol=1e-4)


def without_intercept(coef):
    return jl.cross_entropy(jl.Params(coef, 0.0), X, Y)


def proximal_optimizers(penalty):
    return {
        "orthant": {"optimizer": jl.optim.orthant_lbfgs(penalty)},
        "newton": {"optimizer": jl.optim.proximal_newton(penalty, jax.hessian(without_intercept))},
        "chain": {"optimizer": optax.chain(optax.identity(), jl.optim.within_orthant(optax.sgd(0.01), penalty))},
        "penalty": {"optimizer": optax.sgd(0.01), "penalty": penalty},
    }


@pytest.mark.parametrize("name", ["orthant", "newton", "chain", "penalty"])
def test_minimize_judges_the_whole_cost(name):
    problem = {"alpha": 20.0, "l1_ratio": 0.75, "fit_intercept": False, "bounds": (-0.4, 0.4)}
    options, fit = proximal_optimizers(jl.optim.Penalty(15.0, 5.0, -0.4, 0.4))[name], jl.fit(X, Y, **problem)
    run = jl.minimize(without_intercept, np.ones(4), history=True, **options)
    assert run.converged and set(np.abs(fit.coef)) > {0, 0.4} and np.array_equal(run.params == 0, fit.coef == 0)
    assert_allclose(run.params, fit.coef, atol=1e-5)
    assert_allclose([run.cost, run.history.cost[-1]], objective(fit, X, Y, **problem), rtol=1e-9)


def test_a_penalty_spares_the_intercept_and_compiles_once(compilations):
    optimizer, start = optax.sgd(0.01), jl.Params(np.zeros(4), 0.0)
    for l1 in 5.0, 10.0:
        compilations.clear()
        run = jl.minimize(jl.cost, start, optimizer, args=(X, Y), penalty=jl.optim.Penalty(np.full(4, l1)))
    assert compilations == [] and run.converged
    assert_allclose(run.params.intercept, jl.fit(X, Y, alpha=10.0, l1_ratio=1.0).intercept, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "penalty", "message"),
    [
        (optax.lbfgs(), jl.optim.Penalty(1.0), "more than gradients"),
        (jl.optim.orthant_lbfgs(jl.optim.Penalty(1.0)), jl.optim.Penalty(1.0), "penalty of its own"),
        (optax.sgd(0.1), jl.optim.Penalty(lower=1.0, upper=0.0), "lower at most upper"),
        (optax.sgd(0.1), jl.optim.Penalty(l1=np.nan, lower=None), "finite"),
        (jl.optim.proximal_newton(jl.optim.Penalty(-0.5), jax.hessian(without_intercept)), None, "not negative"),
        (optax.sgd(0.1), 1.0, "must be a jl.optim.Penalty"),
        (optax.sgd(0.1), jl.optim.Penalty(np.ones(3)), r"shape \(3,\)"),
    ],
)
def test_a_penalty_that_cannot_be_used_is_refused(optimizer, penalty, message):
    with pytest.raises(ValueError, match=message):
        jl.minimize(without_intercept, np.zeros(4), optimizer, penalty=penalty)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("start", [0.0, 2.0])
def test_minimize_has_the_derivatives_of_its_minimum(differentiate, start):
    def minimum(a):  # of eʷ − a w, at log a
        run = jl.minimize(lambda w: jnp.exp(w) - a * w + 9, jnp.log(3.0) + start, optax.sgd(0.1))
        return jnp.stack([run.params, run.cost])

    assert_allclose(differentiate(minimum)(3.0), [1 / 3, -np.log(3)], rtol=1e-3)
    assert_allclose(differentiate(jax.jacrev(minimum))(3.0), [-1 / 9, -1 / 3], rtol=1e-3)


@pytest.mark.parametrize("name", ["orthant", "penalty"])
def test_minimize_has_derivatives_in_its_penalty(name):
    def minimum(l1, upper):  # the weights are soft-thresholded, and then clipped
        def cost(w):
            return 50 * jnp.sum((w - jnp.array([3.0, 0.5, -2.0])) ** 2)

        return jl.minimize(cost, jnp.zeros(3), **proximal_optimizers(jl.optim.Penalty(l1, upper=upper))[name]).params

    assert_allclose(jax.jacrev(minimum, (0, 1))(100.0, 1.5), [[0, 0, 0.01], [1, 0, 0]], atol=1e-6)


def test_minimize_has_no_derivative_short_of_its_minimum_unless_the_steps_are_asked_for():
    def end(target, **options):
        return jl.minimize(lambda w: 1 + (w - target) ** 2, 0.0, optax.sgd(0.1), max_steps=1, **options).params

    assert np.isnan(jax.grad(end)(1.0))
    assert_allclose(jax.jacfwd(lambda target: end(target, tol=0))(1.0), 0.2)
