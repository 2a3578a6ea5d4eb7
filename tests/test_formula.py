"""`jaxlogit.formula.logit`."""

import pickle
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import scipy.stats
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


@pytest.mark.parametrize(
    "term", ["I(age > 40.5)", "I(abs(age - 45.5) > 9)", "I(firm > 0)", "np.sqrt(firm)", "I(day.dt.month)"]
)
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


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("won ~ age + age**2", r"I\(age\*\*2\)"),
        ("won ~ town * age^3", r"I\(age\*\*3\)"),
        ("won ~ np.log(age)^2", r"I\(np.log\(age\)\*\*2\)"),
        ("won ~ age*age", r"I\(age\*\*2\)"),
        ("won ~ I(age^2)", r"I\(age\*\*2\)"),
        ("won ~ I(won^2 / 100)", r"I\(won\*\*2 / 100\)"),
        ("won ~ I(rank > 1 & won)", "parentheses"),
        ("won ~ I(age > 30 | age < 60)", "parentheses"),
        ("won ~ I(rank==1 | rank==2)", "parentheses"),
        ("won ~ age + 1/age", r"I\(1 / x\)"),
        ("won ~ age + won", "also a term"),
        ("won ~ age > 40", r"inside I\(\)"),
        ("won ~ I(firm %% 2)", "Write %"),
        ("won ~ C(town, sum)", "contrasts"),
        ("won ~ I(town * 2)", "needs numbers.*'town' holds text"),
        ("won ~ I(town == 1)", "needs numbers"),
        ("won ~ np.log(town)", "needs numbers"),
        ("won ~ I(!won)", "~flag"),
        ("won ~ I(rank %in% c(1, 2))", "isin"),
        ("won ~ as.factor(rank)", r"C\(x\)"),
        ("won ~ ifelse(age > 40, 1, 0)", r"np\.where"),
        ("won ~ sqrt(age)", r"np\.sqrt"),
        ("won ~ log(age, 2)", r"np\.log2"),
        ("won ~ poly(age, 2, raw=TRUE)", "Write True"),
        ("won ~ age + (1 | firm)", "Random effects"),
        ("won ~ C + C(rank)", "rename the column C"),
        ("won ~ np.log(size.mm)", "backticks.*`size.mm`"),
        ("won + rank ~ age", "cbind"),
        ("cbind(rank, 2 - rank) ~ age", r"2 - rank is -1 in row 2\b"),
        ("cbind(rank) ~ age", "cbind takes"),
        ("won ~ I(2 * Age)", "no column 'Age'. Did you mean 'age'"),
        ("won ~ mine(age)", "context="),
        ("won ~ age + ) town", "cannot be read"),
        ("won ~ I(3)", "a value for each"),
        ("won ~ C(rank, levels=[1, 2])", "levels= leaves out: 3"),
        ("won ~ C(town.map({'a': 'x'}))", "has no level in"),
    ],
)
def test_a_habit_or_a_slip_gets_its_remedy(formula, message):
    frame = FRAME.assign(C=FRAME.age, **{"size.mm": FRAME.age}).assign(rank=np.arange(200) % 3 + 1)
    with pytest.raises(ValueError, match=message) as caught:
        logit(formula, frame)
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


def test_no_rows():
    with pytest.raises(ValueError, match="no rows"):
        logit("won ~ age", FRAME[:0])
    assert logit("won ~ age + town", FRAME).predict_proba(FRAME[:0]).shape == (0,)


FLAGGED = FRAME.assign(old=FRAME.age > 45, top=FRAME["rank"] == 1)
OLD, TOP = 1 * FLAGGED.old, 1 * FLAGGED.top


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(old + top)", OLD + TOP),
        ("I(old - top)", OLD - TOP),
        ("I(-old)", -OLD),
        ("I((age > 45) + rank.isin([1]) + old)", 2 * OLD + TOP),
        ("I(old + top > 1)", OLD * TOP),
        ("center(old + top)", OLD + TOP),
        ("I(~(1 * old))", 1 - OLD),
        ("I(old & ~top)", OLD * (1 - TOP)),
        ("I(old ^ top)", abs(OLD - TOP)),
        ("I((age > 45) | (rank == 1))", np.maximum(OLD, TOP)),
        ("np.where(old, 'yes', 'no')", OLD),
    ],
)
def test_flags_count_as_0_and_1(term, values):
    expected = smf.logit("won ~ values", FRAME.assign(values=values)).fit(disp=0)
    table = logit(f"won ~ {term}", FLAGGED)
    assert_allclose(table.estimate[1], expected.params["values"], 1e-7)
    assert_allclose(table.predict_proba(FLAGGED[:3]), expected.predict()[:3], 1e-7)


