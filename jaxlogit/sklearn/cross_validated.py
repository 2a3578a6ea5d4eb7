"""`LogisticRegressionCV`."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing

from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting.fit import fit_data
from jaxlogit.inputs.arrays import to_numpy
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.penalty import read_l1_ratio
from jaxlogit.model import Params
from jaxlogit.selection.folds import Split
from jaxlogit.selection.grid import read_grid
from jaxlogit.selection.results import Path
from jaxlogit.sklearn.classifier import LinearClassifier
from jaxlogit.sklearn.parameters import UNSET, check_shared, is_set, l1_ratios_of, read_run, require
from jaxlogit.sklearn.search import search
from jaxlogit.sklearn.validation import read_training_data

_TIE = 1e-13  # scores that are equal but for rounding


class LogisticRegressionCV(LinearClassifier):
    """This estimator chooses the penalty by cross-validation, like scikit-learn's `LogisticRegressionCV`.

    Arguments not listed here are as for `LogisticRegression`.

    Args:
        alphas: The values to try, or how many to take from 1e4 down to 1e-4. Every fold uses them unscaled.
        Cs: Their reciprocals, or their number, to give in their place.
        l1_ratios: The values to try.
        cv: A number of stratified folds, by default 5 where the rows allow; a splitter; or (train, test) pairs.
        scoring: A scorer or its name. The default is accuracy.
        refit: Whether to fit all rows with the best penalty, or to average each fold's best coefficients.
        use_legacy_attributes: If true, the attributes have the layout that scikit-learn had before 1.10.

    A fit also sets `alpha_`, `C_`, `l1_ratio_`, `alphas_`, `Cs_` and `l1_ratios_`. `scores_` and `n_iter_` are (folds,
    l1_ratios, alphas), and `coefs_paths_` adds the axes of `coef_`, with any intercept as the last column.

    >>> X, y = [[x] for x in range(20)], [x + 8 * (x % 2) > 13 for x in range(20)]
    >>> model = LogisticRegressionCV(alphas=[1e6, 1.0], cv=4, scoring="neg_log_loss").fit(X, y)
    >>> model.alpha_, model.scores_.shape
    (1.0, (4, 1, 2))
    """

    __metadata_request__score = {"sample_weight": UNUSED}  # noqa: RUF012 (the scorer asks for it, or does not)

    def __init__(
        self,
        *,
        alphas: Any = 10,
        Cs: Any = UNSET,
        l1_ratios: Any = (0.0,),
        penalty: str = UNSET,
        fit_intercept: bool = True,
        cv: Any = None,
        dual: Any = UNSET,
        scoring: Any = "warn",
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: Any = UNSET,
        multi_class: str = UNSET,
        random_state: Any = None,
        use_legacy_attributes: Any = UNSET,
    ) -> None:
        self.alphas, self.Cs, self.l1_ratios, self.penalty = alphas, Cs, l1_ratios, penalty
        self.cv, self.scoring, self.refit, self.use_legacy_attributes = cv, scoring, refit, use_legacy_attributes
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.tol, self.max_iter, self.verbose = tol, max_iter, verbose
        self.solver, self.dual, self.intercept_scaling = solver, dual, intercept_scaling
        self.random_state, self.n_jobs, self.multi_class = random_state, n_jobs, multi_class

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty by cross-validation, and fit the model.

        With metadata routing on, `params` go to the splitter and the scorer that ask for them.
        """
        check_shared(self)
        alphas, ratios, _ = self._alphas(), self._l1_ratios(), get_scorer(self._scoring)
        data = read_training_data(self, X, y, sample_weight)
        data.peers.refuse(type(self).__name__)
        for_splitter, for_scorer = self._route("fit", sample_weight, params)
        if "sample_weight" in for_scorer or (self.class_weight is not None and not _is_routing()):
            for_scorer["sample_weight"] = data.weight
        targets = data.labels.targets.astype(np.intp)
        cv = int(np.clip(np.bincount(targets).max(), 2, 5)) if self.cv is None else self.cv
        folds = check_cv(cv, targets, classifier=True).split(X, targets, **for_splitter)
        splits = [Split(*(np.arange(len(targets))[np.asarray(side)] for side in fold)) for fold in folds]
        require(self, "cv", splits, "a splitter, or a list of splits: a generator can be used only once")
        paths, scores = search(
            self, self._scoring, data, splits, ratios, read_grid(data, alphas, None, None), for_scorer
        )
        if np.isnan(scores).all():
            raise ValueError(f"No fold can be scored by {self._scoring!r}. Use another cv, or another scoring.")
        self._keep_search(paths, scores, alphas, ratios)
        self._keep(self._choose(data, paths), data)
        if self.use_legacy_attributes is True:
            self._use_legacy_layout()
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, **score_params: Any) -> float:
        """Score the predictions for X against y, by `scoring`."""
        return get_scorer(self._scoring)(self, X, y, **self._route("score", sample_weight, score_params)[1])

    def get_metadata_routing(self) -> MetadataRouter:
        to_scorer = MethodMapping().add(caller="score", callee="score").add(caller="fit", callee="score")
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
            .add(scorer=get_scorer(self._scoring), method_mapping=to_scorer)
        )

    @property
    def _scoring(self) -> Any:
        return "accuracy" if self.scoring in ("warn", None) else self.scoring

    def _alphas(self) -> np.ndarray:
        name = "Cs" if is_set(self.Cs) else "alphas"
        if name == "Cs" and not (isinstance(self.alphas, Integral) and self.alphas == 10):
            raise ValueError("You must set either 'alphas' or 'Cs', which is 1 / alphas, but not both.")
        if isinstance(given := getattr(self, name), Integral):
            require(self, name, int(given) > 0, "1 or more")
            return np.logspace(4, -4, int(given))
        values = to_numpy(given, name)
        is_list = values.ndim == 1 and len(values) and values.dtype.kind in "iuf"
        require(
            self, name, is_list and (values > 0 if name == "Cs" else values >= 0).all(), "a list of positive numbers"
        )
        return 1.0 / values if name == "Cs" else values.astype(np.float64)

    def _l1_ratios(self) -> list[float]:
        require(self, "penalty", self.penalty is not None, "set, or there is nothing to choose. Use LogisticRegression")
        ratios = [read_l1_ratio(ratio) for ratio in np.ravel(l1_ratios_of(self, "l1_ratios")).tolist()]
        require(self, "l1_ratios", ratios, "a list of numbers from 0 to 1")
        return ratios

    def _route(self, method: str, sample_weight: Any, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments for the splitter and for the scorer."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        if _is_routing():
            routed = process_routing(self, method, **weights, **params)
            return routed.splitter.get("split", {}), dict(routed.scorer.score)
        if params:
            raise ValueError(
                f"Passing {', '.join(params)} to {method} is only supported if enable_metadata_routing=True. "
                "Call sklearn.set_config(enable_metadata_routing=True) first."
            )
        return {}, weights

    def _keep_search(
        self, paths: list[list[Path]], scores: np.ndarray, alphas: np.ndarray, ratios: list[float]
    ) -> None:
        def table(path: Path) -> np.ndarray:
            terms = np.concatenate([path.coef, *[path.intercept[:, None]] * bool(self.fit_intercept)], axis=1)
            return np.atleast_3d(terms).mT

        self.alphas_, self.Cs_, self.l1_ratios_, self.solver_ = (
            alphas,
            _reciprocal(alphas),
            np.array(ratios),
            self.solver,
        )
        self.scores_: Any = scores
        self.coefs_paths_: Any = np.array([[table(path) for path in fold] for fold in paths])
        self.n_iter_ = np.array([[path.steps for path in fold] for fold in paths], np.int32)

    def _choose(self, data: Data, paths: list[list[Path]]) -> Params:
        """Set the best penalty, and return the parameters for it."""
        scored = np.flatnonzero(~np.isnan(self.scores_).all(axis=(1, 2)))
        places = np.array([_best(self.scores_[scored].mean(axis=0) if self.refit else self.scores_[i]) for i in scored])
        fits = [paths[fold][ratio][alpha] for fold, (alpha, ratio) in zip(scored, places, strict=True)]
        mean = Params(*(np.mean(parts, axis=0) for parts in zip(*(fit.params for fit in fits), strict=True)))
        at_alphas, at_ratios = places[: 1 if self.refit else None].T
        alpha = _reciprocal(self.Cs_[at_alphas].mean()) if is_set(self.Cs) else self.alphas_[at_alphas].mean()
        self.alpha_: Any = float(alpha)
        self.C_: Any = float(self.Cs_[at_alphas].mean() if is_set(self.Cs) else _reciprocal(alpha))
        self.l1_ratio_: Any = float(self.l1_ratios_[at_ratios].mean())
        if not self.refit:
            return mean
        with step_counter(None, type(self).__name__):
            return fit_data(data.at(self.alpha_).with_l1_ratio(self.l1_ratio_), mean, read_run(self)).params

    def _use_legacy_layout(self) -> None:
        """Give the attributes an entry for each class, or for the event alone, with l1_ratios after alphas."""
        labels = self.classes_[-len(self.coef_) :].tolist()
        self.alpha_, self.C_, self.l1_ratio_ = (np.full(len(labels), x) for x in (self.alpha_, self.C_, self.l1_ratio_))
        self.scores_, self.n_iter_ = dict.fromkeys(labels, self.scores_.mT), self.n_iter_.mT[None]
        self.coefs_paths_ = dict(zip(labels, self.coefs_paths_.transpose(3, 0, 2, 1, 4), strict=True))


def _best(scores: np.ndarray) -> tuple[Any, ...]:
    """Return the positions of the best alpha and l1_ratio. In a tie, the first alpha wins."""
    scores = np.nan_to_num(scores.T, nan=-np.inf)
    return np.unravel_index(np.argmax(scores >= scores.max() - _TIE), scores.shape)


def _reciprocal(values: Any) -> Any:
    with np.errstate(divide="ignore"):
        return np.divide(1.0, values)


def _is_routing() -> bool:
    return get_config()["enable_metadata_routing"]
