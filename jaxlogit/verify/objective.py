"""The caller's function, as a scalar function of the leaves that are checked."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.verify.layout import Layout, differentiable_leaves
from jaxlogit.verify.staging import Function, compiled, equations, trace
from jaxlogit.verify.widening import coarsest, is_inexact

_HUGE = 1e4  # an output beyond this, and beyond this multiple of the smallest one, is weighted down by itself


class Objective:
    """An Objective is the scalar function c(x) = Σₖ weightₖ · outputₖ(x).

    A scalar output has the weight 1, and others have random weights.
    """

    def __init__(self, fn: Callable[..., Any], params: Any, args: tuple[Any, ...], has_aux: bool) -> None:
        self._fn, self._args, self._has_aux = fn, args, has_aux
        self.layout = self._choose_layout(params)
        leaves, outputs = self.layout.leaves, self._outputs(self.layout)
        self._jaxpr = trace(outputs, leaves)
        if self._jaxpr is None:
            example = outputs(*leaves)
            if not all(map(_same, example, outputs(*leaves))):
                raise ValueError(
                    "fn gives another result each time it is called. Draw random numbers from a fixed key."
                )
        else:
            example, outputs = self._jaxpr.out_avals, jax.extend.core.jaxpr_as_fun(self._jaxpr)
        self._shapes = [output.shape for output in example]
        self.n_outputs = sum(output.size for output in example)
        if not self.n_outputs:
            raise ValueError("fn must return at least one floating-point number.")
        self._weights = [np.ones(shape) for shape in self._shapes]
        if self.n_outputs > 1:
            rng = np.random.default_rng(0)
            self._weights = [random_weights(rng, size.shape) / size for size in _sizes(outputs, leaves)]
        self.function = weighted_sum(outputs, self._weights)

    @property
    def draws_random_numbers(self) -> bool:
        return any(eqn.primitive.name == "random_bits" for eqn in equations(self._jaxpr))

    def reference_gradient(self, reference: Any) -> tuple[list[np.ndarray], np.dtype]:
        """Return the reference's gradient of c, as flat leaves, and the dtype that the reference is held to."""
        # A gradient in the structure of a model can be called too, and a function can be a pytree.
        if callable(reference) and (isinstance(reference, jax.tree_util.Partial) or not self._blocks(reference)):
            reference = reference(self.layout.merge(self.layout.leaves), *self._copy_args())
        blocks = self._blocks(reference)
        if not blocks and self._has_aux and isinstance(reference, tuple) and len(reference) == 2:
            blocks = self._blocks(reference[0])  # as from `jax.grad(fn, has_aux=True)`
        if not blocks:
            found = [np.shape(leaf) for leaf in jax.tree.leaves(reference)]
            expected = [(*shape, *leaf.shape) for shape in self._shapes for leaf in self.layout.leaves]
            kind = "Jacobian" if self.n_outputs > 1 else "gradient"
            raise ValueError(f"reference has leaves of shapes {found}, but the {kind} has {expected}.")
        gradient = [np.zeros(leaf.size) for leaf in self.layout.leaves]
        for weights, row in zip(self._weights, blocks, strict=True):
            for total, block in zip(gradient, row, strict=True):
                total += weights.ravel() @ np.asarray(block, np.float64).reshape(weights.size, total.size)
        return gradient, coarsest(np.asarray(block).dtype for row in blocks for block in row)

    def _blocks(self, jacobian: Any) -> list[list[Any]]:
        """Return the leaves of a gradient or Jacobian by output, then by checked leaf, or [] if they do not fit."""
        leaves, count = jax.tree.leaves(jacobian), len(self._shapes)
        width = len(leaves) // count
        rows = [jacobian] if count == 1 else [leaves[k * width : (k + 1) * width] for k in range(count)]
        blocks = [self.layout.select(row) for row in rows]
        found = [[None if callable(block) else np.shape(block) or (1,) for block in row] for row in blocks]
        expected = [[(*shape, *leaf.shape) or (1,) for leaf in self.layout.leaves] for shape in self._shapes]
        return blocks if found == expected else []

    def _copy_args(self) -> tuple[Any, ...]:
        """Return the arguments in new containers, as a call can change a module's state."""
        # JAX 0.12 remembers the dtype it gave a NumPy array, even under another x64 setting. A view is new to it.
        return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, self._args)

    def _outputs(self, layout: Layout) -> Function:
        def outputs(*leaves: Array) -> list[Array]:
            result = self._fn(layout.merge(leaves), *self._copy_args())
            if self._has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise ValueError("With has_aux=True, fn must return a pair (output, aux).")
                result = result[0]
            arrays = [jnp.asarray(x) for x in jax.tree.leaves(result) if is_inexact(getattr(x, "dtype", type(x)))]
            return [jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x for x in arrays]

        return outputs

    def _choose_layout(self, params: Any) -> Layout:
        floats, integers = differentiable_leaves(params)
        if len(floats + integers) > 1:
            integers = [place for place in integers if self._stands_for_a_float(params, floats, place)]
        layout = Layout(params, {*floats, *integers})
        if not sum(leaf.size for leaf in layout.leaves):
            raise ValueError("params must hold at least one number that fn can be differentiated by.")
        return layout

    def _stands_for_a_float(self, params: Any, floats: list[int], place: int) -> bool:
        """Tell whether fn has a derivative by this integer. It has none by a size, an index, or n in (−1)ⁿ."""
        without, layout = Layout(params, floats), Layout(params, {*floats, place})
        total = weighted_sum(self._outputs(layout), None)
        slope = jax.grad(lambda *leaves: total(*leaves)[0], sorted([*floats, place]).index(place))
        with suppress(Exception):  # a fault that has nothing to do with this integer is raised later
            if trace(total, layout.leaves) is None and trace(self._outputs(without), without.leaves) is not None:
                return False
            return bool(np.isfinite(compiled(lambda *leaves: [slope(*leaves)], layout.leaves)(*layout.leaves)).all())
        return False


