"""The loss of each row as a function of its scores, and the curvature that the solvers take from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.model import log_sigmoids, log_softmax
from jaxlogit.tracing import namespace

# Scores (n,) or (n, K), and targets that are probabilities in that shape, give one loss for each row.
Loss = Callable[[Array, Array], Array]


def cross_entropy(scores: Array, targets: Array) -> Array:
    """Return −y log f(s) − (1 − y) log(1 − f(s)) for each row, or with K classes −Σₖ yₖ log softmax(s)ₖ."""
    if scores.ndim < 2:
        log_f, log_one_minus_f = log_sigmoids(scores)
        return -(targets * log_f + (1 - targets) * log_one_minus_f)
    return -jnp.sum(targets.T * log_softmax(scores.T), axis=0).T


class RowCurvature(NamedTuple):
    """A RowCurvature holds each row's Hessian in its own scores.

    Off the diagonal, its entries are −coupling[k] · coupling[l].
    """

    diagonal: Array  # (n, 1) or (n, K)
    coupling: Array | None  # (n, K); None for one score


def row_hessians(diagonal: Any, coupling: Any) -> Any:
    """Write out the rows' Hessians as (m, m, n), from the entries of a `RowCurvature` for m classes, (m, n) each."""
    if len(diagonal) == 1:
        return diagonal[None]
    xp = namespace(diagonal)
    return xp.where(xp.eye(len(diagonal), dtype=bool)[..., None], diagonal[None], -coupling[:, None] * coupling[None])


def row_curvature(loss: Loss, scores: Array, targets: Array) -> RowCurvature:
    """Return each row's Hessian in its own scores. With one score it is the loss's second derivative, by autodiff.

    With K scores the softmax's diag(p) − p pᵀ is kept as p, since K products by autodiff would cost K times as much.
    """
    if scores.ndim == 1:
        slopes = jax.grad(lambda scores: jnp.sum(loss(scores, targets)))
        return RowCurvature(jax.jvp(slopes, (scores,), (jnp.ones_like(scores),))[1][:, None], None)
    assert loss is cross_entropy, "another loss has a Hessian of another form"
    log_p = log_softmax(scores.T).T
    p = jnp.exp(log_p)
    return RowCurvature(-p * jnp.expm1(log_p), p)
