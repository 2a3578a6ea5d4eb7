"""The results of fits: parameters that predict for the caller's kind of data."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit import model
from jaxlogit.inputs.arrays import on_device, read_floats
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import Features, SparseFeatures, listing, read_features
from jaxlogit.inputs.reading import read_row_labels, require_same_row_order
from jaxlogit.inputs.recoding import threshold_names
from jaxlogit.losses import LINKS, Loss
from jaxlogit.model import Params
from jaxlogit.optim.loop import History
from jaxlogit.penalties import group_sums
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import link_probabilities, to_probabilities
from jaxlogit.status import Status
from jaxlogit.tracing import is_traced, is_tracing, namespace

_SHOWN_TERMS = 12
_SHOWN_CLASSES = 6


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A Classifier holds parameters, with what is needed to apply them to the caller's kind of data."""

    params: Params
    classes: np.ndarray
    feature_names: tuple[Hashable, ...] | None
    has_offset: bool
    steps: Any
    status: Any
    _anchor: tuple[float, ...] | None = field(default=None, kw_only=True)  # a point amid the rows,
    _level: Any = field(default=None, kw_only=True)  # and the scores there, from which float32 can get the others

    @property
    def coef(self) -> Any:
        return self.params.coef

    @property
    def intercept(self) -> Any:
        return self.params.intercept

    @property
    def converged(self) -> Any:
        """The fit has converged if `status` is `CONVERGED`."""
        return self.status == Status.CONVERGED

    @property
    def terms(self) -> tuple[Hashable, ...]:
        """The terms are named in order: the intercept, and then each column."""
        n_columns = self.coef.shape[len(self._lanes)]
        return *self._intercept_names, *(self.feature_names or (f"x{column}" for column in range(n_columns)))

    @property
    def _intercept_names(self) -> tuple[str, ...]:
        return ("(intercept)" if "intercept" in (self.feature_names or ()) else "intercept",)

    @property
    def _intercept_rows(self) -> list[tuple[str, Any]]:
        return [("intercept", np.ravel(self.intercept))]

    @property
    def _lanes(self) -> tuple[int, ...]:
        """The lanes are the leading axes that `vmap` has added."""
        return np.shape(self.status)

    def scores(self, X: Any, *, offset: Any = None) -> Any:
        """Return x·w + b + offset for each row: (n,), or (n, K). A dataframe's columns are matched by name."""
        X = on_device(X)
        if self.has_offset and offset is None:
            raise ValueError("The fit had an offset, so prediction needs offset= too. Pass offset=0 for none.")
        if len(self._lanes) == 1 and self.coef.ndim == 2 and np.shape(offset)[1:] == self._lanes:  # one for each label
            return self.scores(X, offset=0) + (offset if isinstance(offset, jax.Array) else np.asarray(offset)).T
        if isinstance(X, jax.Array) and is_tracing():
            return self._by_lane(X, offset)
        features, offset = self.read_rows(X, offset)
        is_on_host = isinstance(self.coef, np.ndarray) and not isinstance(X, jax.Array) and not self._anchor
        if self._lanes and is_on_host and not is_traced(offset):  # in float64, as for a single fit
            return _scores_of_lanes(self.params, self._lanes, features, offset)
        if self._lanes or self._anchor or is_traced((self.params, offset)):
            if not isinstance(X, jax.Array):
                features.require_finite()
                X = (
                    features.by_row
                    if isinstance(features, SparseFeatures)
                    else features.rows(slice(0, features.shape[0]))
                )
            return self._by_lane(X, offset)
        if isinstance(X, jax.Array):
            s: Any = _scores_in_place(self.params, X, features, offset)
        else:
            s = features.product(np.asarray(self.coef, np.float64))
            s += np.asarray(self.intercept) if offset is None else np.asarray(self.intercept) + offset
        with np.errstate(all="ignore"):
            if np.isfinite(float(s.sum())):
                return s
        features.require_finite()
        return _without_overflow(s, self.params, features)

    def read_rows(self, X: Any, offset: Any) -> tuple[Features, np.ndarray | None]:
        """Read new rows and their offset, and check them against the fit."""
        require_same_row_order(X, offset=offset)
        features = read_features(X, self.feature_names)
        if features.shape[1] != (n_columns := self.coef.shape[len(self._lanes)]):
            raise ValueError(f"X has {features.shape[1]} columns, but the fit had {n_columns}.")
        if offset is not None and not is_traced(offset):
            own = features.spread.own(offset) if features.spread else offset
            offset = read_floats(own, "offset", (features.shape[0], *self.coef.shape[len(self._lanes) + 1 :]))
        return features, offset

    def _by_lane(self, X: Any, offset: Any) -> jax.Array:
        params = self.params
        if self._anchor and not hasattr(X, "tocsr"):
            X, params = X - np.array([self._anchor]), Params(self.coef, self._level)
        function: Any = partial(model.scores, X=X, offset=offset)
        for _ in self._lanes:
            function = jax.vmap(function)
        return function(params)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the label of each row, one of `classes`: shape (n,)."""
        s = self.scores(X, offset=offset)
        return self._labels_of(s, (s >= 0).astype(np.int32) if len(self.classes) == 2 else s.argmax(axis=-1))

    def _labels_of(self, s: Any, index: Any) -> Any:
        if isinstance(s, jax.Array) and self.classes.dtype.kind in "biuf":
            labels = jnp.asarray(self.classes)
            if isinstance(s, jax.core.Tracer) or np.array_equal(labels, self.classes):  # 32 bits may not hold them
                return _labelled(labels, index)
        if is_traced(s):
            raise ValueError("Labels that are no numbers cannot be traced. Use predict_proba, or predict afterwards.")
        return self.classes[np.asarray(index)]

    def describe_classes(self) -> str:
        """Return the line of a summary that names the classes, and the event."""
        event = f" (the event is {listing(self.classes[1:])})" if len(self.classes) == 2 else ""
        return f"classes: {listing(self.classes)}{event}"

    def _summary(self, headline: str, *notes: str) -> str:
        lines = [headline, *notes, self.describe_classes()]
        coef = np.asarray(self.coef).reshape(len(self.coef), np.size(self.intercept))
        shown = np.flatnonzero(coef.any(axis=1)) if len(coef) > _SHOWN_TERMS else np.arange(len(coef))
        n_used, shown = len(shown), shown[:_SHOWN_TERMS]
        names = [str(self.feature_names[column]) if self.feature_names else f"x{column}" for column in shown]
        table = [["", *map(str, self.classes[:_SHOWN_CLASSES])]] if self.coef.ndim == 2 else []
        for name, row in [*self._intercept_rows, *zip(names, coef[shown], strict=True)]:
            table.append([name, *(f"{value:.6g}" for value in row[:_SHOWN_CLASSES])])
        lines += aligned(table)
        if len(coef) > _SHOWN_TERMS or len(self.classes) > _SHOWN_CLASSES:
            used = f", and {n_used:,} columns are not 0" if n_used < len(coef) else ""
            lines.append(f"  ... coef has shape {self.coef.shape}{used}")
        return "\n".join(lines)


_device_scores = jax.jit(model.scores)


def _scores_of_lanes(params: Params, lanes: tuple[int, ...], features: Features, offset: Any) -> np.ndarray:
    by_column = np.moveaxis(params.coef, len(lanes), 0).astype(np.float64)
    s = features.product(by_column.reshape(len(by_column), -1)).reshape(-1, *by_column.shape[1:]) + params.intercept
    if not np.isfinite(s).all():
        features.require_finite()
    return np.ascontiguousarray(np.moveaxis(s, 0, len(lanes))) + (0 if offset is None else offset)


def _without_overflow(scores: Any, params: Params, features: Features) -> Any:
    """Shrink the scores that overflowed to within the dtype's range, keeping their signs and their order in a row."""
    mended, most = np.array(scores, np.float64), float(np.finfo(scores.dtype).max) / 4
    table, coef = mended.reshape(len(mended), -1), np.asarray(params.coef, np.float64)
    rows = np.flatnonzero(~np.isfinite(table).all(axis=1))
    if not (len(rows) and np.isfinite(coef).all()):
        return scores
    coef = coef.reshape(len(coef), -1) / np.abs(coef).max(initial=1)
    for part, X in features.take(rows).blocks(len(rows)):
        shrunk = (X * 2.0**-64) @ coef
        table[rows[part]] = most * (shrunk / np.abs(shrunk).max(axis=1, keepdims=True, initial=1e-300))
    return jax.device_put(mended.astype(scores.dtype), scores.sharding) if isinstance(scores, jax.Array) else mended


