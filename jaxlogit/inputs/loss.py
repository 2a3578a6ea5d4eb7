"""Checking a caller's loss, by its shapes and by its values at a spread of scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit import losses
from jaxlogit.closures import Program, lift, program_key
from jaxlogit.inputs.labels import Labels
from jaxlogit.row_loss import LOGISTIC, RowLoss, row_curvature
from jaxlogit.tracing import in_float64, is_traced, is_tracing

_N_PROBES = 512
_ORDINARY, _WIDEST = 8, 20  # scores: a loss must be finite up to the first, and is probed up to the second
_FORM = "loss must be a function (scores, targets) that gives one number for each row"


def read_loss(loss: Any, labels: Labels) -> RowLoss:
    """Check the loss, and find out whether its curvature has the form that the solvers keep."""
    if loss is None or loss is losses.cross_entropy:
        return LOGISTIC
    if not callable(loss):
        raise ValueError(f"{_FORM}, such as jl.losses.probit, but is {loss!r}.")
    if any(loss is link for link in losses.LINKS.values()):
        if labels.score_shape:
            raise ValueError(f"The probit and cloglog losses are for two classes, but y has {len(labels.classes)}.")
        return RowLoss(loss)
    if is_tracing():
        return _read_function(loss, labels)
    with in_float64():
        return _read_function(loss, labels)


def _read_function(function: Callable[..., Array], labels: Labels) -> RowLoss:
    # Traced for one row, a loss serves blocks of any size, and its values can change without a new compilation.
    programs, constants = {}, {}
    for dtype in dict.fromkeys(map(jax.dtypes.canonicalize_dtype, (np.float32, np.float64))):
        row = jax.ShapeDtypeStruct((1, *labels.score_shape), dtype)
        try:
            programs[dtype.name], constants[dtype.name], result = lift(function, row, row)
        except Exception as error:
            error.add_note(
                f"jaxlogit calls the loss with JAX arrays of scores and of targets, both floats of shape {row.shape}. "
                "It must use jax.numpy, and not NumPy."
            )
            raise
        if getattr(result, "shape", None) != (1,):
            raise ValueError(
                f"{_FORM}, but for one row it gives {getattr(result, 'shape', type(result).__name__)}. Sum over the "
                "classes and not over the rows, and pass any weights of the rows as sample_weight."
            )
    by_row = partial(_by_row, programs)
    key = program_key(jax.value_and_grad(lambda *args: by_row(*args)[0], 1), constants, row, row)
    loss = RowLoss(Program(by_row, key), (constants,), has_exact_curvature=False, is_likelihood=False)
    probes = _probes(labels, dtype)
    link = function.probabilities if isinstance(function, losses.Loss) else lambda scores: None
    whole, values, _ = lift(lambda scores, targets: (function(scores, targets), link(scores)), *probes[:2])
    if is_traced((constants, values)):
        return loss
    direct = Program(whole, program_key(whole, values, *probes[:2]))
    with jax.core.eval_context():
        found = jax.device_get(_probe(loss, direct, values, *probes))
    return replace(loss, **_judge(found, *probes[:2]))


def _by_row(programs: dict[str, Any], constants: dict[str, Any], scores: Array, targets: Array) -> Array:
    if scores.ndim == 1:  # where fits start, formulas with `maximum` and `abs` have a wrong derivative
        scores = scores + jnp.where(scores == 0, 1e-30, 0).astype(scores.dtype)
    of_row = partial(programs[scores.dtype.name], constants[scores.dtype.name])
    return jax.vmap(of_row)(scores[:, None], targets[:, None])[:, 0].astype(scores.dtype)


def _probes(labels: Labels, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw scores, targets of the kind that the labels have, and directions in which to move the scores."""
    random, n_classes = np.random.default_rng(0), len(labels.classes)
    shares = np.eye(n_classes, dtype=dtype)[np.arange(_N_PROBES) % n_classes]
    if labels.targets.dtype.kind == "f":
        shares[::3] = random.dirichlet(np.ones(n_classes), len(shares[::3]))
    targets = shares if labels.score_shape else shares[:, 1]
    sizes = _WIDEST * np.linspace(0.05, 1, _N_PROBES) ** 2
    scores = (random.uniform(-1, 1, targets.shape).T * sizes).T
    return scores.astype(dtype), targets, random.standard_normal(targets.shape).astype(dtype)


