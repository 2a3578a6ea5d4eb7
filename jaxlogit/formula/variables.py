"""The columns that a formula reads, as pandas series in plain types, whichever library held them."""

import datetime
import re
from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from jaxlogit.inputs.features import listing
from jaxlogit.inputs.frames import Frame, Kind, declared_levels, read_frame

_WRITTEN_NUMBER = re.compile(r"\s*[-+−]?[$€£]?([.,]?\d[\d,. ]*)([eE][-+]?\d+)?%?\s*")
_FEW_CODES = 10  # so many whole numbers, held as text, are taken for the names of levels


class Variable(NamedTuple):
    """A Variable holds a column's type in the fit. New rows are converted to it, so their own types do not matter."""

    dtype: Any
    is_binary: bool = False  # whole numbers from 0 to 1, on which & and | work

    @staticmethod
    def of(column: pd.Series) -> "Variable":
        dtype = np.dtype(object) if isinstance(column.dtype, pd.StringDtype) else column.dtype
        is_whole = isinstance(dtype, np.dtype) and dtype.kind in "iu"
        wide = np.dtype(np.int64) if is_whole and dtype.itemsize < 8 else dtype
        return Variable(wide, is_whole and not np.any(column.to_numpy() >> 1))

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.dtype, pd.CategoricalDtype)

    def conform(self, column: pd.Series) -> pd.Series:
        if column.dtype == self.dtype and not self.is_categorical:  # categoricals in two orders can be equal
            return column
        if self.is_categorical:
            require_levels(column, self.dtype.categories, f"The column {column.name!r}")
            codes = self.dtype.categories.get_indexer(pd.Index(column))
            return pd.Series(pd.Categorical.from_codes(codes, dtype=self.dtype), name=column.name)
        if self.dtype.kind == "O" or column.isna().all():
            is_kept = isinstance(column.dtype, pd.StringDtype) and self.dtype.kind == "O"
            return column if is_kept else pd.Series(column.to_numpy(object, na_value=np.nan), None, self._with_gaps)
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = pd.Series(np.asarray(column), name=column.name)
        if self.dtype.kind in "biuf" and column.dtype.kind in "biuf":
            numbers = column.to_numpy(float, na_value=np.nan)
            allowed = np.round(numbers) if self.dtype.kind != "b" else numbers != 0
            fits = self.dtype.kind != "f" and ((numbers == allowed) & np.isfinite(numbers) | np.isnan(numbers)).all()
            return column.astype((self._with_gaps if column.hasnans else self.dtype) if fits else float)
        if self.dtype.kind != column.dtype.kind:
            held = Kind.TIME if self.dtype.kind in "Mm" else Kind.NUMBER
            raise ValueError(f"The column {column.name!r} held {held.value} in the fit, but now holds {column.dtype}.")
        zone, own = (getattr(dtype, "tz", None) for dtype in (self.dtype, column.dtype))
        if bool(zone) != bool(own):
            raise ValueError(
                f"The column {column.name!r} had the time zone {zone} in the fit, but now has {own}. Convert it."
            )
        return (column.dt.tz_convert(zone) if zone else column).astype(self.dtype)

    @property
    def _with_gaps(self) -> Any:
        return {"b": "boolean", "i": float, "u": float}.get(self.dtype.kind, self.dtype)


def require_levels(values: Any, levels: Any, subject: str, fault: str = "the fit did not see") -> None:
    known = set(levels)
    if unseen := [level for level in pd.Series(values).unique().tolist() if level not in known and not pd.isna(level)]:
        raise ValueError(f"{subject} has a level that {fault}: {listing(unseen)}. Drop or recode such rows.")


def name_in_formula(name: Hashable) -> str:
    """Return a column's name in a formula. A number becomes x0, x1 and so on, since `1` is the intercept."""
    return f"x{name}" if isinstance(name, Integral) or name == "1" else str(name)


def read_source(frame: Any) -> Frame:
    if (source := read_frame(frame, "frame")) is None:
        raise ValueError(f"A formula needs a pandas, Polars or Arrow dataframe, but got a {type(frame).__name__}.")
    return source


def no_such_column(name: str, names: list[str]) -> str:
    lowered = {own.lower(): own for own in names}
    nearest = "".join(f" Did you mean {lowered[near]!r}?" for near in get_close_matches(name.lower(), lowered, 1))
    return f"The frame has no column {name!r}.{nearest} It has {listing(names, 20)}."


