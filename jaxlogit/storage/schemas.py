"""The stored form of a result: its kind, the version of the format, and a dict of fields."""

import copyreg
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

VERSION = 2

Fields = dict[str, Any]

_MODULES = {
    "Formula": "formula",
    "FormulaSearch": "formula",
    "LogisticRegression": "sklearn",
    "LogisticRegressionCV": "sklearn",
}  # need an extra


class NewerFormat(ValueError):
    pass


class Target(NamedTuple):
    """A Target says whether the fields go to a file or a pickle, and whether they include the training rows."""

    is_file: bool  # and not a pickle, which can hold any object
    rows: bool  # whether to keep the training rows of a result that has them


class Schema(NamedTuple):
    kind: str
    cls: type
    to_fields: Callable[[Any, Target], Fields]
    from_fields: Callable[[Fields], Any]


BY_CLASS: dict[type, Schema] = {}


def register(schema: Schema) -> None:
    BY_CLASS[schema.cls] = schema
    copyreg.pickle(schema.cls, reduce)


def as_declared(cls: Any) -> Schema:
    """Return a schema that stores the fields of a dataclass or a named tuple, without their leading underscores.

    A test fails if those names change, and the class then needs a schema of its own, or a new version.
    """
    names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls._fields
    own = {name.lstrip("_"): name for name in names}
    return Schema(
        cls.__name__,
        cls,
        lambda result, _: {stored: getattr(result, name) for stored, name in own.items()},
        lambda fields: cls(**{own[stored]: value for stored, value in fields.items()}),
    )


def schema_of(kind: str) -> Schema:
    if kind in _MODULES:
        importlib.import_module(f"jaxlogit.{_MODULES[kind]}")
    return {schema.kind: schema for schema in BY_CLASS.values()}[kind]


def reduce(result: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    schema = BY_CLASS[type(result)]
    return restore, (schema.kind, VERSION, schema.to_fields(result, Target(is_file=False, rows=True)))


def restore(kind: str, version: int, fields: Fields) -> Any:
    """Rebuild a result from its stored form. Version 2 only added fields, which each schema fills in if they lack."""
    require_known(version)
    return schema_of(kind).from_fields(fields)


def require_known(version: int) -> None:
    if version > VERSION:
        raise NewerFormat(
            f"This result was stored in version {version} of the format, by a newer jaxlogit. "
            f"This one reads up to version {VERSION}: upgrade it."
        )
