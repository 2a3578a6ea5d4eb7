"""The cost of given parameters in float64, on the data as the caller holds them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.costs import cross_entropy
from jaxlogit.fitting.data import Data
from jaxlogit.model import Params
from jaxlogit.penalties import elastic_net

_CHUNK_SCORES = 2**16


def exact_cost(data: Data, params: Params) -> float:
    """Float32 products find the optimum far better than they tell its cost. Call it with 64-bit types enabled."""
    n, shape = data.X.shape[0], data.labels.score_shape
    size = min(max(_CHUNK_SCORES // math.prod(shape), 1), 1 << n.bit_length())
    parts = []
    for start in range(0, n, 16 * size):
        scores = data.X.product(params.coef, slice(start, min(start + 16 * size, n))) + params.intercept
        for at in range(0, len(scores), size):
            rows = slice(start + at, start + at + size)
            s = scores[at : at + size] + (0 if data.offset is None else data.offset[rows])
            weight = np.ones(len(s)) if data.weight is None else data.weight[rows]
            y = data.labels.targets[rows]
            if missing := size - len(s):  # one shape, so one compilation
                s, y = (np.concatenate([array, np.repeat(array[:1], missing, axis=0)]) for array in (s, y))
                weight = np.pad(weight, (0, missing))
            parts.append(_cost_of_scores(s, y, weight))
    penalty = float(_penalty(params.coef, data.ridge))
    return math.fsum(map(float, parts)) + penalty


@jax.jit
def _cost_of_scores(scores: Array, y: Array, weight: Array) -> Array:
    nothing = Params(jnp.zeros((0, *scores.shape[1:])), 0.0)
    return cross_entropy(nothing, jnp.zeros((len(scores), 0)), y, sample_weight=weight, offset=scores)


_penalty = jax.jit(lambda coef, ridge: elastic_net(coef, penalty_factor=ridge))
