"""`jl.fit`."""

import warnings
from typing import Any

import numpy as np
import optax

from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting import custom, default
from jaxlogit.fitting.dispatch import checked, fit_any
from jaxlogit.fitting.firth import fit_firth
from jaxlogit.fitting.minimize import falls_short, read_budget, read_tracking, require_optimizer
from jaxlogit.fitting.multilabel import fit_multilabel
from jaxlogit.fitting.result import Fit, to_fit
from jaxlogit.fitting.traced.fit import fit_traced
from jaxlogit.inputs.arrays import read_count, read_flag, read_seed
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.reading import data_options, read_data, read_init
from jaxlogit.preparation.scaling import robust_scaling
from jaxlogit.status import ConvergenceError, ConvergenceWarning, SeparationWarning, Status
from jaxlogit.tracing import in_float64, is_traced, is_tracing

_UNCONFIRMED = (
    "The fit diverges, as it does under separation, but is too large for an exact check. Penalise it with alpha."
)


def fit(
    X: Any,
    y: Any,
    *,
    alpha: Any = 0.0,
    l1_ratio: Any = 0.0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    penalty_groups: Any = None,
    prior_mean: Any = None,
    standardize: bool = False,
    bounds: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    loss: Any = None,
    ordinal: bool = False,
    strata: Any = None,
    multilabel: bool = False,
    firth: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    seed: Any = 0,
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    history: bool = False,
    record: Any = None,
    keep: str = "best",
    progress: bool | None = None,
) -> Fit:
    """Fit a logistic regression by minimising `jl.cost`. The default needs no tuning and no scaling of the columns.

    It also runs under `jit`, `vmap` and `grad`. It then computes in the dtype of X, needs `n_classes` for a traced y
    of more than two classes, and reports trouble in `status` alone.

    Args:
        X: (n, p) numbers: an array, a list, a SciPy sparse matrix, or a pandas or Polars dataframe.
        y: (n,) labels of any type, (n,) fractions in [0, 1], or (n, K) class probabilities.
        alpha: The strength of the penalty; scikit-learn's `1 / C`.
        l1_ratio: Its share of L1: 0 is ridge, 1 is the lasso, and the elastic net lies between.
        sample_weight: (n,) weights. An integer weight equals that many repeated rows.
        offset: A fixed addition to the scores: (n,), or (n, K).
        fit_intercept: If false, the intercept is 0.
        penalty_factor: (p,) multipliers of `alpha`; 0 leaves a column unpenalised.
        penalty_groups: (p,) labels. The L1 term then keeps or drops each group of columns as a whole, in all classes.
        prior_mean: Weights, or an earlier fit, that the penalty shrinks towards in place of 0.
        standardize: Whether the penalty is on each weight times its column's standard deviation.
        bounds: (lower, upper) for the coefficients. Each is None, a number, or (p,) numbers.
        classes: The labels in order. Of two, the last is the event.
        n_classes: Short for `classes=range(n_classes)`.
        loss: A function `(scores, targets)` that gives each row's loss, or a `jl.losses.Loss` such as `probit`.
        ordinal: Whether the classes are ordered levels, with P(y ≤ k) = f(thresholds[k] − x·w).
        strata: (n,) labels of matched sets or choice sets, for the exact conditional likelihood. It has no intercept.
        multilabel: Whether y is (n, m), with a column of 0 and 1 for each of m fits. `alpha` may then be (m,).
        firth: Whether to add Firth's penalty, which reduces bias and keeps the fit finite under separation.
        optimizer: Any Optax optimizer, to use in place of the default solver.
        batch_size: Rows per update of `optimizer`. A step is then a whole shuffled pass over the rows.
        seed: A number or a PRNG key, which seeds that shuffle.
        init: `Params` to start from, or an earlier fit.
        tol: The distance from the optimal cost, relative to it: 1e-8 by default, or 1e-6 for float32 X.
        max_steps: The step budget: 5,000 by default; 10,000 with `optimizer`, or 100 with `batch_size`.
        history: Whether to record the cost and the gradient's norm at each step.
        record: With `optimizer`, a function of the parameters and its state, whose results are stacked in `recorded`.
        keep: With `optimizer`, which iterate to return: "best" or "last".
        progress: Whether to show the steps and the cost. By default only long fits do, on a terminal or in a notebook.

    Raises:
        ValueError: For bad input.
        ConvergenceError: If the default solver fails. Separation, and an `optimizer`, `tol` or `max_steps` that falls
            short, give a warning and a result instead.

    >>> fit = jl.fit([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], alpha=1.0)
    >>> fit.converged, fit.predict([[-5.0], [5.0]]).tolist()
    (True, [0, 1])
    """
    _require_static(
        fit_intercept=fit_intercept,
        classes=classes,
        n_classes=n_classes,
        tol=tol,
        max_steps=max_steps,
        history=history,
        ordinal=ordinal,
        multilabel=multilabel,
        penalty_groups=penalty_groups,
        standardize=standardize,
    )
    run = _read_run(optimizer, tol, max_steps, history, batch_size, seed, record, keep)
    options = data_options(locals())
    if (
        _read_firth(firth, optimizer=optimizer, init=init, history=history or None, multilabel=multilabel or None)
        and is_tracing()
    ):
        raise ValueError("firth=True cannot run under jit, vmap or grad. A small alpha also keeps a fit finite.")
    if read_flag(multilabel, "multilabel"):
        return fit_multilabel(X, y, options, init, run, progress)
    if is_tracing():
        return fit_traced(X, y, options, init, run)
    with step_counter(progress, "jl.fit"):
        return fit_data(read_data(X, y, **options), init, run, firth)


