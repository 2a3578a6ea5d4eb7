"""The cost of given parameters in float64, on the data as the caller holds them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.costs import cross_entropy
from jaxlogit.design import padded
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.penalties import elastic_net

_CHUNK_SCORES = 2**16  # stays in a core's cache


def exact_cost(data: Data, params: Params) -> float:
    """Float32 products find the optimum far better than they tell its cost. Call it with 64-bit types enabled."""
    n, shape = data.X.shape[0], data.labels.score_shape
    size = min(max(_CHUNK_SCORES // math.prod(shape), 1), 1 << n.bit_length())
    parts = []
    at_once = n if data.X.spread else 16 * size
    for start in range(0, n, at_once):
        scores = data.X.product(params.coef, slice(start, min(start + at_once, n))) + params.intercept
        for at in range(0, len(scores), size):
            rows = slice(start + at, start + at + size)
            s = scores[at : at + size] + (0 if data.offset is None else data.offset[rows])
            weight = np.ones(len(s)) if data.weight is None else data.weight[rows]
            parts.append(_cost_of_scores(*_padded(s, data.labels.targets[rows], weight, size - len(s))))
    return data.peers.sum(math.fsum(map(float, parts))) + penalty_value(data, params.coef)


def penalty_value(data: Data, coef: np.ndarray) -> float:
    return data.penalty.alpha * float(elastic_net(coef, data.penalty.l1_ratio, data.penalty.factors))


def host_scores(data: Data, params: Params) -> np.ndarray:
    """Of all rows, with their offset."""
    s = data.X.product(params.coef) if params.coef.any() else np.zeros((data.X.shape[0], *data.labels.score_shape))
    if data.peers.max(not np.isfinite(s).all()):
        data.X.require_finite()
    return s + params.intercept + (0 if data.offset is None else data.offset)


def score_gradient(data: Data, scores: np.ndarray) -> np.ndarray:
    """Of the cross-entropy, with respect to each score. Call it with 64-bit types enabled."""
    padding = (1 << (len(scores) - 1).bit_length()) - len(scores)
    return np.asarray(_score_gradient(*_padded(scores, data.labels.targets, data.weights(), padding)))[: len(scores)]


def _padded(scores: np.ndarray, y: np.ndarray, weight: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """With `count` more rows, of no weight: fewer shapes mean fewer compilations."""
    length = len(scores) + count
    return (padded(scores, length), padded(y, length), np.pad(weight, (0, count))) if count else (scores, y, weight)


@jax.jit
def _cost_of_scores(scores: Array, y: Array, weight: Array) -> Array:
    nothing = Params(jnp.zeros((0, *scores.shape[1:])), 0.0)
    return cross_entropy(nothing, jnp.zeros((len(scores), 0)), y, sample_weight=weight, offset=scores)


_score_gradient = jax.jit(jax.grad(_cost_of_scores))
