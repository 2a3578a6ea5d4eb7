"""The leaves of a pytree that are checked, by position and by name."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def differentiable_leaves(params: Any) -> tuple[list[int], list[int]]:
    """Return the positions of the leaves that are floats, and of the integers that may stand for floats.

    Those are the bare integers, as in `Params(w, 0)`, and signed integer arrays where no leaf is a float.
    """
    # Equinox takes only arrays for parameters. A Python number in a module is a setting, such as a dropout rate.
    module = getattr(sys.modules.get("equinox"), "Module", ())
    statistic = getattr(sys.modules.get("flax.nnx"), "BatchStat", ())  # `nnx.grad` leaves these out too
    kinds = []
    for node in jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, (module, statistic))):
        for leaf in jax.tree.leaves(node):
            is_number = isinstance(leaf, int | float | complex) and not isinstance(node, module)
            dtype = np.asarray(leaf).dtype if is_number else getattr(leaf, "dtype", None)
            kinds.append((None if isinstance(node, statistic) else dtype, np.isscalar(leaf)))

    def find(kind: Any) -> list[int]:
        return [place for place, (dtype, _) in enumerate(kinds) if dtype is not None and jnp.issubdtype(dtype, kind)]

    if find(jnp.complexfloating):
        raise ValueError("params must hold only real numbers. Pass the real and imaginary parts as two leaves.")
    floats = find(jnp.floating)
    return floats, [place for place in find(jnp.signedinteger) if kinds[place][1] or not floats]


class Layout:
    """A Layout maps between a pytree and the list of its checked leaves. The other leaves are held fixed."""

    def __init__(self, params: Any, checked: Collection[int]) -> None:
        self._all, self._structure = jax.tree.flatten(params)
        names = [name for name, _ in _named_leaves(params)]
        self._places = sorted(checked)
        self.names = [names[place] for place in self._places]
        self.python_floats = [names[place] for place in self._places if type(self._all[place]) is float]
        self.fixed_integers = [
            name
            for place, (name, leaf) in enumerate(zip(names, self._all, strict=True))
            if place not in checked
            and (type(leaf) is int or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.signedinteger))
        ]
        leaves = [self._all[place] for place in self._places]
        is_float = [jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating) for leaf in leaves]
        floats = [jax.typeof(leaf).dtype for leaf, taken in zip(leaves, is_float, strict=True) if taken]
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*floats, float)
        self.leaves = [jnp.array(leaf, None if taken else dtype) for leaf, taken in zip(leaves, is_float, strict=True)]

    def merge(self, leaves: Sequence[Any]) -> Any:
        """Return a new pytree with `leaves` in place of the checked leaves."""
        replacements = dict(zip(self._places, leaves, strict=True))
        return jax.tree.unflatten(self._structure, [replacements.get(i, leaf) for i, leaf in enumerate(self._all)])

    def select(self, gradient: Any) -> list[Any]:
        """Return a gradient's leaves for the checked leaves. For a fixed leaf, the gradient may have one or None."""
        found = dict(_named_leaves(gradient))
        if all(name in found for name in self.names):
            return [found[name] for name in self.names]
        leaves = jax.tree.leaves(gradient)
        return [leaves[place] for place in self._places] if len(leaves) == len(self._all) else leaves

    def path(self, leaf: int, index: int) -> str:
        return f"{self.names[leaf]}{list(map(int, np.unravel_index(index, self.leaves[leaf].shape))) or ''}"


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(f"params{jax.tree_util.keystr(path)}", leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
