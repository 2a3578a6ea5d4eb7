"""What can be told of a factor's Python expression, such as `np.log(x)`, without running it."""

import ast
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

NAMESPACES = "np", "contr"
STATEFUL = "center", "scale", "poly", "bs", "cr", "cs", "cc"

_UFUNCS = {name for name, value in vars(np).items() if isinstance(value, np.ufunc) and value.signature is None}
_ELEMENTWISE = {
    "I",
    "_counted",
    "abs",
    "log",
    "log2",
    "log10",
    "exp",
    "exp2",
    "np.where",
    *(f"np.{name}" for name in _UFUNCS),
}
_ABOUT_MISSING = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "isfinite", "nan_to_num", "combine_first"}
_BUILTINS = {"_counted", "abs", "bool", "float", "int", "list", "range", "round", "str"}
# None of these reads or writes a file, imports a module, or finds a method by its name, as `apply` and `agg` do.
_METHODS = """
    abs add arange array asarray astype between cat clip codes cut digitize div dt e eq float32 float64 floordiv ge gt
    inf int32 int64 interp isin le linspace lt map mask max mean median min mod mul nan ne percentile pi pow quantile
    replace round select std str sub sum to_numpy truediv values where
"""
_CONTRASTS = {name for name in vars(TRANSFORMS["contr"]) if not name.startswith("_")}
_ATTRIBUTES = {*_METHODS.split(), *_UFUNCS, *_ABOUT_MISSING, *_CONTRASTS}
_NODES = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword, ast.Constant, ast.List, ast.Tuple),
    *(ast.Dict, ast.Set, ast.Subscript, ast.Slice, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


def parse_expression(code: str) -> ast.expr:
    """In the tree, a name that stood in backticks is the name of its column."""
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
    """These are the names of its functions, and of the namespaces that hold functions."""
    return {name.id for name in _functions(list(ast.walk(tree)))}


def names_read(tree: ast.AST) -> set[str]:
    """These are the names of its columns and constants."""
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


def names_that_may_be_missing(tree: ast.AST, context: Mapping[str, Any]) -> set[str]:
    """A name may be missing if it goes into a call that looks for missing values, such as `x.fillna(0)`.

    A result that is no NaN would prove nothing, as `x > 3` is False where x is missing.
    """

    def words(function: ast.expr) -> Iterator[str]:
        if isinstance(function, ast.Attribute):
            yield function.attr
        elif isinstance(function, ast.Name) and (own := context.get(function.id)):
            yield from (getattr(own, "__name__", ""), *getattr(getattr(own, "__code__", None), "co_names", ()))

    return set().union(*(names_read(call) for call in nodes(tree, ast.Call) if _ABOUT_MISSING & set(words(call.func))))


def is_elementwise(tree: ast.AST, columns: Container[str], context: Container[str]) -> bool:
    """Whether each row's value is certain to come from that row alone. If not, only a trial can tell."""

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
                if ast.unparse(function) in _ELEMENTWISE:
                    return not keywords and all(map(holds, node.args))
                is_known = ast.unparse(function) in ("C", *STATEFUL)
                return is_known and holds(first) and all(map(is_constant, [*rest, *keywords]))
        return False

    # Of two equal calls that remember the fit, formulaic gives the memory to only one.
    remembering = [ast.dump(call) for call in nodes(tree, ast.Call) if ast.unparse(call.func) in STATEFUL]
    return holds(tree) and len(set(remembering)) == len(remembering)


def only_computes(tree: ast.AST, known: Container[str]) -> bool:
    """Whether it keeps to arithmetic, the names that are `known`, and functions that can do nothing but compute."""

    def is_allowed(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name):
                return name in known or name in TRANSFORMS or name in _BUILTINS
            case ast.Attribute(value=ast.Attribute(attr="str" | "dt"), attr=name):
                return not name.startswith("_")
            case ast.Attribute(attr=name):
                return name in _ATTRIBUTES
        return isinstance(node, _NODES)

    return all(map(is_allowed, ast.walk(tree)))


def counting_flags(tree: ast.AST) -> str:
    """The code is rewritten so that True + True is 2, as in R, where NumPy would take the logical or."""

    class Rewriter(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            self.generic_visit(node)
            if isinstance(node.op, ast.Add | ast.Sub) and not any(
                isinstance(side, ast.Constant) for side in (node.left, node.right)
            ):
                node.left = ast.Call(ast.Name("_counted", ast.Load()), [node.left], [])
            return node

        def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
            self.generic_visit(node)
            if isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant):
                node.operand = ast.Call(ast.Name("_counted", ast.Load()), [node.operand], [])
            return node

    return unparse(Rewriter().visit(parse_expression(unparse(tree))))
