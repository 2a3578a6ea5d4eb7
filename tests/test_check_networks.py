"""`jl.check_gradient` on models from Equinox and Flax, as they are."""

import importlib

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlogit as jl

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, IMAGES = RNG.normal(size=(12, 6)).astype("f4"), RNG.normal(size=(4, 8, 8, 1)).astype("f4")
IMAGES[:, :3] = 0  # a blank background, where a new network's ReLU sits on its kink

doubled = jax.custom_vjp(lambda x: x)
doubled.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))


@pytest.fixture(scope="module")
def nnx():
    """Flax 0.12.12 imports a private table of pytree types that JAX 0.12 no longer has, so it is lent one."""

    class PytreeTypes:
        def __contains__(self, kind):
            return jax.tree_util.is_tree_node(kind)

    with pytest.MonkeyPatch.context() as patch:
        private = importlib.import_module("jax._src.tree_util")
        patch.setattr(private, "_registry", getattr(private, "_registry", PytreeTypes()), raising=False)
        return importlib.import_module("flax.nnx")


def test_an_equinox_model_with_dropout():
    def model(activation):
        return eqx.nn.Sequential([eqx.nn.MLP(6, 4, 8, 1, activation, key=KEY), eqx.nn.Dropout(0.3)])

    def loss(model, key):
        return jnp.mean(jax.vmap(lambda x, key: model(x, key=key))(X, jax.random.split(key, len(X))) ** 2)

    right = model(jax.nn.relu)
    for reference in (eqx.filter_grad(loss), eqx.filter_grad(loss)(right, KEY)):
        report = jl.check_gradient(eqx.filter_jit(loss), right, KEY, reference=reference)
        assert report.ok and report.n_parameters == (6 + 1) * 8 + (8 + 1) * 4, report
    report = jl.check_gradient(loss, model(doubled), KEY)
    assert not report.ok and report.worst.path.startswith("params.layers[0].layers[0].")


def test_an_nnx_model_is_not_modified(nnx):
    def model(activation):
        rngs = nnx.Rngs(0)
        first, norm = nnx.Linear(6, 8, dtype=jnp.bfloat16, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(first, norm, activation, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))

    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    right = model(nnx.relu)
    assert jl.check_gradient(loss, right, X, reference=nnx.grad(loss)).ok
    assert jl.check_gradient(lambda x, model: loss(model, x), X, right).ok
    assert right.layers[3].rngs.count[...] == 0 and not right.layers[1].mean[...].any()
    assert not jl.check_gradient(loss, model(doubled), X).ok


class ConvolutionalNetwork(nn.Module):
    middle: object

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3), dtype=jnp.bfloat16)(x)), (2, 2), (2, 2))
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), dtype=jnp.bfloat16)(self.middle(x)))
        return nn.Dense(4)(nn.relu(x).reshape(len(x), -1))


class Transformer(nn.Module):
    middle: object

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(1000, 16, dtype=jnp.bfloat16)(ids)
        attention = nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, dropout_rate=0.1, deterministic=False)
        x = x + self.middle(attention(nn.LayerNorm()(x)))
        return nn.Dense(4)(nn.relu(nn.Dense(32, dtype=jnp.bfloat16)(x)).max(1))


@pytest.mark.parametrize(
    ("network", "inputs"), [(ConvolutionalNetwork, IMAGES), (Transformer, RNG.integers(1000, size=(4, 6)))]
)
def test_a_linen_network_in_mixed_precision(network, inputs):
    def loss(variables, middle):
        scores, state = network(middle).apply(variables, inputs, rngs={"dropout": KEY}, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(scores, np.arange(4)).mean(), state

    variables = jax.jit(network(jnp.asarray).init)(KEY, inputs)
    right, wrong = (
        jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)(variables, middle)[0]
        for middle in (jnp.asarray, doubled)
    )
    jl.assert_gradient(loss, variables, jnp.asarray, has_aux=True, reference=right)
    assert not jl.check_gradient(loss, variables, jnp.asarray, has_aux=True, reference=wrong, max_entries=0).ok
    assert not jl.check_gradient(loss, variables, doubled, has_aux=True).ok
