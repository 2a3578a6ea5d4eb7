"""Tables, searches and bootstraps by formula."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.model import read_model
from jaxlogit.inputs.labels import read_ids
from jaxlogit.selection.cross_validation import cross_validate
from jaxlogit.selection.results import CrossValidation
from jaxlogit.stats.bootstrap import bootstrap
from jaxlogit.stats.bootstrap_result import Bootstrap
from jaxlogit.stats.inference.estimates import PENALISED
from jaxlogit.stats.inference.infer import estimate_only, estimates_of, is_penalised, tabulate
from jaxlogit.stats.study import read_study


def logit(
    formula: str,
    frame: Any,
    *,
    sample_weight: str | None = None,
    offset: str | list[str] | None = None,
    cluster: str | None = None,
    context: Mapping[str, Any] | None = None,
    covariance: str | None = None,
    interval: str = "wald",
    level: float = 0.95,
    reference: Any = None,
    weight_kind: str | None = None,
    firth: bool = False,
    **options: Any,
) -> Any:
    """Run `jl.infer` on a pandas, Polars or Arrow dataframe. Rows with a missing value that a term needs are dropped.

    A formula is Python code, and is run. Never pass one that came from someone you do not trust.

    Args:
        formula: Such as "y ~ age + C(rank)", in the grammar of formulaic. "cbind(events, failures) ~ ..." gives counts,
            and "cbind(a, b, c) ~ ..." those of more classes.
        sample_weight: The name of a column. So are `cluster`, `strata` and `offset`, which with K classes is a list of
            K names.
        context: Functions and constants that the formula may use, by name. `np` is always there.

    With `alpha` or `bounds` the result has estimates and predictions, but no errors. `penalty_groups="terms"` gives
    the group lasso by term.

    >>> import pandas as pd
    >>> from jaxlogit.formula import logit
    >>> frame = pd.DataFrame({"arm": ["control", "drug"], "cured": [10, 20], "ill": [30, 20]})
    >>> table = logit("cbind(cured, ill) ~ arm", frame)
    >>> table.terms, table.odds_ratio.round(3).tolist()
    (('intercept', 'arm[T.drug]'), [0.333, 3.0])
    """
    options |= {"sample_weight": sample_weight, "offset": offset, "cluster": cluster, "weight_kind": weight_kind}
    X, y, options, encoding, row_index = read_model(formula, frame, context, options)
    labels, weight_kind = options.pop("cluster"), options.pop("weight_kind")
    penalised = bool(options.get("alpha")) or options.get("bounds") is not None
    study = read_study("logit", X, y, weight_kind or ("sampling" if penalised else None), options)
    if is_penalised(study.data):
        if covariance or cluster or interval != "wald" or firth:
            raise ValueError(PENALISED)
        return estimate_only(study, replace(encoding, training=None), reference)
    clusters = None if labels is None else read_ids(labels, "cluster", X.shape[0])
    return tabulate(study, clusters, encoding, row_index, covariance, interval, level, reference, firth)


@dataclass(frozen=True, eq=False, repr=False)
class FormulaSearch(CrossValidation):
    """A FormulaSearch is the `jl.CrossValidation` of a formula. Its `fit` and `fit_1se` predict for dataframes."""

    _encoder: Encoding

    @property
    def fit(self) -> Any:
        return estimates_of(self.path[self.index], self._encoder, self._encoder.evaluator.side.has_intercept)

    @property
    def fit_1se(self) -> Any:
        return estimates_of(self.path[self.index_1se], self._encoder, self._encoder.evaluator.side.has_intercept)


def logit_cv(
    formula: str, frame: Any, *, standardize: bool = True, context: Mapping[str, Any] | None = None, **options: Any
) -> FormulaSearch:
    """Run `jl.cross_validate` on a formula, with the penalty on standardised columns by default.

    `sample_weight`, `offset`, `strata` and `groups` are names of columns, and `folds` may be one.
    `penalty_groups="terms"` keeps or drops each term of the formula as a whole.

    >>> import pandas as pd
    >>> from jaxlogit.formula import logit_cv
    >>> frame = pd.DataFrame({"x": np.arange(40), "y": np.arange(40) + 15 * (np.arange(40) % 2) > 27})
    >>> logit_cv("y ~ x", frame, l1_ratio=1.0, n_alphas=10).fit.predict(frame.iloc[[0, 39]]).tolist()
    [False, True]
    """
    X, y, options, encoding, _ = read_model(formula, frame, context, options)
    found = cross_validate(X, y, standardize=standardize, **options)
    return FormulaSearch(**vars(found), _encoder=replace(encoding, training=None))


def logit_bootstrap(formula: str, frame: Any, *, context: Mapping[str, Any] | None = None, **options: Any) -> Bootstrap:
    """Run `jl.bootstrap` on a formula, whose options that go by row are names of columns, as for `logit`.

    >>> import pandas as pd
    >>> from jaxlogit.formula import logit_bootstrap
    >>> frame = pd.DataFrame({"arm": ["control", "drug"], "cured": [10, 20], "ill": [30, 20]})
    >>> logit_bootstrap("cbind(cured, ill) ~ arm", frame, n_resamples=100).terms
    ('intercept', 'arm[T.drug]')
    """
    X, y, options, *_ = read_model(formula, frame, context, options)
    return bootstrap(X, y, **options)
