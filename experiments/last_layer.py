from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import jaxlogit as jl
from experiments.report import Report, main

WIDTH, DEPTH, BATCH = 64, 3, 100  # as wide as the image, so that all layers stack into one batch


class Network(NamedTuple):
    hidden: list[jl.Params]
    last: jl.Params

    def layers(self, X: Array) -> list[Array]:
        outputs = [X]
        for layer in self.hidden:
            outputs.append(jax.nn.relu(jl.scores(layer, outputs[-1])))
        return outputs

    def loss(self, X: Array, y: Array) -> Array:
        return jl.cross_entropy(self.last, self.layers(X)[-1], y) / len(y)

    def accuracy(self, X: Array, y: Array) -> Array:
        return jnp.mean(jl.predict(self.last, self.layers(X)[-1]) == y)


def last_layer(report: Report) -> None:
    """The cross-entropy as a small network's loss on the ten digits, and then linear probes of its layers."""
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(report.rng.permutation(len(labels)), [1200])
    X, by_step, by_layer = (images / 16).astype(np.float32), *report.axes("last_layer", 1, 2)

    report.stage("training the network")
    weights = report.rng.standard_normal((DEPTH, WIDTH, WIDTH), np.float32) * (2 / WIDTH) ** 0.5
    last = jl.Params(np.zeros((WIDTH, 10), np.float32), np.zeros(10, np.float32))
    untrained = Network([jl.Params(coef, np.zeros(WIDTH, np.float32)) for coef in weights], last)
    batches = report.rng.choice(train, (report.setting("steps", 3000, 600), BATCH))
    trained, curves = learn(untrained, X[batches], labels[batches], X[test], labels[test])
    by_step.semilogy(curves, label=["a training batch", "test rows"], linewidth=0.8)
    by_step.set(xlabel="step", ylabel="cross-entropy of a row")
    by_step.legend()
    report.numbers("network", {"test accuracy": trained.accuracy(X[test], labels[test]), "test loss": curves[-1, 1]})

    report.stage("probing its layers")
    each, repeats = report.setting("labelled rows of each digit", 3), report.setting("probes of each layer", 30, 3)
    rows = np.hstack(
        [
            report.rng.permuted(np.tile(train[labels[train] == digit], (repeats, 1)), axis=1)[:, :each]
            for digit in range(10)
        ]
    )
    features = jnp.array([network.layers(X) for network in (untrained, trained)]).reshape(-1, len(X), WIDTH)

    def probe(layer: Array, rows: Array) -> tuple[Array, Array]:
        table = features[layer] / features[layer, train].std()
        fit = jl.fit(table[rows], np.repeat(np.arange(10), each), alpha=0.1)
        return jnp.mean(fit.predict(table[test]) == labels[test]), fit.converged

    layers = np.repeat(np.arange(len(features)), repeats)
    accuracy, converged = jax.jit(jax.vmap(probe))(layers, np.tile(rows, (len(features), 1)))
    accuracy, names = np.reshape(accuracy, (2, 1 + DEPTH, repeats)), ["pixels", *map(str, range(1, 1 + DEPTH))]
    mean, spread = accuracy.mean(axis=2), accuracy.std(axis=2, ddof=1)
    report.table("test accuracy of probes", {"layer": names, "untrained": mean[0], "trained": mean[1]})
    report.table("its standard deviation", {"layer": names, "untrained": spread[0], "trained": spread[1]})
    report.numbers("probes", {"fitted in one batch": len(layers), "converged": converged.sum()})
    for label, centre, bar in zip(("untrained", "trained"), mean, spread, strict=True):
        by_layer.errorbar(names, centre, bar, marker="o", capsize=3, label=label)
    by_layer.set(
        xlabel="layer",
        ylabel="test accuracy, ± 1 standard deviation",
        title=f"Probes fitted to {each} rows of each digit",
    )
    by_layer.legend()


@jax.jit
def learn(network: Network, X: Array, y: Array, X_test: Array, y_test: Array) -> tuple[Network, Array]:
    """From a batch for each step. Also gives the loss on that batch and on the test rows."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, len(X)), weight_decay=0.1)

    def step(carry: tuple[Network, optax.OptState], batch: tuple[Array, Array]) -> tuple[tuple, Array]:
        network, state = carry
        loss, grad = jax.value_and_grad(Network.loss)(network, *batch)
        update, state = optimizer.update(grad, state, network)
        return (optax.apply_updates(network, update), state), jnp.stack([loss, network.loss(X_test, y_test)])

    (network, _), curves = jax.lax.scan(step, (network, optimizer.init(network)), (X, y))
    return network, curves


if __name__ == "__main__":
    main(last_layer)
