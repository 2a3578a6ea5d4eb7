"""A slice of the seeded hard problems, and many fits in one process."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import random_problems
import random_tables
from oracle import simulate

import jaxlogit as jl


def faults(seeds, narrow=True):
    return [found for seed in seeds if (found := random_problems.fault(seed, narrow)[0])]


def test_no_fit_claims_an_optimum_falsely_or_misses_one():
    assert faults([*range(120), 433, 918, 1159, 1727, 1996, 4454]) == []


ONCE_WRONG = {
    "plain": [650],
    "float32 products": [40, 165, 179, 518, 704, 884, 2242, 2484, 3713],
    "sampled": [100, 579],
    "many classes": [40],
    "many columns": [74, 94, 371, 2225, 2319, 2360, 2427, 2482],
    "many terms": [3025, 3042],
    "path": [3095],
    "sparse": [50, 90],
    "streamed": [9, 57, 153, 265, 2400],
    "traced": [22, 39],
    "batched": [39],
}
ONCE_WRONG_IN_400_ROWS = {
    "plain": [13507, 14886, 101482, 361213, 862743],
    "float32 products": [20098, 20116, 20616, 21156, 21198, 21255],
    "sampled": [480696],
    "many classes": [50573, 442435],
    "many columns": [500610, 501646, 721499],
    "many terms": [42040, 42062, 42107, 42134, 580036, 580213, 580330, 1020593],
    "traced": [
        *(3038, 3168, 3265, 3351, 3377, 340154, 340726, 341829, 342003, 343865, 680825, 681190, 682324),
        *(1001253, 1160663, 1161465),
    ],
    "derivative": [3117, 3151, 460620, 462907],
    "own loss": [1100029],
    "batched": [422236, 820652],
}


@pytest.mark.parametrize("route", random_tables.ROUTES)
def test_every_route_reaches_the_scores_of_the_optimum_on_ordinary_tables(route):
    seeds = [*range(1 if route in random_tables.TRACED else 8), *ONCE_WRONG.get(route, [])]
    tables = [(seed, None) for seed in seeds] + [(seed, 400) for seed in ONCE_WRONG_IN_400_ROWS.get(route, [])]
    assert [found for seed, n in tables if (found := random_tables.fault(seed, route, n)[0])] == []


@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
@pytest.mark.parametrize("seed", range(8))
def test_bounds_with_separation_and_nearly_collinear_columns(seed):
    X, y = simulate(30, 4, 2 + seed % 2, seed)
    X[:, 1], X[:, 3] = X[:, 0] + (1e-3, 1e-7)[seed // 4] * X[:, 1], (y == 1) & (X[:, 3] > 0)
    options = {"alpha": 0, "l1_ratio": 0, "bounds": ([-np.inf, -np.inf, -0.1, 0], None)}
    fit = jl.fit(X, y, **options)
    assert fit.status is jl.Status.SEPARATED
    assert random_problems.judge(fit, X, y, options, 1e-8, 1e-9, False) is None


def test_the_judge_sees_a_score_that_is_off_at_no_visible_cost():
    X, y = simulate(2000, 4)
    X[:, 3], y[:5], options = np.arange(2000) < 5, 0, {"alpha": 1e-6, "l1_ratio": 0}
    fit = jl.fit(X, y, **options)
    assert random_problems.judge(fit, X, y, options, 1e-8) is None
    fit.coef[3] += 0.1
    assert "a score is off" in random_problems.judge(fit, X, y, options, 1e-8)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_an_intercept_that_float64_cannot_hold_is_flagged(l1_ratio):
    X, y = simulate(150, 4)
    X[:, 0] += 2.0**48  # which leaves steps of 1 / 16
    with pytest.warns(jl.ConvergenceWarning, match="subtract its mean. It is column 0"):
        fit = jl.fit(X, y, alpha=1.0, l1_ratio=l1_ratio)
    centred = jl.fit(X - X.mean(axis=0), y, alpha=1.0, l1_ratio=l1_ratio)
    assert fit.status is jl.Status.ROUNDED and centred.converged
    np.testing.assert_allclose(fit.coef, centred.coef, atol=1e-9)


def test_a_history_changes_nothing_on_the_way_to_a_distant_optimum():
    X, y, options, *_ = random_problems.draw(4454, narrow=True)
    fit = jl.fit(X, y, history=True, **options)
    assert random_problems.judge(fit, X, y, options, 1e-8) is None
    assert len(fit.history.cost) == fit.steps + 1 and np.isclose(fit.history.cost[-1], fit.cost)


def test_the_problems_that_once_went_wrong():
    assert faults([42, 77, 503, 623], narrow=False) == []


@pytest.mark.filterwarnings("ignore")
def test_the_judge_sees_a_fit_that_stops_early(monkeypatch):
    monkeypatch.setattr(jl, "fit", partial(jl.fit, tol=1e-2))
    assert len(faults(range(20))) >= 5


def test_threads_get_the_results_of_a_loop():
    def fit(seed):
        return jl.fit(*simulate(100 + 7 * seed, 4, 2 + seed % 2, seed), alpha=1.0, l1_ratio=seed % 3 / 2).coef

    with ThreadPoolExecutor(4) as pool:
        for together, alone in zip(list(pool.map(fit, range(60))), map(fit, range(60)), strict=True):
            np.testing.assert_array_equal(together, alone)
