"""The right side of a formula, as the training rows fixed it, for prediction and marginal effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.formula.changes import changes_of
from jaxlogit.formula.expressions import names_called
from jaxlogit.formula.factors import BASES, Evaluator, unwrapped
from jaxlogit.formula.guard import only_computes
from jaxlogit.formula.matrix import model_matrix
from jaxlogit.formula.side import Side
from jaxlogit.formula.variables import on_rows, read_source, select
from jaxlogit.inputs.features import Features, listing
from jaxlogit.stats.inference.estimates import Change, Encoded


@dataclass(frozen=True)
class Encoding:
    formula: str
    evaluator: Evaluator
    levels: dict[str, list[Any]]  # by factor
    groups: dict[str, list[str]]  # the names of each term's columns
    offset: Any  # the name of its column, or a name for each class
    n_dropped: int
    row_dependent: list[str]  # the factors that read other rows
    training: pd.DataFrame | None  # the variables, in the rows that were fitted; only a table has a use for them
    missing_context: tuple[str, ...] = ()  # the names that a file could not hold
    is_trusted: bool = True  # whether its code came from the caller, and not from a file
    strata: str | None = None  # the name of their column

    @staticmethod
    def fit(
        formula: str, side: Side, rows: pd.DataFrame, offset: Any, n_dropped: int, strata: str | None
    ) -> tuple[Features, "Encoding"]:
        evaluator = Evaluator.of(side, rows)
        (X, levels, groups), row_dependent = model_matrix(evaluator, rows, {}), evaluator.row_dependent(rows)
        if row_dependent:  # it will never run again, and its context may hold a value for each row
            evaluator = replace(evaluator, side=replace(side, context={}))
        return X, Encoding(
            formula, evaluator, levels, groups, offset, n_dropped, row_dependent, rows[side.columns], strata=strata
        )

    @property
    def factors(self) -> dict[str, frozenset[Any]]:
        """Each term has a set of factors, in which `g` and `C(g)` are the same if both have levels."""
        side = self.evaluator.side
        same = {factor: ("levels of", side.bare_column(factor) or factor) for factor in self.levels}
        sets = (frozenset(same.get(factor, factor) for factor in term) for term in side.terms[side.has_intercept :])
        return dict(zip(self.groups, sets, strict=True))

    def describe(self) -> list[str]:
        return [self.formula, f"{self.n_dropped:,} row{'s' * (self.n_dropped != 1)} dropped for missing values"]

    @property
    def references(self) -> dict[str, str]:
        """Each factor that is coded against one of its levels has the name that this level's column would have."""
        found: dict[str, str] = {}
        for term, columns in self.groups.items():
            lacking = [level for level in self.levels.get(term, ()) if f"{term}[T.{level}]" not in columns]
            found |= {term: f"{term}[{lacking[0]}]"} if len(lacking) == 1 else {}
        return found

    @property
    def bases(self) -> list[str]:
        """These terms hold a spline or a polynomial, whose single coefficients mean nothing."""
        side = self.evaluator.side
        smooth = {factor for factor, tree in side.trees.items() if names_called(tree) & set(BASES)}
        terms = zip(self.groups, side.terms[side.has_intercept :], strict=True)
        return [name for name, factors in terms if smooth & set(factors)]

    def encode(self, frame: Any, offset: Any, unseen: str = "error") -> Encoded:
        self._require_runnable()
        variables = self.evaluator.variables
        names = [] if offset is not None or self.offset is None else np.ravel(self.offset).tolist()
        extras = [*names, *filter(None, [self.strata])]
        frame = select(read_source(frame), [*variables, *extras], variables)
        complete = frame[[*self.evaluator.side.required, *extras]].notna().all(axis=1).to_numpy(copy=True)
        for name in variables if unseen == "nan" else ():
            levels = variables[name].dtype.categories if variables[name].is_categorical else None
            if (levels := self._own_levels.get(name, levels)) is not None:
                complete &= (frame[name].isin(levels) | frame[name].isna()).to_numpy(bool)
        rows = on_rows(frame, complete)
        rows = pd.DataFrame({name: variable.conform(rows[name]) for name, variable in variables.items()}, rows.index)
        complete[complete] = usable = self.evaluator.have_values(rows)
        rows = on_rows(rows, usable)
        for factor, levels in self.levels.items() if unseen == "nan" and len(rows) else ():
            complete[complete] = usable = (
                pd.Series(unwrapped(self.evaluator.evaluate(factor, rows))).isin(levels).to_numpy()
            )
            rows = on_rows(rows, usable)
        strata = frame[self.strata].to_numpy()[complete] if self.strata else None
        if names:
            offset = frame[self.offset].to_numpy(float, na_value=np.nan)
        if np.ndim(offset):
            if len(offset) != len(frame):
                raise ValueError(f"offset has {len(offset):,} rows, but the frame has {len(frame):,}.")
            offset = np.asarray(offset)[complete]
        if not complete.any():
            return Encoded(np.zeros((0, sum(map(len, self.groups.values())))), offset, complete, strata)
        _refuse_row_dependent(self.evaluator.row_dependent(rows))
        return Encoded(self._matrix(rows), offset, complete, strata)

    def changes(self, variables: Any) -> Iterator[Change]:
        """Yield X for the training rows with each of `variables` in turn, by default all, set to two values."""
        self._require_runnable()
        side, training = self.evaluator.side, self.training
        assert training is not None
        names = side.columns if variables is None else np.ravel(variables).tolist()
        self._require_variables(names)
        for name in names:

            def encode(values: pd.Series, name: str = name) -> Features:
                changed = pd.concat([training] * (len(values) // len(training)), ignore_index=True)
                changed[name] = values.reset_index(drop=True)
                return self._matrix(changed)

            yield from changes_of(training[name], self._own_levels.get(name), encode)

    def values(self, name: Any) -> np.ndarray:
        self._require_variables([name])
        assert self.training is not None
        return self.training[name].to_numpy()

    def levels_of(self, name: Any) -> list[Any] | None:
        """Return the levels of a factor or of a number that is only ever 0 or 1, or else None."""
        column = pd.Series(self.values(name))
        if name in self._own_levels:
            return self._own_levels[name]
        is_flag = column.dtype.kind in "iuf" and set(column.dropna()) == {0, 1}
        return sorted(column.dropna().unique().tolist()) if is_flag or column.dtype.kind not in "iufMm" else None

    def at(self, settings: Mapping[Any, Any]) -> Features:
        """Give X for the training rows, with those variables set to a value, or to one for each row."""
        self._require_runnable()
        self._require_variables(list(settings))
        assert self.training is not None
        rows = self.training.copy(deep=False)
        for name, value in settings.items():
            rows[name] = self.evaluator.variables[name].conform(pd.Series(value, rows.index, name=name))
        return self._matrix(rows)

    @cached_property
    def _own_levels(self) -> dict[Any, list[Any]]:
        """Each column that is a factor as it stands has its levels."""
        return {self.evaluator.side.bare_column(factor): labels for factor, labels in reversed(self.levels.items())}

    def _require_variables(self, names: list[Any]) -> None:
        columns = self.evaluator.side.columns
        if unknown := [name for name in names if name not in columns]:
            raise ValueError(f"The formula has no variable {listing(unknown)}, only {listing(columns)}.")

    def _matrix(self, rows: pd.DataFrame) -> Features:
        X, _, groups = model_matrix(self.evaluator, rows, self.levels)
        if [*groups.values()] != [*self.groups.values()]:
            raise ValueError("On these rows the formula gives other columns than in the fit. Check the columns' types.")
        return X

    def _require_runnable(self) -> None:
        _refuse_row_dependent(self.row_dependent)
        if self.missing_context:
            raise ValueError(
                f"The formula uses {listing(self.missing_context)}, which a file cannot hold. "
                f"Load it with jl.load(path, context={{{self.missing_context[0]!r}: ...}})."
            )
        if self._unsafe:
            raise ValueError(
                f"The term {listing(self._unsafe)} came from a file, and could do more than compute. "
                "If you trust that file to run code, load it with jl.load(path, allow_pickle=True)."
            )

    @cached_property
    def _unsafe(self) -> list[str]:
        side = self.evaluator.side
        trees = {} if self.is_trusted else side.trees
        return [factor for factor, tree in trees.items() if not only_computes(tree, side.columns, side.context)]


def _refuse_row_dependent(factors: list[str]) -> None:
    if factors:
        raise ValueError(
            f"The term {listing(factors)} depends on other rows, so it would mean something else on new "
            "ones. Use center(), scale() or poly(), which remember the fit, or compute it as a column of the frame."
        )
