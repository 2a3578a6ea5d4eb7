"""Scores, probabilities and costs in float64, on the data as the caller holds them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.closures import call_compiled
from jaxlogit.costs import targets, total_loss
from jaxlogit.design import Buffer, padded
from jaxlogit.inputs.data import Data
from jaxlogit.losses import Loss
from jaxlogit.model import Params
from jaxlogit.preparation.scaling import no_scaling
from jaxlogit.row_loss import RowLoss, exact_row_hessians, row_hessians
from jaxlogit.threads import CHUNK_ENTRIES, chunks, map_chunks
from jaxlogit.tracing import in_float64, namespace

_SHORT_ROW = 32  # classes: NumPy reduces along so short an axis slowly
_CHUNK_SCORES = 2**16  # stays in a core's cache


def exact_cost(data: Data, params: Params, extended: bool = False) -> float:
    """Compute the cost in float64, from the caller's X. Call it with 64-bit types enabled.

    Float32 products find the optimum far better than they tell its cost.
    """
    n, shape = data.X.shape[0], data.labels.score_shape
    size = min(max(_CHUNK_SCORES // math.prod(shape), 1), 1 << n.bit_length())
    size = 1 << n.bit_length() if data.loss.couples_rows else size
    parts = []
    at_once = n if data.X.spread else 16 * size
    for start in range(0, n, at_once):
        within = slice(start, min(start + at_once, n))
        if extended:  # which is slow, but keeps the digits of weights that cancel each other
            scores = (data.X.rows(within).astype(np.longdouble) @ params.coef + params.intercept).astype(np.float64)
        else:
            scores = data.X.product(params.coef, within) + params.intercept
        for at in range(0, len(scores), size):
            rows = slice(start + at, start + at + size)
            s = scores[at : at + size] + (0 if data.offset is None else data.offset[rows])
            weight = np.ones(len(s)) if data.weight is None else data.weight[rows]
            parts.append(_cost_of_scores(*_padded(s, data.labels.targets[rows], weight, size - len(s)), data.loss))
    return data.peers.sum(math.fsum(map(float, parts))) + penalty_value(data, params.coef)


def penalty_value(data: Data, coef: np.ndarray) -> float:
    theta = np.concatenate([np.zeros((1, *coef.shape[1:])), coef])
    flat: Any = theta.ravel()
    return data.penalty.alpha * float(no_scaling(data).unit_penalty(data).value(flat))


def host_scores(data: Data, params: Params) -> np.ndarray:
    """Return the scores of all rows, with their offset."""
    s = data.X.product(params.coef) if params.coef.any() else np.zeros((data.X.shape[0], *data.labels.score_shape))
    if data.peers.max(not np.isfinite(s).all()):
        data.X.require_finite()
    return s + params.intercept + (0 if data.offset is None else data.offset)


def score_gradient(data: Data, scores: np.ndarray) -> np.ndarray:
    """Return the loss's gradient with respect to each score. Call it with 64-bit types enabled."""
    rows = _padded(scores, data.labels.targets, data.weights(), _padding(len(scores)))
    return np.asarray(_score_gradient(*rows, data.loss))[: len(scores)]


