"""What a path and a cross-validation return."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from jaxlogit.fitting.result import Fit, aligned
from jaxlogit.inputs.features import listing
from jaxlogit.model import Params
from jaxlogit.status import Status

_SHOWN_POINTS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """A Path, the result of `jl.fit_path`, holds a fit for each of `alphas`. `path[i]` is that `jl.Fit`.

    `coef` is (alphas, p) or (alphas, p, K), and `intercept` (alphas,) or (alphas, K). `cost`, `steps`, `status`,
    `converged` and `n_nonzero`, the number of columns in use, have one entry for each alpha. `classes` and
    `feature_names` are those of every fit.

    >>> path = jl.fit_path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], alphas=[2.0, 0.5], l1_ratio=1.0)
    >>> path.n_nonzero.tolist(), path[1].predict([[3.0]]).tolist()
    ([0, 1], [1])
    """

    alphas: np.ndarray
    coef: Any
    intercept: Any
    cost: np.ndarray
    steps: np.ndarray
    status: np.ndarray
    _details: tuple[Fit, ...]  # for each point, a fit that has its classes, names and diagnosis
    thresholds: Any = None  # (alphas, K − 1), for ordinal outcomes

    @property
    def l1_ratio(self) -> float:
        return self._details[0].l1_ratio

    @property
    def classes(self) -> np.ndarray:
        return self._details[0].classes

    @property
    def feature_names(self) -> tuple[Hashable, ...] | None:
        return self._details[0].feature_names

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    @property
    def n_nonzero(self) -> np.ndarray:
        used = np.asarray(self.coef) != 0
        return np.count_nonzero(used if used.ndim == 2 else used.any(axis=2), axis=1)

    def __len__(self) -> int:
        return len(self.alphas)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Fit:
        if not isinstance(index, Integral):
            raise TypeError(f"A path takes one position, not {index!r}. For several fits, index list(path).")
        if not -len(self) <= index < len(self):
            raise IndexError(f"The path has {len(self)} points, and no point {index}.")
        return replace(
            self._details[index],
            params=Params(self.coef[index].copy(), self.intercept[index].copy()),
            thresholds=None if self.thresholds is None else self.thresholds[index].copy(),
            alpha=float(self.alphas[index]),
            cost=float(self.cost[index]),
            steps=int(self.steps[index]),
            status=Status(self.status[index]),
        )

    def predict_proba(self, X: Any, *, offset: Any = None, strata: Any = None) -> np.ndarray:
        """Predict the probabilities at every alpha: (alphas, n), or (alphas, n, K)."""
        return np.stack([fit.predict_proba(X, offset=offset, strata=strata) for fit in self])

    def predict(self, X: Any, *, offset: Any = None, strata: Any = None) -> np.ndarray:
        """Predict the classes at every alpha: (alphas, n)."""
        return np.stack([fit.predict(X, offset=offset, strata=strata) for fit in self])

    def __repr__(self) -> str:
        counts, table = self.n_nonzero, [["", "alpha", "columns", "cost", "status"]]
        for at in np.unique(np.linspace(0, len(self) - 1, _SHOWN_POINTS).round().astype(int)):
            cells = f"{self.alphas[at]:.4g}", f"{counts[at]:,}", f"{self.cost[at]:.7g}", Status(self.status[at]).name
            table.append([str(at), *cells])
        headline = f"Path of {len(self):,} fits, l1_ratio = {self.l1_ratio:g}: {self.converged.sum():,} converged"
        order = np.argsort(-self.alphas, kind="stable")
        used = np.atleast_3d(np.asarray(self.coef) != 0).any(axis=2)[order]
        columns = np.flatnonzero(used.any(axis=0))
        is_selective = bool(len(columns)) and not used[:, columns].all()
        columns = columns[np.argsort(used[:, columns].argmax(axis=0), kind="stable")]
        lead = "columns, in order of entry" if is_selective else "columns"
        return "\n".join(
            [headline, self._details[0].describe_classes(), *aligned(table), f"{lead}: {self._listed(columns)}"]
        )

    def _listed(self, columns: np.ndarray) -> str:
        names = self.feature_names
        return listing(names[column] if names else f"x{column}" for column in columns) or "none"


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """A CrossValidation holds the held-out scores from `jl.cross_validate`, and the fits that they select.

    `alphas`, `scores` and `std_err` are (alphas,), and `fold_scores` and `fold_status` (alphas, folds). For a list of
    `l1_ratios` each has that axis first. `path` is fitted to all rows at the best `l1_ratio`, and `fit` and `fit_1se`
    are its points at `alpha` and `alpha_1se`. `missing_classes` maps a fold to the classes that it could not train on.

    >>> X = [[x] for x in range(20)]
    >>> cv = jl.cross_validate(X, [x + 8 * (x % 2) > 13 for x in range(20)], alphas=[1e6, 1.0], folds=4)
    >>> cv.alpha, cv.scores.shape, cv.fold_scores.shape
    (1.0, (2,), (2, 4))
    """

    scoring: str
    l1_ratios: np.ndarray
    alphas: np.ndarray
    scores: np.ndarray
    std_err: np.ndarray
    fold_scores: np.ndarray
    fold_status: np.ndarray
    missing_classes: dict[int, tuple[Hashable, ...]]
    test_rows: list[np.ndarray]  # of each fold
    path: Path
    index: int  # of `alpha` in the path
    index_1se: int

    @property
    def l1_ratio(self) -> float:
        return self.path.l1_ratio

    @property
    def alpha(self) -> float:
        """This alpha has the best score. If several tie, it is the largest of them."""
        return float(self.path.alphas[self.index])

    @property
    def alpha_1se(self) -> float:
        """This alpha is the largest whose score is within one standard error of the best."""
        return float(self.path.alphas[self.index_1se])

    @property
    def at_edge(self) -> bool:
        """The choice is at the edge if `alpha` is the least that was tried, and could have been less."""
        return bool(0 < self.alpha == self.path.alphas.min() < self.path.alphas.max())

    @property
    def fit(self) -> Fit:
        return self.path[self.index]

    @property
    def fit_1se(self) -> Fit:
        return self.path[self.index_1se]

    def __repr__(self) -> str:
        row = self.l1_ratios.tolist().index(self.l1_ratio)
        scores, errors = np.atleast_2d(self.scores)[row], np.atleast_2d(self.std_err)[row]
        table, counts = [["", "alpha", self.scoring, "std_err", "columns"]], self.path.n_nonzero
        for name, at in (("best", self.index), ("1 se", self.index_1se)):
            table.append([name, *(f"{x[at]:.4g}" for x in (self.path.alphas, scores, errors)), f"{counts[at]:,}"])
        others = f", the best of {listing(self.l1_ratios)}" * (len(self.l1_ratios) > 1)
        lines = [f"Cross-validation, folds = {len(self.test_rows) or 'alo'}, l1_ratio = {self.l1_ratio:g}{others}"]
        notes = [f"fold {fold} has no training row of {listing(lost)}" for fold, lost in self.missing_classes.items()]
        edge = ["the best alpha is the least one tried, so a smaller one may do better"] * self.at_edge
        used = np.flatnonzero(np.atleast_2d(np.asarray(self.path.coef[self.index]).T).any(axis=0))
        kept = f"columns at the best alpha: {self.path._listed(used)}"
        return "\n".join([*lines, self.path[0].describe_classes(), *aligned(table), kept, *notes[:5], *edge])
