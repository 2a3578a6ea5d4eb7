"""`jaxlogit.formula.logit`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.fitting.labels import read_ids
from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.frames import column_names, select, tidied
from jaxlogit.formula.terms import has_intercept, materialize, parse, variables
from jaxlogit.stats.inference.estimates import PENALISED
from jaxlogit.stats.inference.infer import estimate_only, is_penalised, tabulate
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
    """`jl.infer` on a pandas or Polars dataframe. Rows with a missing value in a column that is used are dropped.

    A formula is Python code, and is run. Never pass one that came from someone you do not trust.

    Args:
        formula: Such as "y ~ age + C(rank)", in the grammar of formulaic. "cbind(events, failures) ~ ..." gives counts.
        sample_weight: The name of a column. So are `cluster` and `offset`, which with K classes is a list of K names.
        context: Functions and constants that the formula may use, by name. `np` is always there.

    With `alpha` or `bounds` the result has estimates and predictions, but no errors.

    >>> import pandas as pd
    >>> from jaxlogit.formula import logit
    >>> frame = pd.DataFrame({"arm": ["control", "drug"], "cured": [10, 20], "ill": [30, 20]})
    >>> table = logit("cbind(cured, ill) ~ arm", frame)
    >>> table.terms, table.odds_ratio.round(3).tolist()
    (('intercept', 'arm[T.drug]'), [0.333, 3.0])
    """
    extras = _read_names(sample_weight=sample_weight, offset=offset, cluster=cluster)
    if "fit_intercept" in options:
        raise ValueError("The formula decides on the intercept. To leave it out, end the formula with '- 1'.")
    context, names = {"cbind": lambda *columns: dict(enumerate(columns)), **(context or {})}, column_names(frame)
    parsed = parse(formula, [name for name in names if name not in extras])
    outcomes, inputs = (variables(side, names) for side in (parsed.lhs, parsed.rhs))
    whole = select(frame, [*outcomes, *inputs, *extras])
    n_dropped = int(whole.isna().any(axis=1).sum())
    if not len(rows := tidied(whole.dropna())):
        raise ValueError(
            f"No row is complete. These columns have missing values: {[*whole.columns[whole.isna().any()]]}."
        )
    y, weight = _outcome(parsed.lhs, rows, context)
    if weight is None:
        weight = None if sample_weight is None else rows[sample_weight]
    elif sample_weight is not None or weight_kind not in (None, "trials"):
        raise ValueError(
            "cbind(events, failures) sets the weights to the trials. Leave out sample_weight and weight_kind."
        )
    else:
        weight_kind = "trials"
    if weight is not None and (live := np.asarray(weight) != 0).any() and not live.all():  # they must not add levels
        rows, y, weight = tidied(rows[live]), y[live], np.asarray(weight)[live]
    X, spec = materialize(parsed.rhs, rows, context)
    del context["cbind"]
    encoding = Encoding(formula, spec, context, rows[inputs], offset, n_dropped)
    options |= {"sample_weight": weight, "offset": offset and rows[offset], "fit_intercept": has_intercept(parsed.rhs)}
    penalised = bool(options.get("alpha")) or options.get("bounds") is not None
    study = read_study("logit", X, y, weight_kind or ("sampling" if penalised else None), options)
    if is_penalised(study.data):
        if covariance or cluster or interval != "wald" or firth:
            raise ValueError(PENALISED)
        return estimate_only(study, encoding, reference)
    clusters = None if cluster is None else read_ids(rows[cluster], "cluster", len(rows))
    return tabulate(study, clusters, encoding, covariance, interval, level, reference, firth)


def _read_names(**arguments: Any) -> list[str]:
    names = []
    for argument, value in arguments.items():
        given = [] if value is None else value if argument == "offset" and isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in given):
            raise ValueError(f"{argument} must be the name of a column, so that it keeps in line with the rows.")
        names += given
    return names


def _outcome(side: Any, rows: pd.DataFrame, context: Mapping[str, Any]) -> tuple[Any, np.ndarray | None]:
    """The labels; or the events' shares and the numbers of trials."""
    expression = str(side[0].factors[0].expr)
    for name in (expression, expression.removeprefix("C(").removesuffix(")")):
        if name in rows.columns:
            return rows[name], None
    features = materialize(side, rows, context)[0]
    values = features.rows(slice(0, len(rows)))
    if values.shape[1] == 1:
        return values[:, 0], None
    if not expression.startswith("cbind(") or values.shape[1] != 2 or (values < 0).any():
        raise ValueError("The outcome must be a column, one expression, or cbind(events, failures) of counts.")
    trials = values.sum(axis=1)
    return values[:, 0] / np.where(trials > 0, trials, 1), trials
