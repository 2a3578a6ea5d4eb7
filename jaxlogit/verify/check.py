"""`jl.check_gradient` and `jl.assert_gradient`."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxlogit.verify.comparisons import DIFFERENCES, FORWARD, REFERENCE, Comparer, Comparison
from jaxlogit.verify.evaluation import Evaluation
from jaxlogit.verify.hints import ONLY_ZEROS, TOO_SMALL, abbreviate, first_line, hint, notes_on
from jaxlogit.verify.layout import Layout
from jaxlogit.verify.objective import Objective, random_weights, weighted_sum
from jaxlogit.verify.report import GradientReport
from jaxlogit.verify.rounding import Scales

_ORDER_2 = "order 2"


def check_gradient(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    reference: Any = None,
    order: int = 1,
    has_aux: bool = False,
    max_entries: int = 200,
) -> GradientReport:
    """Compare the reverse-mode derivative of `fn(params, *args)` with forward mode, finite differences and a reference.

    `params` is any pytree; its keys, integer arrays and functions are held fixed, as are `args`. The output is any
    pytree of arrays, or with `has_aux` a pair `(output, aux)`. `reference` is a gradient in the structure of `params`
    (a Jacobian, if the output is no scalar), or a function of `(params, *args)` that returns one. `order=2` checks
    second derivatives too. Up to `max_entries` entries are differenced singly, and random directions cover the rest.

    >>> X, y, params = np.array([[1.0], [2.0]]), np.array([1, 0]), jl.Params(np.array([0.3]), 0.1)
    >>> jl.check_gradient(jl.cost, params, X, y, reference=jl.analytic.gradient).ok
    True
    >>> report = jl.check_gradient(lambda w: jnp.sum(w**2), jnp.array([0.0, 1.0]), reference=lambda w: w)
    >>> report.ok, report.worst.path
    (False, 'params[1]')
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (params, *args), not {type(fn).__name__}.")
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    if not (isinstance(max_entries, Real) and max_entries >= 0):
        raise ValueError(f"max_entries must be a number of entries, not {max_entries!r}.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, args))):
        raise ValueError("A gradient check needs concrete values. Call it outside jit, vmap and grad.")

    # On a GPU, TF32 in the caller's products would pass for a wrong gradient.
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        objective, x64 = _objective(fn, params, args, has_aux, reference is not None)
        with jax.enable_x64(x64):
            return _check(objective, reference, order, int(min(max_entries, sys.maxsize)))


def assert_gradient(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    reference: Any = None,
    order: int = 1,
    has_aux: bool = False,
    max_entries: int = 200,
) -> None:
    """Run `jl.check_gradient`, and raise an AssertionError that holds the whole report if the check fails.

    A check that passes with nothing to go on, as where the gradient is 0, gives a warning.

    >>> jl.assert_gradient(jnp.tanh, jnp.array([0.5, 1.0]), order=2)
    >>> jl.assert_gradient(jnp.sin, 1.0, reference=jnp.sin)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: Gradient check FAILED: ...
    """
    __tracebackhide__ = True  # pytest then shows the caller's line above the report
    report = check_gradient(
        fn, params, *args, reference=reference, order=order, has_aux=has_aux, max_entries=max_entries
    )
    if not report.ok:
        raise AssertionError(str(report))
    if _ORDER_2 in report.skipped or {ONLY_ZEROS, TOO_SMALL} & set(report.notes):
        warnings.warn(f"The gradient check passed, but it shows little.\n{report}", stacklevel=2)


def _objective(
    fn: Callable[..., Any], params: Any, args: tuple[Any, ...], has_aux: bool, has_reference: bool
) -> tuple[Objective, bool]:
    """Return the objective, and whether it runs with x64 on. NumPy's float64 keeps its precision if fn allows."""
    x64 = jax.config.jax_enable_x64
    if not x64 and any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(params)):
        with suppress(TypeError), jax.enable_x64(True):  # some operations refuse float64 beside float32
            objective = Objective(fn, params, args, has_aux)
            # A reference may rest on the numbers that a key draws for the caller, and with x64 on it draws others.
            if not (has_reference and objective.draws_random_numbers):
                return objective, True
            del objective  # while its trace lives, JAX 0.12 reads the NumPy arrays in it as float64
    return Objective(fn, params, args, has_aux), x64


