"""The right side of a formula, as the training rows fixed it, for prediction, marginal effects and storage."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.fitting.features import Features, listing
from jaxlogit.formula import expressions
from jaxlogit.formula.changes import changes_of
from jaxlogit.formula.terms import Terms
from jaxlogit.formula.variables import on_rows, read_source, select
from jaxlogit.stats.inference.estimates import Change, Encoded


@dataclass(frozen=True)
class Encoding:
    formula: str
    terms: Terms
    offset: Any  # the name of its column, or a name for each class
    n_dropped: int
    entangled: list[str]  # the factors that read other rows
    training: pd.DataFrame | None  # the variables, in the rows that were fitted; only a table has a use for them
    lacking: list[str]  # the names in the context that a file could not hold
    is_trusted: bool = True  # whether its code came from the caller, and not from a file

    @property
    def groups(self) -> dict[str, list[str]]:
        return {term: list(columns) for term, columns in self.terms.groups.items()}

    @property
    def factors(self) -> dict[str, frozenset[str]]:
        return dict(
            zip(self.terms.groups, map(frozenset, self.terms.side.terms[self.terms.has_intercept :]), strict=True)
        )

    def settled(self) -> "Encoding":
        """Once the training rows have shown which factors read other rows, only the context in use is kept."""
        assert self.training is not None
        entangled = self.terms.reading_other_rows(self.training)
        context = {} if entangled else _used_context(self.terms)  # an array for each row would be training data
        return replace(self, terms=replace(self.terms, context=context), entangled=entangled)

    def describe(self) -> list[str]:
        return [self.formula, f"{self.n_dropped:,} row{'s' * (self.n_dropped != 1)} dropped for missing values"]

    def encode(self, frame: Any, offset: Any) -> Encoded:
        self._require_runnable()
        variables, names = self.terms.variables, [] if offset is not None else _offset_names(self.offset)
        frame = select(read_source(frame), [*variables, *names], variables)
        complete = frame[[*self.terms.required, *names]].notna().all(axis=1).to_numpy(copy=True)
        rows = _conformed(on_rows(frame, complete), self.terms)
        complete[complete] = usable = self.terms.have_values(rows)
        rows = on_rows(rows, usable)
        if names:
            offset = frame[self.offset].to_numpy(float, na_value=np.nan)
        if np.ndim(offset):
            if len(offset) != len(frame):
                raise ValueError(f"offset has {len(offset):,} rows, but the frame has {len(frame):,}.")
            offset = np.asarray(offset)[complete]
        if not complete.any():
            return Encoded(np.zeros((0, sum(map(len, self.terms.groups.values())))), offset, complete)
        _require_rowwise(self.terms.reading_other_rows(rows))
        return Encoded(self.terms.matrix(rows), offset, complete)

    def changes(self, variables: Any) -> Iterator[Change]:
        """The training rows are given with one of those variables, by default each, lower and higher."""
        self._require_runnable()
        known, training = self.terms.variables, self.training
        assert training is not None
        names = list(known) if variables is None else np.ravel(variables).tolist()
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The formula has no variable {listing(unknown)}, only {listing(known)}.")
        levels = {self.terms.categorised(factor): own for factor, own in reversed(self.terms.levels.items())}
        for name in names:

            def encode(values: Any, name: str = name) -> Features:
                return self.terms.matrix(training.assign(**{name: values}))

            yield from changes_of(training[name], levels.get(name), encode)

    def _require_runnable(self) -> None:
        _require_rowwise(self.entangled)
        if self.lacking:
            raise ValueError(
                f"The formula uses {listing(self.lacking)}, which a file cannot hold. "
                f"Load it with jl.load(path, context={{{self.lacking[0]!r}: ...}})."
            )
        if self._unsafe:
            raise ValueError(
                f"The term {listing(self._unsafe)} came from a file, and could do more than compute. "
                "If you trust that file to run code, load it with jl.load(path, allow_pickle=True)."
            )

    @cached_property
    def _unsafe(self) -> list[str]:
        known = {*self.terms.variables, *self.terms.context}
        trees = {} if self.is_trusted else self.terms.trees
        return [factor for factor, tree in trees.items() if not expressions.only_computes(tree, known)]


def _offset_names(offset: Any) -> list[str]:
    return [] if offset is None else np.ravel(offset).tolist()


def _conformed(frame: pd.DataFrame, terms: Terms) -> pd.DataFrame:
    return pd.DataFrame({name: own.conform(frame[name]) for name, own in terms.variables.items()}, frame.index)


def _used_context(terms: Terms) -> Mapping[str, Any]:
    names = set().union(
        *(expressions.names_read(tree) | expressions.names_called(tree) for tree in terms.trees.values())
    )
    return {name: value for name, value in terms.context.items() if name in names and name not in terms.variables}


def _require_rowwise(entangled: list[str]) -> None:
    if entangled:
        raise ValueError(
            f"The term {listing(entangled)} depends on other rows, so it would mean something else on new "
            "ones. Use center(), scale() or poly(), which remember the fit, or compute it as a column of the frame."
        )
