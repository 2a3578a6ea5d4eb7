"""Dataframes of any library that narwhals knows, and the one place that decides what a column holds."""

import datetime
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import cached_property
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pyarrow, is_pandas_dataframe, is_pandas_series, is_pyarrow_table


class Kind(Enum):
    """A Kind says what a column holds, however it is stored. The value is the word for that in a message."""

    NUMBER = "numbers"
    FLAG = "booleans"
    FACTOR = "text or categories"
    TIME = "times"
    NESTED = "lists or records"


_KINDS_OF_OBJECTS: dict[Kind, Any] = {
    Kind.FLAG: bool | np.bool_,
    Kind.TIME: datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64,
    Kind.NUMBER: Real | Decimal | np.bool_,
    Kind.NESTED: list | dict | np.ndarray,
}
_KINDS_OF_NUMPY = {"b": Kind.FLAG} | dict.fromkeys("iuf", Kind.NUMBER) | dict.fromkeys("Mm", Kind.TIME)


@dataclass(frozen=True)
class Frame:
    """A Frame wraps a dataframe and takes columns by position, since their names need be neither text nor distinct."""

    native: Any
    names: tuple[Hashable, ...]
    _columns: dict[int, nw.Series] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        return self.native.shape

    @cached_property
    def dtypes(self) -> list[Any]:
        """The dtypes are the library's own. A wide frame has few distinct ones, and narwhals is asked once for each."""
        return self.native.schema.types if is_pyarrow_table(self.native) else list(self.native.dtypes)

    @cached_property
    def kinds(self) -> list[Kind]:
        known = {at: self._kind_by_type(at) for at in self._examples.values()}
        return [known[first] or self._kind_by_values(at) for at, first in enumerate(self._firsts)]

    def column(self, position: int) -> nw.Series:
        if position not in self._columns:
            self._columns[position] = (
                nw.from_native(self.native.iloc[:, position], series_only=True)
                if is_pandas_dataframe(self.native)
                else self._table.get_column(str(self.names[position]))
            )
        return self._columns[position]

    def take(self, positions: Sequence[int]) -> "Frame":
        native = self.native.iloc[:, positions] if is_pandas_dataframe(self.native) else self._table[:, positions]
        return Frame(nw.to_native(native, pass_through=True), tuple(self.names[at] for at in positions))

    def refilled(self, columns: Any) -> Any:
        """Build a dataframe of the same library and column names from those arrays."""
        by_name: dict[Any, Any] = dict(zip(self.names, columns, strict=True))
        return nw.from_dict(by_name, backend=self._table.implementation).to_native()

    @property
    def is_sparse(self) -> bool:
        """A frame is sparse if all its columns are of pandas' sparse type, with a fill value of 0."""
        return bool(self.names) and all(getattr(dtype, "fill_value", None) == 0 for dtype in self._examples)

    @cached_property
    def number_type(self) -> np.dtype:
        """This NumPy type holds all the columns, which must be numbers or flags, and their missing values."""

        def holder(dtype: Any, position: int) -> Any:
            return dtype if _is_plain(dtype) else "f4" if self.column(position).dtype == nw.Float32 else "f8"

        return np.result_type(np.bool_, *(holder(*example) for example in self._examples.items()))

    def to_numbers(self, rows: slice | np.ndarray) -> np.ndarray:
        """Convert those rows to an array of `number_type`, with NaN for a missing value."""
        is_all = isinstance(rows, slice) and rows == slice(None)
        if is_pandas_dataframe(self.native):  # its own conversion is often a view
            missing = {} if all(map(_is_plain, self._examples)) else {"na_value": np.nan}
            return (self.native if is_all else self.native.iloc[rows]).to_numpy(self.number_type, **missing)
        part = self._table if is_all else self._table[rows]
        # NumPy would get objects for some of the others. Arrow refuses to round large integers, which NumPy does.
        as_they_are = nw.Float32, nw.Float64, nw.Int64
        if any(self.column(at).dtype not in as_they_are for at in self._examples.values()):
            part = part.with_columns((~nw.selectors.by_dtype(*as_they_are)).cast(nw.Float64))
        return part.to_numpy().astype(self.number_type, copy=False) if self.names else np.zeros(part.shape)

    @cached_property
    def _table(self) -> nw.DataFrame:
        return nw.from_native(self.native, eager_only=True)

    @cached_property
    def _examples(self) -> dict[Any, int]:
        """This dict maps each distinct dtype to the position of a column of that type."""
        return {self.dtypes[at]: at for at in dict.fromkeys(self._firsts)}

    @cached_property
    def _firsts(self) -> list[int]:
        """This list gives, for each column, the position of the first column of the same dtype."""
        return list(map(dict[Any, int]().setdefault, self.dtypes, range(len(self.names))))

    def _kind_by_type(self, position: int) -> Kind | None:
        native = self.dtypes[position]
        if (kind := _KINDS_OF_NUMPY.get(getattr(native, "kind", ""))) or isinstance(native, np.dtype):
            return kind
        dtype = self.column(position).dtype
        if dtype.is_numeric() or dtype == nw.Boolean:
            return Kind.NUMBER if dtype.is_numeric() else Kind.FLAG
        if dtype in (nw.Date, nw.Datetime, nw.Duration):
            return Kind.TIME
        return Kind.FACTOR if dtype in (nw.String, nw.Categorical, nw.Enum) else None

    def _kind_by_values(self, position: int) -> Kind:
        """Infer a column's kind from its values. A column with no value at all passes for numbers."""
        column = self.column(position)
        types = set(map(type, column.to_list())) - {type(None)}
        if len(types) > 1:  # one of them may stand for a missing value
            types = set(map(type, column.drop_nulls().to_list()))
        fitting = (kind for kind, bases in _KINDS_OF_OBJECTS.items() if all(issubclass(own, bases) for own in types))
        return next(fitting, Kind.FACTOR) if types and not column.is_null().all() else Kind.NUMBER


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def read_frame(frame: Any, name: str = "X") -> Frame | None:
    """Wrap a dataframe in a `Frame`, or return None for anything that is not a dataframe."""
    if isinstance(frame, np.ndarray | list | tuple):
        return None
    if is_pandas_dataframe(frame):
        return Frame(frame, tuple(frame.columns.tolist()))
    if (pyarrow := get_pyarrow()) and isinstance(frame, pyarrow.RecordBatch):
        frame = pyarrow.Table.from_batches([frame])
    table = nw.from_native(frame, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy frame. Pass {name}.collect().")
    return Frame(table.to_native(), tuple(table.columns)) if isinstance(table, nw.DataFrame) else None


def declared_levels(column: Any) -> list[Any] | None:
    """Return the levels of a pandas categorical, Polars enum or ordered Arrow dictionary in their order, or None.

    Other dictionaries list values as they happen to come, so like text they have no order of their own.
    """
    if frame := read_frame(column):
        return declared_levels(frame.column(0).to_native()) if len(frame.names) == 1 else None
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    if (categories := getattr(dtype, "categories", None)) is not None:
        return categories.to_list() if hasattr(categories, "to_list") else None
    if not getattr(getattr(dtype, "pyarrow_dtype", dtype), "ordered", False):
        return None
    pyarrow = get_pyarrow()
    whole = pyarrow.array(column) if is_pandas_series(column) else column
    return (whole.combine_chunks() if isinstance(whole, pyarrow.ChunkedArray) else whole).dictionary.to_pylist()