def _labelled(labels: jax.Array, index: Any) -> jax.Array:
    """Return `labels[index]`, sharded like the index. Plain indexing would need to be told how to shard it."""
    sharding = jax.typeof(index).sharding
    return labels.at[index].get(out_sharding=sharding if any(sharding.spec) else None)


def _scores_in_place(params: Params, X: jax.Array, features: Features, offset: np.ndarray | None) -> jax.Array:
    if not (isinstance(params.coef, jax.Array) and params.coef.sharding.device_set == X.sharding.device_set):
        params = jax.device_get(params)  # the fit was made elsewhere
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    with jax.enable_x64(True) if X.dtype.itemsize == 8 else nullcontext():
        placed = features.spread.place(offset) if features.spread and offset is not None else offset
        s = _device_scores(params, X, offset=placed)
        return s.astype(dtype) if s.dtype.itemsize > dtype.itemsize else s


def classifier_fields(answer: Answer, data: Data) -> dict[str, Any]:
    """Return the fields of a `Classifier` for that answer.

    Call it outside the 64-bit scope, so that JAX results get the caller's float type.
    """
    return {
        "params": data.deliver(answer.params),
        "classes": data.observed.labels.classes.copy(),
        "feature_names": data.observed.X.names,
        "has_offset": data.observed.offset is not None,
        "steps": answer.steps,
        "status": answer.status,
    }


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Classifier):
    """A Fit holds the result of `jl.fit`, and predicts for new rows.

    `coef` is (p,) and `intercept` a scalar for two classes; (p, K) and (K,) for more, in the order of `classes`.
    `aliased` and `separating` list columns, by name for a dataframe and by position otherwise. An ordinal fit
    has `thresholds`, (K − 1,), beside a `coef` of (p,). A conditional one lists its `uninformative_strata`.

    It is a pytree. From `jit`, `vmap` or `grad` its numbers and `status` are JAX arrays, and those two lists are None.
    `vmap` puts its axis in front of each, and of the predictions. `fits[j]` is one fit of such a batch.

    >>> fit = jl.fit([[0.0], [0.0], [0.0], [1.0], [1.0], [1.0]], ["no", "no", "yes", "no", "yes", "yes"])
    >>> print(fit)  # doctest: +ELLIPSIS
    Logistic regression on 6 rows, alpha = 0: CONVERGED after ... steps, cost 3.8190850...
    classes: 'no', 'yes' (the event is 'yes')
      intercept  -0.693147
      x0           1.38629
    >>> fit.predict([[1.0]]).tolist(), fit.predict_proba([[1.0]]).round(4).tolist()
    (['yes'], [0.6667])
    """

    cost: Any
    alpha: Any
    l1_ratio: Any
    n_rows: int
    history: History | None
    aliased: tuple[Hashable, ...] | None
    separating: tuple[Hashable, ...] | None
    thresholds: Any = field(default=None, kw_only=True)
    link: Loss | None = field(default=None, kw_only=True)  # the loss, if it has probabilities of its own
    uninformative_strata: tuple[Hashable, ...] | None = field(default=None, kw_only=True)  # None without strata
    recorded: Any = field(default=None, kw_only=True)

    def predict_proba(self, X: Any, *, offset: Any = None, strata: Any = None) -> Any:
        """Return the probability of the event, shape (n,); or of each class or level, shape (n, K).

        A conditional fit needs the rows' `strata`, and gives each row's chance of being the one event in its stratum.
        """
        if (strata is None) != (self.uninformative_strata is None):
            needs = "predicts only within strata: pass strata=" if strata is None else "had no strata: leave them out"
            raise ValueError(f"The fit {needs}.")
        s = self.scores(X, offset=offset)
        if strata is not None:
            return _within_strata(s, read_row_labels(strata, "strata", X, s.shape[-1])[1])
        return self.probabilities_of(s)

    def probabilities_of(self, s: Any) -> Any:
        """Turn scores into probabilities. NumPy's may be overwritten."""
        if self.thresholds is not None:
            xp = namespace(s, self.thresholds)
            return xp.moveaxis(
                xp.exp(model.level_logs(s[None] - xp.moveaxis(self.thresholds, -1, 0)[..., None])), 0, -1
            )
        if self.link is not None:
            rows = s.reshape(-1, *s.shape[len(self._lanes) + 1 :])
            p = self.link.probabilities(rows) if isinstance(s, jax.Array) else link_probabilities(self.link, rows)
            return p.reshape(s.shape)
        if isinstance(s, jax.Array):
            return model.sigmoid(s) if len(self.classes) == 2 else jax.nn.softmax(s)
        return to_probabilities(s.reshape(-1, *s.shape[len(self._lanes) + 1 :])).reshape(s.shape)

    def predict(self, X: Any, *, offset: Any = None, strata: Any = None) -> Any:
        """Predict the likeliest label of each row, one of `classes`: shape (n,)."""
        if self.thresholds is None and self.link is None and self.uninformative_strata is None and strata is None:
            return super().predict(X, offset=offset)
        p = self.predict_proba(X, offset=offset, strata=strata)
        if strata is not None:  # the likeliest row of each stratum, or all that tie for it
            ids = read_row_labels(strata, "strata", X, p.shape[-1])[1]
            return self._labels_of(p, (p == _largest_within(p, ids)).astype(np.int32))
        return self._labels_of(p, p.argmax(axis=-1) if p.ndim > len(self._lanes) + 1 else (p >= 0.5).astype(np.int32))

    def __getitem__(self, index: Any) -> "Fit":
        if not self._lanes:
            raise TypeError("This is a single fit. Only a batch, from multilabel=True or vmap, can be indexed.")
        if isinstance(index, str):
            raise TypeError(f"A batch is indexed by position, as in fits[list(y.columns).index({index!r})].")
        if isinstance(index, Integral) and not -self._lanes[0] <= int(index) < self._lanes[0]:
            raise IndexError(f"The batch has {self._lanes[0]} fits, and no fit {index}.")
        fit = jax.tree.map(lambda array: array[index], self)
        return replace(fit, status=Status(int(fit.status))) if isinstance(fit.status, np.integer) else fit

    def __len__(self) -> int:
        if not self._lanes:
            raise TypeError("This is a single fit. Only a batch, from multilabel=True or vmap, has a length.")
        return self._lanes[0]

    def __bool__(self) -> bool:
        return True

    @property
    def model_name(self) -> str:
        if self.thresholds is not None or self.uninformative_strata is not None:
            return "Conditional logistic regression" if self.thresholds is None else "Ordinal logistic regression"
        named = (f"{name.capitalize()} regression" for name, link in LINKS.items() if link is self.link)
        return next(named, "Logistic regression" if self.link is None else "Regression with a link of its own")

    def describe_classes(self) -> str:
        if self.thresholds is not None:
            return f"levels, from the lowest: {listing(self.classes)}"
        lost = self.uninformative_strata
        note = lost and f"\nstrata with one outcome, which carry no information: {listing(lost)}"
        return super().describe_classes() + (note or "")

    @property
    def _intercept_names(self) -> tuple[str, ...]:
        return super()._intercept_names if self.thresholds is None else threshold_names(self.classes)

    @property
    def _intercept_rows(self) -> list[tuple[str, Any]]:
        if self.thresholds is None:
            return super()._intercept_rows if self.uninformative_strata is None else []
        return list(zip(self._intercept_names, np.reshape(self.thresholds, (-1, 1)), strict=True))[:_SHOWN_TERMS]

    def __repr__(self) -> str:
        if is_traced(self) or np.asarray(self.status).dtype.kind != "i":
            return f"Fit(coef={self.coef!r}, intercept={self.intercept!r}, status={self.status!r})"
        if self._lanes:
            lanes = " x ".join(f"{size:,}" for size in self._lanes)
            headline = f"{lanes} logistic regressions on {self.n_rows:,} rows: {tally(self.status)}"
            return f"{headline}\n{self.describe_classes()}\ncoef has shape {self.coef.shape}"
        status = Status(int(self.status))
        notes = [] if self.converged else [status.message]
        if status is Status.SEPARATED and self.separating == ():
            notes = ["an intercept has no finite optimum, as when a listed class has no rows"]
        notes += [f"separating columns: {listing(self.separating)}"] if self.separating else []
        notes += [f"aliased columns: {listing(self.aliased)}"] if self.aliased else []
        ratio = f", l1_ratio = {self.l1_ratio:g}" if self.l1_ratio else ""
        return self._summary(
            f"{self.model_name} on {self.n_rows:,} rows, alpha = {self.alpha:g}{ratio}: "
            f"{status.name} after {int(self.steps):,} steps, cost {self.cost:.10g}",
            *notes,
        )


