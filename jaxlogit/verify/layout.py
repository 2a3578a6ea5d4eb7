"""The entries of a pytree, by position and by name."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Layout:
    """The correspondence between a pytree and one float64 vector."""

    def __init__(self, params: Any) -> None:
        with_paths, self.structure = jax.tree.flatten_with_path(params)
        self.keys, self.leaves = zip(*with_paths, strict=True)
        self.edges = np.cumsum([0, *(leaf.size for leaf in self.leaves)])

    def flatten(self, tree: Any) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])

    def unflatten(self, vector: Array, dtype: Any = None) -> Any:
        parts = zip(jnp.split(vector, self.edges[1:-1]), self.leaves, strict=True)
        return jax.tree.unflatten(
            self.structure, [part.reshape(leaf.shape).astype(dtype or leaf.dtype) for part, leaf in parts]
        )

    def read(self, reference: Any) -> np.ndarray:
        found, expected = ([np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (reference, self.leaves))
        if [shape or (1,) for shape in found] != [shape or (1,) for shape in expected]:
            raise ValueError(f"reference has leaves of shapes {found}, but params has {expected}.")
        return self.flatten(reference)

    def path(self, index: int) -> str:
        leaf = int(np.searchsorted(self.edges, index, side="right")) - 1
        within = np.unravel_index(index - self.edges[leaf], self.leaves[leaf].shape)
        return f"params{jax.tree_util.keystr(self.keys[leaf])}{list(map(int, within)) or ''}"

    def choose(self, most: int, reverse: np.ndarray, reference: np.ndarray | None) -> np.ndarray:
        if len(reverse) <= most:
            return np.arange(len(reverse))
        rng, share = np.random.default_rng(0), max(most // len(self.leaves), 1)
        chosen = [
            start + rng.choice(leaf.size, min(share, leaf.size), replace=False)
            for start, leaf in zip(self.edges, self.leaves, strict=False)
        ]
        chosen.append(np.flatnonzero(~np.isfinite(reverse))[:10])
        if reference is not None:
            with np.errstate(all="ignore"):
                gap = np.nan_to_num(np.abs(reverse - reference), nan=np.inf)
                relative = np.nan_to_num(gap / (np.abs(reverse) + np.abs(reference)))
            chosen += [np.argsort(gap)[-10:], np.argsort(relative)[-10:]]
        return np.unique(np.concatenate(chosen))
