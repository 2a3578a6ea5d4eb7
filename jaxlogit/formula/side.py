"""One side of a formula, and what its text alone tells."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxlogit.formula import expressions


@dataclass(frozen=True)
class Side:
    """A side is a list of terms, and a term is a product of factors, such as `age` or `C(rank)`."""

    terms: tuple[tuple[str, ...], ...]  # a factor that has no entry in `code` is a number, such as the intercept's 1
    code: dict[str, str | None]  # what is run for each factor; None for a column as it is
    columns: list[str]  # those that it reads, in the frame's order
    context: Mapping[str, Any]  # the functions and constants that it uses
    fills_gaps: bool = True  # whether a factor that looks for missing values gets to see them

    @cached_property
    def trees(self) -> dict[str, ast.expr]:
        """Each factor that is computed has the syntax tree of its code."""
        return {factor: expressions.parse_expression(code) for factor, code in self.code.items() if code}

    @cached_property
    def inputs(self) -> dict[str, list[str]]:
        """Each factor has the columns that it reads."""
        read = {factor: expressions.names_read(tree) for factor, tree in self.trees.items()}
        return {
            factor: [name for name in self.columns if name in read[factor]] if code else [factor]
            for factor, code in self.code.items()
        }

    @property
    def has_intercept(self) -> bool:
        return self.terms[:1] == (("1",),)

    @cached_property
    def missing_value_calls(self) -> dict[str, list[ast.Call]]:
        """Each factor has its calls that look for missing values, such as `x.fillna(0)`."""
        trees = self.trees if self.fills_gaps else {}
        return {factor: expressions.missing_value_calls(tree, self.context) for factor, tree in trees.items()}

    @cached_property
    def required(self) -> list[str]:
        """A row is dropped if one of these columns is missing. The factors deal with missing values in the others."""
        names = []
        for factor, inputs in self.inputs.items():
            spared = set().union(*map(expressions.names_read, self.missing_value_calls.get(factor, ())))
            names += [name for name in inputs if name not in spared]
        return list(dict.fromkeys(names))

    def bare_column(self, factor: str) -> str | None:
        """Return the column g for the factors `g` and `C(g)`, which take its values unchanged, or else None."""
        match self.trees.get(factor):
            case None:
                return factor
            case ast.Call(func=ast.Name(id="C"), args=[ast.Name(id=name), *_]):
                return name
        return None
