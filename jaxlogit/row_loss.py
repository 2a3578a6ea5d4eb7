"""A loss as the solvers hold it, and the curvature that they take from it by autodiff."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import matmul
from jaxlogit.losses import cross_entropy
from jaxlogit.model import log_softmax
from jaxlogit.tracing import namespace

_WIDEST_MARGIN = 30.0  # of scores, for the softmax that stands in for another loss's curvature


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowLoss:
    """A RowLoss is `function(*constants, scores, targets)`, with what is known of it. The constants may be traced."""

    function: Callable[..., Array] = field(default=cross_entropy, metadata={"static": True})
    constants: tuple[Any, ...] = ()
    has_exact_curvature: bool = field(
        default=True, metadata={"static": True}
    )  # whether `row_curvature` gives its Hessian
    is_likelihood: bool = field(default=True, metadata={"static": True})
    couples_rows: bool = field(default=False, metadata={"static": True})  # if so, it needs all rows at once, in order

    def __call__(self, scores: Array, targets: Array) -> Array:
        return self.function(*self.constants, scores, targets)

    @property
    def is_logistic(self) -> bool:
        return self.function is cross_entropy

    @property
    def may_be_concave(self) -> bool:
        return not (self.has_exact_curvature or self.couples_rows)

    def slopes(self, targets: Array) -> Callable[[Array], Array]:
        """Return the gradient with respect to the scores, as a function of them."""
        return jax.grad(lambda scores: jnp.sum(self(scores, targets)))

    def bends(self, scores: Array, targets: Array, moves: Array) -> Array:
        """Multiply moves of the scores by the Hessian with respect to them."""
        return jax.jvp(self.slopes(targets), (scores,), (moves.astype(scores.dtype),))[1]


LOGISTIC = RowLoss()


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


def row_curvature(loss: RowLoss, scores: Array, targets: Array) -> RowCurvature:
    """Return each row's Hessian in its own scores, or a positive stand-in for it unless the loss `has_exact_curvature`.

    With one score it is the size of the second derivative. With K it is the softmax's diag(p) − p pᵀ, which another
    loss scales to its own curvature in the top score: the whole would take K products by autodiff.
    """
    if loss.couples_rows:  # a slope is then a row's chance of being an event, less its label
        pull = jnp.abs(loss.slopes(targets)(scores))
        return RowCurvature(jnp.abs(pull * (1 - pull))[:, None], None)
    if scores.ndim == 1:
        second = loss.bends(scores, targets, jnp.ones_like(scores))[:, None]
        return RowCurvature(second if loss.is_logistic else jnp.abs(second), None)
    top = scores.max(axis=1, keepdims=True)
    log_p = log_softmax((scores if loss.is_logistic else jnp.maximum(scores, top - _WIDEST_MARGIN)).T).T
    p = jnp.exp(log_p)
    diagonal = -p * jnp.expm1(log_p)
    if loss.is_logistic:
        return RowCurvature(diagonal, p)
    # Moving all the others is as good as moving the top score, and does not cancel where its probability is near 1.
    is_other = jnp.arange(scores.shape[1])[None] != jnp.argmax(scores, axis=1)[:, None]
    own = jnp.sum(jnp.where(is_other, loss.bends(scores, targets, is_other), 0), axis=1, keepdims=True)
    ratio = jnp.abs(own) / jnp.sum(jnp.where(is_other, 0, diagonal), axis=1, keepdims=True)
    return RowCurvature(ratio * diagonal, jnp.sqrt(ratio) * p)


def exact_row_hessians(loss: RowLoss, scores: Array, targets: Array) -> Array:
    """Return each row's Hessian in its own scores, (m, m, n), for any loss that does not couple the rows."""

    def along(move: Array) -> Array:
        moves = jnp.broadcast_to(move[None], (len(scores), len(move))).reshape(scores.shape)
        return loss.bends(scores, targets, moves).reshape(len(scores), -1).T

    return jax.lax.map(along, jnp.eye(scores[0].size, dtype=scores.dtype))


def coupled_hessian(loss: RowLoss, scores: Array, targets: Array, weight: Array, terms: Array) -> Array:
    """Return the Hessian in the weights of the terms (n, d), for a loss that couples rows of equal `weight`."""
    times = jax.linearize(loss.slopes(targets), scores)[1]
    return matmul(jax.lax.map(times, terms.T) * weight[None], terms)
