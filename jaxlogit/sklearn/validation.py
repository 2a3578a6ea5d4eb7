"""X, y and weights by scikit-learn's conventions. Its own checks copy X, so only unusual input goes through them."""

from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array
from sklearn.utils.validation import column_or_1d, validate_data

from jaxlogit.fitting.fit import require_concrete
from jaxlogit.inputs.arrays import to_numpy
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features, listing, read_features
from jaxlogit.inputs.frames import Kind, read_frame
from jaxlogit.inputs.reading import read_data
from jaxlogit.sklearn.parameters import check_multi_class


def read_X(model: Any, X: Any, reset: bool) -> Features:
    """Read X, and set `n_features_in_` and `feature_names_in_` if `reset`, or else check them."""
    is_frame = (frame := read_frame(X)) is not None
    is_array = (isinstance(X, np.ndarray | jax.Array) or issparse(X)) and X.ndim == 2 and X.dtype.kind in "biufV"
    X = X if (is_frame or is_array) and 0 not in X.shape else _converted(model, X)
    names = getattr(model, "feature_names_in_", None)
    as_before = list(frame.names) == names.tolist() if frame and names is not None else names is None and not frame
    if as_before and (reset or X.shape[1] == getattr(model, "n_features_in_", X.shape[1])):
        model.n_features_in_ = X.shape[1]
    else:
        validate_data(model, frame.native if frame else X, reset=reset, skip_check_array=True)
    try:
        return read_features(X)
    except ValueError as error:
        if frame and Kind.TIME in frame.kinds:  # scikit-learn would count them in whatever unit they are stored in
            raise
        try:  # it also takes categorical columns of numbers, and numbers held as text
            return read_features(_converted(model, X))
        except (TypeError, ValueError):
            raise error from None


def _converted(model: Any, X: Any) -> Any:
    return check_array(X, accept_sparse=True, dtype=[np.float64, np.float32], estimator=model, input_name="X")


def read_training_data(model: Any, X: Any, y: Any, sample_weight: Any, **penalty: Any) -> Data:
    """Check and read the training data. The classes are sorted, and include those whose rows have no weight."""
    require_concrete(type(model).__name__)
    if y is None:
        raise ValueError(f"This {type(model).__name__} estimator requires y to be passed, but the target y is None.")
    features, labels = read_X(model, X, reset=True), to_numpy(y, "y")
    if labels.ndim != 1 or labels.dtype.kind == "c":
        labels = column_or_1d(labels, warn=True)
    if labels.dtype.kind in "fO" and _has_fractions(labels):
        raise ValueError("Unknown label type: continuous. y must hold classes; jl.fit also takes fractions in [0, 1].")
    if sample_weight is not None and not np.any(to_numpy(sample_weight, "sample_weight")):
        raise ValueError("sample_weight must contain at least one non-zero number.")
    options = {"sample_weight": sample_weight, "fit_intercept": model.fit_intercept, **penalty}
    data = read_data(features, labels, **options)
    if data.n_counted_rows < len(labels) and len(classes := np.unique(labels)) > len(data.labels.classes):
        data = read_data(features, labels, classes=classes, **options)
    check_multi_class(model, len(data.labels.classes))
    return data if model.class_weight is None else _with_class_weight(data, model.class_weight)


def _has_fractions(labels: np.ndarray) -> bool:
    if labels.dtype == object:
        labels = np.array([label for label in set(labels.tolist()) if isinstance(label, float)])
    return bool((np.floor(labels) < labels).any())


def _with_class_weight(data: Data, class_weight: Any) -> Data:
    _, classes, totals = data.labels
    if class_weight == "balanced":
        factors = totals.sum() / len(totals) / np.where(totals > 0, totals, np.inf)
    else:
        unweighted = [label for label in classes.tolist() if label not in class_weight]
        if unweighted and len(classes) - len(unweighted) != len(class_weight):
            raise ValueError(f"The classes, {unweighted}, are not in class_weight, which has {listing(class_weight)}.")
        factors = np.array([class_weight.get(label, 1.0) for label in classes.tolist()], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, but is {class_weight!r}.")
    if np.count_nonzero(factors * totals) < 2:
        raise ValueError("class_weight leaves only one class with any weight. A fit needs rows of at least two.")
    return data.reweighted(factors[data.labels.targets] * (1 if data.weight is None else data.weight))
