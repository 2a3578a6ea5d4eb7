"""From the arguments of a traced fit to the solver's task, by JAX operations that can be differentiated.

Arguments that are concrete are checked as ever, and the others by their shape.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxlogit.costs import targets
from jaxlogit.design import Buffer, Dense, Design, padded, product
from jaxlogit.design.dense import centres_last
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features, SparseFeatures, read_features
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.penalty import Regularization
from jaxlogit.inputs.reading import read_data, read_init
from jaxlogit.inputs.recoding import read_prior
from jaxlogit.model import Params
from jaxlogit.preparation.evaluation import null_model
from jaxlogit.preparation.placement import block_rows, design, padded_shape
from jaxlogit.preparation.scaling import SAMPLE_ROWS, Scaling, evenly_spread, power_of_two, robust_scaling, rough_units
from jaxlogit.row_loss import LOGISTIC, RowLoss
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.plan import SMALL, pilot_rows
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.proximal.plan import ladder
from jaxlogit.solver.traced.task import Layout, Task
from jaxlogit.tracing import is_traced

_STAND_INS = {"alpha": 1.0, "l1_ratio": 0.5, "sample_weight": 1.0, "offset": 0.0, "penalty_factor": 1.0}


class Inputs(NamedTuple):
    """Inputs hold the arrays of a fit. Any may be traced."""

    X: Buffer | tuple[Design, Scaling]  # as the caller has it, or as the host has standardised it
    y: Buffer
    coded_as: Buffer | None  # the classes, if y holds them and not their positions
    weight: Buffer | None
    offset: Buffer | None
    penalty: Regularization
    init: Params | None
    tol: Buffer
    max_steps: Buffer
    usual_weight: Buffer | None = None  # what the lanes' weights vary around
    centre_error: Buffer | None = None  # what the host's centres lose, where 64-bit types are off
    loss: RowLoss = LOGISTIC


class Setting(NamedTuple):
    """A Setting holds the static values that a traced fit is compiled for."""

    layout: Layout
    dtype: np.dtype  # of the products and the results
    n_classes: int
    fit_intercept: bool
    block: int
    polish: bool  # whether to go on until rounding stops it
    standardizes: bool = False  # whether the columns' standard deviations are traced, for the penalty


def read_traced(X: Any, y: Any, init: Any, options: dict[str, Any]) -> tuple[Data, Params | None, dict[str, Any]]:
    """Return the data with a stand-in for each traced array, the start, and the traced arrays by name."""
    options = dict(options)
    traced = {name: jnp.asarray(options[name]) for name in _STAND_INS if is_traced(options[name])}
    options |= {name: np.broadcast_to(_STAND_INS[name], array.shape) for name, array in traced.items()}
    if is_traced(bounds := options["bounds"]) and isinstance(bounds, tuple | list) and len(bounds) == 2:
        options["bounds"] = list(bounds)
        for side, name, far in ((0, "lower", -1e300), (1, "upper", 1e300)):
            if is_traced(bounds[side]):
                traced[name] = jnp.asarray(bounds[side])
                options["bounds"][side] = np.broadcast_to(far, traced[name].shape)
    elif is_traced(bounds):
        options["bounds"] = ()
    if hasattr(X, "todense") and is_traced(X):
        raise ValueError("A sparse X cannot be traced. Let the function close over a SciPy matrix instead.")
    X, y = (jnp.asarray(array) if is_traced(array) else array for array in (X, y))
    traced |= {name: array for name, array in (("X", X), ("y", y)) if is_traced(array)}
    prior = getattr(named := options["prior_mean"], "coef", named)
    if prior is not None and (is_traced(prior) or traced.keys() & {"X", "lower", "upper"}):
        traced["prior_mean"], options["prior_mean"] = jnp.asarray(prior), np.zeros(jnp.shape(prior))
    data = read_data(X, y, **options)
    if "prior_mean" in traced and not is_traced(prior):
        observed = data.observed
        traced["prior_mean"] = jnp.asarray(
            read_prior(named, observed.X, observed.labels.classes, data.labels.score_shape)
        )
    if data.recoding:
        data = _recode(data, traced)
    if init is None or not is_traced((init, data.recoding and data.recoding.shift)):
        return data, None if init is None else read_init(init, data), traced
    given = Params(jnp.asarray(init.coef), jnp.asarray(init.intercept))
    read_init(jax.tree.map(lambda array: np.zeros(array.shape), given), data)
    return data, data.recoding.encode(given, getattr(init, "thresholds", None)) if data.recoding else given, traced


def _recode(data: Data, traced: dict[str, Any]) -> Data:
    """Do to the `traced` arrays, in place, what the recoding has done to the concrete ones."""
    recoding = data.recoding
    assert recoding is not None
    observed, origins, first = recoding.observed, recoding.origins, recoding.n_thresholds
    if (prior := traced.pop("prior_mean", None)) is not None:
        prior = jnp.broadcast_to(prior, recoding.shift[first:].shape)
        X = observed.X
        values = traced["X"] if "X" in traced else X.by_row if isinstance(X, SparseFeatures) else X.rows(slice(None))
        traced["offset"] = product(values, prior) + traced.get("offset", 0)
        for side in ("lower", "upper") if observed.penalty.is_bounded.any() else ():
            traced[side] = traced.get(side, getattr(observed.penalty, side)) - prior
        recoding = replace(recoding, shift=jnp.concatenate([recoding.shift[:first], prior]))
    if origins is not None and recoding.table and recoding.has_score is not None:
        (n, p), real = observed.X.shape, jax.dtypes.canonicalize_dtype(np.float64)
        if "X" in traced:
            traced["X"] = recoding.table(traced["X"])
        if "offset" in traced:
            traced["offset"] = jnp.where(recoding.has_score, _expanded(traced["offset"], (n,), real)[origins], 0)
        if "sample_weight" in traced:
            weight = _expanded(traced["sample_weight"], (n,), real)[origins]
            is_even = weight == weight[np.searchsorted(recoding.units, recoding.units)]  # type: ignore[arg-type]
            traced["sample_weight"] = jnp.where(is_even, weight * data.weights(), jnp.nan)
        for name, fill in ("penalty_factor", 0), ("lower", -np.inf), ("upper", np.inf):
            if name in traced:
                traced[name] = jnp.pad(_expanded(traced[name], (p,), real), (first, 0), constant_values=fill)
    if "offset" in traced and data.offset is not None:
        traced["offset"] = _expanded(traced["offset"], data.offset.shape, float) + data.offset
    return replace(data, recoding=recoding)


def prepare(
    data: Data, init: Params | None, traced: dict[str, Any], tol: float | None, max_steps: int, rows: int | None = None
) -> tuple[Inputs, Setting]:
    """Split a fit's arguments into its arrays and its static setting.

    With `rows`, the arrays are padded to that many rows, of which the last then need weights of 0.
    """
    shape = padded_shape(data)._replace(rows=rows or data.X.shape[0], terms=data.theta_shape[0])
    dtype = _working_dtype(data.X.dtype if rows is None else np.dtype(np.float64))
    X, centre_error = traced.get("X", data.X.accelerated), None
    if "X" not in traced and X is not None and X.dtype.itemsize > dtype.itemsize:  # centre it before it is narrowed
        X, data = None, replace(data, X=read_features(np.asarray(X)))
    if X is None:
        scaling = robust_scaling(data)
        X = design(data, scaling, dtype, shape), scaling
        with np.errstate(all="ignore"):
            centre_error = scaling.centre - scaling.centre.astype(jax.dtypes.canonicalize_dtype(np.float64))
    classes, columns = data.labels.classes, (data.labels.targets, data.weight, data.offset)
    y, weight, offset = (None if column is None else padded(column, shape.rows) for column in columns)
    names = "alpha", "l1_ratio", "penalty_factor", "lower", "upper"
    given = Inputs(
        X,
        traced.get("y", y),
        coding(data, traced),
        traced.get("sample_weight", weight),
        traced.get("offset", offset),
        Regularization(*map(traced.get, names, data.penalty), *data.penalty[len(names) :]),
        init,
        np.float64((1e-6 if dtype == np.float32 else 1e-8) if tol is None else tol),
        np.int32(max_steps),
        centre_error=centre_error,
        loss=data.loss,
    )
    plans = () if data.penalty.is_smooth else ladder(shape, data.penalty.l1_ratio > 0, lambda s: block_rows(s, data))
    may_be_free = "alpha" in traced or "penalty_factor" in traced or bool(data.penalty.is_unpenalised.any())
    layout = Layout(
        shape,
        plans,
        may_be_free,
        bool(data.penalty.is_bounded.any()),
        data.loss.has_exact_curvature,
    )
    polish = tol is None and shape.rows * shape.size <= SMALL
    return given, Setting(layout, dtype, len(classes), data.fit_intercept, block_rows(shape, data), polish)


def coding(data: Data, traced: dict[str, Any]) -> np.ndarray | None:
    """Return the classes if a traced y holds them, and not their positions."""
    classes = data.labels.classes
    is_coded = "y" in traced and classes.dtype.kind in "biuf" and not np.array_equal(classes, np.arange(len(classes)))
    return classes if is_coded else None


def _working_dtype(dtype: np.dtype) -> np.dtype:
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))


def pose(given: Inputs, setting: Setting) -> tuple[Task, Data, Scaling]:
    """Build the solver's task. Also return the arguments in their full shapes, and the scaling from them to it."""
    real = jax.dtypes.canonicalize_dtype(np.float64)  # of the parameters and of sums
    data = _shaped(given, setting, real)
    X, scaling, is_finite = _standardized(given.X, data, setting, real)
    weight = data.weight
    if weight is not None:
        mean = jnp.sum(weight) / jnp.count_nonzero(weight).astype(real)
        scaling = scaling._replace(unit=power_of_two(jax.lax.stop_gradient(mean)))
        weight = weight / scaling.unit
    if setting.standardizes:
        data = replace(
            data, penalty=data.penalty._replace(deviations=_deviations(X, weight, scaling, len(data.labels.targets)))
        )
    ridge = jnp.minimum(scaling.ridge(data), 1e30)  # for a column in minute units, which then has no effect either way
    rows, n_rows = Rows(X, data.labels.targets, weight, data.offset), jnp.int32(data.X.shape[0])
    problem = Problem(
        rows, n_rows, ridge, jnp.array(data.fit_intercept, real), scaling[:2], setting.block, loss=given.loss
    )
    nonsmooth_penalty = None
    if setting.layout.plans:
        nonsmooth_penalty = scaling.unit_penalty(data).times(data.penalty.alpha)
        nonsmooth_penalty = nonsmooth_penalty._replace(l2=jnp.minimum(nonsmooth_penalty.l2, 1e30))
    (null, ceiling), start = null_model(data), None
    if given.init is not None:
        coef, intercept = jax.lax.stop_gradient(given.init)
        shapes = (data.X.shape[1], *data.labels.score_shape), data.labels.score_shape
        init = Params(_expanded(coef, shapes[0], real), data.fit_intercept * _expanded(intercept, shapes[1], real))
        start = scaling.to_theta(init)
        if given.usual_weight is None:  # lanes that vary around a known fit share its start, unchecked
            start = jnp.where(jax.lax.stop_gradient(problem).total_misfit(start) <= ceiling / scaling.unit, start, null)
    valid = is_finite & _is_valid(data)
    if (
        not given.loss.has_exact_curvature and data.labels.score_shape
    ):  # one that reads traced values has not been checked
        valid &= _ignores_shifts(given.loss, setting.n_classes, setting.dtype)
    goal = Goal.of(given.tol, 1e-6, setting.dtype, setting.polish, given.max_steps, data.can_separate, real)
    if start is None and pilot_rows(setting.layout.shape):  # a pilot may miss an outlier
        goal = goal._replace(ceiling=jax.lax.stop_gradient(ceiling / scaling.unit).astype(real))
    return (
        Task(problem, nonsmooth_penalty, null, start, data.labels.totals, goal, valid, given.usual_weight),
        data,
        scaling,
    )


