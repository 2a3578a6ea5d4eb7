"""The arguments of a traced fit. Those that are concrete are checked as ever, and the others by their shape."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.design import Buffer, Design, padded
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import read_features
from jaxlogit.inputs.reading import read_data, read_init
from jaxlogit.inputs.regularization import Regularization
from jaxlogit.model import Params
from jaxlogit.preparation.placement import block_rows, design, padded_shape, platform
from jaxlogit.preparation.scaling import Scaling, robust_scaling
from jaxlogit.solver.plan import SMALL
from jaxlogit.solver.proximal import plan
from jaxlogit.solver.traced.task import Layout
from jaxlogit.tracing import is_traced

_STAND_INS = {"alpha": 1.0, "l1_ratio": 0.5, "sample_weight": 1.0, "offset": 0.0, "penalty_factor": 1.0}


class Given(NamedTuple):
    """The arrays of a fit. Any may be traced."""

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


class Setting(NamedTuple):
    """What the fit is compiled for."""

    layout: Layout
    dtype: np.dtype  # of the products and the results
    n_classes: int
    fit_intercept: bool
    block: int
    polish: bool  # whether to go on until rounding stops it


def read_traced(X: Any, y: Any, init: Any, options: dict[str, Any]) -> tuple[Data, Params | None, dict[str, Any]]:
    """The data with a stand-in for each traced array, the start, and the traced arrays by name."""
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
    data = read_data(X, y, **options)
    traced |= {name: array for name, array in (("X", X), ("y", y)) if is_traced(array)}
    if is_traced(given := Params(getattr(init, "coef", None), getattr(init, "intercept", None))):
        given = Params(*map(jnp.asarray, given))
        read_init(jax.tree.map(lambda array: np.zeros(array.shape), given), data)
        return data, given, traced
    return data, None if init is None else read_init(init, data), traced


def prepare(
    data: Data, init: Params | None, traced: dict[str, Any], tol: float | None, max_steps: int, rows: int | None = None
) -> tuple[Given, Setting]:
    """For that many `rows`, of which the last then need weights of 0."""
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
    is_coded = "y" in traced and classes.dtype.kind in "biuf" and not np.array_equal(classes, np.arange(len(classes)))
    names = "alpha", "l1_ratio", "penalty_factor", "lower", "upper"
    given = Given(
        X,
        traced.get("y", y),
        classes if is_coded else None,
        traced.get("sample_weight", weight),
        traced.get("offset", offset),
        Regularization(*map(traced.get, names, data.penalty)),
        init,
        np.float64((1e-6 if dtype == np.float32 else 1e-8) if tol is None else tol),
        np.int32(max_steps),
        centre_error=centre_error,
    )
    plans = (
        () if data.penalty.is_smooth else plan.ladder(shape, data.penalty.l1_ratio > 0, lambda s: block_rows(s, data))
    )
    may_be_free = "alpha" in traced or "penalty_factor" in traced or bool(data.penalty.is_unpenalised.any())
    layout = Layout(shape, platform(data) == "cpu", plans, may_be_free, bool(data.penalty.is_bounded.any()))
    polish = tol is None and shape.rows * shape.size <= SMALL
    return given, Setting(layout, dtype, len(classes), data.fit_intercept, block_rows(shape, data), polish)


def _working_dtype(dtype: np.dtype) -> np.dtype:
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))
