"""`jaxlogit.formula.logit`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxlogit as jl
from jaxlogit.formula import logit


def survey(n=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": rng.uniform(20, 70, n), "rank": rng.integers(1, 4, n), "town": rng.choice(["a", "b"], n)}
    )
    frame["won"] = 1 * (frame.age / 20 - frame["rank"] + rng.logistic(size=n) > 0)
    return frame.assign(weight=rng.integers(1, 4, n), shift=rng.normal(size=n) / 4, firm=rng.integers(30, size=n))


FRAME = survey()


@pytest.mark.parametrize("n", [200, 1200])
def test_terms_and_marginal_effects_match_statsmodels(n):
    frame, formula = survey(n), "won ~ C(rank) * town + np.log(age) + bs(shift, df=4)"
    table, theirs = logit(formula, frame), smf.logit(formula, frame).fit(disp=0)
    assert_allclose(np.sort(table.z), np.sort(theirs.tvalues), rtol=1e-6)
    assert_allclose(table.predict_proba(frame[5:1:-1]), theirs.predict(frame[5:1:-1]), rtol=1e-7)
    smaller = smf.logit(formula.replace("*", "+"), frame).fit(disp=0)
    assert_allclose(table.lr_test("C(rank):town")[:2], [2 * (theirs.llf - smaller.llf), 2], rtol=1e-6)
    effects = table.marginal_effects().to_frame().estimate
    means = [
        theirs.predict(frame.assign(**to)).mean() for to in ({"rank": 3}, {"rank": 1}, {"age": frame.age + 1e-5}, {})
    ]
    assert_allclose(effects[["rank: 3 - 1", "age"]], [means[0] - means[1], (means[2] - means[3]) / 1e-5], rtol=1e-4)


def test_effects_of_plain_columns_are_those_of_infer():
    by_formula, by_columns = logit("rank ~ age + shift", FRAME), jl.infer(FRAME[["age", "shift"]], FRAME["rank"])
    pd.testing.assert_frame_equal(by_formula.marginal_effects().to_frame(), by_columns.marginal_effects().to_frame())


@pytest.mark.parametrize("kind", ["pandas", "nullable", "polars"])
def test_missing_values_drop_rows_and_keep_the_rest_aligned(kind):
    holes = FRAME.assign(won=np.where(FRAME.won, "yes", "no"), unused=np.nan).set_axis([7] * 200)
    for row, name in enumerate(["won", "age", "town", "weight", "shift", "firm"]):
        holes[name] = holes[name].mask(np.arange(200) == row)
    holes.iloc[0, holes.columns.get_loc("town")] = "only in a dropped row"
    frame = {
        "pandas": holes.astype({"town": "category"}),
        "nullable": holes.convert_dtypes(),
        "polars": pl.DataFrame({name: [None if pd.isna(v) else v for v in column] for name, column in holes.items()}),
    }[kind]
    options = {"sample_weight": "weight", "weight_kind": "frequency", "offset": "shift", "cluster": "firm"}
    table, rest = pickle.loads(pickle.dumps(logit("won ~ age + town", frame, **options))), FRAME[6:]
    options |= {name: rest[options[name]] for name in ("sample_weight", "offset", "cluster")}
    expected = jl.infer(np.column_stack([rest.age, rest.town == "b"]), rest.won, **options)
    assert_allclose(table.to_frame(), expected.to_frame(), rtol=1e-8)
    assert "6 rows dropped" in str(table) and "the event is 'yes'" in str(table) and table.n_dropped == 6
    assert np.isnan(table.predict_proba(frame[1:7])).tolist() == [True, True, False, True, False, False]
    assert table.predict(frame[1:3]).tolist() == [None, None]
    with pytest.raises(ValueError, match="'town' has a level that the fit did not see: 'only in a dropped row'"):
        table.predict(frame)


def test_counts_wildcards_and_quoted_names():
    counts = (
        FRAME.groupby(["rank", "town"], as_index=False)
        .won.agg(["sum", "size"])
        .set_axis(["my rank", "town", "k", "n"], axis=1)
    )
    table = logit("cbind(k, n - k) ~ C(`my rank`) + town", counts)
    assert_allclose(table.to_frame(), logit("won ~ C(rank) + town", FRAME).to_frame(), rtol=1e-7)
    assert logit("I(won > 0) ~ . - 1", FRAME[["won", "age", "firm"]], cluster="firm").terms == ("age",)
    assert logit("won ~ half(age)", FRAME, context={"half": lambda x: x / 2}).predict(FRAME[:1]).shape == (1,)


def test_narrow_numbers_do_not_overflow():
    whole = FRAME.assign(age=FRAME.age.round(), C=1)
    narrow, formula = (
        whole.astype({"age": "int8", "firm": "int8", "rank": "uint8"}),
        "won ~ age * firm + I(age**2) + C(rank)",
    )
    table = logit(formula, whole)
    pd.testing.assert_frame_equal(logit(formula, narrow).to_frame(), table.to_frame())
    assert_allclose(table.predict_proba(narrow), table.predict_proba(whole))


@pytest.mark.parametrize("term", ["I(age > 40.5)", "I(firm > 0)", "np.sqrt(firm)", "I(day.dt.month)"])
def test_no_marginal_effect_where_there_is_no_derivative(term):
    frame = FRAME.assign(band=pd.cut(FRAME["shift"], [-9, 0, 9]), day=pd.date_range("2020", periods=200))
    table = logit(f"won ~ {term} + band", frame)
    with pytest.raises(ValueError, match="no derivative"):
        table.marginal_effects()
    assert np.sign(table.marginal_effects("band").estimate) == np.sign(table.estimate[2])


@pytest.mark.parametrize("term", ["I(age - age.mean())", "I(age > np.median(age))"])
def test_a_term_that_depends_on_other_rows_cannot_predict(term):
    with pytest.raises(ValueError, match="depends on other rows"):
        logit(f"won ~ {term}", FRAME).predict(FRAME[:5])


@pytest.mark.parametrize("firth", [False, True])
def test_tests_of_aliased_terms_compare_whole_models(firth):
    tables = [logit(f"won ~ {terms}", FRAME, firth=firth) for terms in ("rank + C(rank)", "C(rank) + rank")]
    for test in ("lr_test", "wald_test"):
        found = [getattr(table, test)("C(rank)") for table in tables]
        assert_allclose(*found, rtol=1e-6)
        assert found[0].df == 1
    if not firth:
        assert_allclose(tables[1].lr_test("C(rank)")[0], logit("won ~ rank", FRAME).deviance - tables[1].deviance)
    with pytest.raises(ValueError, match="nothing to test"):
        tables[0].lr_test("rank")


def test_an_empty_cell_has_no_interval_and_no_effect():
    table = logit("won ~ town * C(rank)", FRAME[(FRAME.town == "a") | (FRAME["rank"] < 3)])
    assert np.isnan(table.predict_interval(pd.DataFrame({"town": ["a", "b"], "rank": 3})).lower).tolist() == [
        False,
        True,
    ]
    assert table.marginal_effects().to_frame().std_err.dropna().index.tolist() == ["rank: 2 - 1"]
    assert table.lr_test("C(rank):town").df == 1


def test_a_penalty_gives_estimates_without_errors():
    found = logit("won ~ age + town", FRAME, alpha=5.0, sample_weight="weight")
    exact = jl.fit(np.column_stack([FRAME.age, FRAME.town == "b"]), FRAME.won, alpha=5.0, sample_weight=FRAME.weight)
    assert_allclose(found.to_frame().estimate, [exact.intercept, *exact.coef])
    with pytest.raises(AttributeError, match=r"jl\.bootstrap"):
        found.p_value  # noqa: B018


def test_a_factor_with_many_levels_stays_sparse():
    frame = pd.DataFrame({"store": np.arange(3000) // 10, "sold": np.arange(3000) % 10 <= np.arange(3000) // 10 % 7})
    table, share = logit("sold ~ C(store) - 1", frame), (np.arange(300) % 7 + 1) / 10
    assert scipy.sparse.issparse(table._plain.terms.matrix)
    assert_allclose([table.odds_ratio, table.std_err**-2], [share / (1 - share), 10 * share * (1 - share)], rtol=1e-8)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("won ~ agee", {}, "agee"),
        ("age + town", {}, "an outcome"),
        ("won ~ age + offset(shift)", {}, "offset="),
        ("won ~ age +", {}, "cannot be read"),
        ("won ~ np.log(shift)", {}, r"NaN.*np\.log\(shift\)"),
        ("won ~ age", {"cluster": FRAME.firm}, "name of a column"),
        ("won ~ age", {"cluster": "frim"}, "no column 'frim'"),
        ("won ~ age", {"cluster": "firm", "alpha": 1.0}, "jl.bootstrap"),
    ],
)
def test_bad_formulas(formula, options, message):
    with pytest.raises(ValueError, match=message):
        logit(formula, FRAME, **options)
