"""Choosing how a function runs under `vmap`.

Left to itself, `vmap` runs both branches of a `cond`, copies their operands for each lane, and keeps every lane in a
loop until the slowest is done.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


class Lanes(NamedTuple):
    """Lanes hold a pytree for each of `size` lanes.

    The leaves that `batched` marks have the lanes along their first axis.
    """

    tree: Any
    batched: Any
    size: int

    def pick(self, index: Array) -> Any:
        return jax.tree.map(lambda leaf, own: leaf[index] if own else leaf, self.tree, self.batched)

    def map(self, function: Callable[[Any], Any], at_once: int = 1) -> Any:
        """Apply `function` to each lane. Up to `at_once` run in step, under `vmap`."""
        if at_once == 1 and self.size:
            return jax.lax.map(lambda index: function(self.pick(index)), jnp.arange(self.size))
        in_step = jax.vmap(function, (jax.tree.map(lambda own: 0 if own else None, self.batched),), 0, None, self.size)
        if at_once >= self.size:
            return in_step(self.tree)
        # Equal groups are compiled once. The last lane fills up the last group.
        n_groups = -(-self.size // at_once)
        width = -(-self.size // n_groups)
        in_step = jax.vmap(lambda index: function(self.pick(index)))
        groups = jnp.minimum(jnp.arange(n_groups * width), self.size - 1).reshape(n_groups, width)
        results = jax.lax.map(in_step, groups)
        return jax.tree.map(lambda leaf: leaf.reshape(n_groups * width, *leaf.shape[2:])[: self.size], results)

    def revise(self, results: Any, chosen: Array, function: Callable[[Any, Any], Any]) -> Any:
        """Replace the result of each chosen lane, in turn, by `function(lane, result)`."""
        order = jnp.argsort(~chosen)

        def visit(turn: Array, results: Any) -> Any:
            index = order[turn]
            new = function(self.pick(index), jax.tree.map(lambda leaf: leaf[index], results))
            return jax.tree.map(lambda leaf, entry: leaf.at[index].set(entry), results, new)

        return jax.lax.fori_loop(jnp.int32(0), jnp.sum(chosen, dtype=jnp.int32), visit, results)


def any_batched(batched: Any) -> bool:
    return any(jax.tree.leaves(batched))


def with_batch_rule(function: Callable[[Any], Any], rule: Callable[[Lanes], Any] | None = None) -> Callable[[Any], Any]:
    """Wrap `function` so that under `vmap` it runs as `rule`, or else one lane at a time.

    So does the outer of two nested `vmap`s.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: list[Any], tree: Any) -> tuple[Any, Any]:
        def all_lanes(tree: Any) -> Any:
            lanes = Lanes(tree, batched[0], size)
            return rule(lanes) if rule and size > 1 else lanes.map(function)

        results = with_batch_rule(all_lanes)(tree)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
