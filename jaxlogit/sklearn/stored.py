"""The stored fields of an estimator: its parameters and its fitted attributes."""

import copyreg
from typing import Any

from jaxlogit.storage import schemas


def register(cls: Any) -> None:
    def from_fields(fields: schemas.Fields) -> Any:
        vars(model := cls()).update(fields)
        return model

    schemas.register(schemas.Schema(cls.__name__, cls, lambda model, _: _attributes(model, False), from_fields))
    # What scikit-learn keeps privately, such as requests for metadata, can refer back to the estimator.
    copyreg.pickle(cls, lambda model: (*schemas.reduce(model), _attributes(model, True)))


def _attributes(model: Any, private: bool) -> schemas.Fields:
    return {name: value for name, value in vars(model).items() if name.startswith("_") == private}
