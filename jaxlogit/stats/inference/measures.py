"""Measures of a whole fit, as R's `glm` has them."""

import math
from typing import NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data


class Measures(NamedTuple):
    n_observations: float
    log_likelihood: float
    deviance: float
    null_deviance: float
    aic: float
    bic: float
    mcfadden_r2: float


def measure_fit(data: Data, weight_kind: str | None, cost: float, null_cost: float, n_coefficients: int) -> Measures:
    """Compute the measures of a fit. Sampling weights give no likelihood, so the measures that need one are NaN."""
    from scipy.special import gammaln, xlogy

    weight, shares = data.weights(), data.labels.shares(slice(None))
    counts, n = weight[:, None] * shares, weight.sum() if weight_kind == "frequency" else len(weight)
    saturated = -np.sum(xlogy(counts, shares)) if data.labels.targets.dtype.kind == "f" else 0.0
    orderings = gammaln(weight + 1).sum() - gammaln(counts + 1).sum() if weight_kind == "trials" else 0.0
    n, saturated, orderings = data.peers.sum(np.array([n, saturated, orderings]))
    if not data.loss.is_likelihood:
        return Measures(float(n), *[math.nan] * 6)
    log_likelihood = math.nan if weight_kind == "sampling" else orderings - cost
    aic, bic = (price * n_coefficients - 2 * log_likelihood for price in (2, math.log(n)))
    deviances = (2 * max(0.0, misfit - saturated) for misfit in (cost, null_cost))
    return Measures(*map(float, (n, log_likelihood, *deviances, aic, bic, round(1 - cost / null_cost, 14) + 0.0)))
