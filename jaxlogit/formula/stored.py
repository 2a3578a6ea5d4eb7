"""The stored fields of a formula. A change to them needs a new version of the format."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.formula.encoding import Encoding
from jaxlogit.formula.factors import Evaluator
from jaxlogit.formula.side import Side
from jaxlogit.formula.variables import Variable
from jaxlogit.storage.schemas import Fields, Schema, Target
from jaxlogit.storage.values import can_write, zone_name

_AS_THEY_ARE = "formula", "levels", "groups", "offset", "n_dropped", "row_dependent"


class _Module(NamedTuple):
    """A _Module stands for a module in a pickle, which cannot hold one but can import it."""

    name: str

    def __reduce__(self) -> Any:
        return importlib.import_module, (self.name,)


def _to_fields(encoding: Encoding, target: Target) -> Fields:
    side, training = encoding.evaluator.side, encoding.training if target.rows else None
    context = {
        name: _Module(value.__name__) if isinstance(value, ModuleType) else value
        for name, value in side.context.items()
        if not target.is_file or can_write(value)
    }
    columns = None if training is None else {name: _of_column(column) for name, column in training.items()}
    return {
        **{name: getattr(encoding, name) for name in _AS_THEY_ARE},
        **({} if target.is_file else {"is_trusted": encoding.is_trusted}),
        "strata": encoding.strata,
        "terms": list(map(list, side.terms)),
        "code": side.code,
        "fills_gaps": side.fills_gaps,
        "variables": {name: _of_variable(variable) for name, variable in encoding.evaluator.variables.items()},
        "context": context,
        "missing_context": [*encoding.missing_context, *(name for name in side.context if name not in context)],
        "state": encoding.evaluator.state,
        "training": None if training is None else {"n_rows": len(training), "columns": columns},
    }


def _from_fields(fields: Fields) -> Encoding:
    """Rebuild an Encoding. For a file, `jl.load` adds `is_trusted` and `given_context` from its own arguments."""
    variables = {name: _to_variable(**stored) for name, stored in fields["variables"].items()}
    wanted, given = [*fields["context"], *fields["missing_context"]], fields.get("given_context", {})
    context = fields["context"] | {name: given[name] for name in wanted if name in given}
    if training := fields["training"]:
        columns = {name: _to_column(values, variables[name]) for name, values in training["columns"].items()}
        training = pd.DataFrame(columns, pd.RangeIndex(training["n_rows"]))
    side = Side(tuple(map(tuple, fields["terms"])), fields["code"], list(variables), context, fields["fills_gaps"])
    return Encoding(
        evaluator=Evaluator(side, variables, fields["state"]),
        training=training,
        missing_context=tuple(name for name in wanted if name not in context),
        is_trusted=fields["is_trusted"],
        strata=fields.get("strata"),
        **{name: fields[name] for name in _AS_THEY_ARE},
    )


def _of_variable(variable: Variable) -> Fields:
    zone = getattr(variable.dtype, "tz", None)
    return {
        "dtype": f"datetime64[{variable.dtype.unit}]" if zone else str(variable.dtype),
        "zone": zone and zone_name(zone),
        "categories": variable.dtype.categories.tolist() if variable.is_categorical else None,
        "ordered": variable.is_categorical and bool(variable.dtype.ordered),
        "is_binary": variable.is_binary,
    }


def _to_variable(dtype: str, zone: Any, categories: list[Any] | None, ordered: bool, is_binary: bool) -> Variable:
    if zone:
        return Variable(pd.DatetimeTZDtype(np.datetime_data(dtype)[0], zone))
    if categories is not None:
        return Variable(pd.CategoricalDtype(categories, ordered))
    return Variable(pd.api.types.pandas_dtype(dtype), is_binary)


def _of_column(column: pd.Series) -> np.ndarray:
    """Convert a column to the array that is stored: a categorical to its codes, and times with a zone to UTC."""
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