def _check(objective: Objective, reference: Any, order: int, max_entries: int) -> GradientReport:
    layout = objective.layout
    known = None if reference is None else objective.reference_gradient(reference)
    try:
        evaluation = Evaluation(objective.function, layout.leaves)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        floats = f" Python floats in params are checked too: {abbreviate(layout.python_floats)}."
        raise ValueError(
            "JAX cannot differentiate fn, which hands a parameter to `float`, `math` or NumPy. Use jax.numpy there, "
            f"or move that leaf to args.{floats if layout.python_floats else ''}"
        ) from error
    report = _check_first_derivative(evaluation, layout, known, max_entries)
    notes = []
    if objective.n_outputs > 1:
        notes.append(f"The derivatives are those of a sum of all {objective.n_outputs:,} outputs, with random weights.")
    if layout.fixed_integers:
        notes.append(f"Integers held fixed: {abbreviate(layout.fixed_integers)}.")
    report = replace(report, notes=(*report.notes, *notes))
    if order == 1:
        return report

    # The gradient of v·∇f is the product of the Hessian with v.
    rng = np.random.default_rng(2)
    weights = [random_weights(rng, leaf.shape) for leaf in layout.leaves]
    try:
        evaluation = Evaluation(weighted_sum(evaluation.gradient_function, weights), layout.leaves)
    except (TypeError, ValueError, NotImplementedError) as error:  # as for a callback in a backward pass
        reason = f"JAX cannot differentiate the gradient again: {first_line(error)}"
        return replace(report, skipped=report.skipped | {_ORDER_2: reason})
    second = _check_first_derivative(evaluation, layout, None, max_entries)
    suffix = f", {_ORDER_2}"
    return replace(
        report,
        entries=report.entries | {m + suffix: e._replace(method=m + suffix) for m, e in second.entries.items()},
        skipped=report.skipped | {method + suffix: reason for method, reason in second.skipped.items()},
        errors=report.errors | {method + suffix: error for method, error in second.errors.items()},
        hint=report.hint or (second.hint and f"Only the second derivative is wrong. {second.hint}"),
        notes=(*report.notes, *(f"Order 2: {note}" for note in second.notes if note not in report.notes)),
    )


def _check_first_derivative(evaluation: Evaluation, layout: Layout, reference: Any, max_entries: int) -> GradientReport:
    scales = Scales(evaluation, evaluation.point)
    comparer = Comparer(scales, layout)
    compared: dict[str, list[Comparison]] = {}
    skipped, notes = {}, []
    try:
        compared[FORWARD] = comparer.with_forward_mode()
    except (TypeError, NotImplementedError) as error:  # as for a `custom_vjp`
        skipped[FORWARD] = first_line(error)

    differences = comparer.with_differences(max_entries)
    kinks = {c.leaf: c.entry.tolerance for c in differences if c.kink and not c.failed}
    # Kinks in successive layers can cancel exactly, so a leaf that has some may seem smooth along other entries.
    excused = all(not c.kink and c.entry.difference <= kinks.get(c.leaf, 0) for c in differences if c.failed)
    if (kinks or scales.on_edge) and excused:
        # Any slope between those of the two sides is right at a kink, which leaves room for a wrong one to hide.
        # At an edge, only single entries have differences, and coarse ones.
        notes.append(
            "The point is on an edge of fn's domain, where differences are one-sided."
            if scales.on_edge
            else f"There is a kink here, and so no derivative, along {abbreviate([layout.names[k] for k in kinks])}."
        )
        nearby = Scales(evaluation, scales.nearby_point())
        if np.isfinite(nearby.value):
            differences = Comparer(nearby, layout).with_differences(max_entries)
            notes.append("Finite differences are from a point close by.")
    compared[DIFFERENCES] = differences
    if not any(c.failed for c in differences):
        further = [comparer.with_gradient_as_written(), *comparer.with_plain_call_and_another_cotangent()]
        compared |= {c.entry.method: [c] for c in further if c.failed}
    if reference is not None:
        compared[REFERENCE], tolerances = comparer.with_reference(*reference)

    notes += notes_on(compared, scales, layout.names)

    # A failing entry says more than a failing direction.
    worst = {m: max(cs, key=lambda c: (c.failed and c.is_entry, c.entry.excess)).entry for m, cs in compared.items()}
    errors = {method: float(np.max([c.error for c in comparisons])) for method, comparisons in compared.items()}
    report = GradientReport(
        entries=worst,
        skipped=skipped,
        errors=errors,
        dtype=evaluation.dtype.name,
        n_checked=len({c.entry.path for c in differences if c.is_entry}),
        n_parameters=sum(map(len, scales.point)),
        n_directions=sum(not c.is_entry for c in differences),
        notes=tuple(notes),
    )
    if report.ok:
        return report
    if report.worst.method == REFERENCE:
        reverse, other, tolerance = map(np.concatenate, (evaluation.as_written, reference[0], tolerances))
    else:
        entries = [c.entry for c in compared[report.worst.method]]
        reverse, other, tolerance = np.array([(e.reverse, e.other, e.tolerance) for e in entries]).T
    return replace(report, hint=hint(report, reverse, other, tolerance))