def fit_data(data: Data, init: Any, run: custom.RunOptions, firth: bool = False) -> Fit:
    """Fit data that have been checked, with the warnings and errors of `jl.fit`."""
    init, tol, budget = None if init is None else read_init(init, data), run.tol, run.max_steps
    with in_float64(debuggable=run.optimizer is not None):
        if firth:
            answer = fit_firth(data, tol, budget)[0]
        elif run.optimizer is None:
            answer = fit_any(data, init, tol, budget, bool(run.tracking.history_length))
        else:
            answer = custom.fit_with_optimizer(data, init, run)
        if run.optimizer is None:
            answer = checked(data, answer, tol, budget)
    result = to_fit(answer, data)
    if answer.unconfirmed:
        warnings.warn(
            f"{_UNCONFIRMED} Columns involved: {listing(result.separating or ())}.", SeparationWarning, stacklevel=3
        )
        return result
    report_trouble(result, data, tol, budget != default.MAX_STEPS and result.steps >= budget, 4, run)
    return result


def report_trouble(
    result: Fit,
    data: Data,
    tol: float | None,
    spent_own_budget: bool,
    stacklevel: int,
    run: custom.RunOptions | None = None,
) -> None:
    """Report a fit that did not converge.

    Warn where the data or the caller's settings are the cause, and raise where the default solver is.
    """
    if result.status is Status.SEPARATED:
        warnings.warn(separation_message(result, data), SeparationWarning, stacklevel=stacklevel)
    elif result.status is Status.ROUNDED:
        terms = np.abs(np.asarray(result.coef).T * robust_scaling(data).centre).reshape(-1, data.X.shape[1])
        column = data.X.name(terms.max(axis=0).argmax())
        message = f"The coefficients are right, but {result.status.message}. It is column {column!r}."
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
    elif falls_short(result.status, tol):
        too_tight, own_optimizer = tol is not None and tol < data.tolerance, bool(run and run.optimizer)
        steps = f"{result.steps:,} step{'s' * (result.steps != 1)}"
        message = f"The fit stopped after {steps}, at a best cost of {result.cost:.10g}: "
        message += _cause(result, data, too_tight, own_optimizer, bool(run and run.batch_size))
        if not (own_optimizer or too_tight or spent_own_budget):
            raise ConvergenceError(f"{message} The last iterate is this error's .fit.", result)
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)


def _read_run(
    optimizer: Any, tol: Any, max_steps: Any, history: bool, batch_size: Any, seed: Any, record: Any, keep: Any
) -> custom.RunOptions:
    if optimizer is not None:
        require_optimizer(optimizer)
    elif batch_size is not None or record is not None or keep != "best":
        name = "batch_size" if batch_size is not None else "keep" if record is None else "record"
        raise ValueError(f"{name} needs an optimizer, such as optimizer=optax.adam(0.01).")
    batch_size = None if batch_size is None else read_count(batch_size, "batch_size", 1)
    usual = default.MAX_STEPS if optimizer is None else custom.MAX_EPOCHS if batch_size else custom.MAX_STEPS
    tol, budget = read_budget(tol, max_steps, usual, history)
    if optimizer is not None and not is_traced(seed):
        read_seed(seed)
    return custom.RunOptions(optimizer, tol, budget, read_tracking(history, record, keep, budget), batch_size, seed)


def _read_firth(firth: Any, **others: Any) -> bool:
    if read_flag(firth, "firth") and (given := [name for name, value in others.items() if value is not None]):
        raise ValueError(f"firth=True has a solver of its own, which takes no {' or '.join(given)}.")
    return bool(firth)


def _require_static(**options: Any) -> None:
    for name, value in options.items():
        if is_traced(value):
            raise ValueError(f"{name} cannot be traced. Set it with functools.partial, or list it in static_argnames.")


def require_concrete(name: str) -> None:
    if is_tracing():
        raise ValueError(f"{name} cannot run under jit, vmap or grad. jl.fit can.")


def separation_message(result: Fit, data: Data) -> str:
    if len(empty := data.labels.classes[data.labels.totals == 0]):
        return f"No row has the class {listing(empty)}, so no finite optimum exists; leave it out of classes, and of y."
    if not data.loss.is_likelihood:
        return f"This loss has no finite minimum here; set alpha. Columns involved: {listing(result.separating or ())}."
    idle = " Without alpha, l1_ratio does nothing." * bool(result.l1_ratio and not result.alpha)
    firth = ", or use firth=True in jl.fit or jl.infer" * bool(
        data.penalty.is_unpenalised.all() and not data.penalty.is_bounded.any() and data.loss.is_logistic
    )
    return f"{result.status.message.capitalize()}{firth}. Columns involved: {listing(result.separating or ())}.{idle}"


def _cause(result: Fit, data: Data, too_tight: bool, own_optimizer: bool, batched: bool) -> str:
    if result.status is Status.STALLED and too_tight:
        return "rounding allows no more progress; loosen tol."
    if result.status is not Status.MAX_STEPS or not own_optimizer:
        return f"{result.status.message}."
    noise = " On mini-batches a constant learning rate never settles: let it decay, or loosen tol." * batched
    separation = " If the classes are separated there is no optimum, and the default solver will say so."
    return f"{result.status.message}.{noise}{separation * bool(data.can_separate)}"
