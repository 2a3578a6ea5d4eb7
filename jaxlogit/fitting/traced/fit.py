"""A fit as a pure function of arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.design import Buffer, Sparse, lane_matmul, matmul
from jaxlogit.fitting import custom, default
from jaxlogit.fitting.dispatch import START_TOLERANCE
from jaxlogit.fitting.result import Fit
from jaxlogit.fitting.traced.posing import Inputs, Setting, pose, prepare, read_traced
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.model import Params, scores
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.scaling import Scaling, power_of_two
from jaxlogit.row_loss import LOGISTIC
from jaxlogit.solver.convergence import score_allowance
from jaxlogit.solver.problem import Problem, Rows, centred
from jaxlogit.solver.solution import Solution
from jaxlogit.solver.traced.implicit import attach_derivatives
from jaxlogit.solver.traced.optimum import find_optimum
from jaxlogit.solver.traced.task import Task
from jaxlogit.status import Status
from jaxlogit.tracing import is_traced

AnswerAndLevel = tuple[Answer, Array]  # with the scores at the columns' centres


def fit_traced(X: Any, y: Any, options: dict[str, Any], init: Any, run: custom.RunOptions) -> Fit:
    """Run `jl.fit` under `jit`, `vmap` or `grad`."""
    data, init, traced = read_traced(X, y, init, options)
    if data.axes or ("X" in traced and any(jax.typeof(traced["X"]).sharding.spec)):
        raise ValueError("Under jit, vmap or grad, jl.fit cannot work on sharded rows. Call it outside them.")
    given, setting = prepare(data, init, traced, run.tol, run.max_steps)
    if options["standardize"] and traced.keys() & {"X", "sample_weight"}:
        data.refuse_recoding("With a traced X or traced weights, standardize=True")
        setting = setting._replace(standardizes=True)
    if run.optimizer is None:
        layout = setting.layout._replace(history_length=run.tracking.history_length)
        answer, level = _on_any_mesh(partial(fit_arrays, setting=setting._replace(layout=layout)), given)
    else:
        custom.require_suitable(data, run)
        answer, level = _on_any_mesh(partial(_with_optimizer, setting=setting, run=run), given)
    params, thresholds, anchor = answer.params, None, _anchor(given, setting, data)
    if data.recoding:
        params, thresholds = optax.tree.cast(data.recoding.decode(params), setting.dtype)
        anchor = anchor if data.origins is None else None
        level = level + matmul(np.array(anchor), data.recoding.shift).astype(level.dtype) if anchor else level
    return Fit(
        params=params,
        thresholds=thresholds,
        link=data.link,
        uninformative_strata=data.recoding.uninformative if data.recoding else None,
        recorded=answer.recorded,
        classes=data.observed.labels.classes.copy(),
        feature_names=data.observed.X.names,
        has_offset=data.observed.offset is not None,
        steps=answer.steps,
        status=answer.status,
        cost=answer.cost,
        alpha=given.penalty.alpha,
        l1_ratio=given.penalty.l1_ratio,
        n_rows=data.observed.X.shape[0],
        history=answer.history,
        aliased=None,
        separating=None,
        _anchor=anchor,
        _level=anchor and level,
    )


def _on_any_mesh(solve: Callable[[Inputs], AnswerAndLevel], given: Inputs) -> AnswerAndLevel:
    """Solve without stating how each of the solver's own arrays is sharded: XLA shares out the lanes of a `vmap`."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(given) if is_traced(leaf)]
    if any(own.manual_axis_type.varying for own in types):
        raise ValueError(
            "Inside jax.shard_map, jl.fit needs check_vma=False: its loops start from constants, which that check "
            "refuses. Or shard the batch axis of a jax.vmap, which needs no shard_map."
        )
    if not any(own.sharding.mesh.explicit_axes for own in types):
        return solve(given)
    mesh = next(own.sharding.mesh for own in types if own.sharding.mesh.explicit_axes)
    leaves, structure = jax.tree.flatten(given)

    def with_traced(*traced: Array) -> AnswerAndLevel:  # the constants stay constants
        rest = iter(traced)
        return solve(jax.tree.unflatten(structure, [next(rest) if is_traced(leaf) else leaf for leaf in leaves]))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(with_traced, out_sharding=jax.P())(*filter(is_traced, leaves))


