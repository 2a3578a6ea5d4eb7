"""Running a JAX function in float64, whatever dtypes it is written in.

Passing float64 arguments would not do: the function may cast them down again, and with x64 on, its keys draw other
numbers. Here the function sees its usual dtypes, while each operation on the arguments is carried out in float64.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxlogit.verify.staging import DotAlgorithm

# These read the bits of a number, or call code that was written for one dtype.
_FIXED_DTYPE = ("bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call", "pallas_call")
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_ARBITRARY_SIGNS = ("eig", "eigh", "schur", "svd")
_EXACT = np.append(np.arange(17), [0.25, 0.5])  # constants that are taken to be meant as they stand

Constants = frozenset[tuple[np.dtype, Hashable]]  # in half precision, each by its dtype and its values


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def is_half(dtype: Any) -> bool:
    return epsilon(dtype) > epsilon(np.float32)


def coarsest(dtypes: Iterable[Any]) -> np.dtype:
    """Return the real dtype with the fewest digits among these, or float64 if there is none."""
    return max((jnp.finfo(dtype).dtype for dtype in [np.float64, *dtypes] if is_inexact(dtype)), key=epsilon)


@dataclass
class Record:
    """A Record collects what is found out about a function while it is widened to float64."""

    written: set[Any] = field(default_factory=set)  # the dtypes in which it computes from its arguments
    kept: set[Any] = field(default_factory=set)  # those of them that could not be widened
    constants: list[Constants] = field(default_factory=list)  # the rounded ones that each output depends on
    picks_signs: bool = False  # as of eigenvectors, which may come out otherwise in float64
    bits_read: bool = False
    escaped: bool = False  # whether a narrow copy of a value is at large, so that what looks constant may not be


def widen(
    function: Callable[..., Sequence[Array]], avals: Sequence[Any], record: Record, *, fold: bool = True
) -> Callable[..., list[Array]]:
    """Turn a function of arrays of the types `avals` into one of float64 arrays, to be called with x64 on.

    The function itself runs under the x64 setting that holds now. With `fold`, whatever does not depend on its
    arguments is computed at once, so that every program made from it holds the same constants, to the last bit.
    """
    x64 = jax.config.jax_enable_x64

    def widened(*arrays: Array) -> list[Array]:
        with core.take_current_trace() as parent:
            trace = _WideningTrace(parent, record, fold)
            with core.set_current_trace(trace), jax.enable_x64(x64):
                outputs = function(*map(trace.wrap, arrays, avals))
        record.constants = list(map(trace.constants_in, outputs))
        return [trace.unwrap(output) for output in outputs]

    return widened


class _WideTracer(jax.core.Tracer):
    """A _WideTracer holds a float64 value, but reports a narrower dtype."""

    __slots__ = ("constants", "value")

    def __init__(self, trace: "_WideningTrace", value: Array, aval: Any) -> None:
        super().__init__(trace, aval)
        self.value, self.constants = value, trace.constants

    def to_concrete_value(self) -> Any:
        return None if isinstance(self.value, jax.core.Tracer) else np.asarray(self.value).astype(self.dtype)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return the value for code outside JAX, as in a custom derivative that calls NumPy."""
        array = np.asarray(self.value).astype(dtype or self.dtype)
        self._trace.record.kept.add(self.dtype)
        self._trace.record.escaped = True
        return array


