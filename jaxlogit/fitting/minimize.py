"""`jl.minimize`: the fitting loop, on a cost of the caller's own."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.closures import Program, lift, program_key
from jaxlogit.execution.jobs import Turns, in_turns
from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting.custom import MAX_STEPS, keyed, require_first_order
from jaxlogit.inputs.arrays import read_count, read_floats
from jaxlogit.model import Params
from jaxlogit.optim import Penalty, within_orthant
from jaxlogit.optim.converge import Minimum, Tracking, converge, whole_cost
from jaxlogit.optim.implicit import differentiably
from jaxlogit.optim.loop import Job, take_step, trimmed
from jaxlogit.optim.proximal.penalty import Composite, penalties_in
from jaxlogit.status import ConvergenceWarning, Status
from jaxlogit.threads import require_unforked
from jaxlogit.tracing import is_tracing

_MOST_KEPT = 8  # compiled loops, each of a few MB
_MOST_RECORDED_STEPS = 10**7  # 160 MB, set aside before the first step


def minimize(
    cost_fn: Callable[..., Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    args: tuple[Any, ...] = (),
    penalty: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    history: bool = False,
    record: Callable[[Any, Any], Any] | None = None,
    keep: str = "best",
    progress: bool | None = None,
) -> Minimum:
    """Minimise the scalar `cost_fn(params, *args)` over the pytree `params`, with any Optax optimizer.

    It stops when a Newton step would gain less than `tol` of the cost (1e-8, or 1e-6 in float32), so the cost must be
    twice differentiable; `tol=0` runs all `max_steps` (10,000). It returns the best iterate, and warns if that is no
    optimum. JAX parameters keep their dtype. NumPy or Python ones are optimised in float64, and come back as NumPy.
    It also runs under `jit`, `vmap` and `grad`, where `status` alone reports trouble. `progress` is as for `jl.fit`.

    `penalty` adds L1, L2 and bounds for a first-order optimizer: one `jl.optim.Penalty`, which spares the intercept of
    `jl.Params`, or one for each array. The cost then includes it, as it does that of a proximal transformation.

    `record(params, state)` is called at the start and after each step, with the optimizer's state, and its results are
    stacked in `recorded`. `keep="last"` returns the last iterate.

    >>> result = jl.minimize(lambda w: 1 + (w["a"] - 3) ** 2, {"a": 0.0}, optax.sgd(0.1))
    >>> result.converged, round(float(result.params["a"]), 4)
    (True, 3.0)
    """
    require_unforked()
    require_optimizer(optimizer)
    tol, budget = read_budget(tol, max_steps, MAX_STEPS, history)
    options: dict[str, Any] = {"tol": tol, "tracking": read_tracking(history, record, keep, budget)}
    args = jax.tree.map(lambda leaf: np.asarray(leaf) if hasattr(leaf, "to_numpy") else leaf, args)
    if is_tracing():
        run = partial(_job, params, args, penalty, budget, cost_fn=cost_fn, optimizer=optimizer, **options)
        if tol == 0:  # what was asked for is the steps, and not a minimum
            return run().run()
        whole = _whole(lambda params: cost_fn(params, *args), optimizer, penalty, params)
        return differentiably(lambda: run().run(), whole)
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params))
    with jax.enable_x64(True) if on_host else nullcontext(), step_counter(progress, "jl.minimize"):
        job, args = _compiled_job(cost_fn, optimizer, jax.eval_shape(_typed, params), args, **options)
        outcome = job(None, Turns(np.inf), params, args, penalty, budget)
        end = jax.device_get(outcome.params) if on_host else outcome.params
        if outcome.status == Status.INVALID_INPUT and not _whole(cost_fn, optimizer, penalty, params).is_valid(params):
            raise ValueError("A penalty needs l1 and l2 that are finite and not negative, and lower at most upper.")
    status, steps = Status(int(outcome.status)), int(outcome.steps)
    if status is Status.INVALID_INPUT:
        raise ValueError(
            f"cost_fn is {outcome.cost} at the given params. Look for NaN, infinity and labels out of range."
        )
    if falls_short(status, tol):
        warnings.warn(f"jl.minimize stopped after {steps:,} steps: {status.message}.", ConvergenceWarning, stacklevel=2)
    kept = trimmed(jax.device_get((outcome.history, outcome.recorded)), steps)
    return Minimum(end, float(outcome.cost), steps, status, *kept)


def _compiled_job(
    cost_fn: Callable[..., Array],
    optimizer: optax.GradientTransformation,
    params: Any,
    args: tuple[Any, ...],
    tol: float | None,
    tracking: Tracking,
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Give a job that shares compiled code with any whose step traces to the same program, and its arguments."""
    lifted, constants, _ = lift(cost_fn, params, *args)

    def cost(params: Any, args: tuple[Any, ...], constants: Any) -> Array:
        return lifted(constants, params, *args)

    def step(params: Any, *inputs: Any) -> Any:
        value, grad = jax.value_and_grad(cost)(params, *inputs)
        return take_step(optimizer, lambda params: cost(params, *inputs), params, value, grad, optimizer.init(params))

    key = program_key(step, params, args, constants)
    make = Program(partial(_job, cost_fn=cost, optimizer=optimizer), key)
    keep = _kept_job if isinstance(key, str) else _kept_job.__wrapped__
    return keep(make, tol, keyed(tracking, optimizer, params)), (args, constants)


