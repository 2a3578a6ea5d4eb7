"""The model with no weights, from which fits start."""

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.inputs.data import Data
from jaxlogit.tracing import namespace


def null_model(data: Data) -> tuple[Buffer, Buffer]:
    """No weights and the intercept that gives each class its share; and a generous bound on the cost of that."""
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
    return xp.concatenate([intercept[None], xp.zeros((data.X.shape[1], *intercept.shape), logs.dtype)]), 2 * cost
