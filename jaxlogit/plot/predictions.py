"""Probabilities and labels from any of the package's models, or from a scikit-learn classifier."""

from typing import Any

import numpy as np

from jaxlogit.fitting.result import Classifier
from jaxlogit.inputs.labels import read_labels
from jaxlogit.inputs.reading import require_same_row_order
from jaxlogit.stats.inference.estimates import Estimates


def classes_of(model: Any) -> np.ndarray:
    fit = model.fit if isinstance(model, Estimates) else model
    if not (isinstance(fit, Classifier) or hasattr(fit, "classes_")) or np.ndim(getattr(fit, "status", 0)):
        raise ValueError(
            f"This plot takes one fitted model, such as cv.fit or path[i], but got a {type(model).__name__}."
        )
    return np.asarray(fit.classes if isinstance(fit, Classifier) else fit.classes_)


def probabilities(model: Any, X: Any, offset: Any) -> np.ndarray:
    """Return each row's probability of each class, (n, K). Those of a hard classifier are 0 or 1."""
    options = {} if offset is None else {"offset": offset}
    if not hasattr(model, "predict_proba"):
        return 1.0 * (np.asarray(model.predict(X, **options))[:, None] == classes_of(model))
    p = np.asarray(model.predict_proba(X, **options), np.float64)
    return np.column_stack([1 - p, p]) if p.ndim == 1 else p


def observed_shares(model: Any, X: Any, y: Any) -> np.ndarray:
    """Return each row's share in each of the model's classes, (n, K)."""
    require_same_row_order(X, y=y)
    return read_labels(y, np.shape(X)[0], None, classes_of(model), None, is_part=True).shares(slice(None))
