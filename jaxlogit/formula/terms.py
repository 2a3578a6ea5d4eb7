"""Reading a formula, and evaluating one side of it on complete rows."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.utils.code import sanitize_variable_names

from jaxlogit.fitting.features import Features, read_features
from jaxlogit.fitting.features.sparse import read_sparse

_SPARSE_ROWS = 1000  # from here on, columns are built sparse
_SPARSE_SHARE = 0.1  # and stay so, if no more than this much of them is filled
_FROM_ELSEWHERE = {
    "Q": "Quote a column's name with backticks, as in `my column`, and not with Q().",
    "offset": "An offset is no term here. Pass the name of its column as offset=.",
    "factor": "Write C(x) for R's factor(x).",
}


def parse(formula: Any, available: list[Any]) -> Any:
    try:
        parsed: Any = Formula(formula, _context={"__formulaic_variables_available__": available})
    except (FormulaicError, SyntaxError) as error:
        hint = " If a column has the name of a Python keyword, rename it." * isinstance(error, SyntaxError)
        raise ValueError(f"The formula cannot be read: {error}{hint}") from error
    if not hasattr(parsed, "lhs") or isinstance(parsed.rhs, tuple) or len(parsed.lhs) != 1:
        raise ValueError(f"A formula has an outcome, a tilde and terms, as in 'y ~ age + C(rank)', but is {formula!r}.")
    return parsed


def factors(side: Any) -> dict[str, set[str]]:
    """Each factor's expression, and the names that it reads, which functions' are not."""
    found = {}
    for factor in (factor for term in side for factor in term.factors):
        found[factor.expr], aliases = {factor.expr}, dict[str, str]()
        if factor.eval_method.value == "python":
            nodes = list(ast.walk(ast.parse(sanitize_variable_names(factor.expr, {}, aliases))))
            called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
            for name in called & _FROM_ELSEWHERE.keys():
                raise ValueError(_FROM_ELSEWHERE[name])
            names = {node.id for node in nodes if isinstance(node, ast.Name)} - called
            found[factor.expr] = {aliases.get(name, name) for name in names}
    return found


def variables(side: Any, columns: list[Any]) -> list[str]:
    """The columns that it reads, in their own order."""
    read = set().union(*factors(side).values())
    return [name for name in columns if name in read]


def materialize(spec: Any, frame: pd.DataFrame, context: Mapping[str, Any]) -> tuple[Features, ModelSpec]:
    """The columns but the intercept, and what fixes their encoding."""
    may_have_dummies = "C(" in str(getattr(spec, "formula", spec)) or any(
        kind.kind not in "iufb" for kind in frame.dtypes
    )
    output = "sparse" if len(frame) >= _SPARSE_ROWS and may_have_dummies else "numpy"
    spec = ModelSpec.from_spec(spec, output=output, na_action="ignore")
    try:
        with np.errstate(all="ignore"):  # a value that is not finite gets an error that names its column
            wrapped = spec.get_model_matrix(_for_arithmetic(frame, factors(spec.formula)), context=context)
    except FormulaicError as error:
        hint = " Pass functions of your own in context=, as a dict from their names." * ("NameError" in str(error))
        raise ValueError(f"The formula cannot be evaluated. {error}{hint}") from error
    first = int(has_intercept(wrapped.model_spec.formula))
    matrix, names = wrapped.__wrapped__[:, first:], tuple(wrapped.model_spec.column_names[first:])
    if isinstance(matrix, np.ndarray) or matrix.nnz > _SPARSE_SHARE * matrix.shape[0] * matrix.shape[1]:
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(order="C")
        return replace(read_features(dense), names=names), wrapped.model_spec
    return read_sparse(matrix, names), wrapped.model_spec


def _for_arithmetic(frame: pd.DataFrame, used: dict[str, set[str]]) -> pd.DataFrame:
    """In types whose products and powers do not overflow. Levels and flags stay whole numbers."""
    as_levels, types = set().union(*(names for expression, names in used.items() if "C(" in expression)), {}
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "Mm" and name in used:
            raise ValueError(
                f"The column {name!r} holds times. Use a number from it, such as I({name}.dt.year), or C()."
            )
        if dtype.kind in "iuf" and dtype != np.float64:
            is_whole = dtype.kind != "f" and (name in as_levels or frame[name].between(0, 1).all())
            types[name] = np.int64 if is_whole else np.float64
    # A type at a time, as pandas takes long over each column of a dict.
    groups = [frame[[name for name in types if types[name] is kind]].astype(kind) for kind in set(types.values())]
    return pd.concat([frame.drop(columns=list(types)), *groups], axis=1) if types else frame


def has_intercept(terms: Any) -> bool:
    return len(terms) > 0 and terms[0] == "1"
