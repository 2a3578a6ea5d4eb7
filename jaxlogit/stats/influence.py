"""`jl.influence`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.fitting.result import Fit, aligned
from jaxlogit.inputs.data import observation_weights
from jaxlogit.model import Params
from jaxlogit.preparation.evaluation import row_losses
from jaxlogit.selection.grid import MOST_WEIGHTS
from jaxlogit.selection.leave_one_out import LeaveOneOut, Omissions, require_single_rows
from jaxlogit.stats.study import Rotated, read_study

_SHOWN_ROWS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """An Influence holds the diagnostics from `jl.influence`. Each array has an entry for each row.

    `coef` (n, p) or (n, p, K) and `intercept` are what the row adds to the fit's: `fit.coef - coef[i]` is near the fit
    without row i. `scores` are each row's own under that fit, and `loss` is its loss there, unweighted.
    `leverage` is the row's share of the Hessian. `distance` is Cook's: the square of the change in the parameters,
    as the Hessian measures it, over their number.

    >>> found = jl.influence([[0], [1], [2], [3], [4], [5], [9]], [0, 0, 1, 0, 1, 1, 0])
    >>> int(found.distance.argmax()), round(float(found.leverage.sum()), 6)
    (6, 2.0)
    """

    fit: Fit
    coef: np.ndarray
    intercept: np.ndarray
    scores: np.ndarray
    loss: np.ndarray
    leverage: np.ndarray
    distance: np.ndarray

    def __repr__(self) -> str:
        table, columns = [["row", "distance", "leverage", "loss"]], (self.distance, self.leverage, self.loss)
        for row in np.argsort(-self.distance, kind="stable")[:_SHOWN_ROWS]:
            table.append([str(row), *(f"{column[row]:.4g}" for column in columns)])
        return "\n".join([f"Influence of {len(self.loss):,} rows, the greatest first", *aligned(table)])


def influence(X: Any, y: Any, *, weight_kind: str | None = None, **options: Any) -> Influence:
    """Estimate, from a single fit, what leaving out each row would change.

    `options` are those of `jl.fit`'s default solver.

    Args:
        weight_kind: Required with `sample_weight`. Under "frequency" one copy of a row is left out; under "trials" and
            "sampling", the whole row.

    >>> jl.influence([[0, 1], [1, 0], [2, 1], [3, 1]], [0, 1, 0, 1], alpha=1.0).coef.shape
    (4, 2)
    """
    study = read_study("jl.influence", X, y, weight_kind, options)
    data, n = study.data, study.data.X.shape[0]
    require_single_rows(data)
    if (size := n * math.prod(data.theta_shape)) > MOST_WEIGHTS:
        raise ValueError(f"The rows' influences would be {size:,} numbers, and the limit is {MOST_WEIGHTS:,}.")
    answer, fit = study.fit()
    if not fit.converged:
        raise ValueError(f"Influence is measured from the optimum, but {fit.status.message}.")
    theta, scores = np.empty((n, *data.theta_shape)), np.empty((n, math.prod(data.labels.score_shape)))
    leverage, distance = np.empty(n), np.empty(n)
    omitted = observation_weights(data, None if study.weight_kind == "trials" else study.weight_kind)
    for block, moves in moves_without(study.rotated(data, answer), omitted, linear=False):
        rows = block.rows
        scores[rows], leverage[rows], distance[rows] = block.scores, block.leverage, block.distance
        theta[rows, 1:], theta[rows, 0] = 0.0 - moves.coef, 0.0 - moves.intercept
    scores = scores.reshape(theta[:, 0].shape)  # type: ignore[assignment]
    loss = row_losses(data.loss, scores, data.labels.targets)
    return Influence(fit, theta[:, 1:], theta[:, 0], scores, loss, leverage, distance)


def moves_without(rotated: Rotated, omitted: np.ndarray, linear: bool) -> Iterator[tuple[Omissions, Params]]:
    """Yield each block of rows, with the change in the parameters when each row loses its `omitted` weight."""
    approximation = LeaveOneOut(rotated.data, rotated.answer)
    for block in approximation.omissions(omitted, with_steps=True, linear=linear):
        yield block, rotated.turn_back(approximation.moves(block.steps))
