"""The left side of a formula: labels, or the counts of each class."""

import ast
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.formula.expressions import parse_expression, unparse
from jaxlogit.formula.factors import Evaluator, unwrapped
from jaxlogit.formula.side import Side


class Outcome(NamedTuple):
    y: Any
    trials: np.ndarray | None = None


def read_outcome(side: Side, rows: pd.DataFrame, positions: np.ndarray, classes: Any) -> Outcome:
    """Evaluate the left side, as labels or as shares and trials.

    `positions` are those of the rows in the caller's frame.
    """
    evaluator = Evaluator.of(side, rows)
    for factor in side.code:
        match side.trees.get(factor):
            case None:
                return Outcome(rows[factor])
            case ast.Call(func=ast.Name(id="C"), args=[ast.Name(id=name)], keywords=[]) if name in rows:
                is_float = rows[name].dtype.kind == "f"  # and could pass for shares of events
                return Outcome(rows[name].astype("category") if is_float else rows[name])
            case ast.Call(func=ast.Name(id="C"), args=[_, _, *_]) | ast.Call(func=ast.Name(id="C"), keywords=[_, *_]):
                raise ValueError("C() takes no options on the outcome. Set its order with classes=, or its reference=.")
            case ast.Call(func=ast.Name(id="cbind"), args=parts, keywords=named):
                written = parse_expression(factor).args  # type: ignore[attr-defined]
                names = [*(unparse(part).strip("`") for part in written), *(str(keyword.arg) for keyword in named)]
                parts = [*parts, *(keyword.value for keyword in named)]
                counts = [np.asarray(evaluator.evaluate(factor, rows, part)) for part in parts]
                shares, trials = _shares(names, counts, positions)
                is_named = len(names) > 2 or (classes is not None and set(classes) == set(names))
                return Outcome(pd.DataFrame(shares, columns=names) if is_named else shares[:, 0], trials)
        if np.ndim(values := unwrapped(evaluator.evaluate(factor, rows))) == 1:
            return Outcome(1 * values if values.dtype == bool else values)
    raise ValueError("The outcome must be a column, one expression, or cbind(events, failures) of counts.")


def _shares(names: list[str], counts: list[np.ndarray], positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's shares of its trials by class, and its number of trials."""
    if len(set(names)) < max(len(names), 2) or any(part.ndim != 1 or part.dtype.kind not in "biuf" for part in counts):
        raise ValueError("cbind takes different columns of counts: events and failures, or one for each of K classes.")
    table = np.column_stack(counts).astype(float)
    if (wrong := ~(np.isfinite(table) & (table >= 0))).any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"The count {names[column]} is {table[row, column]:g} in row {positions[row]}. Counts cannot be negative "
            "or infinite, nor events outnumber trials: correct or drop such rows."
        )
    trials = table.sum(axis=1)
    return table / np.where(trials > 0, trials, 1)[:, None], trials
