import math
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import simulate

import jaxlogit as jl
from jaxlogit.verify.directions import Direction
from jaxlogit.verify.hints import first_line

X, Y = simulate(200, 4)
PARAMS = jl.Params(np.array([0.3, -0.2, 0.5, 0.1]), np.array(0.4))
W, KEY = jnp.linspace(0.3, 1.7, 8), jax.random.key(0)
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


def spoiled(spoil):
    """The identity, whose backward pass applies `spoil`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (spoil(cotangent),))
    return identity


def assert_tells_right_from_wrong(fn, point, *args, factor=2, **options):
    right = jl.check_gradient(fn, point, *args, **options)
    assert right.ok, right
    wrong = jl.check_gradient(lambda w, *args: fn(spoiled(lambda g: factor * g)(w), *args), point, *args, **options)
    assert not wrong.ok, wrong
    return right


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("spoil", "path"),
    [
        (lambda g: g.at[7, 31].multiply(-100), "params[7, 31]"),
        (lambda g: g.at[3, 2].set(0), "params[3, 2]"),
        (lambda g: g.at[12_345, 6].add(0.01), "params[12345, 6]"),
        (lambda g: g.at[19_999, 49].set(jnp.nan), "params[19999, 49]"),
    ],
)
def test_one_wrong_entry_in_a_million_is_named(dtype, spoil, path):
    def cost(table):
        return jnp.sum(spoiled(spoil)(table).astype(dtype)[np.array([3, 7, 7, 7])] ** 2)

    report = jl.check_gradient(cost, jnp.ones((20_000, 50)), max_entries=10)
    assert not report.ok and report.worst.path == path


def test_a_step_in_one_entry_copies_no_leaf():
    leaves = [np.ones(5)]
    with Direction.of_entry(0, 3).added_to(leaves, 0.5) as moved:
        assert moved[0] is leaves[0] and moved[0][3] == 1.5
    np.testing.assert_array_equal(leaves[0], 1)


def test_a_tiny_wrong_entry_is_not_hidden_by_large_ones():
    sizes = jnp.ones(5000).at[1234].set(1e-7)
    spoil = spoiled(lambda g: g.at[1234].multiply(2))
    report = jl.check_gradient(lambda w: jnp.sum(sizes * jnp.sin(spoil(w))), jnp.zeros(5000), max_entries=4)
    assert not report.ok and report.worst.path == "params[1234]"


def test_the_leaves_that_fail_are_listed():
    double = spoiled(lambda g: 2 * g)
    params = dict.fromkeys("abc", jnp.ones(300))
    report = jl.check_gradient(lambda p: jnp.sum(jnp.sin(double(p["a"] * p["b"])) * p["c"]), params)
    assert "Leaves that failed: params['a'], params['b']." in report.notes and "Every entry" not in report.hint


@pytest.mark.parametrize(
    "function", [lambda w: 1.0, lambda w: jax.nn.relu(-w).sum(), lambda w: jax.nn.standardize(w).sum()]
)
def test_a_check_of_zeros_says_so(function):
    report = jl.check_gradient(function, W)
    assert report.ok and "Only zeros were compared" in str(report)
    with pytest.warns(UserWarning, match="Only zeros were compared") as caught:
        jl.assert_gradient(function, W)
    assert caught[0].filename == __file__


def test_a_passing_row_of_zeros_has_a_small_error():
    report = jl.check_gradient(lambda x: jnp.sum(jax.nn.relu(x) ** 2), jnp.zeros(3))
    assert report.ok and max(report.errors.values()) < 1


def test_an_ordinary_check_has_nothing_to_add():
    report = jl.check_gradient(lambda w: jnp.sum(w**2), W)
    assert (report.hint, report.notes, report.skipped, report.dtype) == ("", (), {}, "float32")


def dropout(w, key):
    return jnp.sum(w**2 * jax.random.bernoulli(key, 0.5, w.shape) + jnp.sin(w * jax.random.normal(key, w.shape)))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("point", [W, np.asarray(W, np.float64)], ids=["float32", "float64"])
def test_keys_draw_the_same_numbers_wherever_they_come_from(make_key, point):
    key = make_key(0)
    assert_tells_right_from_wrong(dropout, point, key, factor=1.001)
    assert jl.check_gradient(lambda w: dropout(w, make_key(1)), point).ok
    assert jl.check_gradient(lambda w: dropout(w, key) if w[0] > 0 else 0.0, point).ok
    assert jl.check_gradient(lambda p: dropout(*p), (point, key)).n_parameters == 8
    assert jl.check_gradient(lambda w: dropout(w, key), point, reference=jax.grad(dropout)(W, key)).ok


def in_scan(w):
    def step(h, key):
        return jnp.tanh(h + w) * jax.random.bernoulli(key, 0.8, h.shape), h

    return lax.scan(step, w, jax.random.split(KEY, 3))[1].sum()


def in_shard_map(w):
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    total = jax.shard_map(
        lambda w: lax.psum(jnp.sum(w**3), "rows"), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P()
    )
    return total(w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda w: jnp.sum(w.astype(jnp.float32) ** 2),
        lambda w: jnp.sum(jax.scipy.special.erf(w)),  # its derivative holds a rounded 2 / √π
        lambda w: lax.cond(w[0] > 0, jnp.sin, jnp.cos, w).sum(),
        lambda w: jax.checkpoint(jax.jit(jnp.tanh))(w).sum(),
        lambda w: jnp.sum(w[w > 1] ** 2),
        in_scan,
        in_shard_map,
    ],
)
def test_half_precision_inside_neither_alarms_nor_hides_a_tenth(function, dtype):
    assert assert_tells_right_from_wrong(lambda w: function(w.astype(dtype)), W, factor=1.1).dtype == dtype


def test_half_precision_parameters_and_explicit_rounding():
    assert_tells_right_from_wrong(lambda w: jnp.tanh(w).mean(), W.astype(jnp.bfloat16), factor=1.1, order=2)
    assert_tells_right_from_wrong(lambda w: jnp.sum(lax.reduce_precision(w, 8, 7) ** 2), W, factor=1.1)


def test_half_precision_in_one_leaf_does_not_loosen_another():
    def cost(p, spoil):
        return jnp.sin(spoil(p["a"])).sum() + jax.scipy.special.erf(p["b"].astype("bfloat16")).sum()

    report = jl.check_gradient(cost, {"a": W, "b": W}, jnp.asarray)
    assert report.ok and report.notes == ("Constants rounded to bfloat16 could hide a small error in params['b'].",)
    assert not jl.check_gradient(cost, {"a": W, "b": W}, spoiled(lambda g: 1.001 * g)).ok


@pytest.mark.parametrize("activation", [jax.nn.relu, jnp.tanh, jax.nn.gelu, jax.nn.silu])
def test_a_thousandth_shows_in_a_bfloat16_network(activation):
    def network(w):
        hidden = activation(X.astype(jnp.bfloat16) @ w.reshape(4, 2).astype(jnp.bfloat16)) / 0.9
        return jax.nn.log_softmax(hidden)[:, 0].mean()

    assert_tells_right_from_wrong(network, W - 1, factor=1.001)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w**0.3,
        lambda w: W.astype(w.dtype) ** w,
        lambda w: jnp.arctan2(w, 0.7),
        lambda w: lax.scan(lambda h, _: (jax.scipy.special.erf(h), None), w, length=2)[0],
        lambda w: lax.cond(w[0] > 0, jax.scipy.special.erf, jnp.sin, w),
    ],
)
def test_a_rounded_constant_in_a_rule_is_no_bug(function):
    assert_tells_right_from_wrong(lambda w: function(w.astype(jnp.bfloat16)), W, factor=1.1)


def test_a_float32_algorithm_for_products_is_held_to_float32():
    def square(w):
        return jnp.dot(w, w, precision=lax.DotAlgorithmPreset.F32_F32_F32)

    assert assert_tells_right_from_wrong(square, W, factor=1.001).dtype == "float32"


def test_attention_in_float16():
    queries = jnp.asarray(X[:6], jnp.float16).reshape(1, 3, 2, 4)
    assert_tells_right_from_wrong(lambda q: jax.nn.dot_product_attention(q, q, q), queries, factor=1.1)


def through_a_callback(x):
    sine = jax.custom_jvp(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    sine.defjvp(lambda primals, tangents: (sine(*primals), jnp.cos(*primals) * tangents[0]))
    return sine(x)


def through_numpy(x):
    sine = jax.custom_vjp(lambda x: jnp.asarray(np.sin(np.asarray(x))))
    sine.defvjp(lambda x: (sine(x), x), lambda x, cotangent: (cotangent * np.cos(np.asarray(x)),))
    return sine(x)


def through_a_mutable_array(x):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] += jnp.sin(x)
    return total[...]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("bfloat16", 2)])
@pytest.mark.parametrize("sine", [through_a_callback, through_numpy, through_a_mutable_array])
def test_code_that_cannot_run_in_float64_is_differenced_as_it_is(sine, dtype, factor):
    report = assert_tells_right_from_wrong(lambda w: sine(w.astype(dtype)).astype("f4").sum(), W / 2, factor=factor)
    assert f"runs only in {dtype}" in str(report)


def test_a_gradient_that_drowns_in_rounding_gives_a_warning():
    with pytest.warns(UserWarning, match="confirm little"):
        jl.assert_gradient(lambda w: through_a_callback(w).sum() + 1e7, W)


def test_a_second_order_that_jax_cannot_take_leaves_the_first():
    def identity(factor):
        return spoiled(lambda g: jax.pure_callback(lambda g: factor * g, jax.ShapeDtypeStruct(g.shape, g.dtype), g))

    report = jl.check_gradient(lambda w: jnp.sin(identity(2)(w)), W, order=2)
    assert not report.ok and "differentiate the gradient again" in report.skipped["order 2"]
    with pytest.warns(UserWarning, match="order 2 +skipped"):
        jl.assert_gradient(lambda w: jnp.sin(identity(1)(w)), W, order=2)


def test_an_error_without_a_message_is_named():
    assert first_line(NotImplementedError()) == "NotImplementedError"


def test_an_iterative_solver():
    matrix = jnp.eye(8) + jnp.outer(W, W)
    assert_tells_right_from_wrong(lambda w: jax.scipy.sparse.linalg.cg(matrix, jnp.sin(w))[0] @ W, W)


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda s: -jnp.log(1 - 1 / (1 + jnp.exp(-s))), jnp.float32(15)),
        (lambda x: (1e8 * (1 - jnp.cos(x))) ** 2, jnp.float32(1e-4)),  # its value is lost too
        (lambda w: 1e-9 * jnp.sum(w.astype(jnp.float16) ** 2, dtype=jnp.float32), W),
    ],
)
def test_a_right_formula_that_loses_its_digits_fails(function, point):
    report = jl.check_gradient(function, point)
    assert not report.ok and "right in float64" in report.hint
    assert report.worst.method == "reverse mode in float64" and report.entries["finite differences"].excess <= 1


@pytest.mark.parametrize("decompose", [lambda a: jnp.linalg.eigh(a + a.T), jnp.linalg.svd], ids=["eigh", "svd"])
def test_vectors_may_have_other_signs_in_float64(decompose):
    jacobian = jax.jit(jax.jacrev(decompose))
    for seed in range(12):
        matrix = jnp.asarray(np.random.default_rng(seed).normal(size=(6, 6)), jnp.float32)
        assert_tells_right_from_wrong(decompose, matrix, factor=1.01)
        assert jl.check_gradient(decompose, matrix, reference=jacobian).ok
        assert not jl.check_gradient(decompose, matrix, reference=jax.tree.map(lambda j: 1.1 * j, jacobian(matrix))).ok


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda w: 1e-20 * jnp.sin(w).sum(), W),
        (lambda w: jnp.sin(1e4 * w).sum(), np.ones(2)),
        (lambda w: jnp.sin(w).sum(), np.full(2, 1e6)),
        (lambda w: 1 + jnp.sin(1e-10 * w).sum(), np.zeros(2)),
        (lambda w: jnp.log(w).sum(), np.array([1e-12, 1, 1e9])),
        (lambda s: jnp.log(1 + jnp.exp(-s)), np.array(20.0)),
    ],
)
def test_steps_suit_any_scale(function, point):
    assert_tells_right_from_wrong(function, point, factor=1.05)


def test_a_point_on_a_kink_is_checked_beside_it():
    rows = jnp.asarray(X[:10], jnp.float32).at[:3].set(0)  # padding, which a bias of 0 puts on the kink

    def network(bias):
        return jnp.tanh(jax.nn.relu(jax.nn.relu(rows + bias) @ rows[3:7] + bias)).sum()

    assert "kink" in str(assert_tells_right_from_wrong(network, jnp.zeros(4), factor=1.001, order=2))
    steep_at_zero = jax.custom_jvp(jnp.abs)
    steep_at_zero.defjvps(lambda tangent, _, x: tangent * jnp.where(x == 0, 100, jnp.sign(x)))
    assert not jl.check_gradient(steep_at_zero, 0.0).ok


def relu_with_slope_at_zero(slope):
    relu = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    relu.defjvps(lambda tangent, _, x: tangent * jnp.where(x == 0, slope, x > 0))
    return relu


@pytest.mark.parametrize("point", [0.0, jnp.array([0.0, 1.0, -1.0]), jnp.zeros(300)], ids=["one", "some", "many"])
def test_a_slope_at_a_kink_must_lie_near_those_of_the_two_sides(point):
    def softplus_and_l1(s):  # at 0, the slopes are 0.4 and 0.6, and autodiff gives 0.1
        return jnp.sum(jnp.maximum(s, 0) + jnp.log1p(jnp.exp(-jnp.abs(s))) + 0.1 * jnp.abs(s))

    assert not jl.check_gradient(softplus_and_l1, point).ok
    assert not jl.check_gradient(lambda p: softplus_and_l1(p[0]) + 100 * jnp.abs(p[1]), (point, 0.0)).ok
    for slope in (-5, 0, 0.5, 1, 5):
        assert jl.check_gradient(relu_with_slope_at_zero(slope), point).ok == (0 <= slope <= 1)


def test_kinks_in_successive_layers_that_cancel_exactly_raise_no_alarm():
    def network(bias):  # along the first entry, the slope is 1 on both sides, while autodiff gives 3/4
        return jnp.maximum(jnp.maximum(bias, 0) @ jnp.array([-1.0, 1.0]), 0) + bias.sum()

    assert "kink" in str(assert_tells_right_from_wrong(network, jnp.zeros(2), factor=1.01))


@pytest.mark.parametrize("max_entries", [3, 200])
def test_kinks_that_cancel_raise_no_alarm(max_entries):
    @jax.jit
    def residual_block(p, rows):  # its gain starts at 0, so the second ReLU sits on the zeros of the first
        hidden = jax.nn.relu(rows @ p["first"])
        return jnp.sin(jax.nn.relu(hidden + p["gain"] * (hidden @ p["second"])).sum(1)).sum()

    for seed in range(15):
        first, second, rows = np.split(np.random.default_rng(seed).normal(size=(32, 8)).astype("f4"), [8, 16])
        params = {"first": first, "second": second, "gain": jnp.zeros(8)}
        report = jl.check_gradient(residual_block, params, rows, max_entries=max_entries)
        assert report.ok and "kink" in str(report), report


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda x: jnp.sum(x**1.5), jnp.array([0.0, 1.0])),
        (lambda x: jnp.sum(x**1.5 + (1 - x) ** 2.5), jnp.tile(jnp.array([0.0, 0.5, 1.0]), 100)),
        (lambda x: (-x) ** 1.5 + x, 0.0),
        (lambda alpha: jl.fit(X, Y, alpha=alpha).coef[0], 0.0),
        (lambda w: jl.fit(X[:40], Y[:40], sample_weight=w).coef[0], jnp.ones(40).at[:5].set(0)),
    ],
)
def test_an_edge_of_the_domain_is_differenced_from_inside(function, point):
    assert "one-sided" in str(assert_tells_right_from_wrong(function, point, factor=1.05))


def test_a_slope_that_is_wrong_only_on_the_edge_is_caught():
    assert not jl.check_gradient(lambda x: x**2.5 + jax.nn.relu(x), 0.0).ok


def test_leaves_that_are_no_floats_are_held_fixed():
    params = {"w": -W, "f": jax.nn.gelu, "index": jnp.array([0, 2]), "n": 3, "power": 2, "b": 1, "on": True, "s": "x"}

    def cost(p):
        return p["b"] * jnp.sum(p["f"](p["w"][p["index"]])) + jnp.sum(p["w"][: p["n"]] ** p["power"])

    report = jl.check_gradient(cost, params)
    assert report.ok and report.n_parameters == 8 + 1
    assert report.notes == ("Integers held fixed: params['index'], params['n'], params['power'].",)


@pytest.mark.parametrize("point", [3, np.int64(3), np.array([3])])
def test_integers_are_checked_where_nothing_else_is(point):
    report = jl.check_gradient(lambda w: jnp.sum(w**2), point, reference=lambda w: w)
    assert (report.ok, report.worst.reverse, report.worst.other) == (False, 6, 3)


def test_outputs_of_any_structure():
    def outputs(w):
        return {"matrix": jnp.outer(w, w), "rest": (jnp.fft.rfft(w), w.argmax(), jnp.where(w > 1, w, -jnp.inf))}, "aux"

    assert_tells_right_from_wrong(outputs, W, has_aux=True, factor=1.001)
    assert_tells_right_from_wrong(jax.nn.softmax, W)  # a plain sum of these outputs has the gradient 0
    assert not jl.check_gradient(lambda w: (1e6 * jnp.sin(w), 1e-3 * spoiled(jnp.negative)(w)), W).ok
    assert jl.check_gradient(lambda w: (w @ w, lax.stop_gradient(w)), W, has_aux=True, reference=lambda w: 2 * w).ok


@pytest.mark.parametrize("after", [jnp.asarray, jax.nn.log_softmax])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e12, float(jnp.finfo("float32").min)])
def test_masked_scores_do_not_drown_the_others(mask, after):
    report = assert_tells_right_from_wrong(lambda w: after(jnp.where(W < 0.8, w, mask)), W, factor=1.001)
    assert "zeros" not in str(report)


def test_a_reference_may_return_aux_too():
    def cost(w):
        return w @ w, {"mean": w.mean()}

    assert jl.check_gradient(cost, W, has_aux=True, reference=jax.grad(cost, has_aux=True)).ok
    assert not jl.check_gradient(cost, W, has_aux=True, reference=lambda w: (w, cost(w)[1])).ok


def test_the_reference_for_several_outputs_is_the_jacobian():
    def outputs(w):
        return jnp.cumsum(w), w @ w

    assert jl.check_gradient(outputs, W, reference=(np.tri(8), 2 * W)).ok
    assert not jl.check_gradient(outputs, W, reference=(np.tri(8).T, 2 * W)).ok


def test_a_wrong_second_derivative_under_a_right_first():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda tangent, _, x: tangent * lax.stop_gradient(jnp.cos(x)))
    assert jl.check_gradient(lambda w: sine(w).sum(), W).ok
    report = jl.check_gradient(lambda w: sine(w).sum(), W, order=2)
    assert not report.ok and report.worst.method == "finite differences, order 2" and "second" in report.hint
    assert jl.check_gradient(jl.cost, PARAMS, X, Y, order=2, reference=jl.analytic.gradient).ok


@pytest.mark.parametrize(
    ("value", "backward", "hint"),
    [
        (lambda w: w @ w, lambda w, cotangent: (2 * w,), "cotangent"),
        (lambda w: w @ w, lambda w, cotangent: (2 * w * abs(cotangent),), "cotangent"),
        (lambda w: w @ w, lambda w, cotangent: (2 * w * jnp.clip(cotangent, -1, 1),), "cotangent"),
        (lambda w: w @ w + 0.01, lambda w, cotangent: (2 * w * cotangent,), "another value"),
    ],
)
def test_faults_of_a_rule_that_show_only_inside_a_larger_function(value, backward, hint):
    square = jax.custom_vjp(lambda w: w @ w)
    square.defvjp(lambda w: (value(w), w), backward)
    np.testing.assert_array_equal(jax.grad(square)(W), 2 * W)
    report = jl.check_gradient(square, W)
    assert not report.ok and hint in report.hint


def test_a_wrong_transpose_shows_against_forward_mode():
    matrix = jnp.tri(8)

    def solve(w):  # wrong: the matrix is not symmetric
        return lax.custom_linear_solve(matrix.dot, w, lambda _, b: jnp.diff(b, prepend=0), symmetric=True) @ W**2

    assert jl.check_gradient(solve, W).entries["forward mode"].excess > 1


def test_checks_share_compiled_code_but_not_data(compilations):
    def check(factor):
        return jl.check_gradient(lambda w: jnp.sum(jnp.cosh(spoiled(lambda g: g * factor)(w))), W)

    assert check(np.ones(8, np.float32)).ok
    compilations.clear()
    assert not check(np.full(8, 2, np.float32)).ok and not compilations
    assert check(1.0).ok and not check(2.0).ok


def test_a_check_in_float64_leaves_numpy_data_usable_in_float32():
    rows = X.copy()
    assert jl.check_gradient(lambda w: jnp.tanh(rows @ w).sum(), PARAMS.coef).dtype == "float64"
    np.testing.assert_allclose(jax.grad(lambda w: jnp.sum(rows @ w))(jnp.ones(4)), X.sum(0), rtol=1e-4)


def test_products_run_at_full_precision():
    seen = []

    def cost(w):
        seen.append(jax.config.jax_default_matmul_precision)
        return w @ w

    assert jl.check_gradient(fn=cost, params=W).ok and set(seen) == {"highest"}


@pytest.mark.parametrize(
    ("function", "point", "options", "message"),
    [
        (jnp.sum, W, {"order": 3}, "order must be 1 or 2"),
        (jnp.sum, W, {"max_entries": -1}, "max_entries"),
        (jnp.sum, W, {"has_aux": True}, "must return a pair"),
        (jnp.argmax, W, {}, "floating-point"),
        (jnp.sum, 1j * W, {}, "real"),
        (jax.random.normal, KEY, {}, "at least one number"),
        (jnp.sin, W, {"reference": jnp.cos}, r"Jacobian has \[\(8, 8\)\]"),
        (lambda p: p["w"] / math.sqrt(p["t"]), {"w": W, "t": 2.0}, {}, r"move that leaf to args.*params\['t'\]"),
        (lambda w: np.random.default_rng().normal() * w if w > 0 else w, 1.0, {}, "each time"),
    ],
)
def test_bad_input_is_refused(function, point, options, message):
    with pytest.raises(ValueError, match=message):
        jl.check_gradient(function, point, **options)


def test_a_check_under_jit_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda w: jl.check_gradient(jnp.sum, w).ok)(W)


def test_pytest_shows_the_whole_report_of_assert_gradient(tmp_path):
    assert jl.assert_gradient(lambda w: (jnp.sin(w), None), W, order=2, has_aux=True, max_entries=2) is None
    (tmp_path / "test_sine.py").write_text(
        "import jax.numpy as jnp, jaxlogit as jl\ndef test(): jl.assert_gradient(jnp.sin, 1.0, reference=jnp.sin)"
    )
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    lines = str(jl.check_gradient(jnp.sin, 1.0, reference=jnp.sin)).splitlines()
    assert run.returncode == 1 and "AssertionError" in run.stdout and all(line in run.stdout for line in lines)


def test_a_pickled_report_without_the_newer_fields_opens():
    report = jl.check_gradient(jnp.sin, 1.0)
    older = pickle.loads(pickle.dumps(report))
    del vars(older)["notes"], vars(older)["n_directions"]
    assert str(pickle.loads(pickle.dumps(older))) == str(report)
    assert {type(field) for entry in report.entries.values() for field in entry} == {str, float}
