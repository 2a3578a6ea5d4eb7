"""Which expressions can do nothing but compute, and may therefore run although they came from a file."""

import ast
from collections.abc import Container

from formulaic.transforms import TRANSFORMS

from jaxlogit.formula.expressions import ABOUT_MISSING, HELPERS, UFUNCS, names_called, names_read

_BUILTINS = "abs", "bool", "float", "int", "list", "range", "round", "str"
_NAMES = {*TRANSFORMS, *HELPERS, *_BUILTINS} - {"Q"}
# One list serves every object. None of these reads or writes a file, imports a module, or finds a method by its name,
# as `apply` and `agg` do.
_OF_NUMPY = "arange array asarray digitize e float32 float64 inf int32 int64 interp linspace nan percentile pi select"
_OF_COLUMNS = """
    abs add astype between cat clip codes cut div eq floordiv ge gt isin le lt map mask max mean median min mod mul ne
    pow quantile replace round std sub sum to_numpy truediv values where
"""
_OF_TEXT = "str contains count endswith get isdigit len lower lstrip rstrip slice split startswith strip title upper"
_OF_TIMES = """
    dt date day day_name day_of_week day_of_year dayofweek dayofyear days hour is_leap_year is_month_end is_month_start
    isocalendar minute month month_name normalize quarter second seconds strftime to_period total_seconds week weekday
    year
"""
_CONTRASTS = [name for name in vars(TRANSFORMS["contr"]) if not name.startswith("_")]
_ATTRIBUTES = {*f"{_OF_NUMPY} {_OF_COLUMNS} {_OF_TEXT} {_OF_TIMES}".split(), *UFUNCS, *ABOUT_MISSING, *_CONTRASTS}
_NODES = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword, ast.Constant, ast.Name, ast.List, ast.Tuple),
    *(ast.Dict, ast.Set, ast.Subscript, ast.Slice, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


def only_computes(tree: ast.AST, columns: Container[str], context: Container[str]) -> bool:
    """Tell whether an expression uses only syntax, names and attributes that can do nothing but compute.

    A column's name allows nothing but reading that column, or one named `open` would let the builtin be called.
    """
    names = names_called(tree) | {name for name in names_read(tree) if name not in columns}
    return all(name in _NAMES or name in context for name in names) and all(
        node.attr in _ATTRIBUTES if isinstance(node, ast.Attribute) else isinstance(node, _NODES)
        for node in ast.walk(tree)
    )
