"""The grid's other models. Each has its own labels and objective, a call of jaxlogit, and a peer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, log_ndtr, log_softmax

import jaxlogit as jl
from experiments.benchmark.problems import Problem
from experiments.benchmark.solvers import Result

GROUP = 5  # rows in a stratum, columns in a group, or levels of an ordinal outcome
_MOST_STEPS = 10_000


class Family(Problem):
    """A Family is a problem for another model than the logistic one. `y` starts as the latent scores, (n, K)."""

    peer: str

    def labelled(self) -> "Family":
        self.y = self._labels(self.y[:, 1] - self.y[:, 0])
        return self

    def _labels(self, latent: np.ndarray) -> np.ndarray:
        return 1 * (latent > 0)

    def ours(self) -> tuple[Any, Any, Any]:
        """Give the weights, the intercept or what stands in its place, and the status."""
        raise NotImplementedError

    def theirs(self, tol: float) -> Result:
        raise NotImplementedError

    def _scores(self, coef: Any) -> np.ndarray:
        return self.X @ np.asarray(coef, np.float64)


class Probit(Family):
    peer = "statsmodels"

    def ours(self) -> tuple[Any, Any, Any]:
        return *(fit := jl.fit(self.X, self.y, loss=jl.losses.probit)).params, fit.status

    def theirs(self, tol: float) -> Result:
        from statsmodels.api import Probit, add_constant

        params = Probit(self.y, add_constant(self.X), check_rank=False).fit(disp=0, tol=tol, skip_hessian=True).params
        return Result([(params[1:], params[0])])

    def _objective(self, alpha: float, coef: np.ndarray, intercept: np.ndarray) -> float:
        return -log_ndtr((2 * self.y - 1) * (self._scores(coef) + intercept)).sum()


class Ordinal(Family):
    peer = "statsmodels"

    def _labels(self, latent: np.ndarray) -> np.ndarray:
        return np.digitize(latent, np.quantile(latent, np.arange(1, GROUP) / GROUP))

    def ours(self) -> tuple[Any, Any, Any]:
        return (fit := jl.fit(self.X, self.y, ordinal=True)).coef, fit.thresholds, fit.status

    def theirs(self, tol: float) -> Result:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        model = OrderedModel(self.y, self.X, distr="logit")
        params = model.fit(method="bfgs", gtol=tol, maxiter=_MOST_STEPS, disp=0, skip_hessian=True).params
        return Result([(params[: 1 - GROUP], model.transform_threshold_params(params)[1:-1])])

    def _objective(self, alpha: float, coef: np.ndarray, intercept: np.ndarray) -> float:
        edges, s = np.r_[-np.inf, intercept, np.inf], self._scores(coef)
        return -np.log(expit(edges[self.y + 1] - s) - expit(edges[self.y] - s)).sum()


class Strata(Family):
    """Each stratum has one event."""

    peer = "statsmodels"

    def _labels(self, latent: np.ndarray) -> np.ndarray:
        return np.eye(GROUP, dtype=int)[latent.reshape(-1, GROUP).argmax(axis=1)].ravel()

    def ours(self) -> tuple[Any, Any, Any]:
        return *(fit := jl.fit(self.X, self.y, strata=np.arange(len(self.y)) // GROUP)).params, fit.status

    def theirs(self, tol: float) -> Result:
        from statsmodels.discrete.conditional_models import ConditionalLogit

        model = ConditionalLogit(self.y, self.X, groups=np.arange(len(self.y)) // GROUP)
        return Result([(model.fit(gtol=tol, maxiter=_MOST_STEPS, disp=0).params, 0.0)])

    def _objective(self, alpha: float, coef: np.ndarray, intercept: np.ndarray) -> float:
        return -log_softmax(self._scores(coef).reshape(-1, GROUP), axis=1).ravel() @ self.y


class Groups(Family):
    peer = "skglm"

    def labelled(self) -> Family:
        """Also turn alpha from a share of the least that keeps every group at 0 into a number."""
        y = super().labelled().y
        self.alphas = self.alphas * _group_norms(self.X.T @ (y - y.mean())).max() / GROUP**0.5
        return self

    def ours(self) -> tuple[Any, Any, Any]:
        groups = np.arange(self.X.shape[1]) // GROUP
        fit = jl.fit(self.X, self.y, alpha=self.alphas[0], l1_ratio=1.0, penalty_groups=groups)
        return *fit.params, fit.status

    def theirs(self, tol: float) -> Result:
        from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers
        from skglm.utils.data import grp_converter

        (n, p), solver = self.X.shape, solvers.GroupProxNewton(tol=tol, fit_intercept=True)
        columns, starts = grp_converter(GROUP, p)
        penalty = penalties.WeightedGroupL2(self.alphas[0] / n, np.full(p // GROUP, GROUP**0.5), starts, columns)
        model = GeneralizedLinearEstimator(datafits.LogisticGroup(starts, columns), penalty, solver)
        model.fit(np.asfortranarray(self.X, np.float64), self.y)
        return Result([(model.coef_.ravel(), np.ravel(model.intercept_)[0])])

    def _objective(self, alpha: float, coef: np.ndarray, intercept: np.ndarray) -> float:
        return super()._objective(0, coef, intercept) + alpha * GROUP**0.5 * _group_norms(coef).sum()


class Multilabel(Family):
    peer = "scikit-learn"

    def labelled(self) -> Family:
        self.y = 1 * (self.y > np.quantile(self.y, 0.8, axis=0))
        return self

    def ours(self) -> tuple[Any, Any, Any]:
        return *(fits := jl.fit(self.X, self.y, alpha=self.alphas[0], multilabel=True)).params, fits.status

    def theirs(self, tol: float) -> Result:
        from sklearn.linear_model import LogisticRegression

        solver = "newton-cholesky" if self.X.shape[1] <= min(300, len(self.y)) else "newton-cg"
        fits = [LogisticRegression(C=1 / self.alphas[0], solver=solver, tol=tol).fit(self.X, y) for y in self.y.T]
        return Result([(np.vstack([fit.coef_ for fit in fits]), np.hstack([fit.intercept_ for fit in fits]))])

    def _objective(self, alpha: float, coef: np.ndarray, intercept: np.ndarray) -> float:
        margins = (2 * self.y - 1) * (self._scores(np.transpose(coef)) + intercept)
        return np.logaddexp(0, -margins).sum() + alpha * np.square(coef, dtype=np.float64).sum() / 2


def _group_norms(values: Any) -> np.ndarray:
    return np.linalg.norm(np.asarray(values, np.float64).reshape(-1, GROUP), axis=1)


FAMILIES: dict[str, Callable[..., Family]] = {
    family.__name__.lower(): family for family in (Probit, Ordinal, Strata, Groups, Multilabel)
}