def _largest_within(values: Any, strata: np.ndarray) -> Any:
    if isinstance(values, jax.Array):
        return jax.ops.segment_max(values.T, strata, len(strata))[strata].T
    np.maximum.at(largest := np.full(values.T.shape, -np.inf), strata, values.T)
    return largest[strata].T


def _within_strata(s: Any, strata: np.ndarray) -> Any:
    """Return the softmax of the scores over the rows of each stratum, which are along the last axis."""
    if isinstance(s, jax.Array):
        odds = jnp.exp(s - jax.lax.stop_gradient(_largest_within(s, strata)))
        return odds / group_sums(odds.T, strata).T
    odds = np.exp(s - _largest_within(s, strata))
    return odds / np.apply_along_axis(group_sums, -1, odds, strata)


_ARRAYS = "params", "cost", "steps", "status", "alpha", "l1_ratio", "history", "_level", "thresholds", "recorded"


def _flatten(fit: Fit) -> tuple[list[tuple[Any, Any]], Hashable]:
    rest = tuple((name, value) for name, value in vars(fit).items() if name not in (*_ARRAYS, "classes"))
    arrays = [(jax.tree_util.GetAttrKey(name), getattr(fit, name)) for name in _ARRAYS]
    return arrays, (tuple(fit.classes.tolist()), fit.classes.dtype, rest)


