"""Tracing and compiling the caller's function, where it allows that."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

Function = Callable[..., Sequence[Array]]  # arrays in, a list of arrays out
DotAlgorithm = jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset


def trace(function: Function, example: Sequence[Any]) -> Any:
    """Return the function's closed jaxpr, or None if it runs only eagerly, as with Python control flow on arrays."""
    try:
        # JAX remembers a trace by the function's identity, but what the function closes over may have changed.
        closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*example)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None
    if any(isinstance(eqn.params.get("precision"), DotAlgorithm) for eqn in equations(closed)):
        try:
            jax.jit(core.jaxpr_as_fun(closed)).lower(*example)
        except ValueError:  # the device lacks the algorithm, and `dot_product_attention` finds that out only eagerly
            return None
    return closed


def staged(function: Function, example: Sequence[Any]) -> Function:
    """Return the function as a replay of its trace, so its Python code never runs again, if it can be traced."""
    closed = trace(function, example)
    return function if closed is None else partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)


def compiled(function: Function, example: Sequence[Any]) -> Function:
    """Return the function, compiled if it can be traced. The result is never to be differentiated.

    The data that it closes over become arguments, so checks that differ only in their data share the compiled code.
    """
    closed = trace(function, example)
    if closed is None:
        return lambda *arrays: function(*map(jnp.asarray, arrays))
    constants = [jnp.asarray(value) if isinstance(value, np.ndarray) else value for value in closed.consts]
    whole = closed.jaxpr  # a copy without the constants, so that the cache keeps none of the caller's data alive
    jaxpr = core.Jaxpr(whole.constvars, whole.invars, whole.outvars, whole.eqns, whole.effects, whole.debug_info)
    return partial(_jit(_Program(_structure(jaxpr), jaxpr)), constants)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield a jaxpr's equations, with those of its calls and loops. What could not be traced is None, and has none."""
    for eqn in getattr(jaxpr, "eqns", ()):
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def dtypes_in(jaxpr: Any) -> set[Any]:
    """Return the dtypes of all the values that a jaxpr computes."""
    return {x.aval.dtype for eqn in equations(jaxpr) for x in eqn.outvars if hasattr(x.aval, "dtype")}


@dataclass(frozen=True)
class _Program:
    structure: Hashable
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=16)
def _jit(program: _Program) -> Function:
    return jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))


def _structure(jaxpr: Any) -> Hashable:
    """Return a key that two jaxprs share only if they compute the same from their constants and arguments."""
    numbers: dict[Any, int] = {}

    def atom(variable: Any) -> Hashable:
        if isinstance(variable, core.Literal):
            return variable.aval, np.asarray(variable.val).tobytes()
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def param(value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr) and not getattr(value, "consts", ()):
            return _structure(getattr(value, "jaxpr", value))
        return tuple(map(param, value)) if isinstance(value, tuple | list) else value

    def equation(eqn: Any) -> Hashable:
        # The rules of a custom derivative are new objects in each trace, and play no part in evaluation.
        names = ["call_jaxpr"] if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") else eqn.params
        params = tuple((name, param(eqn.params[name])) for name in names)
        return eqn.primitive, params, tuple(map(atom, [*eqn.invars, *eqn.outvars]))

    inputs = tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