def summed_loss(loss: RowLoss, scores: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    with in_float64():
        return float(_cost_of_scores(*_padded(scores, y, weight, _padding(len(scores))), loss))


def row_losses(loss: RowLoss, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _by_row(_row_losses, loss, scores, y)


def score_hessians(loss: RowLoss, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the Hessian of each row's loss in all its scores, (m, m, n)."""
    if loss.is_logistic:
        table = scores.reshape(len(scores), -1).T
        return score_curvature(log_probabilities(table)[-len(table) :])
    return _by_row(_row_hessians, loss, scores, y)


def link_probabilities(link: Loss, scores: np.ndarray) -> np.ndarray:
    """Return the event's probability, (n,), or each class's, (n, K)."""
    if not len(scores):
        return scores
    with in_float64():
        found = call_compiled(link.probabilities, padded(scores, len(scores) + _padding(len(scores))))
    return np.array(found)[: len(scores)]


def class_logs(data: Data, scores: np.ndarray) -> np.ndarray:
    """Return `log_probabilities` by the data's own link. The scores' first axis is as there."""
    if data.link is None:
        return log_probabilities(scores)
    rows = scores.reshape(len(scores), -1).T
    if len(scores) == 1 and data.loss.is_likelihood:  # which keeps both tails
        logs = -np.stack([row_losses(data.loss, rows[:, 0], np.full(len(rows), y)) for y in (0.0, 1.0)])
    else:
        p = link_probabilities(data.link, rows[:, 0] if len(scores) == 1 else rows).T
        logs = np.log(np.maximum(np.stack([1 - p, p]) if len(scores) == 1 else p, 1e-300))
    return logs.reshape(-1, *scores.shape[1:])


def _by_row(function: Callable[..., Array], loss: RowLoss, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    length = len(scores) + _padding(len(scores))
    with in_float64():
        return np.asarray(function(loss, padded(scores, length), padded(y, length)))[..., : len(scores)]


def _padding(n_rows: int) -> int:
    return (1 << (n_rows - 1).bit_length()) - n_rows


def _padded(scores: np.ndarray, y: np.ndarray, weight: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Add `count` rows of no weight: fewer shapes mean fewer compilations."""
    length = len(scores) + count
    return (padded(scores, length), padded(y, length), np.pad(weight, (0, count))) if count else (scores, y, weight)


@jax.jit
def _cost_of_scores(scores: Array, y: Array, weight: Array, loss: RowLoss) -> Array:
    nothing = Params(jnp.zeros((0, *scores.shape[1:])), 0.0)
    return total_loss(loss, nothing, jnp.zeros((len(scores), 0)), y, weight, scores)


_score_gradient = jax.jit(jax.grad(_cost_of_scores))


@jax.jit
def _row_losses(loss: RowLoss, scores: Array, y: Array) -> Array:
    return loss(scores, targets(y, scores, scores.ndim == 1))


@jax.jit
def _row_hessians(loss: RowLoss, scores: Array, y: Array) -> Array:
    return exact_row_hessians(loss, scores, targets(y, scores, scores.ndim == 1))


def null_model(data: Data) -> tuple[Buffer, Buffer]:
    """Return the null model's theta, and a generous bound on its cost.

    It has no weights, and the intercept that gives each class its share.
    """
    totals, xp = data.labels.totals, namespace(data.labels.totals)
    odds = xp.where(totals > 0, totals, 1e-3 * xp.where(totals > 0, totals, np.inf).min())
    odds = odds if data.fit_intercept else xp.ones_like(odds)
    logs = xp.log(odds / odds.sum())
    intercept, cost = logs - logs.mean() if data.labels.score_shape else logs[1] - logs[0], -xp.sum(totals * logs)
    if data.offset is not None:
        share = (xp.ones(len(data.offset), logs.dtype) if data.weight is None else data.weight) / totals.sum()
        intercept = intercept - data.fit_intercept * data.peers.sum(
            (data.offset.T * share[(None,) * intercept.ndim]).sum(-1)
        )
        rest = abs(data.offset + intercept[None]).reshape(len(data.offset), -1).max(axis=1)
        cost += 2 * totals.sum() * data.peers.sum(xp.sum(share * rest))
    cost = cost if data.loss.is_likelihood else 0 * cost + 1e30  # nothing is known of another loss's size
    return xp.concatenate([intercept[None], xp.zeros((data.X.shape[1], *intercept.shape), logs.dtype)]), 2 * cost


def to_probabilities(scores: np.ndarray) -> np.ndarray:
    """Overwrite scores (n,) with the event's probability, or (n, K) with each class's."""

    def sigmoid(rows: slice) -> None:
        with np.errstate(over="ignore"):
            np.reciprocal(1 + np.exp(-scores[rows]), out=scores[rows])

    def softmax(rows: slice) -> None:
        by_class = scores[rows].T.copy() if scores.shape[1] <= _SHORT_ROW else scores[rows].T
        with np.errstate(over="ignore"):
            by_class -= by_class.max(axis=0)
        np.exp(by_class, out=by_class)
        np.divide(by_class, by_class.sum(axis=0), out=scores[rows].T)

    size = max(CHUNK_ENTRIES // 2 // scores[:1].size, 1) if scores.size else 1
    map_chunks(sigmoid if scores.ndim == 1 else softmax, chunks(0, len(scores), size))
    return scores


def log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Return each class's log-probability, from one score or K. The classes are along the first axis."""
    if len(scores) == 1:
        return np.minimum(np.concatenate([-scores, scores]), 0) - np.log1p(np.exp(-np.abs(scores)))
    from scipy.special import log_softmax

    return log_softmax(scores, axis=0)


def score_curvature(logs: np.ndarray) -> np.ndarray:
    """Return the Hessian of each row's loss in the scores of some classes, (m, m, n), from their log-probabilities."""
    p = np.exp(logs)
    return row_hessians(-p * np.expm1(logs), p)
