"""The right side of a formula, as the training rows fixed it."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import DataMismatchWarning

from jaxlogit.fitting.features import Features, listing
from jaxlogit.formula.changes import between_levels, small_step
from jaxlogit.formula.frames import select, tidied
from jaxlogit.formula.terms import factors, materialize
from jaxlogit.stats.inference.estimates import Change, Encoded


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
        self._require_rowwise()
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
        self._require_rowwise()
        names = list(self.training.columns) if variables is None else np.ravel(variables).tolist()
        if unknown := [name for name in names if name not in self.training.columns]:
            raise ValueError(f"The formula has no variable {listing(unknown)}, only {listing(self.training.columns)}.")
        for name in names:

            def encode(values: Any, name: str = name) -> Features:
                return self._matrix(self.training.assign(**{name: values}))

            column, levels = self.training[name], self._levels(name)
            yield from [small_step(column, encode)] if levels is None else between_levels(column, levels, encode)

    def _require_rowwise(self) -> None:
        if self._entangled:
            raise ValueError(
                f"The term {listing(self._entangled)} depends on other rows, so it would mean something else on new "
                "ones. Use center(), scale() or poly(), which remember the fit, or compute it as a column of the frame."
            )

    @cached_property
    def _entangled(self) -> list[Any]:
        """The columns of X in which a row alone differs from that row among others, as under `x - x.mean()`."""
        computed = set().union(*(names for text, names in factors(self.spec.formula).items() if names != {text}))
        numbers = [column for name, column in self.training.items() if name in computed and column.dtype.kind in "iufM"]
        if not (extremes := sorted({row for column in numbers for row in (column.argmin(), column.argmax())})):
            return []
        rows = [*extremes, *range(0, len(self.training), len(self.training) // 100 + 1)]
        together = self._matrix(self.training.iloc[rows].reset_index(drop=True))
        alone = [self._matrix(self.training.iloc[[row]].reset_index(drop=True)).rows(slice(1))[0] for row in extremes]
        same = np.isclose(together.rows(slice(len(extremes))), alone, rtol=1e-9, atol=1e-12).all(axis=0)
        return [together.name(column) for column in np.flatnonzero(~same)]

    def _levels(self, name: str) -> list[Any] | None:
        """None for a variable that enters as a number or a time."""
        for expression, (_, state) in self.spec.encoder_state.items():
            if "categories" in state and re.fullmatch(rf"(C\()?`?{re.escape(name)}`?(\)|,.*)?", expression):
                return list(state["categories"])
        column = self.training[name]
        return None if column.dtype.kind in "iufMm" else sorted(column.unique())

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
