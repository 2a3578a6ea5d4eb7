"""Compiling a caller's cost and optimizer once, although they may read values that change between calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import optax
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var, subjaxprs

from jaxlogit.optim.loop import take_step


@dataclass(frozen=True)
class ClosedStep:
    """A ClosedStep holds a cost and its optimizer. Two are equal if a step of each traces to the same program."""

    cost: Callable[..., Array] = field(compare=False)  # of (params, args, constants)
    optimizer: optax.GradientTransformation = field(compare=False)
    program: str


def close(
    cost_fn: Callable[..., Array], optimizer: optax.GradientTransformation, params: Any, args: tuple[Any, ...]
) -> tuple[ClosedStep, list[Any]] | None:
    """Turn the arrays that the cost closes over into arguments. Give None if the program does not show all it reads."""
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
    cost = partial(_evaluate, traced.jaxpr.replace(constvars=variables, eqns=equations))

    def step(params: Any, *inputs: Any) -> Any:
        value, grad = jax.value_and_grad(cost)(params, *inputs)
        return take_step(optimizer, lambda params: cost(params, *inputs), params, value, grad, optimizer.init(params))

    whole = jax.make_jaxpr(step)(params, args, constants)
    if whole.consts or any(map(_hides_values, _nested(whole.jaxpr))):
        return None
    return ClosedStep(cost, optimizer, f"{jax.tree.structure((params, args))}{whole}"), constants


def _evaluate(jaxpr: Jaxpr, params: Any, args: Any, constants: list[Any]) -> Array:
    return jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves((params, args)))[0]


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
