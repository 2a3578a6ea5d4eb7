"""The columns that a formula uses, from pandas or Polars, and the rows in which none is missing."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from jaxlogit.fitting.features import listing


def column_names(frame: Any) -> list[Any]:
    if hasattr(type(frame), "collect"):
        raise ValueError("The frame is lazy. Pass frame.collect().")
    if not (hasattr(frame, "columns") and hasattr(frame, "dtypes")):
        raise ValueError(f"A formula needs a pandas or Polars dataframe, but got a {type(frame).__name__}.")
    return list(frame.columns)


def select(frame: Any, names: Iterable[str]) -> pd.DataFrame:
    """A pandas copy of those columns, with rows numbered from 0."""
    present, names = column_names(frame), list(dict.fromkeys(names))
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"The frame has no column {listing(missing)}. It has {listing(present, 20)}.")
    if repeated := [name for name in names if present.count(name) > 1]:
        raise ValueError(f"The frame has more than one column named {listing(repeated)}. Rename or drop the others.")
    read = (lambda column: column.array) if hasattr(frame, "iloc") else _from_polars
    return pd.DataFrame({name: read(frame[name]) for name in names}, pd.RangeIndex(len(frame)), copy=True)


def _from_polars(column: Any) -> Any:
    if str(column.dtype).startswith("Enum"):
        return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list())
    return column.cast(float).to_numpy() if column.dtype.is_decimal() else column.to_numpy()


def tidied(frame: pd.DataFrame) -> pd.DataFrame:
    """Complete rows in plain types, so that neither a missing value nor a way of storing it leaves a trace."""

    def plain(column: pd.Series) -> Any:
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.cat.remove_unused_categories()
        if pd.api.types.is_numeric_dtype(column.dtype):
            return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))
        return (
            column.infer_objects()
            if column.dtype == object
            else column.astype(object)
            if column.dtype == "string"
            else column
        )

    return pd.DataFrame(
        {name: plain(column) for name, column in frame.reset_index(drop=True).items()}, pd.RangeIndex(len(frame))
    )
