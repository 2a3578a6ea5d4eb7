"""Mini-batch training as an Optax transformation, so that the one loop drives it too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlogit.optim.loop import take_step


class EpochState(NamedTuple):
    key: Array
    inner: optax.OptState


def by_epoch(
    optimizer: optax.GradientTransformation,
    batch_cost: Callable[[Any, Array, Array], Array],
    n_rows: int,
    batch_size: int,
    key: Array,
) -> optax.GradientTransformation:
    """Wrap `optimizer` so that each update is one shuffled pass over the rows, with a step for each batch.

    `batch_cost(params, index, real)` is the cost of the indexed rows; `real` is false where the last batch is padded.
    """
    n_batches = -(-n_rows // batch_size)
    padding = n_batches * batch_size - n_rows

    def step(carry: tuple[Any, optax.OptState], index: Array) -> tuple[tuple[Any, optax.OptState], None]:
        def cost(params: Any) -> Array:
            return batch_cost(params, jnp.maximum(index, 0), index >= 0)

        return take_step(optimizer, cost, carry[0], *jax.value_and_grad(cost)(carry[0]), carry[1]), None

    def update(_: Any, state: EpochState, params: Any) -> tuple[Any, EpochState]:
        key, shuffle = jax.random.split(state.key)
        order = jnp.pad(jax.random.permutation(shuffle, n_rows), (0, padding), constant_values=-1)
        (moved, inner), _ = jax.lax.scan(step, (params, state.inner), order.reshape(n_batches, batch_size))
        return optax.tree.sub(moved, params), EpochState(key, inner)

    return optax.GradientTransformation(lambda params: EpochState(key, optimizer.init(params)), update)
