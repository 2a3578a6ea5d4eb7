"""`jaxlogit.formula.logit`."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.expressions import arithmetic_operands, nodes
from jaxlogit.formula.factors import Evaluator
from jaxlogit.formula.outcome import read_outcome
from jaxlogit.formula.side import Side
from jaxlogit.formula.syntax import read_formula
from jaxlogit.formula.variables import on_rows, read_source, refuse_numeric_text, select
from jaxlogit.inputs.labels import read_ids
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
    """Run `jl.infer` on a pandas, Polars or Arrow dataframe. Rows with a missing value that a term needs are dropped.

    A formula is Python code, and is run. Never pass one that came from someone you do not trust.

    Args:
        formula: Such as "y ~ age + C(rank)", in the grammar of formulaic. "cbind(events, failures) ~ ..." gives counts,
            and "cbind(a, b, c) ~ ..." those of more classes.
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
    source = read_source(frame)
    left, right = sides = read_formula(formula, source.names, extras, context or {})
    whole = select(source, [*left.columns, *right.columns, *extras])
    kept = _complete_rows(whole, sides, extras)
    rows = _training_rows(whole, kept, sides)
    for side in sides:
        _refuse_text_for_numbers(side, rows)
    n_dropped, (y, weight) = (
        len(whole) - len(rows),
        read_outcome(left, rows, np.flatnonzero(kept), options.get("classes")),
    )
    if weight is None:
        weight = None if sample_weight is None else rows[sample_weight]
    elif sample_weight is not None or weight_kind not in (None, "trials"):
        raise ValueError(
            "cbind(events, failures) sets the weights to the trials. Leave out sample_weight and weight_kind."
        )
    else:
        weight_kind = "trials"
    if weight is not None and (live := np.asarray(weight) != 0).any() and not live.all():  # they must not add levels
        kept[kept] = live
        rows, y, weight = _training_rows(whole, kept, sides), y[live], np.asarray(weight)[live]
    X, encoding = Encoding.fit(formula, right, rows, offset, n_dropped)
    options |= {"sample_weight": weight, "offset": offset and rows[offset], "fit_intercept": right.has_intercept}
    penalised = bool(options.get("alpha")) or options.get("bounds") is not None
    study = read_study("logit", X, y, weight_kind or ("sampling" if penalised else None), options)
    if is_penalised(study.data):
        if covariance or cluster or interval != "wald" or firth:
            raise ValueError(PENALISED)
        return estimate_only(study, replace(encoding, training=None), reference)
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


def _refuse_text_for_numbers(side: Side, rows: pd.DataFrame) -> None:
    """Refuse a column of text where the formula needs numbers.

    Python would repeat text that is multiplied, and find it unequal to every number.
    """
    for factor, inputs in side.inputs.items():
        added, calculated = arithmetic_operands(side.trees[factor]) if factor in side.trees else ({factor}, set())
        for name in (name for name in inputs if name in added | calculated):
            refuse_numeric_text(rows[name])
            if name in calculated and rows[name].dtype.kind == "O" and rows[name].dtype != "category":
                raise ValueError(f"The term {factor} needs numbers, but the column {name!r} holds text. Convert it.")


def _training_rows(whole: pd.DataFrame, kept: np.ndarray, sides: list[Side]) -> pd.DataFrame:
    """Return the kept rows, with only the categories that the formula needs, since the model will store them."""
    rows = on_rows(whole, kept).copy(deep=False)
    unordered = [name for name, dtype in rows.dtypes.items() if getattr(dtype, "ordered", None) is False]
    for name in unordered:
        factors = [(side, factor) for side in sides for factor, inputs in side.inputs.items() if name in inputs]
        trees = [side.trees[factor] for side, factor in factors if factor in side.trees]
        if not any(node.attr == "cat" for tree in trees for node in nodes(tree, ast.Attribute)):
            has_levels = any(side.bare_column(factor) == name for side, factor in factors)
            rows[name] = rows[name].cat.remove_unused_categories() if has_levels else np.asarray(rows[name])
    return rows


def _complete_rows(whole: pd.DataFrame, sides: list[Side], extras: list[str]) -> np.ndarray:
    """Mark the rows that have a value for every factor, and in each of the `extras`."""
    if not len(whole):
        raise ValueError("The frame has no rows. A fit needs rows of at least two classes.")
    gaps = whole.isna()
    kept = ~gaps[[*sides[0].required, *sides[1].required, *extras]].to_numpy(bool).any(axis=1)
    if gaps.to_numpy(bool)[kept].any():
        rows = _training_rows(whole, kept, sides)
        kept[kept] = np.logical_and(*(Evaluator.of(side, rows).have_values(rows) for side in sides))
    if not kept.any():
        raise ValueError(f"No row is complete. These columns have missing values: {[*whole.columns[gaps.any()]]}.")
    return kept
