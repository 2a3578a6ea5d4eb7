"""Evaluating the factors of a formula on a frame."""

import ast
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import wraps
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.stateful_transforms import stateful_eval

from jaxlogit.formula import expressions
from jaxlogit.formula.side import Side
from jaxlogit.formula.variables import Variable, as_pandas, on_rows, require_levels
from jaxlogit.inputs.arrays import require_memory
from jaxlogit.inputs.frames import Frame, Kind

MOST_TERM_COLUMNS = 20_000  # or as many as there are rows

# In their place, a NaN passes through without spoiling a centre, a knot or a level.
_TRANSPARENT = dict.fromkeys(("C", *expressions.STATEFUL), lambda x, *_, **__: x) | {
    "cbind": lambda *parts, **named: np.column_stack([*parts, *named.values()])
}


@dataclass(frozen=True)
class Evaluator:
    side: Side
    variables: dict[str, Variable]
    state: dict[str, Any]  # each factor's centres and knots, which formulaic fills in when it is first evaluated

    @staticmethod
    def of(side: Side, training: pd.DataFrame) -> "Evaluator":
        return Evaluator(side, {name: Variable.of(training[name]) for name in side.columns}, {})

    def evaluate(self, factor: str, frame: pd.DataFrame, part: ast.expr | None = None) -> Any:
        """Return the values of a factor, or of that `part` of its code, on the rows of `frame`."""
        code, tree = expressions.unparse(part) if part else self.side.code[factor], self.side.trees.get(factor)
        has_levels = tree is not None and "C" in expressions.names_called(tree)

        calls = self.side.missing_value_calls.get(factor, ())
        fillers = {text.value for call in calls for text in call.args if isinstance(getattr(text, "value", 0), str)}  # type: ignore[attr-defined]

        def column(name: str) -> pd.Series:  # products of floats do not overflow, but levels and flags stay whole
            is_whole = frame[name].dtype.kind in "iu" and not (has_levels or self.variables[name].is_binary)
            if fillers and isinstance(frame[name].dtype, pd.CategoricalDtype):  # pandas fills only with a category
                return frame[name].cat.add_categories(sorted(fillers - set(frame[name].cat.categories)))
            return frame[name].astype(float) if is_whole else frame[name]

        if code is None and frame[factor].dtype.kind == "O":
            return _without_unused_levels(frame[factor])
        if code is None:
            return _for_formulaic(column(factor), factor, len(frame))
        names = {**TRANSFORMS, **BASES, **expressions.HELPERS, "C": _categorical, **self.side.context}
        names |= {name: column(name) for name in self.side.inputs[factor]}
        try:
            with np.errstate(all="ignore"):  # a value that is not finite gets an error that names its column
                values = stateful_eval(code, names, None, self.state.setdefault(factor, {}), None)
        except Exception as error:
            raise ValueError(f"The term {factor} cannot be evaluated. {type(error).__name__}: {error}") from error
        return _for_formulaic(values, factor, len(frame))

    def have_values(self, frame: pd.DataFrame) -> np.ndarray:
        """Mark the rows in which no missing value is left unfilled. All rows must have the required columns."""
        usable = np.ones(len(frame), bool)
        for factor, calls in self.side.missing_value_calls.items():
            if calls and (gaps := frame[self.side.inputs[factor]].isna().any(axis=1).to_numpy()).any():
                side = replace(self.side, context={**_TRANSPARENT, **self.side.context})
                for part in None, *calls:  # a comparison would turn what `x.fillna(z)` leaves missing into False
                    with suppress(*[ValueError] * bool(part)):  # a part need not have a value for each row
                        values = Evaluator(side, self.variables, {}).evaluate(factor, frame, part)
                        usable &= ~(gaps & pd.isna(_as_table(values)).any(axis=1))
        return usable

    def row_dependent(self, frame: pd.DataFrame) -> list[str]:
        """Return the factors whose value in a row depends on the other rows, as that of `x - x.mean()` does."""
        side = self.side
        return [
            factor
            for factor, tree in side.trees.items()
            if len(frame) > 1
            and not expressions.is_elementwise(tree, side.columns, side.context)
            and self._reads_other_rows(factor, frame)
        ]

    def _reads_other_rows(self, factor: str, frame: pd.DataFrame) -> bool:
        """Tell whether a factor's values change when it is evaluated on a subset of the rows.

        Every row is tried in a shuffled half, and the first, last, extreme and incomplete ones alone.
        """
        frame, n = frame[self.side.inputs[factor]], len(frame)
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


