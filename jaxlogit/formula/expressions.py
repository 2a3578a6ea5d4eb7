"""The syntax tree of a factor's Python expression, such as `np.log(x)`: what it tells, and how it is rewritten."""

import ast
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
from formulaic.utils.code import sanitize_variable_names

NAMESPACES = "np", "contr"
STATEFUL = "center", "scale", "poly", "bs", "cr", "cs", "cc"

UFUNCS = {name for name, value in vars(np).items() if isinstance(value, np.ufunc) and value.signature is None}
_ELEMENTWISE = {"I", "abs", "log", "log2", "log10", "exp", "exp2", "np.where", *(f"np.{name}" for name in UFUNCS)}
_OF_NUMBERS = {*STATEFUL, *_ELEMENTWISE} - {"I", "np.where", "np.equal", "np.not_equal", "np.add"}
ABOUT_MISSING = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "isfinite", "nan_to_num", "combine_first"}


def _counted(values: Any) -> Any:
    return 1 * values if getattr(getattr(values, "dtype", None), "kind", "") == "b" else values


def _logical(values: Any) -> Any:
    return values != 0 if getattr(getattr(values, "dtype", None), "kind", "b") in "iuf" else values


HELPERS = {"_counted": _counted, "_logical": _logical}  # stored formulas call them by these names


def parse_expression(code: str) -> ast.expr:
    """Parse code into a syntax tree, in which a name that stood in backticks is the name of its column."""
    aliases: dict[str, str] = {}
    tree = ast.parse(sanitize_variable_names(code, {}, aliases, template="_quoted_{}"), mode="eval").body
    for node in nodes(tree, ast.Name):
        node.id = aliases.get(node.id, node.id)
    return tree


def unparse(tree: ast.AST) -> str:
    awkward = [(node, node.id) for node in nodes(tree, ast.Name) if not node.id.isidentifier()]
    for node, name in awkward:
        node.id = f"`{name}`"
    text = ast.unparse(tree)
    for node, name in awkward:
        node.id = name
    return text


def nodes(tree: ast.AST, kind: Any) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def names_called(tree: ast.AST) -> set[str]:
    """Return the names of the functions that an expression calls, and of the namespaces that hold functions."""
    return {name.id for name in _functions(list(ast.walk(tree)))}


def names_read(tree: ast.AST) -> set[str]:
    """Return the names of the columns and constants that an expression reads."""
    parts = list(ast.walk(tree))
    names = {part for part in parts if isinstance(part, ast.Name)} - _functions(parts)
    bound = {part.arg for part in parts if isinstance(part, ast.arg)}
    return {name.id for name in names} - bound - {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _functions(parts: list[ast.AST]) -> set[ast.Name]:
    called = [part.func for part in parts if isinstance(part, ast.Call)]
    bases = [
        part.value for part in parts if isinstance(part, ast.Attribute) and getattr(part.value, "id", "") in NAMESPACES
    ]
    return {name for name in (*called, *bases) if isinstance(name, ast.Name)}


def missing_value_calls(tree: ast.AST, context: Mapping[str, Any]) -> list[ast.Call]:
    """Find the calls that look for missing values, by their names or, for a function in the context, those in its code.

    Evaluating them could not tell, as `x > 3` is False and no NaN where x is missing.
    """

    def words(function: ast.expr) -> Iterator[str]:
        if isinstance(function, ast.Attribute):
            yield function.attr
        elif isinstance(function, ast.Name) and callable(given := context.get(function.id)):
            yield from (getattr(given, "__name__", ""), *getattr(getattr(given, "__code__", None), "co_names", ()))

    def is_told(call: ast.Call) -> bool:  # as are `x.add(z, fill_value=0)` and `x.replace(np.nan, 0)`
        replaces = getattr(call.func, "attr", "") == "replace" and any("np.nan" in unparse(part) for part in call.args)
        return replaces or any(keyword.arg in ("fill_value", "na", "na_value") for keyword in call.keywords)

    return [call for call in nodes(tree, ast.Call) if ABOUT_MISSING & set(words(call.func)) or is_told(call)]


def arithmetic_operands(tree: ast.AST) -> tuple[set[str], set[str]]:
    """Return the names that are added to others, as text can be, and those that are used as only numbers can be."""

    def is_number(node: ast.AST) -> bool:
        return isinstance(node, ast.Constant) and isinstance(node.value, int | float)

    added, calculated = list[ast.expr](), list[ast.expr]()
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(left=left, op=operator, right=right):
                is_join = isinstance(operator, ast.Add) and not (is_number(left) or is_number(right))
                (added if is_join else calculated).extend([left, right])
            case ast.Compare(left=left, comparators=[right]) if is_number(left) or is_number(right):
                calculated += [left, right]
            case ast.Call(func=function, args=[first, *_]) if unparse(function) in _OF_NUMBERS:
                calculated.append(first)
    first_names, second_names = (
        {part.id for part in parts if isinstance(part, ast.Name)} for parts in (added, calculated)
    )
    return first_names, second_names


def is_elementwise(tree: ast.AST, columns: Container[str], context: Container[str]) -> bool:
    """Tell whether each row's value is certain to come from that row alone. If not, only a trial can tell."""

    def is_constant(node: ast.AST) -> bool:
        return not any(name.id in columns or name.id in context for name in nodes(node, ast.Name))

    def holds(node: ast.AST) -> bool:
        match node:
            case ast.Constant():
                return True
            case ast.Name(id=name):
                return name in columns
            case ast.BinOp(left=left, op=operator, right=right):
                return not isinstance(operator, ast.MatMult) and holds(left) and holds(right)
            case ast.UnaryOp(operand=operand) | ast.Attribute(value=ast.Attribute(value=operand, attr="dt")):
                return holds(operand)
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                return not isinstance(operator, ast.In | ast.NotIn) and holds(left) and holds(right)
            case ast.Call(func=function, args=[first, *rest], keywords=keywords) if is_constant(function):
                if ast.unparse(function) in _ELEMENTWISE | HELPERS.keys():
                    return not keywords and all(map(holds, node.args))
                is_known = ast.unparse(function) in ("C", *STATEFUL)
                return is_known and holds(first) and all(map(is_constant, [*rest, *keywords]))
        return False

    # Of two equal calls that remember the fit, formulaic gives the memory to only one.
    remembering = [ast.dump(call) for call in nodes(tree, ast.Call) if ast.unparse(call.func) in STATEFUL]
    return holds(tree) and len(set(remembering)) == len(remembering)


class FlagsAsInR(ast.NodeTransformer):
    """This transformer makes flags act as in R: True + True is 2, not NumPy's logical or, and ~1 is False, not −2."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        has_number = isinstance(node.left, ast.Constant) or isinstance(node.right, ast.Constant)
        if isinstance(node.op, ast.Add | ast.Sub) and not has_number:
            node.left = _call("_counted", node.left)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub | ast.Invert) and not isinstance(node.operand, ast.Constant):
            node.operand = _call("_counted" if isinstance(node.op, ast.USub) else "_logical", node.operand)
        return node


def _call(function: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), [argument], [])
