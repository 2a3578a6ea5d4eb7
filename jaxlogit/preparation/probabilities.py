"""Probabilities and their curvature from scores, in NumPy, where no new shape has to compile."""

import numpy as np

from jaxlogit.threads import CHUNK_ENTRIES, chunks, map_chunks

_SHORT_ROW = 32  # classes: NumPy reduces along so short an axis slowly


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
    """Of each class, from one score or K. The classes are along the first axis."""
    if len(scores) == 1:
        return np.minimum(np.concatenate([-scores, scores]), 0) - np.log1p(np.exp(-np.abs(scores)))
    from scipy.special import log_softmax

    return log_softmax(scores, axis=0)


def score_curvature(logs: np.ndarray) -> np.ndarray:
    """The Hessian of each row's loss in the scores of some classes, (m, m, n), from their log-probabilities."""
    p = np.exp(logs)
    curvature = -p[:, None] * p
    curvature[np.diag_indices(len(p))] = -p * np.expm1(logs)
    return curvature
