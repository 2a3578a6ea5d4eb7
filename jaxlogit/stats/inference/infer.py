"""`jl.infer`."""

from typing import Any

import numpy as np

from jaxlogit.diagnostics.cone import can_find_cone
from jaxlogit.estimation.reference import MOST_COEFFICIENTS, Likelihood, against, read_likelihood
from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting.firth import fit_firth
from jaxlogit.fitting.fit import report_trouble, separation_message
from jaxlogit.fitting.result import Fit, to_fit
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.inputs.reading import read_row_ids
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.scaling import converged_or_rounded, robust_scaling
from jaxlogit.stats.identification import null_directions
from jaxlogit.stats.inference.checks import RowIndex
from jaxlogit.stats.inference.covariance import estimate_covariance, read_covariance
from jaxlogit.stats.inference.estimates import PENALISED, Encoder, Estimates
from jaxlogit.stats.inference.optimum import Optimum, settle
from jaxlogit.stats.inference.table import Table, read_method
from jaxlogit.stats.intervals import read_level
from jaxlogit.stats.study import Study, read_clusters, read_study
from jaxlogit.status import ConvergenceError, Status

_VAST = 1e12  # an intercept under this has digits to spare


def infer(
    X: Any,
    y: Any,
    *,
    covariance: str | None = None,
    cluster: Any = None,
    interval: str = "wald",
    level: float = 0.95,
    reference: Any = None,
    weight_kind: str | None = None,
    firth: bool = False,
    **options: Any,
) -> Table:
    """Fit without a penalty, and give standard errors, tests and intervals. `options` are those of `jl.fit`.

    Args:
        covariance: "classical", or a sandwich: "HC0" to "HC3". By default classical, or HC0 with `cluster` or sampling
            weights.
        cluster: (n,) labels of groups whose rows may be dependent.
        interval: "wald", or "profile" for profile-likelihood intervals.
        level: The intervals' coverage.
        reference: With over two classes, the one that the others are compared with. By default the first.
        weight_kind: Required with `sample_weight`: "frequency", "trials" or "sampling".
        firth: Whether to use Firth's bias-reduced fit, which is finite under separation.

    >>> table = jl.infer([[0], [1]], [0.25, 0.5], sample_weight=[40, 40], weight_kind="trials")
    >>> table.terms, table.estimate.round(3).tolist(), table.std_err.round(3).tolist()
    (('intercept', 'x0'), [-1.099, 1.099], [0.365, 0.483])
    """
    study = read_study("jl.infer", X, y, weight_kind, options)
    if cluster is not None:
        study.data.peers.refuse("cluster=")
    clusters = None if cluster is None else read_row_ids(cluster, "cluster", X, study.data)
    observed = study.data.observed
    row_index = RowIndex.of(X, np.flatnonzero(observed.weights()), observed.X.shape[0])
    return tabulate(study, clusters, None, row_index, covariance, interval, level, reference, firth)


def tabulate(
    study: Study,
    clusters: np.ndarray | None,
    encoder: Encoder | None,
    row_index: RowIndex,
    covariance: Any,
    interval: Any,
    level: Any,
    reference: Any,
    firth: bool,
) -> Table:
    data, recoding = study.data, study.data.recoding
    if is_penalised(data) or (recoding and recoding.shift[recoding.n_thresholds :].any()):
        raise ValueError(PENALISED)
    kind = read_covariance(covariance, clusters is not None, study.weight_kind, firth, data)
    method, level, base = read_method(interval, kind), read_level(level), _read_reference(reference, data)
    clusters = (
        None
        if clusters is None
        else read_clusters(clusters, np.flatnonzero(data.weights()) if data.origins is None else data.origins, data)
    )
    if (size := data.theta_shape[0] * (len(data.labels.classes) - 1)) > MOST_COEFFICIENTS:
        raise ValueError(
            f"The table would have {size:,} estimates, and the limit is {MOST_COEFFICIENTS:,}. Use jl.fit."
        )
    if len(empty := data.labels.classes[data.labels.totals == 0]):
        raise ValueError(f"No row has the class {listing(empty)}. Leave it out of classes.")
    answer, plain, optimum = _find_optimum(study, base, firth)
    observed = None
    if recoding and (first := recoding.n_thresholds):
        optimum = optimum._replace(centre=recoding.centre, origin=np.concatenate([[0], recoding.shift]))
        observed = read_likelihood(data.observed, answer.unaliased(np.arange(first, data.X.shape[1])) - first)
    errors = estimate_covariance(optimum, kind, study.weight_kind, clusters, recoding.units if recoding else None)
    contrasts = optimum.contrasts()
    estimate, positions = contrasts @ optimum.phi.ravel(), np.arange(size).reshape(len(optimum.phi), -1).T
    estimate += 0 if optimum.origin is None else optimum.origin
    estimate[abs(contrasts).sum(axis=1) == 0] = np.nan
    if optimum.cone is None:
        params = optimum.likelihood.to_params(optimum.phi)
        status = Status.CONVERGED
        if np.abs(params.intercept).max() > _VAST or answer.status is Status.ROUNDED:
            status = converged_or_rounded(params, robust_scaling(data), data.tolerance)
        answer = answer._replace(params=params, status=status, separating=None)
    else:
        limits = optimum.cone.limits(contrasts)
        estimate, separating = estimate + limits, np.flatnonzero((limits != 0)[positions[1:]].any(axis=1))
        answer = answer._replace(status=Status.SEPARATED, separating=separating)
    report_trouble(fit := to_fit(answer, data), data, None, False, stacklevel=4)
    std_err = np.where(np.isfinite(estimate), errors.std_err(contrasts), np.nan)
    positions = _as_shown(positions, data.fit_intercept)
    named = _labelled(fit, data.fit_intercept, base, estimate[positions], encoder)
    table = Table(
        *named,
        std_err[positions],
        method,
        level,
        firth,
        study.weight_kind,
        optimum,
        errors,
        plain,
        positions,
        row_index,
        observed,
    )
    table.lower, table.p_value  # noqa: B018 (so that any trouble with the intervals shows now)
    if data.axes:
        table.deviance  # noqa: B018 (printing must not need the rows, or the other processes)
    return table


