"""Fields as JSON and named arrays. In the JSON, an object with one key, its tag, stands for any other type."""

import datetime
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.extras import require
from jaxlogit.storage.schemas import BY_CLASS, Fields, Target, restore


def _pandas() -> Any:
    return require("pandas", "This file")


def zone_name(zone: Any) -> Any:
    """Return a time zone's name, if pandas can read it back. Otherwise return the zone, which is left to pickle."""
    with suppress(Exception):  # each library of zones has errors of its own
        _pandas().Timestamp(0, tz=str(zone))
        return str(zone)
    return zone


# The types of labels, levels and names: for each, the arguments that it is stored as, and the way back.
_LABELS: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "builtins.float": (lambda value: [repr(value)], float),  # for NaN and infinity, which JSON lacks
    "builtins.bytes": (lambda value: [value.hex()], bytes.fromhex),
    "builtins.tuple": (list, lambda *items: items),
    "builtins.set": (list, lambda *items: set(items)),
    "decimal.Decimal": (lambda value: [str(value)], Decimal),
    "datetime.date": (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "datetime.time": (lambda value: [value.isoformat()], datetime.time.fromisoformat),
    "datetime.datetime": (lambda value: [value.isoformat()], datetime.datetime.fromisoformat),
    "datetime.timedelta": (lambda value: [value.days, value.seconds, value.microseconds], datetime.timedelta),
    "pandas.Timestamp": (
        lambda value: [value.to_datetime64(), value.tz and zone_name(value.tz)],
        lambda utc, zone: _pandas().Timestamp(utc, tz="UTC").tz_convert(zone),
    ),
    "pandas.Timedelta": (lambda value: [value.to_timedelta64()], lambda value: _pandas().Timedelta(value)),
    "pandas.Period": (lambda value: [str(value), value.freqstr], lambda *parts: _pandas().Period(*parts)),
    "pandas.Interval": (
        lambda value: [value.left, value.right, value.closed],
        lambda *parts: _pandas().Interval(*parts),
    ),
}


class Unstorable(TypeError):
    pass


class Writer:
    """A Writer converts values for JSON, and collects their arrays under names such as "fit.params.coef"."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arrays: dict[str, np.ndarray] = {}
        self._written: dict[int, tuple[Any, Any]] = {}  # by the id of an array, which is kept alive beside its JSON

    def write(self, value: Any, place: str = "") -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.write(item, f"{place}.{at}") for at, item in enumerate(value)]
        if schema := BY_CLASS.get(kind):
            return {"result": [schema.kind, self._named(schema.to_fields(value, self.target), place)]}
        if kind is dict:
            is_named = all(type(key) is str for key in value)
            return {"dict": self._named(value, place) if is_named else self.write([*map(list, value.items())], place)}
        if (tag := f"{kind.__module__.partition('.')[0]}.{kind.__name__}") in _LABELS:
            return {tag: self.write(_LABELS[tag][0](value), place)}
        if isinstance(value, np.generic) and kind is not np.longdouble:
            item = value.astype(np.int64).item() if value.dtype.kind in "Mm" else value.item()
            return {"scalar": [_name_of(value.dtype), self.write(item, place)]}
        if isinstance(value, jax.core.Tracer):
            raise ValueError("jl.save cannot run under jit, vmap or grad. Save the result that comes out of them.")
        if isinstance(value, np.ndarray | np.longdouble | jax.Array) or hasattr(value, "tocsr"):
            if id(value) not in self._written:
                self._written[id(value)] = value, self._array(value, place)
            return self._written[id(value)][1]
        raise Unstorable(
            f"A file holds arrays, numbers, text, dates and jaxlogit's results, but {place.lstrip('.') or 'this'} "
            f"is a {kind.__name__}. Convert it to those, or use pickle."
        )

    def _named(self, fields: Fields, place: str) -> Fields:
        return {name: self.write(value, f"{place}.{name}") for name, value in fields.items()}

    def _array(self, value: Any, place: str) -> Any:
        if hasattr(value, "tocsr"):
            matrix = value.tocsr()
            parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
            return {"sparse": self._named(parts, place)}
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            return {"objects": [list(array.shape), self.write(array.ravel().tolist(), place)]}
        name = "".join(sign if sign.isalnum() or sign in "._" else "_" for sign in place.lstrip("."))[:200]
        name = f"{name}.{len(self.arrays)}" if name in self.arrays else name
        is_foreign = array.dtype.kind == "V" or array.dtype.isbuiltin == 2  # such as bfloat16, which NumPy cannot store
        self.arrays[name] = array.astype(np.float32) if is_foreign else array
        return {"array": [name, _name_of(array.dtype)]}


def _name_of(dtype: np.dtype) -> str:
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def can_write(value: Any) -> bool:
    try:
        Writer(Target(is_file=True, rows=False)).write(value)
    except Unstorable:
        return False
    return True


def read(stored: Any, arrays: Mapping[str, np.ndarray], version: int, for_formulas: Fields) -> Any:
    """Undo `Writer.write`. Nothing in the JSON is imported or called, beyond the tags that are listed here."""

    def value(part: Any) -> Any:
        if not isinstance(part, dict):
            return list(map(value, part)) if isinstance(part, list) else part
        ((tag, content),) = part.items()
        match tag, content:
            case "result", [kind, fields]:
                return restore(kind, version, named(fields) | (for_formulas if kind == "Formula" else {}))
            case "dict", _:
                return named(content) if isinstance(content, dict) else dict(value(content))
            case "scalar", [dtype, item]:
                return np.array(value(item)).astype(jnp.dtype(dtype))[()]
            case "array", [name, dtype]:
                return arrays[name].astype(jnp.dtype(dtype), copy=False)
            case "objects", [shape, items]:
                return np.fromiter(value(items), object).reshape(shape)
            case "sparse", _:
                return _sparse(**named(content))
        return _LABELS[tag][1](*value(content))

    def named(fields: Fields) -> Fields:
        return {name: value(part) for name, part in fields.items()}

    return value(stored)


def _sparse(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_array

    matrix = csr_array((data, indices, indptr), shape)
    matrix.check_format()  # compiled code trusts the indices
    return matrix
