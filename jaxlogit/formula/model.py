"""From a formula and a dataframe to the arguments of a fit."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.expressions import arithmetic_operands, nodes
from jaxlogit.formula.factors import Evaluator
from jaxlogit.formula.outcome import read_outcome
from jaxlogit.formula.side import Side
from jaxlogit.formula.syntax import read_formula
from jaxlogit.formula.variables import on_rows, read_source, refuse_numeric_text, select
from jaxlogit.inputs.features import Features
from jaxlogit.stats.inference.checks import RowIndex

_BY_ROW = "sample_weight", "offset", "cluster", "strata", "groups"


class Model(NamedTuple):
    """A Model holds a formula's columns and outcome, on the rows that are complete."""

    X: Features
    y: Any
    options: dict[str, Any]  # with the values of any column that one of them named
    encoding: Encoding
    row_index: RowIndex


def read_model(formula: str, frame: Any, context: Mapping[str, Any] | None, options: dict[str, Any]) -> Model:
    """Evaluate a formula. The options that go by row are names of columns, as `folds` may be too."""
    named = {name: options[name] for name in _BY_ROW if options.get(name) is not None}
    if isinstance(options.get("folds"), str) and options["folds"] != "alo":
        named["folds"] = options["folds"]
    extras = _read_names(**named)
    if "fit_intercept" in options:
        raise ValueError("The formula decides on the intercept. To leave it out, end the formula with '- 1'.")
    if options.get("multilabel"):
        raise ValueError("A formula has one outcome, and takes no multilabel.")
    source = read_source(frame)
    left, right = sides = read_formula(formula, source.names, extras, context or {})
    whole = select(source, [*left.columns, *right.columns, *extras])
    kept = _complete_rows(whole, sides, extras)
    rows = _training_rows(whole, kept, sides)
    for side in sides:
        _refuse_text_for_numbers(side, rows)
    n_dropped, options = len(whole) - len(rows), dict(options)
    y, weight = read_outcome(left, rows, np.flatnonzero(kept), options.get("classes"))
    if weight is None:
        weight = rows[named["sample_weight"]] if "sample_weight" in named else None
    elif "sample_weight" in named or options.get("weight_kind") not in (None, "trials"):
        raise ValueError(
            "cbind(events, failures) sets the weights to the trials. Leave out sample_weight and weight_kind."
        )
    else:
        options["weight_kind"] = "trials"
    if weight is not None and (live := np.asarray(weight) != 0).any() and not live.all():  # they must not add levels
        kept[kept] = live
        rows, y, weight = _training_rows(whole, kept, sides), y[live], np.asarray(weight)[live]
    X, encoding = Encoding.fit(formula, right, rows, named.get("offset"), n_dropped, named.get("strata"))
    if earlier := getattr(options.get("prior_mean"), "_encoder", None):
        _require_same_columns(earlier, encoding)
    options |= {name: rows[column] for name, column in named.items()}
    options |= {"sample_weight": weight, "fit_intercept": right.has_intercept}
    if isinstance(options.get("penalty_groups"), str):
        if options["penalty_groups"] != "terms":
            raise ValueError("penalty_groups must be 'terms', or a label for each column of the formula.")
        options["penalty_groups"] = np.repeat(range(len(encoding.groups)), list(map(len, encoding.groups.values())))
    return Model(X, y, options, encoding, RowIndex.of(frame, np.flatnonzero(kept), len(kept)))


def _require_same_columns(earlier: Encoding, now: Encoding) -> None:
    """Refuse a prior mean whose columns have the present names, but other knots, centres or base levels."""
    learned = [encoding.evaluator.state | encoding.references for encoding in (earlier, now)]
    for term in learned[0].keys() & learned[1].keys():
        if _plain(learned[0][term]) != _plain(learned[1][term]):
            raise ValueError(
                f"prior_mean has other knots, centres or another base level in {term}, since those come from the rows. "
                "Write them out in both formulas, as in bs(x, knots=[40], lower_bound=0, upper_bound=99)."
            )


def _plain(state: Any) -> Any:
    return {key: _plain(part) for key, part in state.items()} if isinstance(state, dict) else np.asarray(state).tolist()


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
