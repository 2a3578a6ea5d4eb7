"""A path's scores on a fold's test rows, as scikit-learn's scorers give them."""

import inspect
from copy import copy
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.utils import _safe_indexing as take_rows

from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.selection.results import Path
from jaxlogit.selection.scoring import METRICS, HeldOut, Metric
from jaxlogit.sklearn.estimator import LogisticRegression

_OWN = {"accuracy": "accuracy", "neg_brier_score": "brier", "roc_auc": "auc"}


def own_metric(scoring: Any, data: Data) -> Metric | None:
    """Return jaxlogit's own metric for `scoring`, or None if it has none.

    It scores a whole path at once, in less time than a scorer takes to check its arguments.
    """
    if scoring == "neg_log_loss":  # scikit-learn clips the probabilities
        most = -np.log(np.finfo(np.float32 if data.X.dtype == np.float32 else np.float64).eps)
        return Metric(lambda log_p: np.minimum(-log_p, most), 1)
    is_own = isinstance(scoring, str) and scoring in _OWN and (scoring != "roc_auc" or not data.labels.score_shape)
    return METRICS[_OWN[scoring]] if is_own else None


def by_own_metric(metric: Metric, path: Path, data: Data, test: np.ndarray) -> np.ndarray:
    held_out = HeldOut(data, test, np.ones(len(path.classes)), metric)
    whole = Answer(Params(path.coef, path.intercept), path.cost, path.steps, path.status)
    return -metric.sign * held_out.score(whole) if held_out.weight else np.full(len(path), np.nan)


def by_scorer(scoring: Any, data: Data, params: dict[str, Any], path: Path, test: np.ndarray) -> np.ndarray:
    """Score each point of a path on the test rows, with a scikit-learn scorer.

    As in scikit-learn, the scorer sees an array, and the classes as 0 to K − 1 unless it names some itself.
    """
    X, y = data.X.matrix.tocsr()[test] if hasattr(data.X, "matrix") else data.X.rows(test), data.labels.targets[test]
    by_row = {name for name, value in params.items() if np.ndim(value) and len(value) == data.X.shape[0]}
    params = {name: take_rows(value, test) if name in by_row else value for name, value in params.items()}
    scorer, scores = get_scorer(scoring), []
    names_classes = {"pos_label", "labels"} & set(getattr(scorer, "_kwargs", ()))
    classes = path.classes if names_classes else np.arange(len(path.classes))
    takes = inspect.signature(scorer._score_func).parameters if hasattr(scorer, "_score_func") else {}
    if "labels" in takes:  # a fold may lack a class
        given = {
            "labels": classes,
            **({"pos_label": classes[-1]} if len(classes) == 2 and "pos_label" in takes else {}),
        }
        scorer = copy(scorer)
        scorer._kwargs = given | scorer._kwargs
    for fit in path:
        model = LogisticRegression(alpha=fit.alpha, l1_ratio=fit.l1_ratio)
        model._keep(fit.params, data)
        model.classes_ = classes
        scores.append(scorer(model, X, classes[y], **params))
    return np.array(scores, np.float64)
