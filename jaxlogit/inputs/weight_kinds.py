"""What a weight means, which decides what one observation is."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.inputs.data import Data
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.limits import MOST_COUNT

_KINDS = "'frequency' (repeated rows), 'trials' (binomial counts) or 'sampling' (survey weights)"


def read_weight_kind(kind: Any, data: Data) -> str | None:
    """None if there are no weights."""
    if kind is not None and not (isinstance(kind, str) and kind in ("frequency", "trials", "sampling")):
        raise ValueError(f"weight_kind must be {_KINDS}, but is {kind!r}.")
    if data.weight is None:
        return None
    if kind is None:
        raise ValueError(f"With sample_weight, say what the weights mean: weight_kind is {_KINDS}.")
    with data.peers.together():
        if kind != "sampling" and (broken := np.abs(data.weight - np.rint(data.weight)) > 1e-6).any():
            raise ValueError(
                f"weight_kind={kind!r} needs whole numbers, but sample_weight has {data.weight[broken.argmax()]:g} in "
                f"row {broken.argmax()}. For weights that are no counts, use weight_kind='sampling'."
            )
    if kind != "sampling" and (count := data.labels.totals.sum()) > MOST_COUNT:
        raise ValueError(
            f"sample_weight counts {count:.3g} observations, and the limit is {MOST_COUNT:.3g}. "
            "For weights that are no counts, use weight_kind='sampling'."
        )
    return kind


def by_outcome(data: Data, kind: str | None) -> tuple[Data, np.ndarray]:
    """The same cost, from rows whose observations are all alike; and the row that each came from.

    A row of trials becomes a row for each class that it holds, and a row of no weight is left out.
    """
    rows = np.flatnonzero(data.weights())
    if kind != "trials" or data.labels.targets.dtype.kind != "f":
        return (data if len(rows) == data.X.shape[0] else data.on(rows)), rows
    counts = data.labels.shares(rows) * data.weights()[rows, None]
    at, classes = np.nonzero(counts)
    labels = Labels(classes.astype(np.int32), data.labels.classes, data.labels.totals)
    return replace(data.on(rows[at]), labels=labels, weight=counts[at, classes]), rows[at]


def observation_weights(data: Data, kind: str | None) -> np.ndarray:
    """For each row, the weight of one of its observations."""
    return np.minimum(data.weights(), 1) if kind in ("frequency", "trials") else data.weights()
