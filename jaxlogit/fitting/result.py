"""What a fit returns."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlogit import model
from jaxlogit.fitting.classifier import Classifier, classifier_fields
from jaxlogit.fitting.summaries import tally
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.optim.loop import History
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.probabilities import to_probabilities
from jaxlogit.status import Status
from jaxlogit.tracing import is_traced


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Classifier):
    """The result of `jl.fit`.

    `coef` is (p,) and `intercept` a scalar for two classes; (p, K) and (K,) for more, in the order of `classes`.
    `aliased` and `separating` list columns, by name for a dataframe and by position otherwise.

    It is a pytree. From `jit`, `vmap` or `grad` its numbers and `status` are JAX arrays, and those two lists are None.
    `vmap` puts its axis in front of each, and of the predictions.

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

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """The probability of the event, shape (n,); or of each class, shape (n, K)."""
        s = self.scores(X, offset=offset)
        if isinstance(s, jax.Array):
            return model.sigmoid(s) if len(self.classes) == 2 else jax.nn.softmax(s)
        return to_probabilities(s)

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
            f"Logistic regression on {self.n_rows:,} rows, alpha = {self.alpha:g}{ratio}: "
            f"{status.name} after {int(self.steps):,} steps, cost {self.cost:.10g}",
            *notes,
        )


_ARRAYS = "params", "cost", "steps", "status", "alpha", "l1_ratio", "history", "_level"


def _flatten(fit: Fit) -> tuple[list[tuple[Any, Any]], Hashable]:
    rest = tuple((name, value) for name, value in vars(fit).items() if name not in (*_ARRAYS, "classes"))
    arrays = [(jax.tree_util.GetAttrKey(name), getattr(fit, name)) for name in _ARRAYS]
    return arrays, (tuple(fit.classes.tolist()), fit.classes.dtype, rest)


def _unflatten(static: Any, arrays: Iterable[Any]) -> Fit:
    return Fit(classes=np.array(static[0], static[1]), **dict(static[2]), **dict(zip(_ARRAYS, arrays, strict=True)))


jax.tree_util.register_pytree_with_keys(Fit, _flatten, _unflatten)


def to_fit(answer: Answer, data: Data) -> Fit:
    def names(columns: np.ndarray | None) -> tuple[Hashable, ...]:
        return () if columns is None else tuple(map(data.X.name, columns))

    return Fit(
        **classifier_fields(answer, data),
        cost=answer.cost,
        alpha=data.penalty.alpha,
        l1_ratio=data.penalty.l1_ratio,
        n_rows=data.n_rows,
        history=answer.history,
        aliased=names(answer.aliased),
        separating=names(answer.separating),
    )
