"""Making a caller's cost safe to compile once, although it may read values from outside that change between calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var, subjaxprs


@dataclass(frozen=True)
class ClosedCost:
    """This is a cost of `(params, args, constants)`. Two are equal if they are one function with one program."""

    jaxpr: Jaxpr = field(compare=False)
    source: Callable[..., Array] = field(compare=False)  # kept, so that no other function can take its id
    key: tuple[int, str]

    def __call__(self, params: Any, args: Any, constants: list[Any]) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves((params, args)))[0]


def close(cost_fn: Callable[..., Array], params: Any, args: tuple[Any, ...]) -> tuple[ClosedCost, list[Any]] | None:
    """Turn the arrays that the cost closes over into arguments. Give None if some lie too deep for that."""
    # JAX would remember a trace of `cost_fn` itself, with the values of the first call.
    traced, result = jax.make_jaxpr(lambda *inputs: cost_fn(*inputs), return_shape=True)(params, *args)
    if getattr(result, "shape", None) != ():
        return None  # differentiating it then gives JAX's own message
    variables, constants = list(traced.jaxpr.constvars), list(traced.consts)

    def lift(operand: Any) -> Any:
        if not _is_array(operand):
            return operand
        variables.append(Var(operand.aval))
        constants.append(operand.val)
        return variables[-1]

    equations = [equation.replace(invars=list(map(lift, equation.invars))) for equation in traced.jaxpr.eqns]
    cost = ClosedCost(traced.jaxpr.replace(constvars=variables, eqns=equations), cost_fn, (0, ""))
    whole = jax.make_jaxpr(jax.value_and_grad(cost.__call__))(params, args, constants)  # with any custom rules
    if whole.consts or _holds_arrays(whole.jaxpr):
        return None
    return ClosedCost(cost.jaxpr, cost_fn, (id(getattr(cost_fn, "__func__", cost_fn)), str(whole))), constants


def _is_array(operand: Any) -> bool:
    return isinstance(operand, Literal) and bool(getattr(operand.aval, "shape", ()))


def _holds_arrays(jaxpr: Jaxpr) -> bool:
    operands = [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]
    return any(map(_is_array, operands)) or any(map(_holds_arrays, subjaxprs(jaxpr)))