def _shaped(given: Inputs, setting: Setting, real: Any) -> Data:
    n, terms, n_scores, *_ = setting.layout.shape
    score_shape = () if n_scores == 1 else (n_scores,)
    weight = None if given.weight is None else _expanded(given.weight, (n,), real)
    offset = None if given.offset is None else _expanded(given.offset, (n, *score_shape), real)
    shapes = (), (), *[(terms - 1,)] * 3
    penalty = Regularization(
        *(_expanded(array, shape, real) for array, shape in zip(given.penalty, shapes, strict=False)),
        *given.penalty[len(shapes) :],
    )
    labels = traced_labels(given.y, given.coded_as, setting.n_classes, weight, real)
    return Data(
        Features.unread((n, terms - 1), setting.dtype),
        labels,
        weight,
        offset,
        penalty,
        setting.fit_intercept,
        None,
        loss=given.loss,
    )


def _expanded(array: Any, shape: tuple[int, ...], real: Any) -> Any:
    array = jnp.asarray(array, real)
    return array.reshape(shape) if array.ndim else jnp.broadcast_to(array, shape)


def traced_labels(y: Any, coded_as: Any, n_classes: int, weight: Any, real: Any) -> Labels:
    """Build the labels and their class totals from a y that may be traced.

    A label that is out of range makes the totals NaN.
    """
    y = jnp.asarray(y)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if coded_as is not None and y.ndim == 1:
        matches = y[:, None] == coded_as[None]
        y = jnp.where(matches.any(axis=1), matches.argmax(axis=1), -1)
    is_event_share = n_classes == 2 and y.ndim == 1
    shares = targets(y, jnp.zeros((len(y),) if is_event_share else (len(y), n_classes), real), is_event_share)
    weight = jnp.ones(len(y), real) if weight is None else weight
    if is_event_share:
        return Labels(y, np.arange(2), jnp.stack([jnp.sum(weight * (1 - shares)), jnp.sum(weight * shares)]))
    if y.ndim == 2:
        shares = shares / shares.sum(axis=1, keepdims=True)
    y = y.astype(jnp.int32) if y.ndim == 1 else shares[:, 1] if n_classes == 2 else shares
    return Labels(y, np.arange(n_classes), jnp.sum(weight[:, None] * shares, axis=0))


