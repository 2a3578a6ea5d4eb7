"""Fits to sharded rows beside the same fits on the host. test_sharding.py runs it, as the devices must be set first.

python sharded.py CHECK... [--process INDEX PORT]
"""

import argparse
import functools
import os
import pickle
import re
import warnings

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import random_tables
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from oracle import assert_same_fit, kkt_residual, objective, simulate

import jaxlogit as jl
from jaxlogit.solver import passes


def own(*arrays):
    """Sorted by label and cut unevenly, so that the first of two processes has a single class."""
    order = np.argsort(arrays[1], kind="stable")
    parts = np.array_split(order, [len(order) // 7]) if jax.process_count() > 1 else [order]
    return [array[parts[jax.process_index()]] for array in arrays]


def shard(X, y, *others):
    return jl.shard_rows(*own(X, y, *others))


def small():
    X, y = simulate(203, 4)
    X, labels, offset = X * [1, 1e6, 1, 1] + [0, 0, 1e7, 0], np.array(["no", "yes"])[y], np.sin(np.arange(203.0))
    rows, sharded_labels, sharded_offset, weight = shard(X, labels, offset)
    fit = jl.fit(rows, sharded_labels, sample_weight=weight, offset=sharded_offset)
    assert_same_fit(fit, expected := jl.fit(X, labels, offset=offset), 1e-7)
    assert fit.classes.tolist() == ["no", "yes"]
    assert fit.predict_proba(rows, offset=sharded_offset).sharding.is_equivalent_to(weight.sharding, 1)
    assert_allclose(fit.cost, expected.cost, 1e-12)
    p = np.concatenate([part.data for part in fit.predict_proba(rows, offset=sharded_offset).addressable_shards])
    own_X, _, own_offset = own(X, labels, offset)
    assert_allclose(p[: len(own_X)], expected.predict_proba(own_X, offset=own_offset), 1e-5)


def ordinary():
    assert [found for seed in (3000, 3001, 3002) if (found := random_tables.fault(seed, "sharded", 400)[0])] == []


def errors():
    X, y = simulate(203, 4)
    X[np.flatnonzero(y)[-1], 2] = np.nan
    rows, labels, weight = shard(X, y)
    with pytest.raises(ValueError, match=r"NaN\) in row \d+, column 2"):
        jl.fit(rows, labels, sample_weight=weight)
    rows, labels, weight = shard(X[:, :2], np.where(np.isnan(X[:, 2]), np.nan, y))
    with pytest.raises(ValueError, match="missing or infinite label"):
        jl.fit(rows, labels, sample_weight=weight)
    with pytest.raises(ValueError, match="on one device"):
        jl.bootstrap(*shard(X[:, :2], y)[:2])


def path():
    X, y = simulate(203, 4)
    rows, labels, weight = shard(X, y)
    found, expected = jl.fit_path(rows, labels, sample_weight=weight, l1_ratio=1.0), jl.fit_path(X, y, l1_ratio=1.0)
    assert_allclose(found.alphas, expected.alphas)
    assert_same_fit(found, expected, 1e-7)


def table():
    X, y = simulate(203, 4)
    X[:, 3] = np.arange(203) >= 170  # 0 in all the rows of the first process
    rows, labels, weight = shard(X, y)
    found = jl.infer(rows, labels, sample_weight=weight, weight_kind="frequency", covariance="HC3")
    expected = jl.infer(X, y, covariance="HC3")
    for name in "estimate", "std_err", "deviance", "null_deviance", "bic":
        assert_allclose(getattr(found, name), getattr(expected, name), 1e-7)
    classical = jl.infer(rows, labels, sample_weight=weight, weight_kind="frequency")
    assert_allclose(classical.lr_test(), jl.infer(X, y).lr_test(), 1e-6)
    assert_allclose(found.marginal_effects().std_err, expected.marginal_effects().std_err, 1e-7)


def tall():
    """With a pilot, sampled curvature and a rare column. No collective may be the size of a device's rows."""
    X, y = simulate(160_001, 12)
    X[:, 0], y[:3] = np.arange(len(X)) < 3, [0, 1, 1]
    X, sizes, jit = (X + 50).astype(np.float32), [], passes.compiled

    def inspected(function, *options):
        def run(*arguments, **static):
            text = jit(function, *options).lower(*arguments, **static).compile().as_text()
            for shapes in re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(", text):
                sizes.extend(np.prod(eval(shape)) for shape in re.findall(r"\[[\d,]*\]", shapes))
            return jit(function, *options)(*arguments, **static)

        return run

    rows, labels, weight = shard(X, y)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "compiled", inspected)
        fits = [jl.fit(rows, labels, sample_weight=weight, alpha=1.0, l1_ratio=ratio) for ratio in (0, 1)]
    assert 0 < max(sizes) <= 13 * 13
    for fit in fits:
        assert fit.coef.sharding.device_set == rows.sharding.device_set
        assert_allclose(fit.cost, objective(fit, X, y, alpha=1.0, l1_ratio=fit.l1_ratio), 1e-6)
        assert kkt_residual(fit, X, y, alpha=1.0, l1_ratio=fit.l1_ratio) < 0.2


def hard():
    X, y = simulate(203, 4, 3)
    X = np.column_stack([X, X[:, 0] - X[:, 1], (y == 2) * (np.arange(203) % 9 == 0), X[:, 3] + 1e-7 * np.cos(X[:, 0])])
    rows, labels, weight = shard(X, y)
    with pytest.warns(jl.SeparationWarning):
        fit, expected = jl.fit(rows, labels, sample_weight=weight), jl.fit(X, y)
        assert (fit.aliased, fit.separating) == (expected.aliased, expected.separating) == ((4,), (5,))
        assert_allclose(fit.cost, expected.cost, 1e-8)
        rows, labels, weight = shard(X[:, :6], y)
        found, expected = jl.infer(rows, labels, sample_weight=weight, weight_kind="frequency"), jl.infer(X[:, :6], y)
    assert_allclose([found.estimate, found.std_err], [expected.estimate, expected.std_err], 1e-6)
    assert_allclose(found.lr_test("x2"), expected.lr_test("x2"), 1e-6)
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)


def shapes():
    for shape, options in [
        ((9001, 120, 10), {"alpha": 1.0}),
        ((101, 3000), {"alpha": 1.0}),
        ((101, 3000), {"alpha": 5.0, "l1_ratio": 1.0, "penalty_factor": np.arange(3000) > 1}),
        ((203, 4), {"alpha": 1.0, "optimizer": optax.lbfgs()}),
    ]:
        X, y = simulate(*shape)
        rows, labels, weight = shard(X, y)
        fit = jl.fit(rows, labels, sample_weight=weight, **options)
        assert_allclose([fit.cost, objective(fit, X, y, **options)], jl.fit(X, y, **options).cost, 1e-8)


def own_mesh():
    X, y = simulate(200, 4)
    X, mesh = X.astype(np.float32), jax.make_mesh((2, 2), ("data", "model"))
    expected, groups = jl.fit(X, y, alpha=1.0), np.arange(200) // 5
    with jax.set_mesh(mesh):
        rows = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
        assert_same_fit(fit := jl.fit(rows, y, alpha=1.0), expected, 1e-6)
        assert np.array_equal(fit.predict(rows), expected.predict(X))
        with pytest.raises(ValueError, match="columns are sharded"):
            jl.fit(jax.device_put(X, NamedSharding(mesh, PartitionSpec("data", "model"))), y)
    assert_same_fit(jl.fit(jax.device_put(X, NamedSharding(mesh, PartitionSpec())), y, alpha=1.0), expected, 1e-6)
    outcomes = jl.shard_rows(X, pd.DataFrame({"yes": y, "no": 1 - y}))[:2]
    assert_same_fit(jl.fit(*outcomes, alpha=1.0, classes=["no", "yes"]), expected, 1e-6)
    with pytest.raises(ValueError, match="cannot work on sharded rows"):
        jax.jit(jl.fit)(rows, y)
    assert_allclose(jl.cross_validate(rows, y).scores, jl.cross_validate(X, y).scores, 1e-5)
    assert_allclose(jl.infer(rows, y, cluster=groups).std_err, jl.infer(X, y, cluster=groups).std_err, 1e-7)
    assert_allclose(jl.infer(rows, y, interval="profile").lower, jl.infer(X, y, interval="profile").lower, 1e-6)


def death():
    rows, labels, weight = shard(*simulate(203, 4))
    jl.fit(rows, labels, sample_weight=weight)
    if jax.process_index() == 1:
        jl.fitting.default.announce = lambda *_: os._exit(0)
    print("fitting", flush=True)
    while True:
        jl.fit(rows, labels, sample_weight=weight)


def models():
    X, y = simulate(203, 4)
    rows, labels, weight = shard(X, y)
    for options in {"loss": jl.losses.probit}, {"alpha": 9.0, "l1_ratio": 1.0, "penalty_groups": [0, 1, 1, 0]}:
        options |= {"prior_mean": np.ones(4), "standardize": True}
        assert_same_fit(jl.fit(rows, labels, sample_weight=weight, **options), jl.fit(X, y, **options), 1e-5)


def lanes():
    """Many fits across the devices, by a sharded batch axis and by shard_map."""
    (X, y), alphas, by_lane = simulate(203, 4), np.float32([1, 2, 3, 4]), PartitionSpec("lanes")
    expected, fits = (
        [jl.fit(X, y, alpha=alpha).coef for alpha in alphas],
        jax.vmap(lambda alpha: jl.fit(X, y, alpha=alpha).coef),
    )
    with jax.set_mesh(jax.make_mesh((4,), ("lanes",))):
        mapped, alphas = functools.partial(jax.shard_map, fits, out_specs=by_lane), jax.device_put(alphas, by_lane)
        for function in fits, mapped(check_vma=False):
            coef = jax.jit(function)(alphas)
            assert coef.sharding.spec[0] == "lanes"
            assert_allclose(coef, expected, atol=1e-5)
        with pytest.raises(ValueError, match="check_vma=False"):
            mapped()(alphas)


def join(index, port, patience):
    """On loopback alone. JAX gives gloo no address, and would have it listen on the machine's own."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=patience,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checks", nargs="+")
    parser.add_argument("--process", nargs=2, type=int)
    options = parser.parse_args()
    warnings.simplefilter("error")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if options.process else 4)
    if options.process:
        join(*options.process, 6 if "death" in options.checks else 60)
    for check in options.checks:
        globals()[check]()
        print("passed", check, flush=True)
