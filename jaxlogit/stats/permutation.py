"""`jl.permutation_test`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlogit.execution.progress import progress_bar
from jaxlogit.fitting.refits import Refitter, Variants
from jaxlogit.fitting.result import Fit, tally
from jaxlogit.inputs.arrays import read_count, read_seed
from jaxlogit.inputs.data import Data, by_outcome
from jaxlogit.inputs.reading import read_row_ids
from jaxlogit.preparation.reduction import rotate
from jaxlogit.stats.study import read_study
from jaxlogit.status import ConvergenceWarning, Status

_MOST_REPEATED_ENTRIES = 2**27  # of X, once its rows are repeated by their frequencies


@dataclass(frozen=True, eq=False, repr=False)
class PermutationTest:
    """A PermutationTest holds the statistic, its null distribution and the p-value from `jl.permutation_test`.

    `statistic` is twice the cost that the columns save, which without a penalty is the likelihood-ratio statistic.
    `null` holds it for each permutation, and `status` says how those fits ended.

    >>> print(jl.permutation_test(np.arange(30)[:, None], np.arange(30) > 14, alpha=1.0, n_permutations=99))
    ... # doctest: +ELLIPSIS
    Permutation test: p = 0.01, the least that 99 permutations can give
    statistic ...
    """

    fit: Fit
    statistic: float
    null: np.ndarray
    status: np.ndarray
    p_value: float

    def __repr__(self) -> str:
        is_least = self.p_value == 1 / (1 + len(self.null))
        source = "the least that {:,} permutations can give" if is_least else "from {:,} permutations"
        return (
            f"Permutation test: p = {self.p_value:.4g}, {source.format(len(self.null))}\n"
            f"statistic {self.statistic:.6g}; permuted, median {np.median(self.null):.4g} "
            f"and largest {self.null.max():.4g} ({tally(self.status)})"
        )


def permutation_test(
    X: Any,
    y: Any,
    *,
    n_permutations: int = 1000,
    seed: Any = 0,
    strata: Any = None,
    weight_kind: str | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> PermutationTest:
    """Test whether X tells anything about y, by refitting to shuffled labels. Weights and offsets move with the labels.

    The p-value counts the data as one of the permutations, so it is never 0. `options` are those of `jl.fit`'s default
    solver, and `chunk_size` and `progress` are as for `jl.bootstrap`.

    Args:
        strata: (n,) labels. Rows are then shuffled only among those with the same one.
        weight_kind: Required with `sample_weight`. Under "frequency" the copies of a row are shuffled one by one.

    >>> jl.permutation_test(np.arange(30)[:, None], np.arange(30) > 14, alpha=1.0, n_permutations=99).p_value
    0.01
    """
    study = read_study("jl.permutation_test", X, y, weight_kind, options, progress)
    study.data.refuse_recoding("jl.permutation_test", prior_too=True)
    total, seed = read_count(n_permutations, "n_permutations", 1), read_seed(seed)
    strata = None if strata is None else read_row_ids(strata, "strata", X, study.data)
    data, rows = _exchangeable(study.data, study.weight_kind)
    draw = _shuffler(data, None if strata is None else strata[rows], seed)
    answer, fit = study.fit()
    if answer.has_aliased:
        data = data.of(answer.unaliased(np.arange(data.X.shape[1])))
    solved = rotate(data, np.array([data.penalty.alpha]), always=True)[0]
    with progress_bar(progress, total, "jl.permutation_test") as count:
        refits = Refitter(solved, None, study.tol, study.max_steps, chunk_size).run(draw, total, count)
    cost, status = refits.cost, refits.status
    baseline = study.solve(study.data.of(np.arange(0))).cost
    if (failed := (status != Status.CONVERGED) & (status != Status.SEPARATED)).any():
        message = f"Of {total:,} permutations, these count as no less extreme than the data: {tally(status[failed])}."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    # Ties count, and costs are known only to within the tolerance.
    as_extreme = failed | (cost <= answer.cost + 2 * (study.tol or data.tolerance) * baseline)
    p_value = (1 + int(as_extreme.sum())) / (1 + total)
    return PermutationTest(fit, 2 * (baseline - answer.cost), 2 * (baseline - cost), status, p_value)


def _exchangeable(data: Data, weight_kind: str | None) -> tuple[Data, np.ndarray]:
    """Return the data with one row for each unit that is shuffled, and the original row that each came from."""
    if weight_kind != "frequency":
        return by_outcome(data, None)
    if (size := data.weights().sum() * data.theta_shape[0]) > _MOST_REPEATED_ENTRIES:
        raise ValueError(
            f"Shuffling repeats each row by its frequency, which makes {size:,.0f} entries, "
            f"and the limit is {_MOST_REPEATED_ENTRIES:,}."
        )
    rows = np.repeat(np.arange(data.X.shape[0]), np.rint(data.weights()).astype(np.intp))
    return replace(data.on(rows), weight=None, labels=data.labels._replace(targets=data.labels.targets[rows])), rows


def _shuffler(data: Data, strata: np.ndarray | None, seed: int) -> Callable[[int], Variants]:
    """Return a function that draws the next `count` permutations. How the calls divide them changes nothing."""
    random, n = np.random.default_rng(seed), data.X.shape[0]
    if strata is not None and np.bincount(strata).max() < 2:
        raise ValueError("strata gives each row a label of its own, which leaves nothing to shuffle.")
    places = None if strata is None else np.argsort(np.argsort(strata, kind="stable"))

    def draw(count: int) -> Variants:
        if strata is None:
            order = random.permuted(np.broadcast_to(np.arange(n), (count, n)), axis=1)
        else:
            order = np.argsort(strata + random.random((count, n)) / 2, axis=1)[:, places]
        return Variants(
            *(None if part is None else part[order] for part in (data.labels.targets, data.weight, data.offset))  # type: ignore[arg-type]
        )

    return draw
