"""Reading a formula, and refusing what Python would misread of one that was written for R."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token
from formulaic.transforms import TRANSFORMS

from jaxlogit.formula.expressions import FlagsAsInR, names_called, names_read, nodes, parse_expression, unparse
from jaxlogit.formula.side import Side
from jaxlogit.formula.variables import name_in_formula, no_such_column

_FUNCTIONS_OF_R = {
    "Q": "Quote a column's name with backticks, as in `my column`, and not with Q().",
    "offset": "An offset is no term here. Pass the name of its column as offset=.",
    "factor": "Write C(x) for R's factor(x).",
    "as.factor": "Write C(x) for R's as.factor(x).",
    "as.numeric": "Write I(x.astype(float)) for R's as.numeric(x), or I(x.cat.codes) for the positions of levels.",
    "relevel": "Write C(x, contr.treatment(base='b')) for R's relevel(x, 'b').",
    "ifelse": "Write np.where(test, yes, no) for R's ifelse.",
    "is.na": "Write I(x.isna()) for R's is.na(x).",
    "ns": "Write cr(x, df=4, constraints='center') for a natural spline such as R's ns(x, 4).",
    "cut": "Write C(np.digitize(x, [30, 50], right=True)) for R's cut, or cut the column beforehand.",
    "c": "Write [1, 2] for R's c(1, 2).",
    "pmin": "Write np.minimum for R's pmin.",
    "pmax": "Write np.maximum for R's pmax.",
    "exp10": "Write I(10**x) for exp10(x).",  # formulaic's is x**10
}
_SIGNS_OF_R = {
    r"%in%(?=\s*c\()": "Write I(x.isin([1, 2])) for R's x %in% c(1, 2).",
    r"!(?!=)": "Write I(~flag) for R's !flag.",
    r"&&|\|\|": "Write & and | for R's && and ||, with each comparison in parentheses.",
    r"%%|%/%": "Write % for R's %%, and // for its %/%.",
}
_RANDOM_EFFECTS = "Random effects such as (1 | g) are not supported: use C(g), or cluster=. For or, write I(a | b)."
_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")


def read_formula(formula: Any, names: tuple[Any, ...], reserved: list[str], context: Mapping[str, Any]) -> list[Side]:
    """Parse a formula into its two sides, the outcome's first. A dot stands for the columns not `reserved`."""
    if not isinstance(formula, str):
        raise ValueError(f"The formula must be text, such as 'y ~ age + C(rank)', but is {formula!r}.")
    columns, text = list(map(name_in_formula, names)), formula
    for name, column in zip(names, columns, strict=True):
        text = text if name == column else text.replace(f"`{name}`", f"`{column}`")
    _refuse_habits(_QUOTED.sub("x", text), context)
    available = {"__formulaic_variables_available__": [name for name in columns if name not in reserved]}
    try:
        if re.search(r"[*^:/]", text):
            _refuse_misread_operators(DefaultFormulaParser().get_ast(text, context=dict(available)))
        parsed: Any = Formula(text, _context=available)
    except (FormulaicError, SyntaxError) as error:
        if "Operator `|`" in str(error):
            raise ValueError(_RANDOM_EFFECTS) from None
        hint = " If a column has the name of a Python keyword, rename it." * isinstance(error, SyntaxError)
        hint += " Arithmetic and comparisons go inside I(), as in I(x > 0)." * ("Unknown operator" in str(error))
        raise ValueError(f"The formula cannot be read: {without_colour(error)}{hint}") from None
    if not hasattr(parsed, "lhs") or isinstance(parsed.rhs, tuple) or not len(parsed.lhs):
        raise ValueError(f"A formula has an outcome, a tilde and terms, as in 'y ~ age + C(rank)', but is {formula!r}.")
    if len(parsed.lhs) != 1 or len(parsed.lhs[0].factors) != 1:
        raise ValueError("A formula has one outcome. For counts write cbind(events, failures), and for a sum I(a + b).")
    sides = [_side(terms, columns, context) for terms in (parsed.lhs, parsed.rhs)]
    if sides[0].terms[0] in sides[1].terms:
        raise ValueError(f"The outcome {sides[0].terms[0][0]} is also a term. Take it out of the right side.")
    called = set().union(*(names_called(tree) for side in sides for tree in side.trees.values()))
    for name in called & {*sides[0].columns, *sides[1].columns}:
        raise ValueError(f"The formula uses {name!r} both as a function and as a column, so rename the column {name}.")
    return sides


def without_colour(error: Exception) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", str(error)).replace("⧛", ">>").replace("⧚", "<<")


def _side(terms: Any, columns: list[str], context: Mapping[str, Any]) -> Side:
    code: dict[str, str | None] = {}
    read, called, folder = set[str](), set[str](), _ConstantFolder(columns, context)
    for factor in (factor for term in terms for factor in term.factors if factor.eval_method.value != "literal"):
        is_name = factor.eval_method.value != "python"
        if is_name and factor.expr not in columns and factor.expr not in context:
            raise ValueError(no_such_column(factor.expr, columns))
        if is_name:
            code[factor.expr] = None if factor.expr in columns else unparse(ast.Name(factor.expr))
            read.add(factor.expr)
        elif factor.expr not in code:
            tree = FlagsAsInR().visit(folder.visit(_checked(parse_expression(factor.expr), columns, context)))
            code[factor.expr], read, called = unparse(tree), read | names_read(tree), called | names_called(tree)
    used = {name: value for name, value in folder.context.items() if name in called or name in read - set(columns)}
    return Side(
        tuple(tuple(factor.expr for factor in term.factors) for term in terms),
        code,
        [name for name in dict.fromkeys(columns) if name in read],
        {name: copy(value) if isinstance(value, list | dict | np.ndarray) else value for name, value in used.items()},
    )