def test_powers_of_sums_still_cross_terms():
    assert logit("won ~ (age + town)^2", FRAME).terms == logit("won ~ age * town", FRAME).terms


GRADED = FRAME.assign(grade=pd.Categorical.from_codes(2 * FRAME["rank"] - 2, [*"edcba"], ordered=True))


@pytest.mark.parametrize(
    ("term", "is_right"),
    [
        ("I(grade.cat.codes)", True),
        ("I(grade >= 'd')", True),
        ("C(grade)", True),
        ("I(rank.astype(str) == '1')", True),
        ("hashed(town, levels=7)", True),
        ("scale(age, center=age.mean())", True),
        ("bs(age, knots=[np.median(age)])", True),
        ("I(center(age)**2)", True),
        ("C(np.digitize(age, [30, 50]))", True),
        ("I(center(age) * center(age))", False),
        ("I(town.astype('category').cat.codes)", False),
        ("I(town.map(town.value_counts()))", False),
        ("I(town == town.mode()[0])", False),
        ("I(firm.duplicated())", False),
        ("I(age.groupby(town).transform('mean'))", False),
        ("I(age.clip(upper=age.quantile(0.99)))", False),
        ("I(firm.isin(rank))", False),
        ("I(age.rank())", False),
        ("I(age.diff().fillna(0))", False),
        ("C(pd.qcut(age, 3))", False),
        ("standardised(age)", False),
    ],
)
def test_a_row_is_predicted_alike_in_any_company_or_not_at_all(term, is_right):
    table = logit(f"won ~ {term}", GRADED, context={"pd": pd, "standardised": scipy.stats.zscore}, alpha=1e-3)
    if not is_right:
        with pytest.raises(ValueError, match="depends on other rows"):
            table.predict_proba(GRADED[:1])
        return
    together = table.predict_proba(GRADED)
    assert_allclose(together.mean(), GRADED.won.mean(), 1e-7)  # as at any optimum with an intercept
    beside_a_gap = pd.concat([GRADED[:6], GRADED[:1].map(lambda _: None)]).infer_objects()
    assert_allclose(table.predict_proba(beside_a_gap), [*together[:6], np.nan])
    for row in range(6):
        assert_allclose(table.predict_proba(GRADED[row : row + 1].astype({"grade": str})), together[row])


def test_a_dependence_that_shows_only_on_new_rows_is_refused():
    table = logit("won ~ I(age.fillna(age.mean()))", FRAME)
    with pytest.raises(ValueError, match="depends on other rows"):
        table.predict(pd.DataFrame({"age": [30, np.nan, 50]}))


def filled(values):
    return values.fillna(45)


@pytest.mark.parametrize(
    ("terms", "n_dropped"),
    [
        ("I(age.fillna(45)) + I(age.isna())", 0),
        ("np.where(np.isnan(age), 45, age) + I(~age.notna())", 0),
        ("center(filled(age)) + C(age.isnull())", 0),
        ("I(age.replace(np.nan, 45)) + I(age.mul(0).add(1, fill_value=1))", 0),
        ("I(age.fillna(45)) + I(age > 45)", 40),
        ("age + I(age.fillna(0)**2)", 40),
        ("old(age)", 40),
        ("center(age.fillna(shift))", 20),
        ("I(age.fillna(shift) > 40)", 20),
    ],
)
def test_a_term_that_deals_with_missing_values_sees_them(terms, n_dropped):
    holes = FRAME.assign(age=FRAME.age.mask(FRAME.index % 5 == 0), shift=FRAME["shift"].mask(FRAME.index % 2 == 0))
    table = logit(f"won ~ {terms}", holes, context={"filled": filled, "old": lambda age: age > 45})
    predicted = table.predict_proba(holes)
    assert table.n_dropped == n_dropped == 200 - table.n_observations == np.isnan(predicted).sum()
    assert_allclose(table.predict_proba(holes[:1]), predicted[0])
    if not n_dropped:
        by_hand = holes.assign(age=holes.age.fillna(45), gap=holes.age.isna())
        assert_allclose(predicted, smf.logit("won ~ age + gap", by_hand).fit(disp=0).predict(), 1e-7)


