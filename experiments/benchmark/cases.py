"""A seeded grid of simulated problems, and of ways to pose them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from experiments.benchmark.families import FAMILIES
from experiments.benchmark.problems import Problem

WAYS = "fit", "jit", "dataframe", "formula", "estimator", "path", "search", "bootstrap", "infer", "stream", "predict"
KINDS = "tame", "correlated", "raw units", "heavy tails", "rare event", "nearly separable"
_ROW_ENTRIES = 30  # of a sparse X
_MOST_WORK = 1.2e8  # entries of X, times a measure of the classes and of the fits


class Case(NamedTuple):
    way: str
    rows: int
    columns: int
    classes: int
    storage: str  # "C", "Fortran", "sparse" or "one-hot"
    dtype: str
    kind: str
    penalty: str  # "none", "L2" or "L1"
    strength: float  # alpha for L2; for L1, its share of the alpha that keeps all weights at 0
    seed: int

    def __str__(self) -> str:
        strength = f"L1 at {self.strength:g} of the top" if self.penalty == "L1" else f"L2 at {self.strength:g}"
        penalty = (
            "no penalty" if self.penalty == "none" else self.penalty if self.way in ("path", "search") else strength
        )
        storage = self.storage if self.is_sparse else f"{self.storage} order"
        parts = f"{self.rows:,} x {self.columns:,}", f"{self.classes} classes", storage, self.dtype
        return ", ".join(parts if self.way == "predict" else (*parts, self.kind, penalty))

    @property
    def is_sparse(self) -> bool:
        return self.storage in ("sparse", "one-hot")

    @property
    def is_sensible(self) -> bool:
        """Whether the way suits the problem, and the peers stand a chance within seconds."""
        size, is_table = self.columns * (self.classes if self.classes > 2 else 1), self.way in ("formula", "infer")
        fits = (
            {"path": 10, "search": 40, "bootstrap": 60, "formula": 10, "infer": 4} | dict.fromkeys(FAMILIES, 10)
        ).get(self.way, 1)
        width = 5 * min(_ROW_ENTRIES, self.columns) if self.is_sparse else self.columns
        work = (self.rows * (width + 10) + 40 * self.columns) * (1 + self.classes // 10) * fits
        return (
            work <= _MOST_WORK
            and size <= 2e6
            and self.rows >= 20 * self.classes
            and (self.columns >= 30 or not self.is_sparse)
            and (self.penalty != "none" or self.rows >= 30 * size)
            and (self.penalty == "none" if is_table else self.penalty != "none" or self.way not in ("path", "search"))
            and (size <= 300 or not (is_table or self.way == "bootstrap"))
            and not (self.way in ("dataframe", "formula") and (self.is_sparse or self.columns > 3000))
            and not (self.way == "jit" and self.is_sparse)
            and (self.rows >= 1e6 or self.way != "stream")
            and (self.way not in FAMILIES or self._suits_family)
        )

    @property
    def _suits_family(self) -> bool:
        """Each of the other models is drawn where its peer applies."""
        if self.way == "multilabel":
            return self.penalty == "L2" and self.classes > 2
        has_peer = self.penalty == "L1" and self.columns >= 30 if self.way == "groups" else self.penalty == "none"
        return has_peer and self.classes == 2 and not self.is_sparse and self.kind != "rare event"

    def problem(self) -> Problem:
        rng, n, p, K = np.random.default_rng(self.seed), self.rows, self.columns, self.classes
        X = self._sparse(rng) if self.is_sparse else self._dense(rng)
        scores = X @ (rng.standard_normal((p, K)) * (np.arange(p) < 300)[:, None]).astype(X.dtype)
        scores -= np.median(scores[:1000], axis=0)
        scores *= (12 if self.kind == "nearly separable" else 1) / (np.median(np.abs(scores[:1000])) or 1)
        scores[:, 0] += (self.kind == "rare event") * (2 + np.log(min(n / 10, 1000)))
        y = (latent := scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        y[: 5 * K] = np.repeat(np.arange(K), 5)  # so that each fold has each class
        if self.kind == "raw units":
            units = 10 ** rng.uniform(-2, 4, p)
            X = X @ scipy.sparse.diags_array(units) if self.is_sparse else (X + rng.uniform(0, 10, p)) * units
        problem = Problem(X.astype(self.dtype, **{} if self.is_sparse else {"order": self.storage[0]}), y)
        if self.way in FAMILIES:
            return FAMILIES[self.way](
                problem.X, latent, np.array([self.strength * (self.penalty != "none")])
            ).labelled()
        if self.penalty == "L1":
            problem = problem.lasso_path(0.01)
            alphas = problem.alphas[::2] if self.way in ("path", "search") else self.strength * problem.alphas[:1]
        else:
            alphas = (
                np.logspace(3, -1, 10) if self.way in ("path", "search") else [self.strength * (self.penalty == "L2")]
            )
        problem = replace(problem, alphas=np.array(alphas, float))
        return problem.cross_validated() if self.way == "search" else problem

    def _dense(self, rng: np.random.Generator) -> np.ndarray:
        X = rng.standard_normal((self.rows, self.columns), np.dtype(self.dtype))
        if self.kind == "correlated":
            X += 2 * rng.standard_normal((self.rows, 3), X.dtype) @ rng.standard_normal((3, self.columns), X.dtype)
        return X * np.sqrt(2 / rng.chisquare(2, (self.rows, 1))) if self.kind == "heavy tails" else X

    def _sparse(self, rng: np.random.Generator) -> Any:
        """Columns, or each factor's levels, are used by Zipf's law."""
        n, p, each = self.rows, self.columns, min(_ROW_ENTRIES, self.columns // 6)
        levels = p // each if self.storage == "one-hot" else p
        draws = rng.random((n, each))
        draws = np.where(rng.random((n, each)) < 0.7 * (self.kind == "correlated"), draws[:, :1], draws)
        columns, values = ((levels + 1) ** draws - 1).astype(np.int32), np.ones((n, each))
        if self.storage == "one-hot":
            columns = columns * each + np.arange(each, dtype=np.int32)
        else:
            values = rng.lognormal(0, 1.5 if self.kind == "heavy tails" else 0.3, (n, each))
        X = scipy.sparse.csr_matrix((values.ravel(), columns.ravel(), np.arange(n + 1) * each), shape=(n, p))
        X.sum_duplicates()
        return X


def draw(seed: int, count: int) -> list[Case]:
    """The ways take turns, with twice as many turns for `jl.fit`. All else is drawn evenly among what is sensible."""
    rng, cases, ways = np.random.default_rng(seed), [], ("fit", *WAYS, *FAMILIES)

    def pick(*values: Any) -> Any:
        return values[rng.integers(len(values))]

    while len(cases) < count:
        shape = pick(100, 1000, 10_000, 100_000, 1_000_000, 5_000_000), pick(3, 30, 300, 3000, 100_000, 1_000_000)
        form = pick(2, 2, 10, 200), pick("C", "Fortran", "sparse", "one-hot"), pick("float32", "float64"), pick(*KINDS)
        penalty = pick("none", "L2", "L2", "L1", "L1")
        strength = pick(0.3, 0.03, 0.003) if penalty == "L1" else pick(0.01, 1.0, 100.0)
        case = Case(ways[len(cases) % len(ways)], *shape, *form, penalty, strength, int(rng.integers(2**31)))
        cases += [case] * case.is_sensible
    return cases