class _ConstantFolder(ast.NodeTransformer):
    """This transformer computes whatever reads only the context, such as `train.age.mean()`.

    The model then keeps that value alone.
    """

    def __init__(self, columns: list[str], context: Mapping[str, Any]) -> None:
        self.columns, self.context = set(columns), dict(context)

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript | ast.BinOp) and self._is_constant(node):
            with suppress(Exception):  # it fails again, with the name of its term
                value = eval(unparse(node), {**TRANSFORMS, **self.context})
                if not callable(value) and not isinstance(value, FactorValues):
                    self.context[name := f"_constant_{len(self.context)}"] = value
                    return ast.Name(name, ast.Load())
        return self.generic_visit(node)

    def _is_constant(self, node: ast.AST) -> bool:
        read = names_read(node)
        return bool(read) and read <= self.context.keys() and not read & self.columns


def _refuse_habits(text: str, context: Mapping[str, Any]) -> None:
    for pattern, remedy in _SIGNS_OF_R.items():
        if re.search(pattern, text):
            raise ValueError(remedy)
    for name in re.findall(r"(?<![\w.])([\w.]+)\(", text):
        if name in _FUNCTIONS_OF_R and name not in context:
            raise ValueError(_FUNCTIONS_OF_R[name])


def _refuse_misread_operators(node: Any) -> None:
    """Refuse operators that look like arithmetic, but act on terms.

    Outside I(), powers and products cross terms, and a term crossed with itself is only that term.
    """
    if not isinstance(node, ASTNode):
        return
    if len(parts := list(node.args)) == 2 and isinstance(parts[0], Token):
        (left, right), sign = parts, node.operator.symbol
        name = f"`{left.token}`" if left.kind is Token.Kind.NAME and not left.token.isidentifier() else left.token
        if sign == "/" and left.kind is Token.Kind.VALUE:
            raise ValueError(f"Write I({name} / x) for a quotient. Outside I(), / nests terms.")
        if sign in ("**", "^") or (sign in ("*", ":") and left.token == getattr(right, "token", None)):
            power = getattr(right, "token", 2) if sign in ("**", "^") else 2
            raise ValueError(
                f"Write I({name}**{power}) for a power. Outside I(), {sign} crosses terms, and leaves {name}."
            )
    for part in parts:
        _refuse_misread_operators(part)


def _checked(tree: ast.expr, columns: list[str], context: Mapping[str, Any]) -> ast.expr:
    for fault in _faults(tree, columns, context):
        raise ValueError(fault)
    return tree


def _faults(tree: ast.expr, columns: list[str], context: Mapping[str, Any]) -> Iterator[str]:
    def is_known(name: str) -> bool:
        return name in columns or name in context or name in TRANSFORMS or hasattr(builtins, name)

    spellings = Counter(re.sub(r"\W", "_", name) for name in names_read(tree))  # which formulaic runs them under
    for alike in (spelling for spelling, count in spellings.items() if count > 1):
        yield f"In {unparse(tree)}, two names differ only in their signs, and both read as {alike}. Rename one."
    for dotted in map(unparse, nodes(tree, ast.Attribute)):
        if dotted in columns:
            yield f"Inside a function, a name with a dot needs backticks: write `{dotted}`."
    for name in sorted(names_called(tree) - {"cbind"}):
        if not is_known(name):
            remedy = f"Write np.{name}." if hasattr(np, name) else f"Pass your own as context={{{name!r}: function}}."
            yield f"The formula has no function {name!r}. {remedy}"
    for name in sorted(names_read(tree)):
        if not is_known(name):
            spelled = {"TRUE": "True", "T": "True", "FALSE": "False", "F": "False", "NA": "np.nan", "pi": "np.pi"}
            advice = f"{no_such_column(name, columns)} Pass constants and modules in context=."
            yield f"Write {spelled[name]} for R's {name}." if name in spelled else advice
    for node in nodes(tree, ast.BinOp):
        if isinstance(node.op, ast.BitXor) and _has_a_number(node):
            yield f"Write {unparse(tree).replace(' ^ ', '**')} for a power. In Python, ^ is the exclusive or."
    for node in nodes(tree, ast.Compare):
        joined = [
            side
            for side in (node.left, *node.comparators)
            if isinstance(getattr(side, "op", 0), ast.BitAnd | ast.BitOr)
        ]
        if any(side is not node.left or not isinstance(side.right, ast.Constant) for side in joined):
            yield f"In {unparse(tree)}, & and | bind first. Put each comparison in parentheses: (x > 1) & (z < 2)."
    for call in nodes(tree, ast.Call):
        if unparse(call.func) in ("log", "np.log") and len(call.args) + len(call.keywords) > 1:
            yield "NumPy's log takes no base. Write np.log2(x), np.log10(x) or I(np.log(x) / np.log(base))."


def _has_a_number(node: ast.AST) -> bool:
    """Tell whether a constant is among the operands of this arithmetic, as none is in an exclusive or of flags."""
    is_arithmetic = isinstance(node, ast.BinOp | ast.UnaryOp)
    return any(map(_has_a_number, ast.iter_child_nodes(node))) if is_arithmetic else isinstance(node, ast.Constant)