def _standardized(X: Any, data: Data, setting: Setting, real: Any) -> tuple[Design, Scaling, Array]:
    if isinstance(X, tuple):
        # The barrier keeps XLA from computing with a constant X while it compiles.
        return jax.lax.optimization_barrier(X[0]), X[1]._replace(unit=1.0), jnp.bool_(True)
    dtype = setting.dtype
    if data.weight is None:
        sample = X[(evenly_spread(SAMPLE_ROWS) * len(X)).astype(np.int32)]
    else:
        sample = _some_rows(jax.lax.stop_gradient(X), data.weight > 0)
    centre, spread = rough_units(jax.lax.stop_gradient(sample).astype(real), data.fit_intercept)
    scaling = Scaling(centre, 1 / power_of_two(spread), 1.0)
    in_place = Dense(X, centre.astype(dtype), scaling.scale.astype(dtype))
    if X.shape[0] >= X.shape[1] and not (setting.layout.plans or centres_last(setting.block, X.shape[1])):
        return in_place, scaling, jnp.bool_(True)  # a NaN shows in the cost
    # These solvers centre some products afterwards, which would wipe out a column that is far from 0.
    values, blank = in_place.standardized(), jnp.zeros(X.shape[1], dtype)
    return Dense(values, blank, blank + 1), scaling, jnp.all(jnp.isfinite(values))