@lru_cache(_MOST_KEPT)
def _kept_job(make: Program, tol: float | None, tracking: Tracking) -> Callable[..., Any]:
    return in_turns(partial(make, tol=tol, tracking=tracking))


def _job(
    params: Any,
    args: tuple[Any, ...],
    penalty: Any,
    max_steps: Array | int,
    *,
    cost_fn: Callable[..., Array],
    optimizer: optax.GradientTransformation,
    tol: float | None,
    tracking: Tracking,
) -> Job:
    params = _typed(params)
    tol = (1e-8 if optax.tree.dtype(params, "highest") == np.float64 else 1e-6) if tol is None else tol
    optimizer = _penalised(optimizer, penalty, params)
    tracking = tracking if penalty is None else tracking.unwrapped()
    return converge(lambda params: cost_fn(params, *args), optimizer, params, tol or None, max_steps, tracking)


def _whole(cost: Callable[..., Array], optimizer: optax.GradientTransformation, penalty: Any, params: Any) -> Composite:
    return whole_cost(cost, _penalised(optimizer, penalty, start := _typed(params)), start)


def _penalised(optimizer: optax.GradientTransformation, penalty: Any, params: Any) -> optax.GradientTransformation:
    if penalty is None:
        return optimizer

    def for_array(w: Array, own: Penalty) -> Penalty:
        if not isinstance(own, Penalty):
            raise ValueError("penalty must be a jl.optim.Penalty, or a pytree like params with one for each array.")
        sides = [
            jnp.asarray(usual if side is None else side, w.dtype) for side, usual in zip(own, Penalty(), strict=True)
        ]
        if shapes := [side.shape for side in sides if side.shape not in ((), w.shape)]:
            raise ValueError(f"penalty has a field of shape {shapes[0]}; expected one number, or {w.shape}.")
        return Penalty(*(jnp.broadcast_to(side, w.shape) for side in sides))

    if penalties_in(jax.eval_shape(optimizer.init, params)) is not None:
        raise ValueError("This optimizer has a penalty of its own, which the cost includes. Leave out penalty=.")
    require_first_order(optimizer, params, "With penalty=, use one such as optax.sgd. Or use jl.optim.orthant_lbfgs.")
    if isinstance(penalty, Penalty):
        penalty = Params(penalty, Penalty()) if isinstance(params, Params) else jax.tree.map(lambda _: penalty, params)
    return within_orthant(optimizer, jax.tree.map(for_array, params, penalty))


def _typed(params: Any) -> Any:
    """Convert the parameters to JAX arrays. Python numbers and integers take the type of the other parameters."""
    dtype = jnp.result_type(*jax.tree.leaves(params), float)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype if _is_typeless(leaf) else jnp.result_type(leaf)), params)


def _is_typeless(leaf: Any) -> bool:
    return jax.typeof(leaf).weak_type or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def falls_short(status: Status, tol: float | None) -> bool:
    """Tell whether the status calls for a warning.

    With `tol=0` the caller has asked for the whole budget to be spent.
    """
    return status is not Status.CONVERGED and not (tol == 0 and status is Status.MAX_STEPS)


def require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be an Optax optimizer, such as optax.adam(0.01), but is {optimizer!r}.")


def read_tracking(history: bool, record: Any, keep: Any, budget: int) -> Tracking:
    if not (record is None or callable(record)):
        raise ValueError(f"record must be a function of (params, state), but is {record!r}.")
    if not (isinstance(keep, str) and keep in ("best", "last")):
        raise ValueError(f"keep must be 'best' or 'last', but is {keep!r}.")
    return Tracking(budget + 1 if history else 0, record, budget + 1 if record else 0, keep == "last")


def read_budget(tol: Any, max_steps: Any, usual_steps: int, history: bool) -> tuple[float | None, int]:
    steps = usual_steps if max_steps is None else read_count(max_steps, "max_steps", 0)
    if history and steps > _MOST_RECORDED_STEPS:
        raise ValueError(f"history=True can record {_MOST_RECORDED_STEPS:,} steps, but max_steps is {steps:,}.")
    return None if tol is None else float(read_floats(tol, "tol", (), non_negative=True)), steps
