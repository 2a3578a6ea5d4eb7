"""The stored fields of a formula. A change to them needs a new version of the format."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.syntax import Side
from jaxlogit.formula.terms import Terms
from jaxlogit.formula.variables import Variable
from jaxlogit.storage.schemas import Fields, Schema, Target
from jaxlogit.storage.values import can_write


def _to_fields(encoding: Encoding, target: Target) -> Fields:
    terms, training = encoding.terms, encoding.training if target.rows else None
    context = {name: value for name, value in terms.context.items() if not target.is_file or can_write(value)}
    return {
        "formula": encoding.formula,
        "terms": list(map(list, terms.side.terms)),
        "code": terms.side.code,
        "variables": {name: _of_variable(variable) for name, variable in terms.variables.items()},
        "context": context,
        "lacking": [*encoding.lacking, *(name for name in terms.context if name not in context)],
        "is_trusted": encoding.is_trusted and not target.is_file,  # of a file, `jl.load` decides
        "state": terms.state,
        "levels": terms.levels,
        "groups": terms.groups,
        "offset": encoding.offset,
        "n_dropped": encoding.n_dropped,
        "entangled": encoding.entangled,
        "training": None
        if training is None
        else {"n_rows": len(training), "columns": {name: _of_column(column) for name, column in training.items()}},
    }


def _from_fields(fields: Fields) -> Encoding:
    """`jl.load` adds the context that it was `given`."""
    variables = {name: _to_variable(**own) for name, own in fields["variables"].items()}
    side, given = Side(tuple(map(tuple, fields["terms"])), fields["code"]), fields.get("given", {})
    context = fields["context"] | {name: given[name] for name in fields["lacking"] if name in given}
    if training := fields["training"]:
        columns = {name: _to_column(values, variables[name]) for name, values in training["columns"].items()}
        training = pd.DataFrame(columns, pd.RangeIndex(training["n_rows"]))
    return Encoding(
        fields["formula"],
        Terms(side, variables, context, fields["state"], fields["levels"], fields["groups"]),
        fields["offset"],
        fields["n_dropped"],
        fields["entangled"],
        training,
        [name for name in fields["lacking"] if name not in given],
        fields["is_trusted"],
    )


def _of_variable(variable: Variable) -> Fields:
    return {
        "dtype": str(variable.dtype),
        "categories": variable.dtype.categories.tolist() if variable.is_categorical else None,
        "ordered": variable.is_categorical and bool(variable.dtype.ordered),
        "is_binary": variable.is_binary,
    }


def _to_variable(dtype: str, categories: list[Any] | None, ordered: bool, is_binary: bool) -> Variable:
    own = pd.api.types.pandas_dtype(dtype) if categories is None else pd.CategoricalDtype(categories, ordered)
    return Variable(own, is_binary)


def _of_column(column: pd.Series) -> np.ndarray:
    """A categorical is stored as its codes, and times with a zone in UTC."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy()
    if getattr(column.dtype, "tz", None):
        return column.dt.tz_convert(None).to_numpy()
    return column.to_numpy(float, na_value=np.nan) if column.dtype == "boolean" else column.to_numpy()


def _to_column(values: np.ndarray, variable: Variable) -> pd.Series:
    if variable.is_categorical:
        return pd.Series(pd.Categorical.from_codes(values, dtype=variable.dtype))
    if zone := getattr(variable.dtype, "tz", None):
        return pd.Series(values).dt.tz_localize("UTC").dt.tz_convert(zone)
    return pd.Series(values, dtype=variable.dtype)


SCHEMA = Schema("Formula", Encoding, _to_fields, _from_fields)