def _deviations(X: Design, weight: Any, scaling: Scaling, n_rows: int) -> Any:
    """Return each column's weighted standard deviation in the caller's units, or 1 if that is 0."""
    share = jnp.full(n_rows, 1 / n_rows) if weight is None else weight / weight.sum()
    mean, square = (sums[:, 0] for sums in X.power_sums(share[:, None].astype(X.scale.dtype)))
    varies = square - mean**2 > 10 * jnp.finfo(square.dtype).eps * square
    return jnp.where(varies, jnp.sqrt(jnp.where(varies, square - mean**2, 1)) / scaling.scale, 1)


def _ignores_shifts(loss: RowLoss, n_classes: int, dtype: np.dtype) -> Array:
    scores, shares = jnp.cos(jnp.arange(n_classes, dtype=dtype))[None], jnp.eye(1, n_classes, dtype=dtype)
    return jnp.allclose(loss(scores, shares), loss(scores + 0.5, shares), rtol=1e-4)


def _live_rows(X: Array, live: Array) -> Array:
    rank = jnp.cumsum(live, dtype=jnp.int32)
    picks = (evenly_spread(SAMPLE_ROWS).astype(np.float32) * rank[-1].astype(np.float32)).astype(jnp.int32)
    return jnp.take(X, jnp.searchsorted(rank, picks, side="right"), axis=0, mode="clip")


_some_rows = custom_vmap(_live_rows)


@_some_rows.def_vmap
def _(_: int, batched: list[bool], X: Array, live: Array) -> tuple[Array, bool]:
    if not batched[0]:  # units that differed between the lanes would give each a copy of X
        return _some_rows(X, live.any(axis=0)), False
    return jax.vmap(_live_rows, (0, 0 if batched[1] else None))(X, live), True


def _is_valid(data: Data) -> Array:
    alpha, l1_ratio, factors, lower, upper, *_ = data.penalty
    amounts: list[Any] = [
        alpha,
        l1_ratio,
        1 - l1_ratio,
        factors,
        data.labels.totals,
        *[data.weight] * (data.weight is not None),
    ]
    checks: list[Any] = [jnp.isfinite(amount) & (amount >= 0) for amount in amounts]
    checks += [(lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf), jnp.count_nonzero(data.labels.totals) > 1]
    checks += [] if data.offset is None else [jnp.isfinite(data.offset)]
    return jnp.all(jnp.stack([jnp.all(check) for check in checks]))
