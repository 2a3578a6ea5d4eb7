"""Evaluating one side of a formula on a frame: first its factors, and then the columns of X that formulaic makes."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.stateful_transforms import stateful_eval

from jaxlogit.fitting.features import Features, read_features
from jaxlogit.fitting.features.sparse import read_sparse
from jaxlogit.fitting.frames import Frame, Kind
from jaxlogit.formula import expressions
from jaxlogit.formula.syntax import Side, without_colour
from jaxlogit.formula.variables import Variable, as_pandas, on_rows, require_levels

_SPARSE_ROWS = 1000  # from here on, columns are built sparse
_SPARSE_SHARE = 0.1  # and stay so, if no more than this much of them is filled


@dataclass(frozen=True)
class Terms:
    """A side of a formula with what it remembers of the training rows, which the first call of `matrix` fills in."""

    side: Side
    variables: dict[str, Variable]
    context: Mapping[str, Any]
    state: dict[str, Any] = field(default_factory=dict)  # centres and knots, by the call that they belong to
    levels: dict[str, list[Any]] = field(default_factory=dict)  # by factor
    groups: dict[str, list[str]] = field(default_factory=dict)  # the names of each term's columns

    @cached_property
    def trees(self) -> dict[str, ast.expr]:
        """Each factor that is computed has the syntax tree of its code."""
        return {factor: expressions.parse_expression(code) for factor, code in self.side.code.items() if code}

    @cached_property
    def inputs(self) -> dict[str, list[str]]:
        """Each factor has the columns that it reads."""
        read = {factor: expressions.names_read(tree) for factor, tree in self.trees.items()}
        return {
            factor: [name for name in self.variables if name in read[factor]] if code else [factor]
            for factor, code in self.side.code.items()
        }

    @property
    def has_intercept(self) -> bool:
        return self.side.terms[:1] == (("1",),)

    @cached_property
    def required(self) -> list[str]:
        """A row is of no use if one of these columns is missing. The factors deal with gaps in the others."""
        spared = {
            factor: expressions.names_that_may_be_missing(tree, self.context) for factor, tree in self.trees.items()
        }
        names = (name for factor, read in self.inputs.items() for name in read if name not in spared.get(factor, ()))
        return list(dict.fromkeys(names))

    def have_values(self, frame: pd.DataFrame) -> np.ndarray:
        """Of rows that have the required columns, these are the ones where no gap in the others reaches a factor."""
        usable, bare = np.ones(len(frame), bool), dict.fromkeys(("C", *expressions.STATEFUL), lambda x, *_, **__: x)
        for factor, names in self.inputs.items():
            if set(names) - set(self.required) and (gaps := frame[names].isna().any(axis=1).to_numpy()).any():
                values = replace(self, context={**bare, **self.context}, state={}).evaluate(factor, frame)
                usable &= ~(gaps & pd.isna(_as_table(values)).any(axis=1))
        return usable

    def evaluate(self, factor: str, frame: pd.DataFrame, code: str | None = None) -> Any:
        """The factor's values on those rows, or those of `code`, a part of it."""
        code, has_levels = code or self.side.code[factor], "C(" in factor

        def column(name: str) -> pd.Series:  # products of floats do not overflow, but levels and flags stay whole
            is_whole = frame[name].dtype.kind in "iu" and not (has_levels or self.variables[name].is_binary)
            return frame[name].astype(float) if is_whole else frame[name]

        if code is None:
            return _for_formulaic(column(factor), factor, len(frame))
        names = {**TRANSFORMS, "C": _categorical, "_counted": _counted, **self.context}
        try:
            with np.errstate(all="ignore"):  # a value that is not finite gets an error that names its column
                values = stateful_eval(
                    code, names | {name: column(name) for name in self.inputs[factor]}, None, self.state, None
                )
        except Exception as error:
            raise ValueError(f"The term {factor} cannot be evaluated. {type(error).__name__}: {error}") from error
        return _for_formulaic(values, factor, len(frame))

    def matrix(self, frame: pd.DataFrame) -> Features:
        """X has the columns of all terms but the intercept."""
        values = {factor: self.evaluate(factor, frame) for factor in self.side.code}
        categorical = [factor for factor, own in values.items() if _is_categorical(own)]
        for factor in categorical:
            self._require_levels(factor, _unwrapped(values[factor]))
        formula = [
            Term(Factor(name, eval_method="lookup" if name in values else "literal") for name in term)
            for term in self.side.terms
        ]
        spec = ModelSpec(
            SimpleFormula(formula, _ordering="none"),
            output="sparse" if categorical and len(frame) >= _SPARSE_ROWS else "numpy",
            na_action="ignore",
            encoder_state={name: (Factor.Kind.CATEGORICAL, {"categories": own}) for name, own in self.levels.items()},
        )
        try:
            with np.errstate(all="ignore"):
                wrapped = spec.get_model_matrix(pd.DataFrame(index=frame.index), context=values)
        except FormulaicError as error:
            raise ValueError(f"The formula cannot be evaluated. {without_colour(error)}") from None
        self._remember(wrapped.model_spec)
        first = int(self.has_intercept)
        matrix, names = wrapped.__wrapped__[:, first:], tuple(wrapped.model_spec.column_names[first:])
        if isinstance(matrix, np.ndarray) or matrix.nnz > _SPARSE_SHARE * matrix.shape[0] * matrix.shape[1]:
            dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(order="C")
            return replace(read_features(dense), names=names)
        return read_sparse(matrix, names)

    def reading_other_rows(self, frame: pd.DataFrame) -> list[str]:
        """These factors give some row another value when it comes in other company, as `x - x.mean()` does."""
        suspects = (
            f for f, tree in self.trees.items() if not expressions.is_elementwise(tree, self.variables, self.context)
        )
        return [factor for factor in suspects if len(frame) > 1 and self._reads_other_rows(factor, frame)]

    def _reads_other_rows(self, factor: str, frame: pd.DataFrame) -> bool:
        """Every row is tried in a shuffled half, and the first, last, extreme and incomplete ones alone."""
        frame, n = frame[self.inputs[factor]], len(frame)
        whole, shuffled = _as_table(self.evaluate(factor, frame)), np.random.default_rng(0).permutation(n)
        alone = {0, n - 1}
        for column in (pd.Series(whole[:, 0]), *(frame[name] for name in frame)):
            ranks = column.to_numpy() if column.dtype.kind in "iuf" else pd.factorize(column)[0]
            alone |= {int(np.argmin(ranks)), int(np.argmax(ranks))}
        for rows in (*(np.array([row]) for row in sorted(alone)), shuffled[: n // 2], shuffled[n // 2 :]):
            try:
                part = _as_table(self.evaluate(factor, on_rows(frame, rows)))
            except ValueError:
                return True
            if not _agree(part, whole[rows]):
                return True
        return False

    def _require_levels(self, factor: str, values: Any) -> None:
        """Either fault would put the row in the base level."""
        if (missing := np.asarray(pd.isna(values))).any():
            raise ValueError(f"The term {factor} has no level in {missing.sum():,} of the rows. Drop or recode those.")
        if factor in self.levels:
            subject = f"The column {name!r}" if (name := self.categorised(factor)) else f"The term {factor}"
            require_levels(values, self.levels[factor], subject)

    def categorised(self, factor: str) -> str | None:
        """The column whose values are the factor's levels, if there is one."""
        match self.trees.get(factor):
            case None:
                return factor
            case ast.Call(func=ast.Name(id="C"), args=[ast.Name(id=name), *_]):
                return name
        return None

    def _remember(self, spec: ModelSpec) -> None:
        names = spec.column_names
        groups = {
            str(term): [names[at] for at in columns] for term, columns in spec.term_indices.items() if term != "1"
        }
        if not self.groups:
            self.groups.update(groups)
            self.levels.update(
                {name: list(own["categories"]) for name, (_, own) in spec.encoder_state.items() if "categories" in own}
            )
        elif [*groups.values()] != [*self.groups.values()]:
            raise ValueError("On these rows the formula gives other columns than in the fit. Check the columns' types.")


def _categorical(data: Any, contrasts: Any = None, *, levels: Any = None, **options: Any) -> FactorValues:
    """This is formulaic's C, which would keep unused levels, and pool with the base any that `levels` leaves out."""
    data = _without_unused_levels(pd.Series(_unwrapped(data)))
    if levels is not None:
        require_levels(data, levels := list(levels), "It", "levels= leaves out")
    return C(data, contrasts, levels=levels, **options)


def _counted(values: Any) -> Any:
    return 1 * values if getattr(getattr(values, "dtype", None), "kind", "") == "b" else values


def _for_formulaic(values: Any, factor: str, n_rows: int) -> Any:
    """Numbers are in NumPy's types, and the levels of a factor in a series."""
    own = _unwrapped(values)
    if (shape := np.shape(next(iter(own.values()), ()) if isinstance(own, dict) else own))[:1] != (n_rows,):
        raise ValueError(f"The term {factor} must have a value for each of the {n_rows:,} rows, but has shape {shape}.")
    is_plain = isinstance(getattr(own, "dtype", None), np.dtype) and own.dtype.kind in "biuf"
    if is_plain or len(shape) > 1 or isinstance(values, FactorValues | dict):
        return values
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype):
        return _without_unused_levels(values)
    frame = Frame(pd.Series(values).to_frame(), (factor,))
    if (kind := frame.kinds[0]) is Kind.TIME:
        raise ValueError(
            f"The term {factor} holds times. Use a number from it, such as I({factor}.dt.year) or, "
            f"for a duration, I({factor}.dt.days); or make it a factor with C()."
        )
    column = pd.Series(as_pandas(frame.column(0), kind, f"The term {factor}"))
    return _without_unused_levels(column) if kind is Kind.FACTOR else column.to_numpy(float, na_value=np.nan)


def _without_unused_levels(column: pd.Series) -> pd.Series:
    """Text becomes categorical too, so that its levels are found once."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        used = np.bincount(column.cat.codes.to_numpy(np.intp) + 1, minlength=len(column.cat.categories) + 1)[1:]
        return column if used.all() else column.cat.remove_unused_categories()
    return column.astype("category")


def _unwrapped(values: Any) -> Any:
    return values.__wrapped__ if isinstance(values, FactorValues) else values


def _is_categorical(values: Any) -> bool:
    if isinstance(values, FactorValues):
        return values.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def _as_table(values: Any) -> np.ndarray:
    own = _unwrapped(values)
    table = np.column_stack(list(own.values())) if isinstance(own, dict) else np.asarray(own)
    return table.reshape(len(table), -1)


def _agree(part: np.ndarray, whole: np.ndarray) -> bool:
    if part.shape != whole.shape:
        return False
    if part.dtype.kind in "biuf" and whole.dtype.kind in "biuf":
        size = np.max(np.abs(whole, dtype=float), where=np.isfinite(whole), initial=0)
        return np.allclose(part, whole, rtol=1e-9, atol=1e-12 * size, equal_nan=True)
    return bool(((part == whole) | (pd.isna(part) & pd.isna(whole))).all())