class _WideningTrace(jax.core.Trace):
    def __init__(self, parent: Any, record: Record, fold: bool) -> None:
        super().__init__()
        self.parent, self.record, self.fold = parent, record, fold
        self.constants: Constants = frozenset()  # that the results of the current operation depend on

    def owns(self, value: Any) -> bool:
        return isinstance(value, _WideTracer) and value._trace is self

    def wrap(self, value: Any, aval: Any) -> Any:
        if not is_inexact(aval.dtype):
            return value
        self.record.written.add(aval.dtype)
        return _WideTracer(self, value, aval)

    def wrap_as(self, value: Array, dtype: Any) -> Any:
        return self.wrap(value, jax.typeof(value).update(dtype=dtype))

    def unwrap(self, value: Any) -> Any:
        if self.owns(value):
            return value.value
        dtype = jax.typeof(value).dtype
        return jax.lax.convert_element_type(value, _wide(dtype)) if is_inexact(dtype) else value

    def constants_in(self, value: Any) -> Constants:
        """Return the constants in half precision that a value is, or was computed from."""
        if self.owns(value):
            return value.constants
        dtype = jax.typeof(value).dtype
        if not (is_inexact(dtype) and is_half(dtype)):
            return frozenset()
        if isinstance(value, jax.core.Tracer):  # inside a loop, where it is not known and so equals no other
            return frozenset([(dtype, object())])
        sizes = np.unique(np.abs(np.asarray(value, np.float32)))  # the same if transposed, broadcast or negated
        return frozenset([] if np.isin(sizes, _EXACT).all() else [(dtype, sizes.tobytes())])

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        with jax.core.eval_context() if self.fold else core.set_current_trace(self.parent):
            return jnp.asarray(value)

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: dict[str, Any], /) -> Any:
        if primitive.name in _CALLS:
            jaxpr = params[_CALLS[primitive.name]]
            with core.set_current_trace(self):
                return _evaluate(jaxpr, *args)
        if primitive.ref_primitive:
            raise NotImplementedError("A mutable array cannot be widened.")
        if not any(map(self.owns, args)):
            return self.bind_constant(primitive, args, params)

        self.constants = frozenset().union(*map(self.constants_in, args))
        self.record.picks_signs |= primitive.name in _ARBITRARY_SIGNS
        with core.set_current_trace(self.parent):
            avals = [jax.typeof(arg) for arg in args]
            results = primitive.abstract_eval(*avals, **params)[0]
            # Python numbers and NumPy arrays take their dtype from the x64 setting, which is about to change.
            args = [
                arg if isinstance(arg, jax.Array) else np.asarray(arg, aval.dtype)
                for arg, aval in zip(args, avals, strict=True)
            ]
            if primitive.name in _FIXED_DTYPE:
                outputs = self.bind_narrow(primitive, args, params)
            elif primitive.name == "reduce_precision":
                formats = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
                self.record.written.add(next(f for f in formats if jnp.finfo(f).nmant >= params["mantissa_bits"]))
                outputs = args[0].value
            else:
                params = {name: self.widen_param(param) for name, param in params.items()}
                with jax.enable_x64(True):
                    outputs = primitive.bind(*map(self.unwrap, args), **params)
        return list(map(self.wrap, outputs, results)) if primitive.multiple_results else self.wrap(outputs, results)

    def bind_constant(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        at_once = self.fold and not any(isinstance(arg, jax.core.Tracer) for arg in args)
        with jax.core.eval_context() if at_once else core.set_current_trace(self.parent):
            outputs = primitive.bind(*args, **params)
        floats = [aval.dtype for aval in map(jax.typeof, jax.tree.leaves(outputs)) if is_inexact(aval.dtype)]
        if floats and self.record.bits_read and primitive.name == "bitcast_convert_type":
            self.record.escaped = True  # as in `frexp`, which takes a number apart and puts it together again
        if self.record.escaped:
            self.record.kept.update(floats)
        return outputs

    def bind_narrow(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        self.record.bits_read |= primitive.name == "bitcast_convert_type"
        with jax.enable_x64(True):
            narrow = [arg.value.astype(arg.dtype) if self.owns(arg) else arg for arg in args]
        outputs = primitive.bind(*narrow, **params)
        if any(is_inexact(output.dtype) for output in jax.tree.leaves(outputs)):
            self.record.kept.update(array.dtype for array in jax.tree.leaves((narrow, outputs)))
        with jax.enable_x64(True):
            return jax.tree.map(self.unwrap, outputs)

    def widen_param(self, param: Any) -> Any:
        """Adapt a primitive's parameter to float64 operands. It may be a dtype, or the body of a loop or a branch."""
        if isinstance(param, np.dtype):
            return _wide(param)
        if isinstance(param, DotAlgorithm):
            self.record.written.add(_dtype_of_products(param))
            return None
        if isinstance(param, tuple) and any(isinstance(part, core.Jaxpr | core.ClosedJaxpr) for part in param):
            return getattr(param, "_make", tuple)(map(self.widen_param, param))
        if not isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return param
        avals: list[Any] = [variable.aval for variable in getattr(param, "jaxpr", param).invars]
        body = widen(partial(_evaluate, param), avals, self.record, fold=False)
        with jax.enable_x64(True):
            closed = jax.make_jaxpr(body)(*(aval.update(dtype=_wide(aval.dtype)) for aval in avals))
        self.constants = self.constants.union(*self.record.constants)
        return closed if isinstance(param, core.ClosedJaxpr) else closed.jaxpr

    def process_shard_map(self, primitive: Any, fun: Any, args: Sequence[Any], **params: Any) -> Any:
        x64, output_dtypes = jax.config.jax_enable_x64, list[Any]()
        self.constants = frozenset().union(*map(self.constants_in, args))

        def body(*shards: Array) -> Any:
            with core.take_current_trace() as parent:
                trace = _WideningTrace(parent, self.record, fold=False)
                with core.set_current_trace(trace), jax.enable_x64(x64):
                    outputs = fun(
                        *(trace.wrap_as(x, jax.typeof(arg).dtype) for x, arg in zip(shards, args, strict=True))
                    )
            output_dtypes.extend(jax.typeof(output).dtype for output in outputs)
            self.constants = self.constants.union(*map(trace.constants_in, outputs))
            return outputs.map(trace.unwrap)

        with core.set_current_trace(self.parent), jax.enable_x64(True):
            outputs = primitive.bind(*map(self.unwrap, args), subfuns=(body,), **params)
        return outputs.map(lambda output: self.wrap_as(output, output_dtypes.pop(0)))

    # Derivatives are taken inside this trace, so a custom rule has done its work by now.
    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **_: Any) -> Any:
        return self.process_custom_jvp_call(primitive, fun, None, args)


def _wide(dtype: Any) -> Any:
    if not is_inexact(dtype):
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def _dtype_of_products(algorithm: DotAlgorithm) -> np.dtype:
    """Return the dtype whose digits an algorithm for matrix products keeps, at most."""
    if isinstance(algorithm, jax.lax.DotAlgorithm):
        return coarsest(map(np.dtype, [algorithm.lhs_precision_type, algorithm.rhs_precision_type]))
    if "_X" in algorithm.name:  # as in BF16_BF16_F32_X6, which splits a float32 into parts
        return np.dtype(np.float32)
    by_operand = {"ANY": "bfloat16", "BF16": "bfloat16", "F16": "float16", "TF32": "float16", "F32": "float32"}
    return np.dtype(by_operand.get(algorithm.name.split("_")[0], "float64"))


def _evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args)
