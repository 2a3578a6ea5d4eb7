"""What the common calls compile, and JAX's settings that must change no result."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse as sp
from jax.extend.backend import get_backend
from numpy.testing import assert_allclose
from oracle import assert_optimal, simulate

import jaxlogit as jl

X, Y = simulate(150, 4)


def kernels_of(call):
    """The number of fused kernels in each program that the call compiles, from empty caches."""
    jax.clear_caches()
    before = get_backend().live_executables()
    call()
    programs = [program for program in get_backend().live_executables() if program not in before]
    return [program.hlo_modules()[0].to_string().count(" fusion(") for program in programs]


def sparse(n, p):
    return sp.random_array((n, p), density=20 / p, rng=0, format="csr"), np.arange(n) % 2


TRACED_FIT = jax.jit(lambda X, y: jl.fit(X, y, alpha=1.0).coef)
COMMON_CALLS = {
    "small": (lambda: jl.fit(*simulate(500, 10), alpha=1.0), 1, 43),
    "five classes": (lambda: jl.fit(*simulate(2000, 20, 5), alpha=1.0), 4, 95),
    "tall": (lambda: jl.fit(*simulate(300_000, 50), alpha=1.0), 5, 68),
    "sparse": (lambda: jl.fit(*sparse(3000, 5000), alpha=1.0), 4, 52),
    "lasso": (lambda: jl.fit(*simulate(500, 10), alpha=5.0, l1_ratio=1.0), 3, 33),
    "table": (lambda: jl.infer(*simulate(500, 10)), 2, 44),
    "wide path": (lambda: jl.fit_path(*simulate(100, 3000), l1_ratio=1.0, n_alphas=20), 4, 530),
    "jit": (lambda: TRACED_FIT(*simulate(500, 10)), 1, 250),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the counts are those of the CPU's compiler")
@pytest.mark.parametrize("name", COMMON_CALLS)
def test_common_calls_compile_little(name):
    call, most_programs, most_kernels = COMMON_CALLS[name]
    kernels = kernels_of(call)
    assert 0 < len(kernels) <= most_programs and sum(kernels) <= most_kernels


@pytest.mark.parametrize(("n", "p"), [(500, 10), (300_000, 50)])
def test_similar_fits_compile_nothing(compilations, n, p):
    first = jl.fit(*simulate(n, p), alpha=1.0)
    compilations.clear()
    for rows, columns in (n * 9 // 10, p + 5), (n * 3, p - 1):
        X, y = simulate(rows, columns, seed=1)
        assert_optimal(jl.fit(X, y, alpha=2.0), X, y, alpha=2.0)
    X, y = simulate(n, p)
    for options in {"sample_weight": 1 + np.arange(n) % 3}, {"offset": X[:, 0]}:
        assert_optimal(jl.fit(X, y, alpha=1.0, **options), X, y, alpha=1.0, **options)
    assert jl.fit(X, y, alpha=3.0, init=first, history=True).converged
    assert compilations in ([], ["jit(column_sums)"])  # a start of one's own has no pilot to guide the first sample


def test_twelve_widths_share_two_programs():
    assert len(kernels_of(lambda: [jl.fit(*simulate(1000, width), alpha=1.0) for width in range(4, 40, 3)])) <= 2


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), jl.optim.newton()], ids=["lbfgs", "newton"])
def test_an_optimizer_is_compiled_once(compilations, optimizer):

    def cost(w, target):
        return 1 + jnp.sum((w - target) ** 2 * X[0, :2] ** 2) + 0 * jl.cost(jl.Params(jnp.tile(w, 2), 0.0), X, Y)

    for count in range(2):
        compilations.clear()
        assert_allclose(jl.minimize(cost, np.zeros(2), optimizer, args=(np.full(2, 1.0 + count),)).params, 1 + count)
        assert_optimal(jl.fit(X, Y, alpha=1.0 + count, optimizer=optimizer), X, Y, alpha=1.0 + count)
    assert compilations == []


def test_minimize_sees_a_change_in_what_its_cost_closes_over():
    optimizer, target, shift = optax.sgd(0.25), np.zeros(3000), [0.0]

    def cost(w):
        return 1 + jnp.sum((w - target - shift[0]) ** 2)

    for target[1500], shift[0] in (1, 0.0), (2, 0.0), (2, 5.0), (2, jnp.ones(3000)), (2, jnp.arange(3000.0)):
        assert_allclose(jl.minimize(cost, np.zeros(3000), optimizer).params, target + shift[0], atol=1e-3)


def test_minimize_sees_a_change_inside_a_loop_or_a_custom_rule():
    optimizer, target = optax.sgd(0.25), np.zeros(5)
    square = jax.custom_jvp(lambda w: jnp.sum(w**2))
    square.defjvp(lambda w, step: (jnp.sum((w[0] - target) ** 2), 2 * (w[0] - target) @ step[0]))

    def looped(w):
        return jax.lax.fori_loop(0, 1, lambda _, total: total + jnp.sum((w - target) ** 2), 1.0)

    for target[2] in 1, 2:
        for cost in looped, square:
            assert_allclose(jl.minimize(cost, np.ones(5), optimizer, tol=0, max_steps=60).params, target, atol=1e-3)


def test_minimize_sees_a_change_in_its_optimizer_or_in_a_callback():
    rate, target = [0.0], [0.0]
    optimizer = optax.sgd(lambda _: rate[0])

    def cost(w):
        return (w - jax.pure_callback(partial(np.float32, target[0]), jax.ShapeDtypeStruct((), np.float32))) ** 2

    for rate[0], target[0] in (0.1, 1.0), (0.2, 1.0), (0.2, 3.0):
        for function, aim in (cost, target[0]), (lambda w: (w - 1) ** 2, 1):
            end = jl.minimize(function, jnp.float32(0), optimizer, tol=0, max_steps=1).params
            assert_allclose(end, 2 * rate[0] * aim, rtol=1e-6)


def test_the_steps_of_a_fit_on_a_device_compile_nothing(monkeypatch, compilations):
    monkeypatch.setattr("jaxlogit.inputs.features.reading._stays_in_place", lambda X: True)
    rows, labels = simulate(9000, 120, 10)
    assert jl.fit(jnp.asarray(rows), labels, alpha=1.0).converged
    assert len(compilations) <= 10


def test_a_fit_lets_go_of_rows_on_a_device(monkeypatch):
    monkeypatch.setattr("jaxlogit.inputs.features.reading._stays_in_place", lambda X: True)
    gc.disable()
    try:
        for _ in range(3):
            jl.fit(jnp.asarray(X[:149]), Y[:149])
        assert not [array for array in jax.live_arrays() if array.shape == (149, 4)]
    finally:
        gc.enable()


JOBS = {
    "ridge": lambda: jl.fit(X, Y, alpha=1.0).coef,
    "classes": lambda: jl.fit(*simulate(150, 4, 3)).coef,
    "tall": lambda: jl.fit(*simulate(300_000, 50), alpha=1.0).coef,
    "sparse": lambda: jl.fit(sp.csr_array(X), Y, alpha=1.0).coef,
    "lasso": lambda: jl.fit(X, Y, alpha=3.0, l1_ratio=1.0).coef,
    "search": lambda: jl.cross_validate(X, Y, l1_ratio=1.0, n_alphas=5).scores,
    "table": lambda: jl.infer(X, Y, interval="profile").upper,
    "bootstrap": lambda: jl.bootstrap(X, Y, alpha=1.0, n_resamples=20).coef,
    "stream": lambda: jl.fit_stream([(X, Y)], alpha=1.0).coef,
    "derivative": lambda: jax.grad(lambda alpha: jl.fit(X, Y, alpha=alpha).coef[0])(1.0),
}
SETTINGS = {
    "disable_jit": ("jax_disable_jit", True),
    "debug_nans": ("jax_debug_nans", True),
    "strict dtypes": ("jax_numpy_dtype_promotion", "strict"),
    "strict ranks": ("jax_numpy_rank_promotion", "raise"),
    "bfloat16 products": ("jax_default_matmul_precision", "bfloat16"),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_global_setting_changes_no_result(job, setting):
    expected, (name, value) = JOBS[job](), SETTINGS[setting]
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        found = JOBS[job]()
    finally:
        jax.config.update(name, before)
    assert_allclose(found, expected, rtol=1e-5 if job == "derivative" else 1e-12)
