"""What both estimators do once they have coefficients."""

from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.evaluation import log_probabilities, to_probabilities
from jaxlogit.sklearn.validation import read_X


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A LinearClassifier predicts from its coefficients in NumPy, so no size of batch ever compiles."""

    classes_: np.ndarray
    coef_: Any
    intercept_: Any

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores: (n,) for two classes, where a positive one means `classes_[1]`; otherwise (n, K)."""
        params, features = self._params(), read_X(self, X, reset=False)
        dtype = np.float32 if features.dtype == params.coef.dtype == np.float32 else np.float64
        if features.dtype == dtype and features.shape[0] > 1000:  # with nothing to convert, BLAS likes long chunks
            features = replace(features, chunk_entries=2**22)
        scores = features.product(params.coef, dtype=dtype)
        scores += params.intercept
        if not np.isfinite(scores).all():
            features.require_finite()
        return scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest of `classes_` for each row: (n,)."""
        scores = self.decision_function(X)
        return self.classes_.take((scores > 0).view(np.int8) if scores.ndim == 1 else scores.argmax(axis=1))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`: (n, K), for two classes too."""
        shares = to_probabilities(self.decision_function(X))
        return np.column_stack([1 - shares, shares]) if shares.ndim == 1 else shares

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of `predict_proba`, which stay finite where a probability rounds to 0."""
        return log_probabilities(np.atleast_2d(self.decision_function(X).T)).T

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix."""
        check_is_fitted(self)
        self.coef_ = csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array again."""
        self.coef_ = np.atleast_2d(self._params().coef.T)
        return self

    @property
    def set_callbacks(self) -> NoReturn:
        raise AttributeError("These estimators take no callbacks. Use verbose=1, or jl.fit with history=True.")

    def _params(self) -> Params:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        coef = self.coef_.toarray() if issparse(self.coef_) else np.atleast_2d(self.coef_)
        return Params(coef[0] if len(coef) == 1 else coef.T, np.squeeze(self.intercept_))

    def _keep(self, params: Params, data: Data) -> None:
        dtype = np.float32 if data.X.dtype == np.float32 else np.float64
        self.classes_ = data.labels.classes.copy()
        self.coef_ = np.array(params.coef.T, dtype, order="C", ndmin=2)
        self.intercept_ = np.array(params.intercept, dtype, ndmin=1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
