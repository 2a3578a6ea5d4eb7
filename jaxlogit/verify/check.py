"""`jl.check_gradient`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.verify.differences import differentiate
from jaxlogit.verify.layout import Layout
from jaxlogit.verify.report import Entry, GradientReport

_ROUNDINGS = 50  # units in the last place that a gradient may be off, at its natural scale
_MARGIN = 10  # on the finite differences' estimate of their own error


@jax.default_matmul_precision("highest")  # on a GPU, TF32 in the caller's products would pass for a wrong gradient
def check_gradient(
    cost_fn: Callable[..., Any], params: Any, *args: Any, reference: Any = None, max_entries: int = 200
) -> GradientReport:
    """Compare `jax.grad(cost_fn)(params, *args)` with forward mode, finite differences and, if given, a reference.

    `params` is any pytree. `reference` is a gradient in the same structure, or a function of `(params, *args)` that
    returns one. Each entry gets its own step and tolerance, from the dtype and from how the cost bends along it. Past
    `max_entries`, a seeded sample from every leaf is checked, together with the entries where the reference is
    furthest off.

    >>> X, y, params = np.array([[1.0], [2.0]]), np.array([1, 0]), jl.Params(np.array([0.3]), 0.1)
    >>> jl.check_gradient(jl.cost, params, X, y, reference=jl.analytic.gradient).ok
    True
    >>> report = jl.check_gradient(lambda w: jnp.sum(w**2), jnp.array([0.0, 1.0]), reference=lambda w: w)
    >>> report.ok, report.worst.path
    (False, 'params[1]')
    """
    # NumPy's float64 keeps its precision, but code that is given float32 is judged as it runs for its caller.
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(params))
    with jax.enable_x64(wide or jax.config.jax_enable_x64):
        params = _as_floats(params)
        layout = Layout(params)
        value, gradient = jax.value_and_grad(cost_fn)(params, *args)
        point, reverse = layout.flatten(params), layout.flatten(gradient)
        others = {}
        if reference is not None:
            reference = reference(params, *args) if callable(reference) else reference
            others["reference"] = layout.read(reference)
        checked = layout.choose(max_entries, reverse, others.get("reference"))
        others = {name: values[checked] for name, values in others.items()}
        skipped = {}
        try:
            others["forward mode"] = _forward_mode(cost_fn, layout, point, args, checked)
        except TypeError as error:  # as for a `custom_vjp`
            skipped["forward mode"] = str(error).splitlines()[0]

    slopes, uncertainty, curvature = _finite_differences(cost_fn, layout, point, args, checked).T
    others["finite differences"] = slopes
    reverse, dtype = reverse[checked], _coarsest(params, value)
    # An entry is a sum whose terms can cancel. Their size shows in the cost and in its curvature, in any units.
    size = abs(float(value)) if np.isfinite(value) else 0
    bend = np.sqrt(np.nan_to_num(curvature, posinf=0))
    scale = np.abs(np.nan_to_num(slopes)) + bend * (np.sqrt(size) + np.linalg.norm(bend * point[checked]))

    def tolerance(method: str) -> np.ndarray:
        eps = float(jnp.finfo(_coarsest(params, value, reference) if method == "reference" else dtype).eps)
        return min(_ROUNDINGS * eps, 0.05) * scale + _MARGIN * np.nan_to_num(uncertainty, posinf=0)

    entries, errors = {}, {}
    for method in sorted(others, key=["forward mode", "finite differences", "reference"].index):
        rows = zip(checked, reverse.tolist(), others[method].tolist(), tolerance(method).tolist(), strict=True)
        compared = [Entry(method, layout.path(index), *numbers) for index, *numbers in rows]
        entries[method] = max(compared, key=lambda entry: entry.excess)
        with np.errstate(all="ignore"):
            differences = np.abs(reverse - others[method])
            errors[method] = float(
                np.max(np.where(differences == 0, 0, differences / np.maximum(scale, np.abs(reverse))))
            )
    report = GradientReport(entries, skipped, errors, dtype.name, len(checked), len(point))
    suspect = report.worst.method
    return report if report.ok else replace(report, hint=_hint(report, reverse, others[suspect], tolerance(suspect)))


def _as_floats(params: Any) -> Any:
    leaves = jax.tree.leaves(params)
    if not sum(map(np.size, leaves)) or any(map(np.iscomplexobj, leaves)):
        raise ValueError("params must hold at least one number, and only real ones.")
    dtype = jnp.result_type(*leaves, float)

    def convert(leaf: Any) -> Array:
        return jnp.asarray(leaf, None if jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating) else dtype)

    return jax.tree.map(convert, params)


def _coarsest(*trees: Any) -> np.dtype:
    dtypes = [np.dtype(getattr(leaf, "dtype", float)) for leaf in jax.tree.leaves(trees)]
    return max(
        (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)),
        key=lambda dtype: float(jnp.finfo(dtype).eps),
    )


def _compiled_if_possible(function: Callable[..., Array], *example: Any) -> Callable[..., Array]:
    with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # Python control flow on the values
        return jax.jit(function).lower(*example).compile()
    return function


def _split(args: tuple[Any, ...]) -> tuple[list[Any], Callable[[list[Any]], tuple[Any, ...]]]:
    """The arrays in args, which compiled code should take and not embed, and the way to put them back."""
    leaves, structure = jax.tree.flatten(args)
    is_array = [isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "fV" for leaf in leaves]

    def merge(arrays: list[Any]) -> tuple[Any, ...]:
        supply = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(supply) if taken else leaf for leaf, taken in zip(leaves, is_array, strict=True)]
        )

    return [jnp.asarray(leaf) for leaf, taken in zip(leaves, is_array, strict=True) if taken], merge


def _forward_mode(
    cost_fn: Callable[..., Any], layout: Layout, point: np.ndarray, args: tuple[Any, ...], checked: np.ndarray
) -> np.ndarray:
    arrays, merge = _split(args)

    def partial_derivative(vector: Array, index: Array, arrays: list[Any]) -> Array:
        tangent = jnp.zeros_like(vector).at[index].set(1)
        return jax.jvp(lambda vector: cost_fn(layout.unflatten(vector), *merge(arrays)), (vector,), (tangent,))[1]

    vector = jnp.asarray(point)
    function = _compiled_if_possible(partial_derivative, vector, checked[0], arrays)
    return np.array([float(function(vector, index, arrays)) for index in checked])


def _finite_differences(
    cost_fn: Callable[..., Any], layout: Layout, point: np.ndarray, args: tuple[Any, ...], checked: np.ndarray
) -> np.ndarray:
    """A row of `Estimate` for each checked entry. In float64 if the cost allows, whatever its usual dtype."""

    def estimates(dtype: Any) -> np.ndarray:
        arrays, merge = _split(args)
        arrays, vector = [array.astype(dtype or array.dtype) for array in arrays], jnp.asarray(point)

        def moved(vector: Array, index: Array, entry: Array, arrays: list[Any]) -> Array:
            return cost_fn(layout.unflatten(vector.at[index].set(entry), dtype), *merge(arrays))

        function = _compiled_if_possible(moved, vector, checked[0], point[0], arrays)
        value = function(vector, np.int64(0), point[0], arrays)
        eps = float(jnp.finfo(_coarsest(() if dtype else layout.leaves, value)).eps)

        def along(index: np.int64) -> Callable[[float], float]:
            return lambda entry: float(function(vector, index, np.float64(entry), arrays))

        return np.array([differentiate(along(index), point[index], float(value), eps) for index in checked])

    with suppress(TypeError), jax.enable_x64(True):  # some operations refuse float64 beside a float32 constant
        return estimates(jnp.float64)
    return estimates(None)


def _hint(report: GradientReport, reverse: np.ndarray, other: np.ndarray, tolerance: np.ndarray) -> str:
    """The likely cause of a failure."""
    worst = report.worst
    if not np.isfinite([worst.reverse, worst.other]).all():
        return "A value is not finite: look for overflow, or for a `where` whose unused branch has no derivative."
    hints = []
    if worst.method == "finite differences" or report.entries["finite differences"].excess > 1:
        hints.append("Autodiff disagrees with the cost itself: look for a kink (abs, maximum) or a custom derivative.")
    else:
        hints.append(f"Finite differences agree with reverse mode, so suspect the {worst.method}.")
    if worst.other == 0:
        hints.append("It gives 0 there: is a term missing?")
    elif len(reverse) > 1 and worst.reverse != 0:
        ratio = worst.reverse / worst.other
        if np.all(np.abs(reverse - ratio * other) <= tolerance * (1 + abs(ratio)) + 1e-4 * np.abs(reverse)):
            cause = (
                ": is a sign flipped?" if ratio < 0 else "." if 0.4 < ratio < 2.5 else ": is a mean taken for a sum?"
            )
            hints.append(f"Every entry differs by the factor {ratio:.5g}{cause}")
    return " ".join(hints)


def assert_gradient(fn: Callable[..., Any], params: Any, *args: Any, **options: Any) -> None:
    """Run `check_gradient`, and raise an AssertionError that holds the whole report if it fails.

    >>> jl.assert_gradient(lambda w: jnp.sum(w**2), jnp.ones(2))
    """
    report = check_gradient(fn, params, *args, **options)
    if not report.ok:
        raise AssertionError(str(report))