@pytest.mark.parametrize("dtype", [object, "category", pd.CategoricalDtype(["b", "a"], ordered=True)], ids=str)
def test_missingness_as_a_level_or_as_the_outcome(dtype):
    holes = FRAME.assign(town=FRAME.town.mask(FRAME.index % 4 == 0).astype(dtype))
    shares = FRAME.won.groupby(holes.town.astype(object).fillna("none")).mean()
    table = logit("won ~ C(town.fillna('none'))", holes)
    assert_allclose(table.predict_proba(pd.DataFrame({"town": ["a", "b", None]})), shares)
    assert_allclose(logit("I(town.isna()) ~ 1", holes).odds_ratio, 1 / 3)


@pytest.mark.parametrize("outcome", ["won", "grade"])
@pytest.mark.parametrize("term", ["town", "age", "C(size)", "town:C(size)"])
def test_a_term_under_an_interaction_has_the_type_ii_test(outcome, term):
    frame = GRADED.assign(size=FRAME.firm % 3, grade=FRAME["rank"])
    whole = ["town", "age", "C(size)", "town:age", "town:C(size)"]
    kept = [other for other in whole if not set(term.split(":")) <= set(other.split(":"))]
    small, large = (smf.mnlogit(f"{outcome} ~ {' + '.join(own)}", frame).fit(disp=0) for own in (kept, [*kept, term]))
    recoded = frame.assign(town=pd.Categorical(frame.town, ["b", "a"]), size=2 - frame["size"], age=frame.age - 45)
    for firth in False, True:
        first, second = (logit(f"{outcome} ~ {' + '.join(whole)}", own, firth=firth) for own in (frame, recoded))
        assert_allclose(
            [first.lr_test(term), first.wald_test(term)], [second.lr_test(term), second.wald_test(term)], 1e-5
        )
        if not firth:
            assert_allclose(
                first.lr_test(term)[:2], [2 * (large.llf - small.llf), large.df_model - small.df_model], 1e-6
            )


@pytest.mark.parametrize("outcome", ["won", "rank"])
def test_the_effect_of_a_0_1_number_is_a_difference(outcome):
    frame = FRAME.assign(treated=1.0 * (FRAME.town == "b"))
    table = logit(f"{outcome} ~ treated + age", frame)
    flag = logit(f"{outcome} ~ treated + age", frame.astype({"treated": bool})).marginal_effects(["treated", "age"])
    means = [table.predict_proba(frame.assign(treated=value)).mean(axis=0) for value in (0, 1)]
    columns = frame[["treated", "age"]]
    for effects in (
        table.marginal_effects(["treated", "age"]),
        jl.infer(columns, frame[outcome]).marginal_effects(),
        jl.infer(scipy.sparse.csr_array(columns), frame[outcome]).marginal_effects(),
    ):
        assert_allclose([effects.estimate, effects.std_err], [flag.estimate, flag.std_err], 1e-6)
        assert_allclose(effects.estimate[0], means[1] - means[0], 1e-7)
        assert effects.is_derivative.tolist() == [False, True]
    assert "treated (difference)" in (shown := str(table.marginal_effects())) and "age (derivative)" in shown
    if outcome == "won":
        theirs = smf.logit("won ~ treated + age", frame).fit(disp=0)
        assert_allclose(flag.std_err, theirs.get_margeff(dummy=True).margeff_se, 1e-6)
        centred = logit("won ~ treated + age", frame.assign(treated=frame.treated - 0.5))
        assert_allclose(centred.marginal_effects("treated").estimate, theirs.get_margeff().margeff[0], 1e-6)


