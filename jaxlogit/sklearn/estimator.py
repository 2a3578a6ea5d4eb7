"""`LogisticRegression`."""

from numbers import Real
from typing import Any, Self

import numpy as np

from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting.fit import fit_data
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.sklearn.classifier import LinearClassifier
from jaxlogit.sklearn.parameters import UNSET, check_shared, is_set, l1_ratios_of, read_progress, read_run, require
from jaxlogit.sklearn.validation import read_training_data


class LogisticRegression(LinearClassifier):
    """This estimator has the interface of scikit-learn's `LogisticRegression`, and is fitted by `jl.fit`.

    Args:
        alpha: The strength of the penalty.
        C: `1 / alpha`, to give in its place.
        l1_ratio: The penalty's share of L1, from 0 to 1.
        penalty: "l1", "l2", "elasticnet" or None, which override `l1_ratio` and `alpha` where they must.
        fit_intercept: If false, the intercept is 0.
        class_weight: A dict from class to weight, or "balanced". It multiplies `sample_weight`.
        warm_start: Whether to start from the last fit.
        tol: Under 1e-4, it tightens the accuracy. It never loosens it.
        max_iter: Over 5,000, it raises the step budget. It never lowers it.
        verbose: If not 0, progress is always shown.
        solver, dual, intercept_scaling, random_state, n_jobs, multi_class: Accepted, and without effect.

    A fit sets `coef_`, (1, p) for two classes or else (K, p); `intercept_`, (1,) or (K,); `classes_`, `n_iter_`,
    `n_features_in_` and, for a dataframe, `feature_names_in_`.

    >>> model = LogisticRegression(C=10).fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.coef_.shape, model.predict([[0.5], [2.5]]).tolist()
    ((1, 1), ['no', 'yes'])
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: Any = UNSET,
        l1_ratio: float | None = 0.0,
        penalty: str | None = UNSET,
        dual: Any = UNSET,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: Any = UNSET,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 100,
        multi_class: str = UNSET,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha, self.C, self.l1_ratio, self.penalty = alpha, C, l1_ratio, penalty
        self.fit_intercept, self.class_weight, self.warm_start = fit_intercept, class_weight, warm_start
        self.tol, self.max_iter, self.verbose = tol, max_iter, verbose
        self.solver, self.dual, self.intercept_scaling = solver, dual, intercept_scaling
        self.random_state, self.n_jobs, self.multi_class = random_state, n_jobs, multi_class

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to X (n, p), dense or sparse, labels y (n,), and weights (n,)."""
        check_shared(self)
        penalty = {"alpha": self._alpha(), "l1_ratio": l1_ratios_of(self, "l1_ratio")}
        with step_counter(read_progress(self), type(self).__name__):
            data = read_training_data(self, X, y, sample_weight, **penalty)
            fit = fit_data(data, self._start(data), read_run(self))
        self._keep(fit.params, data)
        self.n_iter_, self.solver_ = np.array([fit.steps], np.int32), self.solver
        return self

    def _alpha(self) -> Any:
        if is_set(self.C):
            require(
                self, "C", isinstance(self.C, Real) and float(self.C) > 0, "a positive number, or np.inf for no penalty"
            )
            if self.alpha != 1.0:
                raise ValueError("You must set either 'alpha' or 'C', which is 1 / alpha, but not both.")
        return 0.0 if self.penalty is None else 1 / float(self.C) if is_set(self.C) else self.alpha

    def _start(self, data: Data) -> Params | None:
        last = self._params() if self.warm_start and self.__sklearn_is_fitted__() else None
        return last if last and last.coef.shape == (data.X.shape[1], *data.labels.score_shape) else None