def _sized(basis: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a basis function to refuse too many columns, judged by whole-number arguments like `df` and `degree`."""

    @wraps(basis)
    def checked(x: Any, *arguments: Any, **options: Any) -> Any:
        sizes = [*arguments[:1], options.get("df"), options.get("degree")]
        width = max((int(size) for size in sizes if isinstance(size, Integral)), default=0)
        if width > MOST_TERM_COLUMNS:
            raise ValueError(f"It makes {width:,} columns, and the limit is {MOST_TERM_COLUMNS:,}.")
        require_memory(8 * len(x) * width, "It", "Use fewer columns.")
        return basis(x, *arguments, **options)

    return checked


BASES = {name: _sized(TRANSFORMS[name]) for name in ("poly", "bs", "cr", "cs", "cc")}


def _categorical(data: Any, contrasts: Any = None, *, levels: Any = None, **options: Any) -> FactorValues:
    """Call formulaic's C, but drop unused levels, and refuse any that `levels` leaves out.

    C alone would keep the former, and pool the latter with the base.
    """
    data = _without_unused_levels(pd.Series(unwrapped(data)))
    if levels is not None:
        require_levels(data, levels := list(levels), "It", "levels= leaves out")
    return C(data, contrasts, levels=levels, **options)


def _for_formulaic(values: Any, factor: str, n_rows: int) -> Any:
    """Convert a factor's values for formulaic: numbers to NumPy's types, and levels to a series."""
    plain = unwrapped(values)
    if (shape := np.shape(next(iter(plain.values()), ()) if isinstance(plain, dict) else plain))[:1] != (n_rows,):
        raise ValueError(f"The term {factor} must have a value for each of the {n_rows:,} rows, but has shape {shape}.")
    is_plain = isinstance(getattr(plain, "dtype", None), np.dtype) and plain.dtype.kind in "biuf"
    if is_plain or len(shape) > 1 or isinstance(values, FactorValues | dict):
        return values
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype):
        return _without_unused_levels(values)
    frame = Frame(pd.Series(values).to_frame(), (factor,))
    if (kind := frame.kinds[0]) is Kind.TIME:
        raise ValueError(
            f"The term {factor} holds times. Use a number from them, such as I(day.dt.year) or "
            "I((end - start).dt.days), or make them a factor with C()."
        )
    column = pd.Series(as_pandas(frame.column(0), kind, f"The term {factor}"))
    return _without_unused_levels(column) if kind is Kind.FACTOR else column.to_numpy(float, na_value=np.nan)


def _without_unused_levels(column: pd.Series) -> pd.Series:
    """Return the column as a categorical with no unused levels. Text is converted too, to find its levels once."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        used = np.bincount(column.cat.codes.to_numpy(np.intp) + 1, minlength=len(column.cat.categories) + 1)[1:]
        return column if used.all() else column.cat.remove_unused_categories()
    return column.astype("category")


def unwrapped(values: Any) -> Any:
    return values.__wrapped__ if isinstance(values, FactorValues) else values


def is_categorical(values: Any) -> bool:
    if isinstance(values, FactorValues):
        return values.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def n_columns(values: Any) -> int:
    """Count a factor's levels, or its columns of numbers."""
    plain = unwrapped(values)
    if is_categorical(values):
        return len(pd.unique(plain))
    return len(plain) if isinstance(plain, dict) else math.prod(np.shape(plain)[1:])


def _as_table(values: Any) -> np.ndarray:
    plain = unwrapped(values)
    table = np.column_stack(list(plain.values())) if isinstance(plain, dict) else np.asarray(plain)
    return table.reshape(len(table), -1)


def _agree(part: np.ndarray, whole: np.ndarray) -> bool:
    if part.shape != whole.shape:
        return False
    if part.dtype.kind in "biuf" and whole.dtype.kind in "biuf":
        size = np.max(np.abs(whole, dtype=float), where=np.isfinite(whole), initial=0)
        return np.allclose(part, whole, rtol=1e-9, atol=1e-12 * size, equal_nan=True)
    return bool(((part == whole) | (pd.isna(part) & pd.isna(whole))).all())