def random_weights(rng: np.random.Generator, shape: Any) -> np.ndarray:
    """Draw random signs times sizes between 0.5 and 1: no entry is left out, and no two errors cancel exactly."""
    uniform = rng.uniform(-0.5, 0.5, shape)
    return uniform + np.copysign(0.5, uniform)


def weighted_sum(outputs: Function, weights: Sequence[np.ndarray] | None) -> Function:
    """Return the function x ↦ [Σₖ weightₖ · outputₖ(x)], in float32 at least. With no weights it is a plain sum."""

    def total(*leaves: Array) -> list[Array]:
        arrays = outputs(*leaves)
        dtype = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
        terms = [jnp.asarray(array, dtype) for array in arrays]
        if sum(term.size for term in terms) > 1:  # −∞ marks a masked score
            terms = [jnp.where(term == -np.inf, 0, term) for term in terms]
        if weights is not None:
            terms = [term * weight.astype(dtype) for term, weight in zip(terms, weights, strict=True)]
        return [sum(map(jnp.sum, terms[1:]), jnp.sum(terms[0]))]

    return total


def _sizes(outputs: Function, leaves: Sequence[Array]) -> list[np.ndarray]:
    """Return each output's relative size, here or close by, so that weights keep a large one from hiding a small one.

    The entries of an array share one size, but for the huge ones, such as masked scores.
    """
    function, rng = compiled(outputs, leaves), np.random.default_rng(1)
    moved = [(np.asarray(x, np.float64) + rng.uniform(0, 1e-3, x.shape)).astype(x.dtype) for x in leaves]
    here, there = ([np.abs(np.asarray(y, float)) for y in function(*at)] for at in (leaves, moved))
    sizes = [np.nan_to_num(size, posinf=0) for size in map(np.fmax, here, there)]
    bound = _HUGE * max(1, min(size.min(initial=np.inf) for size in sizes))
    by_array = [np.max(size, where=size <= bound, initial=0) for size in sizes]
    largest = max(by_array) or 1
    return [
        np.maximum(size / largest, max(shared / largest, 1e-6) if shared else 1)
        for size, shared in zip(sizes, by_array, strict=True)
    ]


def _same(first: Array, second: Array) -> bool:
    """Tell whether two results are equal, but for the order in which a GPU adds."""
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    return np.allclose(a, b, rtol=0, atol=1e-5 * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
