"""`jl.fit_stream`."""

from dataclasses import replace
from functools import partial
from typing import Any

from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import default
from jaxlogit.fitting.custom import RunOptions
from jaxlogit.fitting.fit import fit_data, report_trouble, require_concrete
from jaxlogit.fitting.minimize import read_budget
from jaxlogit.fitting.result import Fit, to_fit
from jaxlogit.inputs.arrays import read_flag
from jaxlogit.inputs.penalty import read_regularization, require_l1_for_groups
from jaxlogit.inputs.reading import read_init, with_loss
from jaxlogit.preparation.answers import Answer
from jaxlogit.streaming.passes import Stream, survey
from jaxlogit.streaming.solving import StreamSolver
from jaxlogit.streaming.source import Source
from jaxlogit.tracing import in_float64


def fit_stream(
    batches: Any,
    *,
    alpha: float = 0.0,
    l1_ratio: float = 0.0,
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    penalty_groups: Any = None,
    bounds: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    loss: Any = None,
    init: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Find the optimum of `jl.fit` for more rows than memory holds, in a few passes. Other arguments are as there.

    Args:
        batches: A function that yields `(X, y)` or `(X, y, weight)`, and starts afresh each time that it is called.
            Batches may have any sizes and any order, but each pass must give the same rows.
        max_steps: Each step is usually one pass, and there are two or more besides.

    Whatever ends it early, Ctrl-C or an error in `batches`, gets the attribute `.fit`: the best fit so far, to pass as
    `init=`. It has the status `MAX_STEPS`, and is None until a pass has given the cost: the second, or the third if
    columns are aliased.

    >>> jl.fit_stream(lambda: [([[0.0], [2.0]], [0, 0]), ([[1.0], [3.0]], [1, 1])]).coef.round(4).tolist()
    [0.9082]
    """
    require_concrete("jl.fit_stream")
    tol, budget = read_budget(tol, max_steps, default.MAX_STEPS, history=False)
    options = {
        "alpha": alpha,
        "l1_ratio": l1_ratio,
        "penalty_factor": penalty_factor,
        "bounds": bounds,
        "penalty_groups": penalty_groups,
    }
    fit_intercept, fit, note = read_flag(fit_intercept, "fit_intercept"), None, "first pass"
    try:
        with progress_bar(progress, None, "jl.fit_stream", " batches") as count:
            source = Source(batches, classes, n_classes, lambda done: count(done, note))
            with in_float64():
                stream, note = survey(source, partial(read_regularization, **options), fit_intercept), "second pass"
                require_l1_for_groups(stream.sample.penalty)
                stream = stream._replace(sample=with_loss(stream.sample, loss))
                if stream.is_complete:
                    stream.verify()
            if stream.is_complete:
                return _of_stream(fit_data(stream.sample, init, RunOptions(None, tol, budget)), stream)
            data = replace(stream.sample, labels=stream.sample.labels._replace(totals=stream.labels.totals))

            def keep(answer: Answer) -> None:
                nonlocal fit, note
                fit, note = (
                    _of_stream(to_fit(answer, data), stream),
                    f"step {answer.steps + 1}, cost {answer.cost:.10g}",
                )

            with in_float64():
                solver = StreamSolver(stream, data, data.tolerance if tol is None else tol, keep)
                result = _of_stream(
                    to_fit(solver.solve(None if init is None else read_init(init, data), budget), data), stream
                )
    except BaseException as error:
        if getattr(error, "fit", None) is None:
            error.fit = fit  # type: ignore[attr-defined]
        if fit is not None:
            error.add_note("The best fit so far is this exception's .fit. To go on from it, pass it as init=.")
        raise
    report_trouble(result, data, tol, max_steps is not None and result.steps >= budget, 3)
    return result


def _of_stream(fit: Fit, stream: Stream) -> Fit:
    return replace(fit, n_rows=stream.census.n_rows)
