"""The columns of X, which formulaic multiplies out from the values of a formula's factors."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term

from jaxlogit.formula.factors import MOST_TERM_COLUMNS, Evaluator, is_categorical, n_columns, unwrapped
from jaxlogit.formula.syntax import without_colour
from jaxlogit.formula.variables import require_levels
from jaxlogit.inputs.arrays import require_memory
from jaxlogit.inputs.features import Features, read_features
from jaxlogit.inputs.features.table import read_sparse

_SPARSE_ROWS = 1000  # from here on, columns are built sparse
_SPARSE_SHARE = 0.1  # and stay so, if no more than this much of them is filled


class ModelMatrix(NamedTuple):
    X: Features  # without the intercept
    levels: dict[str, list[Any]]  # of each factor that has some
    groups: dict[str, list[str]]  # the names of each term's columns


def model_matrix(evaluator: Evaluator, frame: pd.DataFrame, levels: dict[str, list[Any]]) -> ModelMatrix:
    """Build X from the rows of `frame`. A factor that has no entry in `levels` takes its levels from these rows."""
    side = evaluator.side
    values = {factor: evaluator.evaluate(factor, frame) for factor in side.code}
    categorical = {factor: unwrapped(given) for factor, given in values.items() if is_categorical(given)}
    for factor, labels in categorical.items():  # formulaic would put a missing or a new level in the base
        if n_missing := np.asarray(pd.isna(labels)).sum():
            raise ValueError(f"The term {factor} has no level in {n_missing:,} of the rows. Drop or recode those.")
        if factor in levels:
            name = side.bare_column(factor)
            require_levels(labels, levels[factor], f"The column {name!r}" if name else f"The term {factor}")
    _require_buildable(evaluator, values, levels, len(frame))
    terms = [
        Term(Factor(name, eval_method="lookup" if name in values else "literal") for name in term)
        for term in side.terms
    ]
    spec = ModelSpec(
        SimpleFormula(terms, _ordering="none"),
        output="sparse" if categorical and len(frame) >= _SPARSE_ROWS else "numpy",
        na_action="ignore",
        encoder_state={factor: (Factor.Kind.CATEGORICAL, {"categories": levels[factor]}) for factor in levels},
    )
    try:
        with np.errstate(all="ignore"):  # a value that is not finite gets an error that names its column
            wrapped = spec.get_model_matrix(pd.DataFrame(index=frame.index), context=values)
    except Exception as error:  # such as from contrasts that are none
        raise ValueError(
            f"The formula cannot be evaluated: check the contrasts in C(). {without_colour(error)}"
        ) from None
    spec, first = wrapped.model_spec, int(side.has_intercept)
    names, states = spec.column_names, {factor: state for factor, (_, state) in spec.encoder_state.items()}
    return ModelMatrix(
        _as_features(wrapped.__wrapped__[:, first:], tuple(names[first:])),
        {factor: list(state["categories"]) for factor, state in states.items() if "categories" in state},
        {str(term): [names[at] for at in columns] for term, columns in spec.term_indices.items() if term != "1"},
    )


def _require_buildable(evaluator: Evaluator, values: dict[str, Any], levels: dict[str, list[Any]], n_rows: int) -> None:
    """Refuse a term with too many columns, or a matrix too large for memory.

    A term has at most the product of its factors' widths. In each row, only one level of a factor is filled.
    """
    widths = {factor: len(levels.get(factor, ())) or n_columns(given) for factor, given in values.items()}
    filled = 0
    for term in evaluator.side.terms:
        factors = [factor for factor in term if factor in values]
        width = math.prod(widths[factor] for factor in factors)
        if not levels and width > max(MOST_TERM_COLUMNS, n_rows):
            counts = " x ".join(f"{widths[factor]:,}" for factor in factors)
            raise ValueError(
                f"The term {':'.join(term)} makes {counts} columns for {n_rows:,} rows, and the limit is "
                f"{max(MOST_TERM_COLUMNS, n_rows):,}. Leave C() off measurements, or merge levels."
            )
        filled += math.prod(widths[factor] for factor in factors if not is_categorical(values[factor]))
    require_memory(8 * n_rows * filled, "The formula's matrix", "Use fewer terms or rows.")


def _as_features(matrix: Any, names: tuple[str, ...]) -> Features:
    if isinstance(matrix, np.ndarray) or matrix.nnz > _SPARSE_SHARE * matrix.shape[0] * matrix.shape[1]:
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(order="C")
        return replace(read_features(dense), names=names)
    return read_sparse(matrix, names)
