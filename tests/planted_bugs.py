"""Small networks with one hand-written derivative, which is wrong or right as a switch says.

Run this file to compare `jl.check_gradient` with `jax.test_util.check_grads`: `python tests/planted_bugs.py [seed]`.
"""

import sys
from collections import Counter
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxlogit as jl

SEEDS = 7
KEEP = 0.8


def convolve(images, kernel):
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def pool(images, start=-np.inf, combine=jax.lax.max):
    return jax.lax.reduce_window(images, np.array(start, images.dtype), combine, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def normalize(x, centre=lambda mean: mean, spread=lambda variance: variance):
    x = x - centre(x.mean(-1, keepdims=True))
    return x * jax.lax.rsqrt(spread((x * x).mean(-1, keepdims=True)) + 1e-3)


LAYERS = {
    "dense": jnp.matmul,
    "bias": jnp.add,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "normalize": normalize,
    "dropout": lambda x, mask: x * mask / KEEP,
    "residual": lambda x: x,
    "lookup": lambda table, ids: table[ids],
    "convolve": convolve,
    "pool": pool,
    "softmax": jax.nn.softmax,
    "scale": lambda scores: scores / 2,
}


def mlp(layer, p, x, key):
    h = layer("tanh")(layer("bias")(x @ p["first"], p["bias"]))
    h = layer("dropout")(h, jax.random.bernoulli(key, KEEP, h.shape).astype(h.dtype))
    return layer("relu")(layer("dense")(h, p["square"])) + layer("residual")(h)


def embedding(layer, p, ids, key):
    return layer("gelu")(layer("normalize")(layer("lookup")(p["table"], ids).sum(1)))


def convolution(layer, p, images, key):
    h = layer("relu")(layer("bias")(layer("convolve")(images * p["gain"], p["kernel"]), p["bias"]))
    return layer("pool")(h).reshape(len(h), -1)


def attention(layer, p, x, key):
    scores = layer("scale")(layer("dense")(x, p["query"]) @ (x @ p["key"]).mT)
    weights = layer("softmax")(jnp.where(np.tri(x.shape[1], dtype=bool), scores, -1e4))
    return (weights @ (x @ p["value"])).sum(1)


SHAPES = {  # of the input, and of the parameters
    mlp: ((8, 3), {"first": (3, 5), "bias": (5,), "square": (5, 5), "last": (5, 3)}),
    embedding: ((8, 5), {"table": (60, 6), "last": (6, 3)}),
    convolution: ((8, 4, 4, 2), {"gain": (2,), "kernel": (3, 3, 2, 2), "bias": (2,), "last": (8, 3)}),
    attention: ((8, 3, 4), {"query": (4, 4), "key": (4, 4), "value": (4, 4), "last": (4, 3)}),
}


class Bug(NamedTuple):
    """The layer's derivative is that of `instead`, or else `spoil(gradient)` for its argument number `argument`."""

    name: str
    network: object
    dtype: str
    layer: str
    instead: object = None
    spoil: object = None
    argument: int = 0


def overwriting_lookup(table, ids):
    last = jnp.zeros(len(table), int).at[ids.ravel()].max(jnp.arange(ids.size))
    return table[ids] * (last[ids] == jnp.arange(ids.size).reshape(ids.shape))[..., None]


def largest(gradient):
    return jnp.abs(gradient) == jnp.abs(gradient).max()


stop = jax.lax.stop_gradient
BUGS = [
    Bug("1 − y for 1 − y²", mlp, "float32", "tanh", lambda x: x * stop(1 - jnp.tanh(x))),
    Bug("transposed gradient", mlp, "float64", "dense", spoil=jnp.transpose, argument=1),
    Bug("mean for sum", mlp, "float16", "bias", spoil=lambda g: g / 8, argument=1),
    Bug("dropout not rescaled", mlp, "bfloat16", "dropout", lambda x, mask: x * mask),
    Bug("dropout mask forgotten", mlp, "float32", "dropout", lambda x, mask: x / KEEP),
    Bug("skip connection stopped", mlp, "float32", "residual", stop),
    Bug("0.1% too large", mlp, "float32", "dense", spoil=lambda g: 1.001 * g),
    Bug("leaky slope", mlp, "float64", "relu", jax.nn.leaky_relu),
    Bug("repeated rows overwritten", embedding, "float32", "lookup", overwriting_lookup),
    Bug("rows off by one", embedding, "bfloat16", "lookup", lambda table, ids: table[ids - 1]),
    Bug("one entry doubled", embedding, "float16", "lookup", spoil=lambda g: jnp.where(largest(g), 2 * g, g)),
    Bug("leak into an unused row", embedding, "float32", "lookup", spoil=lambda g: g.at[-1, 2].add(1e-3)),
    Bug("mean taken as constant", embedding, "float64", "normalize", partial(normalize, centre=stop)),
    Bug("variance taken as constant", embedding, "float32", "normalize", partial(normalize, spread=stop)),
    Bug("other form of GELU", embedding, "float64", "gelu", partial(jax.nn.gelu, approximate=False)),
    Bug("flipped sign", embedding, "float32", "gelu", lambda x: -jax.nn.gelu(x)),
    Bug("kernel not flipped", convolution, "float32", "convolve", lambda x, k: convolve(x, k[::-1, ::-1])),
    Bug("channels swapped", convolution, "float64", "convolve", spoil=lambda g: g.mT, argument=1),
    Bug("border dropped", convolution, "float32", "convolve", spoil=lambda g: g.at[:, -1].set(0)),
    Bug("average for maximum", convolution, "float32", "pool", lambda x: pool(x, 0, jax.lax.add) / 4),
    Bug("factor 2", convolution, "bfloat16", "pool", spoil=lambda g: 2 * g),
    Bug("threshold of ReLU moved", convolution, "float64", "relu", lambda x: jax.nn.relu(x - 0.2)),
    Bug("NaN from an unused branch", convolution, "float32", "relu", spoil=lambda g: g * g / g),
    Bug("softmax's sum taken as constant", attention, "float32", "softmax", lambda s: s * stop(jax.nn.softmax(s))),
    Bug("scale forgotten", attention, "bfloat16", "scale", lambda scores: scores),
    Bug("scores transposed", attention, "float64", "scale", lambda scores: scores.mT / 2),
    Bug("gradient clipped", attention, "float32", "scale", spoil=lambda g: g.clip(max=g.max() / 2)),
    Bug("last example dropped", attention, "float32", "softmax", spoil=lambda g: g.at[-1].set(0)),
    Bug("weight decay left in", attention, "float64", "dense", lambda x, w: x @ (w + 1e-4 * w**2)),
    Bug("small entries flushed", attention, "float32", "scale", spoil=lambda g: g * (abs(g) > abs(g).max() / 20)),
]


def with_planted_rule(bug, planted):
    """The bug's layer: a `custom_jvp` if it takes the derivative of something else, and otherwise a `custom_vjp`."""
    forward = LAYERS[bug.layer]

    def jvp(primals, tangents):
        value, right = jax.jvp(forward, primals[1:], tangents[1:])
        return value, jnp.where(primals[0], jax.jvp(bug.instead, primals[1:], tangents[1:])[1], right)

    def backward(saved, cotangent):
        gradients = list(jax.vjp(forward, *saved[1:])[1](cotangent))
        gradients[bug.argument] = jnp.where(saved[0], bug.spoil(gradients[bug.argument]), gradients[bug.argument])
        return None, *gradients

    if bug.instead:
        layer = jax.custom_jvp(lambda planted, *inputs: forward(*inputs))
        layer.defjvp(jvp)
    else:
        layer = jax.custom_vjp(lambda planted, *inputs: forward(*inputs))
        layer.defvjp(lambda *inputs: (forward(*inputs[1:]), inputs), backward)
    return partial(layer, planted)


def loss(bug, params, x, labels, key, planted):
    """The cross-entropy. In half precision, the parameters and the loss stay in float32."""
    params, x = jax.tree.map(lambda a: a.astype(bug.dtype) if a.dtype.kind == "f" else a, (params, x))
    layers = LAYERS | {bug.layer: with_planted_rule(bug, planted)}
    scores = bug.network(layers.get, params, x, key) @ params["last"]
    return -jnp.sum(labels * jax.nn.log_softmax(scores.astype(labels.dtype))) / len(labels)


def problem(bug, seed):
    rng = np.random.default_rng([seed, BUGS.index(bug)])
    dtype = np.float64 if bug.dtype == "float64" else np.float32
    inputs, shapes = SHAPES[bug.network]
    params = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    x = rng.integers(50, size=inputs) if bug.network is embedding else rng.normal(size=inputs).astype(dtype)
    return params, x, np.eye(3, dtype=dtype)[rng.integers(3, size=8)], jax.random.key(seed)


def check_grads_passes(fn, params, *args, modes):
    try:
        check_grads(lambda params: fn(params, *args), (params,), order=1, modes=modes)
    except AssertionError:
        return False
    return True


class Verdict(NamedTuple):
    bug: Bug
    seed: int
    planted: bool
    ours: bool  # whether the check passed
    theirs: bool


def verdicts(first_seed=0):
    for bug in BUGS:
        fn = jax.jit(partial(loss, bug))
        modes = ("fwd", "rev") if bug.instead else ("rev",)  # forward mode raises on a custom_vjp
        with jax.enable_x64(bug.dtype == "float64"):
            for seed in range(first_seed, first_seed + SEEDS):
                for planted in (False, True):
                    arguments = (*problem(bug, seed), np.array(planted))
                    ours = jl.check_gradient(fn, *arguments).ok
                    yield Verdict(bug, seed, planted, ours, check_grads_passes(fn, *arguments, modes=modes))


def table(results):
    """Markdown rows: the precision, the number of bugs, and each tool's catches and false alarms."""
    groups = {"float64": ["float64"], "float32": ["float32"], "bfloat16, float16": ["bfloat16", "float16"]}
    rows = []
    for name, dtypes in (groups | {"All": [bug.dtype for bug in BUGS]}).items():
        group = [result for result in results if result.bug.dtype in dtypes]
        ours, theirs = (Counter(r.planted for r in group if not getattr(r, tool)) for tool in ("ours", "theirs"))
        counts = [sum(r.planted for r in group), ours[True], ours[False], theirs[True], theirs[False]]
        rows.append(f"| {name} | {' | '.join(map(str, counts))} |")
    return rows


if __name__ == "__main__":
    results = list(verdicts(*map(int, sys.argv[1:])))
    print(*table(results), sep="\n")
    for result in results:
        if result.ours == result.planted:
            print("Missed:" if result.planted else "False alarm:", result.bug.name, "with seed", result.seed)
