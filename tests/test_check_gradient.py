import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import simulate

import jaxlogit as jl

X, Y = simulate(200, 4)
PARAMS = jl.Params(np.array([0.3, -0.2, 0.5, 0.1]), np.array(0.4))
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), tree)


@both_dtypes
@pytest.mark.parametrize("units", [1, np.array([1e8, 1e-8, 1, 1e4])], ids=["plain", "badly scaled"])
@pytest.mark.parametrize("place", ["zero", "generic", "optimum", "saturated"])
def test_no_false_alarm(either_precision, dtype, units, place):
    factor = {"zero": 0, "generic": 1, "saturated": 300}.get(place)
    params = jl.fit(X, Y).params if factor is None else jax.tree.map(lambda leaf: factor * leaf, PARAMS)
    params, rows = cast((params._replace(coef=params.coef / units), X * units), dtype)
    report = jl.check_gradient(jl.cost, params, rows, Y, reference=jl.analytic.gradient)
    assert report.ok, report
    assert set(report.errors) == {"forward mode", "finite differences", "reference"}


def test_no_false_alarm_on_many_float32_rows_in_a_closure():
    rows, y = simulate(100_000, 3, classes=3)
    rows = jnp.asarray(rows + np.array([2000, 0, 0]), jnp.float32)
    params = jl.Params(jnp.full((3, 3), 0.01).at[0, 0].set(0.011), jnp.array([-2.0, 0, 0]))
    reference = jl.analytic.gradient(params, rows, y, alpha=1.0)
    assert jl.check_gradient(lambda params: jl.cost(params, rows, y, alpha=1.0), params, reference=reference)


@both_dtypes
@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda g: jl.Params(-g.coef, -g.intercept), "sign flipped"),
        (lambda g: jl.Params(g.coef, 0 * g.intercept), "term missing"),
        (lambda g: jl.Params(g.coef / len(Y), g.intercept / len(Y)), "factor 200: is a mean taken for a sum"),
    ],
)
def test_wrong_references_are_caught_and_explained(dtype, mistake, hint):
    params, rows = cast((PARAMS, X), dtype)
    report = jl.check_gradient(jl.cost, params, rows, Y, reference=lambda *a: mistake(jl.analytic.gradient(*a)))
    assert not report.ok and report.worst.method == "reference"
    assert hint in str(report) and report.worst.path in str(report)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-2), (np.float64, 1e-6)])
def test_a_small_error_in_a_tiny_entry_is_found(dtype, error):
    units = np.array([1e6, 1e-6, 1, 1])
    params, rows = cast((PARAMS._replace(coef=PARAMS.coef / units), X * units), dtype)

    def reference(*arguments):
        right = jl.analytic.gradient(*arguments)
        return right._replace(coef=right.coef.at[1].multiply(1 + error))

    report = jl.check_gradient(jl.cost, params, rows, Y, reference=reference)
    assert not report.ok and report.worst.path == "params.coef[1]"


@both_dtypes
def test_the_usual_stable_form_is_caught_at_zero(dtype):
    def stable(params, X, y):
        s = jl.scores(params, X)
        return jnp.sum(jnp.maximum(s, 0) + jnp.log1p(jnp.exp(-jnp.abs(s))) - y * s)

    assert jl.check_gradient(stable, *cast((PARAMS, X, Y), dtype)).ok
    report = jl.check_gradient(stable, *cast((jl.Params(np.zeros(4), 0), X, Y), dtype))
    assert not report.ok and report.worst.method == "finite differences" and "kink" in str(report)


def test_overflow_in_float32_is_caught():
    report = jl.check_gradient(lambda s: jnp.log(1 + jnp.exp(s)), jnp.float32(100))
    assert not report.ok and "not finite" in str(report)


def test_any_pytree_with_more_entries_than_are_checked():
    rng = np.random.default_rng(0)
    params = {"hidden": [jnp.asarray(rng.normal(size=(4, 50))), 0.1], "last": jl.Params(jnp.ones(50) / 50, 0)}

    def network(params):
        return jl.cost(params["last"], jnp.tanh(X @ params["hidden"][0] + params["hidden"][1]), Y)

    report = jl.check_gradient(network, params, max_entries=40)
    assert report.ok and report.n_checked < report.n_parameters == 252
    wrong = jax.grad(network)(jax.tree.map(lambda leaf: 1.0 * leaf, params))
    wrong["hidden"][0] = wrong["hidden"][0].at[3, 17].add(1)
    assert jl.check_gradient(network, params, reference=wrong, max_entries=8).worst.path == "params['hidden'][0][3, 17]"


def test_a_custom_vjp_is_checked_without_forward_mode():
    square = jax.custom_vjp(lambda w: w**2)
    square.defvjp(lambda w: (w**2, w), lambda w, cotangent: (3 * w * cotangent,))
    report = jl.check_gradient(square, 2.0)
    assert not report.ok and "forward mode" in report.skipped
    assert (report.worst.reverse, round(report.worst.other, 6)) == (6, 4)


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda w: w**3 if w > 0 else -w, 2.0),
        (lambda w: 1e9 + jnp.sin(w), np.array(1.0)),
        (jnp.log, np.array(1e-7)),
        (lambda w: jnp.sum(w**3), np.zeros(2)),
        (lambda w: 0 * w, 1.0),
        (lambda w: jnp.sum(jnp.sin(w.astype(jnp.float32))), jnp.arange(3.0)),
    ],
)
def test_awkward_but_correct_costs_pass(function, point):
    assert jl.check_gradient(function, point).ok


def test_a_reference_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="shapes"):
        jl.check_gradient(jl.cost, PARAMS, X, Y, reference=np.zeros(4))


def test_a_float32_reference_is_held_to_float32():
    assert jl.check_gradient(
        jl.cost, PARAMS, X, Y, reference=jl.analytic.gradient(*cast((PARAMS, X, Y), np.float32))
    ).ok
