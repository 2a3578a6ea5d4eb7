"""Tables of estimates, errors and intervals, against statsmodels and firthmodels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import jaxlogit as jl
from experiments.benchmark.batches import timed
from experiments.benchmark.problems import flight_table, flights, simulated

_FORMULA = "late ~ dep_delay + distance + carrier + origin + dest + C(month) + C(hour)"


def _race(name: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], repeats: int) -> str:
    """Each gives the intervals' ends, (2, terms). The gap between them is in widths of the interval."""
    seconds, first_call, found = timed(ours, max(repeats, 3))
    their_seconds, _, expected = timed(theirs, repeats)
    with threadpool_limits(1, "blas"):
        their_seconds = min(their_seconds, timed(theirs, repeats)[0])
    widths = [np.sort(np.diff(ends, axis=0)[0]) for ends in (found, expected)]  # NaN, as for a separated term, is last
    gap = np.nanmax(np.abs(widths[1] / widths[0] - 1))
    cells = (
        f"{seconds:.3g} s",
        f"{first_call:.2g} s",
        f"{peer} {their_seconds:.3g} s",
        f"{their_seconds / seconds:.1f}x",
    )
    return f"| {name} | {' | '.join(cells)} | gap {gap:.0e} |"


def _ours(table: jl.Table, whole: bool = False) -> np.ndarray:
    _ = table.p_value, whole and str(table)
    return np.array([table.lower, table.upper])


def _theirs(model: Any, whole: bool = False) -> np.ndarray:
    result = model.fit(disp=0)
    _ = result.pvalues, whole and str(result.summary())
    return np.transpose(result.conf_int())


def _matrix(name: str, X: np.ndarray, y: np.ndarray, repeats: int, whole: bool = False) -> str:
    from statsmodels.api import Logit, add_constant

    return _race(
        name,
        lambda: _ours(jl.infer(X, y), whole),
        "statsmodels",
        lambda: _theirs(Logit(y, add_constant(X)), whole),
        repeats,
    )


def _firth(n: int, p: int) -> str:
    from firthmodels import FirthLogisticRegression

    def theirs() -> np.ndarray:
        model = FirthLogisticRegression().fit(problem.X, problem.y)
        model.lrt()
        return model.conf_int(method="pl").T

    problem = simulated(n, p)
    return _race(
        f"Firth with profile intervals, {n:,} x {p}",
        lambda: _ours(jl.infer(problem.X, problem.y, firth=True, interval="profile")),
        "firthmodels",
        theirs,
        10 if n < 1000 else 1,
    )


def report() -> Iterator[str]:
    from statsmodels.formula.api import logit as their_logit

    from jaxlogit.formula import logit

    small, large, frame = simulated(500, 10), flights(), flight_table()
    yield _matrix("500 x 10", small.X, small.y, 100)
    yield _matrix("500 x 10, printed", small.X, small.y, 30, whole=True)
    yield from (_firth(*shape) for shape in ((80, 3), (500, 10), (5000, 30)))
    yield _matrix("flights", large.X, large.y, 0)
    yield _race(
        "flights, by formula",
        lambda: _ours(logit(_FORMULA, frame)),
        "statsmodels",
        lambda: _theirs(their_logit(_FORMULA, frame)),
        0,
    )