def select(source: Frame, names: Iterable[str], fitted: Mapping[str, Variable] | None = None) -> pd.DataFrame:
    """Copy the named columns to pandas, with rows numbered from 0. Whole numbers and flags can still be missing."""
    present, names = list(map(name_in_formula, source.names)), list(dict.fromkeys(names))
    for name in names:
        if name not in present:
            raise ValueError(no_such_column(name, present))
        if present.count(name) > 1:
            raise ValueError(f"The frame has more than one column named {name!r}. Rename or drop the others.")
    part = source.take([present.index(name) for name in names])
    was_text = {name for name, variable in (fitted or {}).items() if variable.dtype == object}
    columns = {
        name: as_pandas(part.column(at), Kind.FACTOR if name in was_text else part.kinds[at], f"The column {name!r}")
        for at, name in enumerate(names)
    }
    return pd.DataFrame(columns, pd.RangeIndex(source.shape[0]), copy=True)


def as_pandas(column: nw.Series, kind: Kind, subject: str) -> Any:
    """Convert a column of the given kind to an array for pandas, in one of a few types."""
    native = column.to_native()
    if kind is Kind.NESTED:
        raise ValueError(f"{subject} holds {kind.value}. Make a column of each part.")
    if isinstance(native, pd.Series) and (isinstance(native.dtype, pd.CategoricalDtype) or native.dtype == "str"):
        return native.array
    if kind is Kind.FACTOR:
        objects = np.where(column.is_null().to_numpy(), np.array(np.nan, object), column.to_numpy())
        values, levels = pd.Series(objects, dtype=object), declared_levels(native)
        return values if levels is None else pd.Categorical(values, levels, ordered=True)
    if kind is Kind.TIME:
        return _times(column)
    if kind is Kind.NUMBER and not column.dtype.is_integer():
        return _numbers(column)
    if not (missing := column.is_null().to_numpy()).any():
        return _plain(column.to_numpy(), kind)
    filled = np.zeros(len(missing), (present := _plain(column.drop_nulls().to_numpy(), kind)).dtype)
    filled[~missing] = present
    return (pd.arrays.BooleanArray if kind is Kind.FLAG else pd.arrays.IntegerArray)(filled, missing)


def _plain(values: np.ndarray, kind: Kind) -> np.ndarray:
    return values.astype(bool if kind is Kind.FLAG else np.uint64 if values.dtype == np.uint64 else np.int64)


def _numbers(column: nw.Series) -> Any:
    if not isinstance(native := column.to_native(), pd.Series):
        return (column if column.dtype.is_float() else column.cast(nw.Float64)).to_numpy().astype(float)
    if native.dtype == object and pd.api.types.infer_dtype(native) == "integer":
        return pd.array(native.to_numpy(na_value=None), "Int64")
    return native.to_numpy(object if column.dtype.is_decimal() else float, na_value=np.nan).astype(float, copy=False)


def _times(column: nw.Series) -> Any:
    native, zone = column.to_native(), getattr(column.dtype, "time_zone", None)
    if isinstance(native, pd.Series) and native.dtype.kind in "Mm" and not isinstance(native.dtype, pd.ArrowDtype):
        return native.array
    times = pd.Series(column.to_numpy()).infer_objects()
    if pd.api.types.infer_dtype(times) == "time":  # of day, which needs some date to have `.dt.hour`
        times = times.map(partial(datetime.datetime.combine, datetime.date(1970, 1, 1)), na_action="ignore")
    if times.dtype.kind == "m" or hasattr(times.dtype, "tz"):
        return times.array
    return (pd.to_datetime(times, utc=True).dt.tz_convert(zone) if zone else pd.to_datetime(times)).array


def on_rows(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Return the given rows, numbered from 0, in types that do not depend on missing values in the other rows."""
    part = frame if rows.dtype == bool and rows.all() else frame.iloc[rows].reset_index(drop=True)
    masked = [name for name, dtype in part.dtypes.items() if hasattr(dtype, "numpy_dtype") and dtype.kind in "biu"]
    plain = {
        name: part[name].dtype.numpy_dtype
        if not part[name].hasnans
        else "boolean"
        if part[name].dtype.kind == "b"
        else float
        for name in masked
    }
    return part.astype(plain) if plain else part


def refuse_numeric_text(column: pd.Series) -> None:
    """Refuse text that is mostly numbers, which is more likely a misread measurement than a factor."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return
    texts = list(map(str, column.dropna().unique()))
    numbers = [text.strip() for text in texts if _WRITTEN_NUMBER.fullmatch(text)]
    others = [text for text in texts if not _WRITTEN_NUMBER.fullmatch(text)]
    are_codes = len(numbers) <= _FEW_CODES and all(text.lstrip("-").isdigit() for text in numbers)
    marks = [text for text in others if not (are_codes and re.search(r"\d", text))]  # "3+" is a level beside "2"
    if len(numbers) < max(len(others), 2) or (are_codes and not marks):
        return
    quoted = column.name if str(column.name).isidentifier() else f"`{column.name}`"
    found = f"numbers and also {listing(marks, 3)}" if marks else f"numbers as text, such as {numbers[0]!r}"
    raise ValueError(
        f"The column {column.name!r} holds {found}. For a factor, write C({quoted}). For a number, convert it, "
        "as pandas.to_numeric does, with a missing value for anything else."
    )
