"""A column means the same in pandas, Polars and Arrow, and to formulas, `jl.fit` and the estimators."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit as log_odds

import jaxlogit as jl
from jaxlogit.formula import logit
from jaxlogit.sklearn import LogisticRegression

# The shares of events in the three groups are 0.2, 0.5 and 0.8, which a line in k fits exactly.
K, Y = np.repeat([1, 2, 3], 10), np.concatenate([np.arange(10) < events for events in (2, 5, 8)])
SLOPE, WORDS = np.log(4), np.array(["b", "c", "a"])[K - 1]
LIBRARIES = {
    "pandas": lambda table: table.to_pandas(),
    "objects": lambda table: pd.DataFrame(table.to_pydict(), dtype=object),
    "nullable": lambda table: table.to_pandas().convert_dtypes(),
    "Arrow in pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.from_arrow,
    "Arrow": lambda table: table,
    "Arrow batch": lambda table: table.combine_chunks().to_batches()[0],
}
every_library = pytest.mark.parametrize("held", LIBRARIES.values(), ids=LIBRARIES)


def with_a_gap(values, kind=None):
    """A table whose last row lacks x."""
    column = pa.array([*values, None], kind)
    return pa.table({"x": column, "y": [*Y, True]})


@every_library
@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.float32(), pa.decimal128(6, 2)], ids=str)
def test_numbers(held, kind):
    table = with_a_gap(map(decimal.Decimal, K.tolist()) if pa.types.is_decimal(kind) else K.tolist(), kind)
    model, X = logit("y ~ x", held(table)), held(table.select(["x"])[:30])
    assert model.terms == ("intercept", "x") and model.n_dropped == 1
    fit, estimator = jl.fit(X, Y), LogisticRegression(alpha=0.0).fit(X, Y)
    assert_allclose([model.estimate[1], fit.coef[0], estimator.coef_[0, 0]], SLOPE, 1e-6)
    assert fit.feature_names == ("x",) == tuple(estimator.feature_names_in_)
    with pytest.raises(ValueError, match=r"missing value .* row 30, column 'x'"):
        jl.fit(held(table.select(["x"])), [*Y, True])


@every_library
def test_flags(held):
    table = with_a_gap((K > 1).tolist())
    model = logit("y ~ x", held(table))
    assert model.terms == ("intercept", "x") and model.n_dropped == 1
    slopes = model.estimate[1], jl.fit(held(table.select(["x"])[:30]), Y).coef[0]
    assert_allclose(slopes, log_odds(0.65) - log_odds(0.2), 1e-6)


@every_library
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), "dictionary"], ids=str)
def test_text_is_a_factor_in_sorted_order(held, kind):
    table = with_a_gap(WORDS.tolist(), None if kind == "dictionary" else kind)
    frame = held(table.set_column(0, "x", table["x"].dictionary_encode()) if kind == "dictionary" else table)
    model = logit("y ~ x", frame)
    assert_allclose(model.predict_proba(frame)[[0, 10, 20, 30]], [0.2, 0.5, 0.8, np.nan])
    is_categorical = isinstance(frame, pd.DataFrame) and frame.x.dtype == "category"  # whose order is its own
    assert model.terms[1:] == (("x[T.c]", "x[T.a]") if is_categorical else ("x[T.b]", "x[T.c]"))
    for other in LIBRARIES.values():
        assert_allclose(model.predict_proba(other(table)), model.predict_proba(frame))
    with pytest.raises(ValueError, match="column 'x' holds text or categories, such as 'b'"):
        jl.fit(frame, [*Y, True])


def test_a_declared_order_sets_the_base_and_the_event():
    ordered = pd.DataFrame({"x": pd.Categorical(WORDS, ["c", "unused", "a", "b"], ordered=True)})
    ordered["y"] = pd.Categorical(np.where(Y, "cured", "ill"), ["ill", "cured"], ordered=True)
    table = pa.table(ordered)
    enums = pl.from_arrow(table).cast({name: pl.Enum(column.cat.categories) for name, column in ordered.items()})
    for frame in ordered, table, table.to_pandas(types_mapper=pd.ArrowDtype), enums:
        model = logit("y ~ x", frame)
        assert model.terms[1:] == ("x[T.a]", "x[T.b]")
        assert_allclose(model.estimate, [0, SLOPE, -SLOPE], atol=1e-8)
        assert jl.fit(K[:, None], frame["y"]).classes.tolist() == ["ill", "cured"]


@every_library
@pytest.mark.parametrize("kind", [datetime.date, datetime.datetime])
def test_dates(held, kind):
    table = with_a_gap(kind(2000 + k, 1, 1) for k in K.tolist())
    X = held(table.select(["x"])[:30])
    for refused in lambda: logit("y ~ x", held(table)), lambda: jl.fit(X, Y), lambda: LogisticRegression().fit(X, Y):
        with pytest.raises(ValueError, match="holds times"):
            refused()
    model = logit("y ~ I(x.dt.year)", held(table))
    assert_allclose(model.estimate[1], SLOPE)
    assert model.n_dropped == 1


@every_library
def test_the_hour_is_that_of_the_zone(held):
    times = pd.to_datetime([f"2020-01-01 {7 + k}:00" for k in K]).tz_localize("Asia/Tokyo")
    model = logit("y ~ I(x.dt.hour - 9)", held(pa.table({"x": times, "y": Y})))
    assert_allclose(model.estimate, [0, SLOPE], atol=1e-8)
    assert_allclose(model.predict_proba(pd.DataFrame({"x": times[:1].tz_convert("UTC")})), 0.2)
    with pytest.raises(ValueError, match="time zone"):
        model.predict(pd.DataFrame({"x": times.tz_localize(None)}))


@every_library
@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (["0.5", "1.5", "?"], r"'x' holds numbers and also '\?'.*C\(x\)"),
        (["1", "2", " "], "numbers and also ' '"),
        (["0.5", "1.5", "<0.1"], "numbers and also '<0.1'"),
        (["0,5", "1,5", "2,5"], "numbers as text"),
        (["$1,200", "$900", "$15"], "numbers as text"),
        (["1", "2", "3"], None),
        (["1", "2", "3+"], None),
        (["1", "few", "many"], None),
    ],
)
def test_numbers_held_as_text(held, levels, message):
    frame = held(pa.table({"x": np.array(levels)[K - 1], "y": Y}))
    if message:
        with pytest.raises(ValueError, match=message):
            logit("y ~ x", frame)
    assert_allclose(logit("y ~ C(x)" if message else "y ~ x", frame).predict_proba(frame)[::10], [0.2, 0.5, 0.8])


def test_a_mark_among_objects_or_outcomes():
    mixed = pd.DataFrame({"x": pd.Series(K + 0.5, dtype=object).mask(np.arange(30) == 3, "n/a"), "y": 1 * Y, "k": K})
    for refused in (
        lambda: logit("y ~ x", mixed),
        lambda: logit("y ~ center(x)", mixed),
        lambda: jl.fit(mixed[["x"]], Y),
    ):
        with pytest.raises(ValueError, match=r"column 'x'.*'n/a'"):
            refused()
    with pytest.raises(ValueError, match=r"'y' holds numbers and also '\?'"):
        logit("y ~ k", mixed.assign(y=mixed.y.astype(str).mask(mixed.index == 3, "?")))


@pytest.mark.parametrize("names", [[0, 1], ["0", "1"]])
def test_columns_named_by_numbers(names):
    frame = pd.DataFrame(np.column_stack([np.arange(30) % 7, K]), columns=names).assign(y=Y)
    expected = jl.infer(frame[names], Y)
    for formula in "y ~ .", "y ~ `0` + `1`":
        model = logit(formula, frame)
        assert_allclose(model.estimate, expected.estimate)
        assert_allclose(model.predict_proba(frame), expected.predict_proba(frame))


def test_arrow_columns_are_matched_by_name_and_lazy_frames_refused():
    table = pa.table({"k": K, "noise": np.arange(30) % 7, "large": 2**60 + 2**40 * (np.arange(30) % 4)})
    fit = jl.fit(table, Y, alpha=1.0)
    assert_allclose(fit.predict_proba(table.select([2, 1, 0])), fit.predict_proba(table.to_pandas().to_numpy(float)))
    with pytest.raises(ValueError, match="collect"):
        jl.fit(pl.from_arrow(table).lazy(), Y)
    with pytest.raises(ValueError, match="lists or records"):
        logit("y ~ x", pa.table({"x": [[1]] * 30, "y": Y}))


@every_library
def test_a_missing_label_in_a_dictionary_is_no_class(held):
    frame = held(pa.table({"y": pa.array([*WORDS, None]).dictionary_encode()}))
    for y in frame, frame["y"]:
        with pytest.raises(ValueError, match=r"missing .* row 30"):
            jl.fit(np.arange(31)[:, None], y)


@every_library
def test_times_of_day(held):
    frame = held(with_a_gap(datetime.time(k) for k in K.tolist()))
    assert_allclose(logit("y ~ I(x.dt.hour)", frame).estimate[1], SLOPE)
    with pytest.raises(ValueError, match="holds times"):
        logit("y ~ x", frame)


def test_times_are_brought_to_the_unit_of_the_fit():
    frame = pd.DataFrame({"x": np.array(K, "datetime64[s]"), "y": Y})
    model = logit("y ~ I(x.astype('int64'))", frame)
    assert_allclose(model.predict_proba(frame.astype({"x": "datetime64[ns]"}))[::10], [0.2, 0.5, 0.8])
