"""Columns of numbers by term, as text, as HTML and as a dataframe."""

import html
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxlogit.extras import require
from jaxlogit.fitting.result import aligned

_SHOWN_LINES = 200


class Report:
    """A Report shows columns of numbers by term. Each of `_columns()` is (terms,) or (terms, classes)."""

    terms: tuple[Hashable, ...]
    classes: Sequence[Any]

    def _columns(self) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def _heading(self) -> list[str]:
        raise NotImplementedError

    def _footing(self) -> list[str]:
        return []

    def _label(self, term: int) -> str:
        return str(self.terms[term])

    def _remark(self, term: int, column: int) -> str:
        """Return the text that stands in the place of an estimate that is NaN."""
        return "nan"

    def to_frame(self) -> Any:
        """Return a pandas dataframe, indexed by term; with more than two classes, by class and term."""
        pd = require("pandas", "to_frame")
        columns, index = self._columns(), pd.Index(self.terms, name="term", tupleize_cols=False)
        if next(iter(columns.values())).ndim == 2:
            index = pd.MultiIndex.from_product([self.classes, index], names=["class", "term"])
        return pd.DataFrame({name: values.T.ravel() for name, values in columns.items()}, index)

    def _cells(self) -> list[list[str]]:
        columns = {name: values.reshape(len(self.terms), -1) for name, values in self._columns().items() if values.size}
        width = next(iter(columns.values())).shape[1] if columns else 0
        table = [["", *columns]]
        for column, term in list(np.ndindex(width, len(self.terms)))[:_SHOWN_LINES]:
            cells = [_number(name, values[term, column]) for name, values in columns.items()]
            label = (f"{self.classes[column]}: " if width > 1 else "") + self._label(term)
            table.append([label, cells[0] or self._remark(term, column), *cells[1:]])
        return table

    def _notes(self) -> list[str]:
        hidden = next(iter(self._columns().values())).size - _SHOWN_LINES
        return [f"... and {hidden:,} more, which to_frame() has"] * (hidden > 0) + self._footing()

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), *map(str.rstrip, aligned(self._cells())), *self._notes()])

    def _repr_html_(self) -> str:
        def paragraph(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>"

        def row(cells: list[str], tag: str) -> str:
            name, *numbers = map(html.escape, cells)
            rest = "".join(f"<{tag}>{number}</{tag}>" for number in numbers)
            return f'<tr><th style="text-align:left">{name}</th>{rest}</tr>'

        head, *body = self._cells()
        rows = f"<thead>{row(head, 'th')}</thead><tbody>{''.join(row(cells, 'td') for cells in body)}</tbody>"
        content = f"{paragraph(self._heading())}<table>{rows}</table>{paragraph(self._notes())}"
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _number(column: str, value: Any) -> str:
    if np.isnan(value):
        return ""
    if column == "p_value":
        return "<1e-300" if value < 1e-300 else f"{value:.3g}"
    return f"{value:+}" if np.isinf(value) else f"{value:.2f}" if column == "z" else f"{value:.5g}"
