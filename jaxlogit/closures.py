"""Compiling a caller's function once, although it may read values that change between calls.

The arrays that it closes over become arguments, and the text of its program stands for all else that it reads.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, Var, subjaxprs


@dataclass(frozen=True)
class Program:
    """A Program is a function that can be a static argument. Two are equal if their keys are."""

    function: Callable[..., Any] = field(compare=False)
    key: Hashable

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)


def lift(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], list[Any], Any]:
    """Trace the function for arguments of those shapes.

    Return it as a function of `(constants, *args)`, those constants, and the shapes of its result.
    """
    # JAX would remember a trace of the function itself, with the values of the first call.
    traced, result = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)
    variables, constants = list(traced.jaxpr.constvars), list(traced.consts)

    def as_variable(operand: Any) -> Any:
        if not _is_array(operand):
            return operand
        variables.append(Var(operand.aval))
        constants.append(operand.val)
        return variables[-1]

    equations = [equation.replace(invars=list(map(as_variable, equation.invars))) for equation in traced.jaxpr.eqns]
    jaxpr = traced.jaxpr.replace(constvars=variables, eqns=equations)
    return partial(_evaluate, jaxpr, jax.tree.structure(result)), constants, result


def program_key(function: Callable[..., Any], *args: Any) -> Hashable:
    """Return the text of the function's program, or a key that equals no other if the text leaves values out."""
    whole, result = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)
    if whole.consts or any(map(_hides_values, _nested(whole.jaxpr))):
        return object()
    return f"{jax.tree.structure((args, result))}{whole}"


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function under `jit`, with the values that it reads now."""
    lifted, constants, _ = lift(function, *args)
    return _call(Program(lifted, program_key(lifted, constants, *args)), constants, *args)


@partial(jax.jit, static_argnums=0)
def _call(program: Program, *args: Any) -> Any:
    return program(*args)


def _evaluate(jaxpr: Jaxpr, structure: Any, constants: list[Any], *args: Any) -> Any:
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))


def _is_array(operand: Any) -> bool:
    return isinstance(operand, Literal) and bool(getattr(operand.aval, "shape", ()))


def _nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    yield jaxpr
    for inner in subjaxprs(jaxpr):
        yield from _nested(inner)


def _hides_values(jaxpr: Jaxpr) -> bool:
    """Tell whether the program has arrays or callbacks, whose values and effects its text leaves out."""
    operands = [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]
    return any(map(_is_array, operands)) or any("callback" in equation.params for equation in jaxpr.eqns)
