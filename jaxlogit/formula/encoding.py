"""The right side of a formula, as the training rows fixed it."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError

from jaxlogit.fitting.features import Features, listing, read_features
from jaxlogit.fitting.features.sparse import read_sparse
from jaxlogit.formula.frames import select, tidied
from jaxlogit.stats.inference.estimates import Change, Encoded

_SPARSE_ROWS = 1000  # from here on, columns are built sparse
_SPARSE_SHARE = 0.1  # and stay so, if no more than this much of them is filled


@dataclass(frozen=True)
class Encoding:
    formula: str
    spec: ModelSpec
    context: Mapping[str, Any]
    training: pd.DataFrame  # the variables, in the rows that were fitted
    offset: Any  # the name of its column, or a name for each class
    n_dropped: int

    @property
    def groups(self) -> dict[str, list[str]]:
        names = self.spec.column_names
        return {
            str(term): [names[at] for at in columns] for term, columns in self.spec.term_indices.items() if term != "1"
        }

    def describe(self) -> list[str]:
        return [self.formula, f"{self.n_dropped:,} row{'s' * (self.n_dropped != 1)} dropped for missing values"]

    def encode(self, frame: Any, offset: Any) -> Encoded:
        names = [] if offset is not None or self.offset is None else np.ravel(self.offset).tolist()
        frame = select(frame, [*self.training.columns, *names])
        complete = frame.notna().all(axis=1).to_numpy()
        if names:
            offset = frame[self.offset].to_numpy(float, na_value=np.nan)
        if np.ndim(offset):
            offset = np.asarray(offset)[complete]
        if not complete.any():
            return Encoded(self._matrix(self.training[:1]).take(slice(0)), offset, complete)
        return Encoded(self._matrix(tidied(frame.loc[complete, list(self.training.columns)])), offset, complete)

    def changes(self, variables: Any) -> Iterator[Change]:
        """From a factor's first level to each other one; for a number, a small step."""
        names = list(self.training.columns) if variables is None else np.ravel(variables).tolist()
        if unknown := [name for name in names if name not in self.training.columns]:
            raise ValueError(
                f"The formula has no variable {listing(unknown)}. It has {listing(self.training.columns)}."
            )
        for name in names:
            column = self.training[name]

            def at(values: Any, name: str = name) -> Features:
                return self._matrix(self.training.assign(**{name: values}))

            if (levels := self._levels(name)) is not None:
                first = at(levels[0])
                yield from (Change(f"{name}: {level} - {levels[0]}", first, at(level), 1.0) for level in levels[1:])
            else:  # a spline is undefined beyond the training range
                step = 1e-5 * np.where(column != 0, np.minimum(column.std(), column.abs()), column.std())
                low, high = ((column + side * step).clip(column.min(), column.max()) for side in (-1, 1))
                yield Change(name, at(low), at(high), np.where(high > low, high - low, 1))

    def _levels(self, name: str) -> list[Any] | None:
        """None for a variable that enters as a number."""
        for expression, (_, state) in self.spec.encoder_state.items():
            if "categories" in state and re.fullmatch(rf"(C\()?`?{re.escape(name)}`?(\)|,.*)?", expression):
                return list(state["categories"])
        column = self.training[name]
        return None if column.dtype.kind in "iuf" else sorted(column.unique())

    def _matrix(self, frame: pd.DataFrame) -> Features:
        for name, column in frame.items():
            if self.training[name].dtype.kind in "iuf" and column.dtype.kind not in "iufb" and not self._levels(name):
                raise ValueError(f"The column {name!r} held numbers in the fit, but now holds {column.dtype}.")
            if self.training[name].dtype.kind == "O" and column.dtype.kind != "O":
                frame = frame.assign(**{name: column.astype(object)})
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Constructing a Categorical")
                warnings.simplefilter("error", DataMismatchWarning)
                return materialize(self.spec, frame, self.context)[0]
        except DataMismatchWarning as warning:
            for name, column in frame.items():
                if (levels := self._levels(name)) and len(unseen := column[~column.isin(levels)].unique()):
                    message = f"The column {name!r} has a level that the fit did not see: {listing(unseen)}."
                    raise ValueError(f"{message} Drop or recode such rows.") from None
            raise ValueError(f"The frame has a level that the fit did not see. {warning}") from None


def materialize(spec: Any, frame: pd.DataFrame, context: Mapping[str, Any]) -> tuple[Features, ModelSpec]:
    """The columns but the intercept, and what fixes their encoding."""
    spec = ModelSpec.from_spec(spec, output="sparse" if len(frame) >= _SPARSE_ROWS else "numpy", na_action="ignore")
    try:
        with np.errstate(all="ignore"):  # a value that is not finite gets an error that names its column
            wrapped = spec.get_model_matrix(frame, context=context)
    except FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated. {error}") from error
    first = int(has_intercept(wrapped.model_spec.formula))
    matrix, names = wrapped.__wrapped__[:, first:], tuple(wrapped.model_spec.column_names[first:])
    if isinstance(matrix, np.ndarray) or matrix.nnz > _SPARSE_SHARE * matrix.shape[0] * matrix.shape[1]:
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(order="C")
        return replace(read_features(dense), names=names), wrapped.model_spec
    return read_sparse(matrix, names), wrapped.model_spec


def has_intercept(terms: Any) -> bool:
    return len(terms) > 0 and terms[0] == "1"