@partial(jax.jit, static_argnames="setting")
def fit_arrays(given: Inputs, setting: Setting) -> AnswerAndLevel:
    """Fit with the default solver, as a compiled and differentiable function of the arrays."""
    task, data, scaling = pose(given, setting)
    if task.start is None and given.loss.may_be_concave:
        rough = pose(
            given._replace(loss=LOGISTIC, tol=START_TOLERANCE + 0 * given.tol), setting._replace(polish=False)
        )[0]
        layout = setting.layout._replace(has_exact_curvature=True, history_length=0, thorough=False)
        task = task._replace(start=find_optimum(rough, layout).theta, goal=task.goal._replace(ceiling=None))
    found = attach_derivatives(find_optimum(task, setting.layout), task, setting.layout)
    return _in_callers_units(found, task, data, scaling, given, setting)


def _with_optimizer(given: Inputs, setting: Setting, run: custom.RunOptions) -> AnswerAndLevel:
    task, data, scaling = pose(given._replace(init=None), setting)
    start = jax.tree.map(jnp.zeros_like, Params(task.null[1:], task.null[0]))
    if given.init is not None:
        start = jax.tree.map(
            lambda zeros, init: zeros + jnp.reshape(init, zeros.shape if init.ndim else ()), start, given.init
        )
    nonsmooth_penalty = custom.nonsmooth_penalty(data) if setting.layout.plans else None
    inputs = jax.lax.stop_gradient(
        (task.problem, scaling, start, nonsmooth_penalty, given.tol, given.max_steps * task.valid)
    )
    end = custom.descend(*inputs, run.seed, run.optimizer, run.tracking, run.batch_size).run()
    theta = jax.lax.stop_gradient(scaling.to_theta(end.params._replace(intercept=data.fit_intercept * end.params[1])))
    # The loop's test is blind to separation and can miss a very flat direction, so the default solver checks it.
    goal = task.goal._replace(max_steps=jnp.int32(default.MAX_STEPS))
    best = find_optimum(task._replace(start=theta, goal=goal, valid=end.status == Status.CONVERGED), setting.layout)
    value = end.cost / scaling.unit
    confirmed = custom.confirmed_status(value, best.value, best.status, given.tol, data)
    status = jnp.where(end.status == Status.CONVERGED, confirmed, end.status)
    status = jnp.where(task.valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    history = jax.tree.map(lambda series: series / scaling.unit, end.history)
    found = jax.lax.stop_gradient(
        best._replace(theta=theta, value=value, steps=end.steps, status=status, history=history)
    )
    found = attach_derivatives(found, task, setting.layout)
    answer, level = _in_callers_units(found, task, data, scaling, given, setting)
    return answer._replace(recorded=end.recorded), level


def _in_callers_units(
    found: Solution, task: Task, data: Data, scaling: Scaling, given: Inputs, setting: Setting
) -> AnswerAndLevel:
    theta = found.theta if setting.layout.plans else centred(found.theta)
    coef, level = (theta[1:].T * scaling.scale).T + 0.0, theta[0]  # adding 0 turns -0.0 into 0.0
    if setting.layout.plans and coef.ndim == 2:
        coef, level = data.penalty.centred(coef), level - level.mean()
    # XLA could otherwise compute it twice, with other rounding, and the intercept would suit the wrong one.
    coef = jax.lax.optimization_barrier(coef.astype(setting.dtype))
    intercept, error = intercept_for(level, coef, scaling.centre, given.centre_error)
    # Weights that cancel each other lose digits too. An error of e in the scores can add e² / 2 of the cost.
    error += np.finfo(setting.dtype).eps / 4 * jnp.linalg.norm(jax.lax.stop_gradient(theta))
    tol = jnp.maximum(given.tol, 1e-8 if setting.dtype == np.float64 else 1e-6)
    is_rounded = (error**2 > tol) | _blurs_a_row(task.problem, theta, tol * found.value)
    is_rounded &= found.status == Status.CONVERGED
    status = jnp.where(is_rounded, jnp.int32(Status.ROUNDED), found.status)
    history = jax.tree.map(lambda series: jax.lax.stop_gradient(scaling.unit * series), found.history)
    if coef.ndim == 2:
        level -= (level - scaling.shift(coef)).mean()
    numbers = Params(coef, intercept), level, scaling.unit * found.value
    blank = jnp.where(found.status == Status.INVALID_INPUT, jnp.nan, 0)  # added, so that derivatives pass it by
    params, level, cost = jax.tree.map(lambda array: (array + blank).astype(setting.dtype), numbers)
    return Answer(params, cost, found.steps, status, optax.tree.cast(history, setting.dtype), found.aliased[1:]), level


def _blurs_a_row(problem: Problem, theta: Array, cost: Array) -> Array | bool:
    """Tell whether float32's rounding of terms that cancel each other could move a score too far, or add that cost.

    The terms may be those of two columns, or of two classes in a row with a huge value.
    """
    if problem.dtype != np.float32 or isinstance(problem.rows.X, Sparse):
        return False
    problem, theta = jax.lax.stop_gradient((problem, theta))
    params = problem.params(theta)

    def added_cost(rows: Rows) -> Array:
        s = scores(params, rows.X, offset=rows.offset).reshape(len(rows.y), -1)
        sizes = lane_matmul(jnp.abs(params.coef.T), jnp.abs(rows.X.standardized()).T).T.reshape(s.shape)
        errors = np.finfo(np.float32).eps / 2 * sizes
        is_far = (errors > score_allowance(s) / 2) & (rows.weights(s.dtype)[:, None] > 0)
        added = problem.curvature(theta, rows).diagonal * errors**2 / 8  # a typical error is half of that
        return jnp.sum(jnp.where(is_far, jnp.inf, added))

    return problem.total(added_cost, jnp.zeros((), problem.dtype)) > cost


def _anchor(given: Inputs, setting: Setting, data: Data) -> tuple[float, ...] | None:
    """Return the columns' centres if float32 would lose the scores between a huge intercept and a huge column."""
    if not isinstance(given.X, tuple) or setting.dtype != np.float32 or isinstance(data.X, SparseFeatures):
        return None
    centre, scale, _ = given.X[1]
    return tuple(centre.tolist()) if np.any(np.abs(centre) * scale > 256) else None


def intercept_for(level: Array, coef: Array, centre: Buffer, centre_error: Buffer | None) -> tuple[Array, Array]:
    """Give `level - centre @ coef` in the dtype of `coef`, centred across classes; and the most that it is off by.

    `centre_error` is what the centre has lost to its own dtype.
    """
    wide = coef.astype(level.dtype).T
    centre = jnp.broadcast_to(centre, wide.shape)
    large, small = _exact_dot(*jax.lax.stop_gradient((centre, wide)))
    small += 0 if centre_error is None else jnp.sum(jnp.broadcast_to(centre_error, wide.shape) * wide, axis=-1)
    plain = level - jnp.sum(centre * wide, axis=-1)
    exact = jax.lax.stop_gradient(level - large - small) + (plain - jax.lax.stop_gradient(plain))
    intercept = jax.lax.optimization_barrier(centred(exact[None])[0].astype(coef.dtype))
    error = (intercept.astype(level.dtype) + large) - level + small
    return intercept, jnp.max(jnp.abs(centred(jax.lax.stop_gradient(error)[None])))


def _exact_dot(left: Array, right: Array) -> tuple[Array, Array]:
    """Give two numbers that add up to the product along the last axis, with about twice the dtype's digits."""
    info = jnp.finfo(left.dtype)
    # Numbers with half the digits have exact products, and multiples of one step have an exact sum.
    short_left, short_right = (jax.lax.reduce_precision(side, info.nexp, info.nmant // 2 - 1) for side in (left, right))
    products = short_left * short_right
    step = 4 * float(info.eps) * power_of_two(jnp.sum(jnp.abs(products), axis=-1, keepdims=True) + 1)
    coarse = step * jnp.round(products / step)
    rest = (products - coarse) + (short_left * (right - short_right) + (left - short_left) * right)
    return jnp.sum(coarse, axis=-1), jnp.sum(rest, axis=-1)