def test_counts_of_three_classes():
    rows = FRAME.assign(choice=np.array(["bus", "car", "on foot"])[FRAME["rank"] - 1], size=FRAME.firm % 4)
    counts = pd.crosstab([rows.town, rows["size"]], rows.choice).reset_index()
    expected = logit("choice ~ town + size", rows, reference="car")
    table = logit("cbind(bus, car, `on foot`) ~ town + size", counts, reference="car")
    pd.testing.assert_frame_equal(table.to_frame(), expected.to_frame(), rtol=1e-7, check_index_type=False)
    named = logit("cbind(car=car, bus=bus, other=`on foot`) ~ town + size", counts)
    assert named.classes.tolist() == ["bus", "other"]
    assert_allclose(named.estimate, expected.estimate, 1e-7)


def test_type_ii_tests_match_car():
    # f <- glm(cured == "yes" ~ town * smokes + town * dose, binomial, read.csv("stored/simulated.csv"))
    # car::Anova(f, test.statistic = "LR") and car::Anova(f, test.statistic = "Wald")
    frame = pd.read_csv(Path(__file__).with_name("stored") / "simulated.csv")
    table = logit("cured ~ town * smokes + town * dose", frame)
    ratios, walds = ([test(term) for term in table.groups] for test in (table.lr_test, table.wald_test))
    assert [test.df for test in ratios] == [test.df for test in walds] == [2, 1, 1, 2, 2]
    assert_allclose(np.array(ratios)[:, 0], [0.51133346949, 2.01832447234, 24.6710987051, 0.0944234466, 1.15404653741])
    assert_allclose(np.array(walds)[:, 0], [0.421103160, 1.94941059, 15.7784799, 0.0944597774, 1.10269165], 1e-6)


def test_names_that_differ_only_in_their_signs_have_their_own_knots():
    frame = FRAME.rename(columns={"age": "cost $", "shift": "cost %"})
    table = logit("won ~ bs(`cost $`, df=4) + bs(`cost %`, df=4)", frame)
    assert_allclose(table.log_likelihood, smf.logit("won ~ bs(age, df=4) + bs(shift, df=4)", FRAME).fit(disp=0).llf)
    with pytest.raises(ValueError, match="Rename one"):
        logit("won ~ I(center(`cost $`) * center(`cost %`))", frame)


def test_a_factor_is_the_same_under_either_spelling():
    first, second = (logit(f"won ~ age + town + age:{town}", FRAME) for town in ("town", "C(town)"))
    assert_allclose(first.lr_test("town"), second.lr_test("town"), 1e-6)


def test_a_column_in_tiny_units_has_a_derivative():
    plain, tiny = (jl.infer(FRAME[["age"]] * unit, FRAME.won).marginal_effects() for unit in (1, 1e-12))
    assert_allclose(tiny.estimate * 1e-12, plain.estimate)


def test_counts_with_gaps_and_a_column_named_self():
    frame = pd.DataFrame({"self": [0, 0, 1, 1], "cured": [10, np.nan, 5, 15], "ill": [20, 10, 10, 10]})
    assert_allclose(logit("cbind(cured.fillna(0), ill) ~ self", frame).marginal_effects().estimate, 0.5 - 0.25)


def test_classes_by_name_and_classes_that_look_like_shares():
    games = pd.DataFrame({"win": [9, 8], "loss": [1, 2], "x": [0, 1]})
    for classes in ["win", "loss"], ["loss", "win"]:
        assert logit("cbind(win, loss) ~ x", games, classes=classes).predict(games).tolist() == ["win", "win"]
    halves = logit("C(half) ~ age", FRAME.assign(half=(FRAME["rank"] - 1) / 2))
    assert_allclose(halves.estimate, logit("rank ~ age", FRAME).estimate)


def test_a_term_is_found_as_it_was_typed():
    table = logit("won ~ age + I(age**2)", FRAME)
    assert_allclose(table.wald_test("I(age**2)").statistic, table.z[2] ** 2)
