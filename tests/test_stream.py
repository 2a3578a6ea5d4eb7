import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracle import assert_optimal, assert_same_fit, kkt_residual, objective, simulate

import jaxlogit as jl
from jaxlogit.streaming import blocks, reservoir

N = 30_000
X, Y = simulate(N, 4)


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(reservoir, "MOST_ROWS", 2000)
    monkeypatch.setattr(blocks, "_MOST_ROWS", 4096)


class Batches:
    """Sorted by label, and of uneven sizes: one is empty, and one has a single row."""

    def __init__(self, X, y, *weight):
        order = np.argsort(np.asarray(y).reshape(len(y), -1)[:, 0], kind="stable")
        cuts = np.array_split(order, [0, 1, len(y) // 50, len(y) // 2])
        self.parts, self.passes = [tuple(array[rows] for array in (X, y, *weight)) for rows in cuts], 0

    def __call__(self):
        self.passes += 1
        return iter(self.parts[:: (-1) ** self.passes])


def changed(column, rows, values, labels=None):
    rows_X, y = X.copy(), Y.copy()
    rows_X[:, column] *= labels is None
    rows_X[rows, column], y[rows] = values, y[rows] if labels is None else labels
    return rows_X, y


CASES = {
    "plain": (X, Y),
    "raw units": (X * [1e-6, 1, 1e8, 1] + [0, 1.7e9, 0, 0], Y),
    "a rare column": changed(0, [5, 15_000, 29_000], 1, [0, 1, 1]),
    "a rare event": (X, 1 * (np.arange(N) % 3000 == 0)),
    "an outlier": changed(2, [77, 78], [1e6, -1e6]),
    "two timestamps": (np.column_stack([1e7 * X[:, 0] + 1.7e9, 1e7 * X[:, 0] + 1.7e9 + X[:, 2], X[:, [1, 3]]]), Y),
    "some fractions": (X, np.where(X[:, 0] > 0, Y, 0.3)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_optimum_in_a_few_passes(name):
    fit = jl.fit_stream(batches := Batches(*CASES[name]))
    assert_optimal(fit, *CASES[name], tolerance=1e-8 if name != "raw units" else 1e-7)
    assert fit.cost == pytest.approx(jl.fit(*CASES[name]).cost, rel=1e-8)
    assert batches.passes <= 8 and fit.n_rows == N


def test_the_lasso_with_weights_and_bounds():
    weight, options = np.arange(N) % 3 * 1e-3, {"alpha": 3.5, "l1_ratio": 0.9, "bounds": (None, 0.1)}
    fit, expected = jl.fit_stream(Batches(X, Y, weight), **options), jl.fit(X, Y, sample_weight=weight, **options)
    assert kkt_residual(fit, X, Y, sample_weight=weight, **options) < 1e-3 and (fit.coef == 0).any()
    assert np.array_equal(fit.coef == 0, expected.coef == 0) and fit.cost == pytest.approx(expected.cost, rel=1e-8)


def test_dataframes_with_named_classes_that_come_one_after_another():
    y = simulate(N, 4, 3)[1]
    frame, labels = pd.DataFrame(X, columns=list("abcd")), pd.Categorical.from_codes(y, ["low", "mid", "high"])
    parts = [
        (frame[y == code][list(order)], labels[y == code]) for code, order in ((2, "abcd"), (0, "dcba"), (1, "badc"))
    ]
    fit = jl.fit_stream(parts, alpha=1.0)
    assert fit.classes.tolist() == ["low", "mid", "high"] and fit.feature_names == tuple("abcd")
    assert_optimal(fit, X, y, alpha=1.0)


def test_categories_that_each_batch_has_made_for_itself_are_sorted():
    parts = [(X[:150][Y[:150] == label], pd.Categorical(Y[:150][Y[:150] == label])) for label in (1, 0)]
    assert_same_fit(jl.fit_stream(parts), jl.fit(X[:150], Y[:150]))


def test_separation_and_aliasing_are_named():
    rows, y = changed(0, [5, 15_000], 1, [1, 1])
    rows[:, 3] = rows[:, 1] - 2 * rows[:, 2]
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit_stream(Batches(rows, y))
    rest = rows[:, 0] == 0
    assert (fit.status, fit.separating, fit.aliased, fit.coef[3]) == (jl.Status.SEPARATED, (0,), (3,), 0)
    assert objective(fit, rows, y) == pytest.approx(jl.fit(rows[rest, 1:3], y[rest]).cost, rel=1e-8)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_wide_sparse_batches(l1_ratio):
    words = scipy.sparse.random_array((N, 5000), density=2e-3, rng=0).tocsr()
    y = 1 * (words @ np.sin(np.arange(5000)) + X[:, 0] > 0)
    fit = jl.fit_stream(Batches(words, y), alpha=1.0, l1_ratio=l1_ratio)
    assert fit.cost == pytest.approx(jl.fit(words, y, alpha=1.0, l1_ratio=l1_ratio).cost, rel=1e-8)
    with pytest.raises(ValueError, match="Set alpha"):
        jl.fit_stream(Batches(words, y))


def test_a_short_stream_is_fitted_in_memory_even_if_its_buffer_is_reused():
    rows, buffer = X[:150].copy(), np.empty((50, 4))
    rows[:50] = np.rint(rows[:50])

    def batches():
        yield rows[:50].astype(np.int8), Y[:50]
        for start in 50, 100:
            buffer[:] = rows[start : start + 50]
            yield buffer, Y[start : start + 50]

    assert_same_fit(jl.fit_stream(batches), jl.fit(rows, Y[:150]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_fit_resumes(error):
    whole, batches, resumed = Batches(X, Y), Batches(X, Y), Batches(X, Y)
    jl.fit_stream(whole)

    def failing():
        yield from batches()
        if batches.passes == whole.passes:
            raise error

    with pytest.raises(error) as caught:
        jl.fit_stream(failing)
    assert not caught.value.fit.converged
    assert_optimal(jl.fit_stream(resumed, init=caught.value.fit), X, Y)
    assert resumed.passes < whole.passes


def test_a_budget_that_falls_short_warns():
    with pytest.warns(jl.ConvergenceWarning):
        assert jl.fit_stream(batches := Batches(X, Y), max_steps=1).status is jl.Status.MAX_STEPS
    assert batches.passes == 3


def later(X_later, y_later, n=N):
    passes = iter([[(X[:n], Y[:n])], [(X_later, y_later)]])
    return lambda: next(passes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iter([(X, Y)]), "without calling it"),
        (lambda: [], "no rows"),
        (lambda: [X], r"batch 0: a batch must be \(X, y\)"),
        (lambda: [(X, Y), (X[:, :3], Y)], "batch 1: X has 3 columns"),
        (lambda: [(X, Y), changed(2, [9], np.nan)], "batch 1: X has a missing value .* row 9, column 2"),
        (lambda: [(X, Y), (X, Y[:9])], "batch 1: y has shape"),
        (lambda: [(X, 0 * Y)], "only one class"),
        (lambda: [(X, np.arange(N))], "identifier"),
        (lambda: [(X, Y), (X, Y.astype(str))], "mixes labels"),
        (lambda: later(X[:0], Y[:0]), "30,000 rows on the first pass, and 0"),
        (lambda: later(X, Y[::-1]), "differ from one pass"),
        (lambda: later(X, Y + 1), "differ from one pass"),
        (lambda: later(*changed(1, [9], 0.5)), "differ from one pass"),
        (lambda: later(X[:150, ::-1], Y[:150], 150), "differ from one pass"),
    ],
)
def test_bad_sources(make, message):
    with pytest.raises(ValueError, match=message):
        jl.fit_stream(make())


def test_the_sample_is_bounded_and_its_weights_add_up(monkeypatch):
    samples, sample = [], reservoir.Reservoir.sample
    monkeypatch.setattr(reservoir.Reservoir, "sample", lambda *args: samples.append(sample(*args)) or samples[-1])
    jl.fit_stream([(X[:4096], Y[:4096]), (30 * X[4096:], Y[4096:])])
    _, labels, weight = samples[0]
    assert len(weight) <= 3000
    np.testing.assert_allclose(labels.totals, np.bincount(Y), rtol=0.15)


@pytest.mark.parametrize(
    "options", [{"bounds": (0, None)}, {"alpha": 1.0, "l1_ratio": 1.0, "penalty_factor": [1, 1, 1, 0]}]
)
def test_the_budget_covers_the_search_for_separation(options):
    batches = Batches(*changed(3, [5, 6, 7], 1.0, 1))
    with pytest.warns(jl.ConvergenceWarning):
        fit = jl.fit_stream(batches, max_steps=2, **options)
    assert fit.status == jl.Status.MAX_STEPS and fit.steps == 2 and batches.passes <= 7