def _unflatten(static: Any, arrays: Iterable[Any]) -> Fit:
    return Fit(classes=np.array(static[0], static[1]), **dict(static[2]), **dict(zip(_ARRAYS, arrays, strict=True)))


jax.tree_util.register_pytree_with_keys(Fit, _flatten, _unflatten)


def to_fit(answer: Answer, data: Data) -> Fit:
    def names(columns: np.ndarray | None) -> tuple[Hashable, ...]:
        first = data.recoding.n_thresholds if data.recoding else 0
        return () if columns is None else tuple(map(data.X.name, columns[columns >= first]))

    params, thresholds = answer.params, None
    if data.recoding and params.coef is not None:
        params, thresholds = data.recoding.decode(params)
    return Fit(
        **classifier_fields(answer._replace(params=params), data),
        thresholds=data.deliver(thresholds),
        link=data.link,
        uninformative_strata=data.recoding.uninformative if data.recoding else None,
        recorded=answer.recorded,
        cost=answer.cost,
        alpha=data.penalty.alpha,
        l1_ratio=data.penalty.l1_ratio,
        n_rows=data.observed.n_rows,
        history=answer.history,
        aliased=names(answer.aliased),
        separating=names(answer.separating),
    )


def aligned(table: list[list[str]]) -> list[str]:
    """Format a table as indented lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]


def tally(statuses: Any) -> str:
    """Return a line that says how many fits ended with each status."""
    found, counts = np.unique(statuses, return_counts=True)
    return ", ".join(f"{count:,} {Status(status).name}" for status, count in zip(found, counts, strict=True))
