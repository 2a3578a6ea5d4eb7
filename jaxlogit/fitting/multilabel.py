"""Fits to several labels on one X, which share their passes over it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.execution.jobs import Count
from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting import custom, default
from jaxlogit.fitting.dispatch import checked, fit_any
from jaxlogit.fitting.refits import Refitter, Variants
from jaxlogit.fitting.result import Fit, to_fit
from jaxlogit.fitting.traced.fit import fit_traced
from jaxlogit.inputs.arrays import read_floats, to_numpy
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing, read_features
from jaxlogit.inputs.frames import read_frame
from jaxlogit.inputs.labels import Labels
from jaxlogit.inputs.reading import read_data, read_init, require_same_row_order, with_loss
from jaxlogit.inputs.recoding import read_prior, with_prior
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.status import ConvergenceError, ConvergenceWarning, SeparationWarning, Status
from jaxlogit.tracing import in_float64, is_traced, is_tracing


def fit_multilabel(X: Any, y: Any, options: dict[str, Any], init: Any, run: custom.RunOptions, progress: Any) -> Fit:
    """Run `jl.fit` on each column of y, and return the batch of fits."""
    if is_tracing():
        return _fit_traced(X, y, options, init, run)
    if run.optimizer is not None or run.tracking.history_length:
        raise ValueError("multilabel=True takes optimizer and history only under jax.jit.")
    labels, names = read_multilabel(X, y, options)
    starts = None if init is None else [read_init(*pair) for pair in zip(_each(init, len(labels)), labels, strict=True)]
    with progress_bar(progress, len(labels), "jl.fit") as count:
        alphas = np.array([data.penalty.alpha for data in labels])
        answers = fit_together(Refitter(labels[0], None, run.tol, run.max_steps, None, alphas), labels, starts, count)
    fits = stacked_fits(list(map(to_fit, answers, labels)))
    for status in set(map(Status, fits.status)) - {Status.CONVERGED}:
        message = f"For the labels {listing(np.array(names, object)[fits.status == status])}, {status.message}."
        if status in (Status.STALLED, Status.MAX_STEPS) and run.tol is None and run.max_steps == default.MAX_STEPS:
            raise ConvergenceError(f"{message} The batch is this error's .fit.", fits)
        warnings.warn(message, SeparationWarning if status is Status.SEPARATED else ConvergenceWarning, stacklevel=3)
    return fits


def read_multilabel(X: Any, y: Any, options: dict[str, Any]) -> tuple[list[Data], Sequence[Any]]:
    """Check the arguments, and return the data for each label, and the labels' names."""
    options = _without_other_models(options)
    require_same_row_order(X, y=y, offset=options.get("offset"))
    frame, table = read_frame(y, "y"), to_numpy(y.toarray() if hasattr(y, "tocsr") else y, "y")
    _require_table(table.shape)
    table, (n, m) = read_floats(table, "y", table.shape, non_negative=True), table.shape
    names = frame.names if frame else range(m)
    if (table > 1).any():
        row, column = np.argwhere(table > 1)[0]
        raise ValueError(
            f"With multilabel=True y holds 0 and 1, but {names[column]!r} has {table[row, column]:g} in row {row}."
        )
    alpha, offset, prior = (options.pop(name, None) for name in ("alpha", "offset", "prior_mean"))
    alpha = _by_label(alpha, y)
    alphas = read_floats(0.0 if alpha is None else alpha, "alpha", (m,), non_negative=True, axis="position")
    targets = table.T.copy() if (table != np.rint(table)).any() else table.T.astype(np.int8, order="C")
    # Fractions stand in for the labels, which are checked one by one below.
    shared = read_data(X, np.full(n, 0.5), **options | {"loss": None})
    shared.require_one_device("multilabel=True")
    shared = with_loss(replace(shared, labels=shared.labels._replace(targets=targets[0])), options.get("loss"))
    if offset is not None:
        offset = read_floats(offset, "offset", (n, m) if np.ndim(offset) == 2 else (n,)).reshape(n, -1)
    if np.ndim(getattr(prior, "coef", prior)) == 2 and shared.penalty.is_bounded.any():
        raise ValueError("A prior_mean for each label cannot be combined with bounds.")
    labels = []
    for at, own_prior in enumerate(_each(prior, m)):
        own = Labels(targets[at], np.arange(2), None).reweighted(shared.weights())
        if not own.totals.all():
            raise ValueError(f"The label {names[at]!r} is {own.totals.argmax()} in every row that counts. Drop it.")
        data = replace(shared, labels=own, offset=None if offset is None else offset[:, at % offset.shape[1]]).at(
            alphas[at]
        )
        if own_prior is not None:  # each has an offset, even for a prior mean of 0
            data = with_prior(data, read_prior(own_prior, data.X, own.classes, ()))
            data = replace(data, offset=np.zeros(n) if data.offset is None else data.offset)
        labels.append(data)
    return labels, names