def _find_optimum(study: Study, base: int, firth: bool) -> tuple[Answer, Likelihood, Optimum]:
    data, columns = study.data, np.arange(study.data.X.shape[1])
    if firth:
        with step_counter(study.progress, "Fitting"):
            answer, plain = fit_firth(data, study.tol, study.max_steps, base)
    else:
        answer = study.solve()
        plain = read_likelihood(data, kept := answer.unaliased(columns), base)
        if np.delete(answer.params.coef, kept, axis=0).any():  # a fit to a wide table uses the aliased columns too
            coef, narrow = np.zeros_like(answer.params.coef), study.solve(data.of(kept)).params
            coef[kept] = narrow.coef
            answer = answer._replace(params=Params(coef, narrow.intercept))
    if answer.status not in (Status.CONVERGED, Status.SEPARATED, Status.ROUNDED):
        raise ConvergenceError(f"Inference needs the optimum, but {answer.status.message}.", to_fit(answer, data))
    if answer.status is Status.SEPARATED and not can_find_cone(data):
        raise ValueError(f"A table needs a finite optimum. {separation_message(to_fit(answer, data), data)}")
    optimum = settle(plain, answer.params, answer.status is Status.SEPARATED, firth)
    return answer, plain, optimum._replace(null=null_directions(data) if answer.has_aliased else None)


def estimate_only(study: Study, encoder: Encoder, reference: Any) -> Estimates:
    """Fit a penalised or bounded model, and return its estimates without standard errors."""
    base = _read_reference(reference, study.data)
    return estimates_of(study.fit()[1], encoder, study.data.fit_intercept, base)


def estimates_of(fit: Fit, encoder: Encoder, fit_intercept: bool, base: int = 0) -> Estimates:
    has_intercept = fit_intercept and fit.thresholds is None and fit.uninformative_strata is None
    estimate = _as_shown(against(fit.params, np.delete(np.arange(len(fit.classes)), base)), has_intercept)
    estimate = estimate if fit.thresholds is None else np.concatenate([fit.thresholds, estimate])
    return Estimates(*_labelled(fit, has_intercept, base, estimate, encoder))


def is_penalised(data: Data) -> bool:
    return bool(not data.penalty.is_unpenalised.all() or data.penalty.is_bounded.any())


def _as_shown(by_term: np.ndarray, has_intercept: bool) -> np.ndarray:
    return by_term[1 - has_intercept :, 0 if by_term.shape[1] == 1 else slice(None)]


def _labelled(
    fit: Fit, has_intercept: bool, base: int, estimate: np.ndarray, encoder: Encoder | None
) -> tuple[Fit, tuple[Any, ...], np.ndarray, Any, np.ndarray, Encoder | None]:
    if fit.thresholds is not None:
        return fit, fit.terms, fit.classes[-1:], None, estimate, encoder
    terms = fit.terms[1 - has_intercept :]
    return fit, terms, np.delete(fit.classes, base), fit.classes.tolist()[base], estimate, encoder


def _read_reference(reference: Any, data: Data) -> int:
    classes = data.labels.classes.tolist()
    if reference is not None:
        data.refuse_recoding("reference=")
    if reference is not None and reference not in classes:
        raise ValueError(f"reference must be one of the classes {listing(classes)}, but is {reference!r}.")
    if len(classes) == 2 and reference == classes[1]:
        raise ValueError(f"Of two classes the last is the event. To reverse them, pass classes={classes[::-1]!r}.")
    return 0 if reference is None else classes.index(reference)
