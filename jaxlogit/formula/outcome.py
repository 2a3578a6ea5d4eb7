"""The left side of a formula: labels, or the counts of each class."""

import ast
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.formula.expressions import parse_expression, unparse
from jaxlogit.formula.terms import Terms
from jaxlogit.formula.variables import require_words


class Outcome(NamedTuple):
    y: Any
    trials: np.ndarray | None = None


def read_outcome(terms: Terms, rows: pd.DataFrame, positions: np.ndarray) -> Outcome:
    """`positions` are those of the rows in the caller's frame."""
    if not terms.side.code:
        raise ValueError("The outcome must be a column, one expression, or cbind(events, failures) of counts.")
    (factor,) = terms.side.code
    if name := terms.categorised(factor):
        if name == factor:
            require_words(rows[name])
        if name == factor or not (tree := terms.trees[factor]).args[1:] + tree.keywords:  # type: ignore[attr-defined]
            return Outcome(rows[name])
    match terms.trees[factor]:
        case ast.Call(func=ast.Name(id="cbind"), args=parts, keywords=named):
            written = parse_expression(factor).args  # type: ignore[attr-defined]
            names = [*(unparse(part).strip("`") for part in written), *(str(keyword.arg) for keyword in named)]
            codes = map(unparse, [*parts, *(keyword.value for keyword in named)])
            return _from_counts(names, [np.asarray(terms.evaluate(factor, rows, code)) for code in codes], positions)
        case ast.Call(func=ast.Name(id="C")):
            raise ValueError("C() takes no options on the outcome. Set its order with classes=, or its reference=.")
    values = terms.evaluate(factor, rows)
    if np.ndim(values) != 1:
        raise ValueError("The outcome must be a column, one expression, or cbind(events, failures) of counts.")
    return Outcome(1 * values if values.dtype == bool else values)


def _from_counts(names: list[str], counts: list[np.ndarray], positions: np.ndarray) -> Outcome:
    if len(set(names)) < max(len(names), 2) or any(own.ndim != 1 or own.dtype.kind not in "biuf" for own in counts):
        raise ValueError("cbind takes different columns of counts: events and failures, or one for each of K classes.")
    table = np.column_stack(counts).astype(float)
    if (wrong := ~(np.isfinite(table) & (table >= 0))).any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"The count {names[column]} is {table[row, column]:g} in row {positions[row]}. Counts cannot be negative "
            "or infinite, nor events outnumber trials: correct or drop such rows."
        )
    trials = table.sum(axis=1)
    shares = table / np.where(trials > 0, trials, 1)[:, None]
    return Outcome(shares[:, 0] if len(names) == 2 else pd.DataFrame(shares, columns=names), trials)