class _Findings(NamedTuple):
    values: Any
    together: Any  # from one call on all rows
    shifted: Any  # with the same amount added to each score
    slopes: Any
    curvature: Any  # along the probes' directions
    modelled: Any  # the same, by `row_curvature`
    probabilities: Any


@partial(jax.jit, static_argnums=1)
def _probe(loss: RowLoss, direct: Program, constants: Any, scores: Array, targets: Array, moves: Array) -> _Findings:
    (together, probabilities), table = direct(constants, scores, targets), moves.reshape(len(moves), -1)
    diagonal, coupling = row_curvature(loss, scores, targets)
    modelled = jnp.sum(diagonal * table**2, axis=1)
    if coupling is not None:  # the top class's move is taken off first, as its coupling can be huge
        table = table - jnp.take_along_axis(table, jnp.argmax(scores, axis=1)[:, None], axis=1)
        modelled = coupling.sum(axis=1) * jnp.sum(coupling * table**2, axis=1) - jnp.sum(coupling * table, axis=1) ** 2
    curvature = jnp.sum((moves * loss.bends(scores, targets, moves)).reshape(table.shape), axis=1)
    slopes = jnp.abs(loss.slopes(targets)(scores)).reshape(table.shape).sum(axis=1)
    shifted = loss(scores + 0.5, targets)
    return _Findings(loss(scores, targets), together, shifted, slopes, curvature, modelled, probabilities)


def _judge(found: _Findings, scores: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """Refuse a loss that the solvers cannot take, and return the flags of one that they can."""
    is_ordinary = np.abs(scores.reshape(len(scores), -1)).max(axis=1) <= _ORDINARY / scores.ndim

    def refuse(is_wrong: np.ndarray, fault: str, remedy: str) -> None:
        if is_wrong.any():
            at = is_wrong.argmax()
            shown = (np.array2string(array[at], precision=3, threshold=8) for array in (scores, targets))
            raise ValueError("The loss {}, as at the scores {} with the targets {}. {}".format(fault, *shown, remedy))

    with np.errstate(all="ignore"):
        is_finite = np.isfinite(found.values + found.slopes + found.curvature)
        refuse(
            is_ordinary & ~is_finite, "or a derivative of it is not finite", "Use jax.nn.log_sigmoid or log_softmax."
        )
        rounding = 1e-4 * (np.abs(found.values) + np.abs(found.values[is_ordinary]).mean())
        refuse(is_finite & (found.values < -rounding), "is negative", "Add a constant, so that it never is.")
        reads_others = is_ordinary & ~(np.abs(found.together - found.values) <= rounding)
        refuse(reads_others, "of a row depends on the other rows", "Work out such values beforehand.")
        if scores.ndim == 2:
            remedy = "Subtract the scores' mean in it, or fit each class by itself with multilabel=True."
            is_shifted = is_ordinary & (np.abs(found.shifted - found.values) > rounding)
            refuse(is_shifted, "changes when a row's K scores all rise alike, which a softmax ignores", remedy)
        noise = 1e3 * np.finfo(scores.dtype).eps * (found.slopes + found.slopes[is_ordinary].mean())
        if not (np.abs(found.curvature) > noise)[is_finite].any():
            raise ValueError(
                "The loss has no curvature, which the solver needs: it is flat or made of straight lines, as the "
                "hinge is. Smooth it, as the squared hinge does, or minimise it by jl.minimize with tol=0."
            )
        labels = np.rint(targets) if targets.ndim == 1 else targets.argmax(axis=1)
        is_ignored = ~np.isin(labels, labels[is_finite & (found.slopes > 0)])
        refuse(is_ignored, "ignores the scores of a class", "Targets are 0 and 1: for −1 and 1, write 2 * targets - 1.")
        is_off = np.abs(found.curvature - found.modelled) > 0.01 * np.abs(found.modelled) + noise
        is_likelihood = False
        if (p := found.probabilities) is not None:
            if p.shape != scores.shape or not ((p >= 0) & (p <= 1 + 1e-6))[is_ordinary].all():
                raise ValueError("The loss's probabilities must lie from 0 to 1, in the shape of the scores.")
            p, shares = (np.c_[1 - part, part] if part.ndim == 1 else part for part in (p, targets))
            is_near = np.abs(found.values + np.sum(shares * np.log(p), axis=1)) <= 10 * rounding
            is_likelihood = bool(is_near[p.min(axis=1) > 1e-3 / p.shape[1]].all())
    return {"has_exact_curvature": not (is_off & is_finite).any(), "is_likelihood": is_likelihood}