def _by_label(alpha: Any, y: Any) -> Any:
    """Put a pandas Series in the order of y's columns, if it names any of them."""
    if not (hasattr(alpha, "iloc") and hasattr(y, "columns") and alpha.index.isin(y.columns).any()):
        return alpha
    if lacking := [label for label in y.columns if label not in alpha.index]:
        raise ValueError(f"alpha is matched to y's columns by name, and has no value for {listing(lacking)}.")
    return alpha.loc[list(y.columns)].to_numpy()


def _without_other_models(options: dict[str, Any]) -> dict[str, Any]:
    for name in ("ordinal", "strata", "classes", "n_classes"):
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"multilabel=True fits each column of 0 and 1 by itself, and takes no {name}.")
    return dict(options)


def _require_table(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"With multilabel=True, y must have a column for each label, but has shape {shape}.")


def _each(given: Any, count: int) -> list[Any]:
    """Split a batch of fits, or their stacked parameters, by label. Anything else serves every label."""
    coef = getattr(given, "coef", given)
    if np.ndim(coef) != 2:
        return [given] * count
    if len(coef) != count:
        raise ValueError(
            f"There are weights for {len(coef)} labels, but y has {count}. Their shape is (labels, columns)."
        )
    if isinstance(given, Params):
        return list(map(Params, coef, np.broadcast_to(given.intercept, count)))
    if hasattr(given, "iloc"):
        return [given.iloc[at] for at in range(count)]
    stacked = given if isinstance(given, Fit) else to_numpy(coef, "The weights")
    return [stacked[at] for at in range(count)]


def fit_together(refitter: Refitter, labels: list[Data], starts: list[Params] | None, count: Count) -> list[Answer]:
    """Fit data that differ only in their labels, offsets and alphas."""
    queue = zip_longest(labels, starts or ())

    def draw(size: int) -> Variants:
        own = [
            Variants(data.labels.targets, None, data.offset, np.float64(data.penalty.alpha), start)
            for data, start in islice(queue, size)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts), *own)

    fits = refitter.run(draw, len(labels), count, lambda _, answer: answer.params)

    def answer(at: int, data: Data) -> Answer:
        found = fits.at(at, data.X.shape[1])
        if found.status is not Status.SEPARATED:
            return found
        with in_float64():  # the exact check needs the aliased columns, which a batch does not keep
            return checked(
                data, fit_any(data, None, refitter.tol, refitter.max_steps), refitter.tol, refitter.max_steps
            )

    return [answer(at, data) for at, data in enumerate(labels)]


def stacked_fits(fits: Sequence[Fit]) -> Fit:
    """Join fits into a batch, as `vmap` gives it."""
    alike = [replace(fit, aliased=None, separating=None) for fit in fits]
    return jax.tree.map(lambda *parts: (jnp if isinstance(parts[0], jax.Array) else np).stack(parts), *alike)


def _fit_traced(X: Any, y: Any, options: dict[str, Any], init: Any, run: custom.RunOptions) -> Fit:
    options = options | {"alpha": _by_label(options["alpha"], y)}
    options, y = _without_other_models(options), jnp.asarray(y if is_traced(y) else to_numpy(y, "y"))
    _require_table(y.shape)
    prior = getattr(options["prior_mean"], "coef", options["prior_mean"])
    if np.ndim(prior) == 2 and not is_traced((X, prior)):
        features, each = read_features(X), _each(options["prior_mean"], y.shape[1])
        prior = np.stack([read_prior(own, features, np.arange(2), ()) for own in each])
    given = {"alpha": (options["alpha"], 1), "offset": (options["offset"], 2), "prior_mean": (prior, 2)}
    own = {name: jnp.asarray(value) for name, (value, rank) in given.items() if np.ndim(value) == rank}
    own |= {"offset": own["offset"].T} if "offset" in own else {}
    starts = Params(init.coef, init.intercept) if np.ndim(getattr(init, "coef", 0)) == 2 else None

    def fit_label(y: Any, own: dict[str, Any], start: Params | None) -> Fit:
        return fit_traced(X, y, options | own, init if start is None else start, run)

    return jax.vmap(fit_label)(y.T, own, starts)
