"""`jl.infer` against R, statsmodels and simulation."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import simulate
from scipy.special import expit

import jaxlogit as jl

R = json.loads(Path(__file__).with_name("inference_values.json").read_text())
X, Y = simulate(150, 4)
X3, Y3 = simulate(150, 4, 3)
SANDWICHES = "HC0", "HC1", "HC2", "HC3"


@pytest.mark.parametrize("name", ["plain", "trials"])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_two_classes_match_r(name, form):
    r = R[name]

    def infer(**options):
        return jl.infer(form(np.array(r["X"])), r["y"], **r["options"], **options)

    table = infer()
    for column in ("estimate", "std_err", "p_value", "deviance", "null_deviance", "aic", "bic"):
        assert_allclose(getattr(table, column), r[column], rtol=1e-7, err_msg=column)
    for kind, expected in r["sandwich"].items():
        assert_allclose(infer(covariance=kind).std_err, expected, rtol=1e-7, err_msg=kind)
    for kind, expected in r["clustered"].items():
        assert_allclose(infer(covariance=kind, cluster=r["cluster"]).std_err, expected, rtol=1e-7, err_msg=kind)
    assert_allclose(table.interval("profile"), r["profile"], atol=2e-6)  # R interpolates
    assert_allclose(table.lr_test("x0").statistic, r["without_first"], rtol=1e-7)
    assert_allclose(table.lr_test().statistic, r["null_deviance"] - r["deviance"], rtol=1e-7)
    offset = r["options"].get("offset")
    found = table.predict_interval(form(np.array(r["X"][:3])), offset=offset and offset[:3], level=0.9)
    assert_allclose(found, expit(r["link"] + np.outer([0, -1, 1], r["link_error"]) * scipy.stats.norm.ppf(0.95)), 1e-7)


def test_sampling_weights_get_a_sandwich_at_any_scale():
    r = R["sampling"]
    for scale in (1, 1e4):
        table = jl.infer(
            R["plain"]["X"], R["plain"]["y"], sample_weight=scale * np.array(r["sample_weight"]), weight_kind="sampling"
        )
        assert_allclose([table.estimate, table.std_err], [r["estimate"], r["std_err"]], rtol=1e-7)
    assert np.isnan(table.aic) and "HC0" in str(table)


def test_a_weighted_multinomial_matches_r():
    r = R["multinomial"]
    table = jl.infer(r["X"], r["y"], sample_weight=r["sample_weight"], weight_kind="frequency")
    for column in ("estimate", "std_err", "deviance", "aic"):
        assert_allclose(getattr(table, column), r[column], rtol=1e-6, err_msg=column)
    other = jl.infer(r["X"], r["y"], sample_weight=r["sample_weight"], weight_kind="frequency", reference=3)
    assert_allclose([-other.estimate[:, 0], other.std_err[:, 0]], [table.estimate[:, 1], table.std_err[:, 1]])
    assert other.classes.tolist() == [1, 2] and other.to_frame().loc[(2, "x1"), "z"] == other.z[2, 1]


@pytest.mark.parametrize("name", ["firth", "firth_multinomial"])
def test_firth_matches_brglm2(name):
    r = R[name]
    table = jl.infer(r["X"], r["y"], firth=True)
    assert_allclose([table.estimate, table.std_err], [r["estimate"], r["std_err"]], rtol=1e-6, atol=1e-9)
    assert_allclose(jl.fit(r["X"], r["y"], firth=True).coef, table.fit.coef, atol=1e-9)


def test_firth_on_a_table_with_an_empty_cell_adds_a_half():
    counts = np.array([10, 4, 0, 6])
    table = jl.infer([[0], [0], [5], [5]], [0, 1, 0, 1], sample_weight=counts, weight_kind="frequency", firth=True)
    assert_allclose(table.odds_ratio ** [1, 5], [4.5 / 10.5, 6.5 / 0.5 * 10.5 / 4.5])

    def cost(first, second):  # of the two groups' log-odds
        logs = np.log(expit([-first, first, -second, second]))
        return -(counts + 0.5) @ logs - np.log(14 * 6 * 25) / 2

    def profile(slope):
        return scipy.optimize.minimize_scalar(lambda first: cost(first, first + 5 * slope), (-2, 0), tol=1e-12).fun

    assert_allclose(table.fit.cost, profile(table.estimate[1]))
    rises = [2 * (profile(slope) - table.fit.cost) for slope in (0, *np.array(table.interval("profile"))[:, 1])]
    assert_allclose(rises, [table.lr_test().statistic, *[scipy.stats.chi2.ppf(0.95, 1)] * 2], rtol=1e-7)


@pytest.mark.parametrize(("X", "y"), [(X, Y), (X3, Y3)], ids=["two classes", "three"])
def test_frequencies_are_repeated_rows(X, y):
    counts, groups = np.random.default_rng(0).poisson(1, 150), np.arange(150) % 25
    for options in [{"interval": "profile"}, {"cluster": groups, "covariance": "HC1"}] + [
        {"covariance": k} for k in SANDWICHES
    ]:
        weighted = jl.infer(X, y, sample_weight=counts, weight_kind="frequency", **options)
        options |= {"cluster": groups.repeat(counts)} if "cluster" in options else {}
        repeated = jl.infer(X.repeat(counts, axis=0), y.repeat(counts), **options)
        pd.testing.assert_frame_equal(weighted.to_frame(), repeated.to_frame(), rtol=1e-7)
        assert_allclose([weighted.bic, weighted.mcfadden_r2], [repeated.bic, repeated.mcfadden_r2])


@pytest.mark.parametrize(("X", "y", "model"), [(X, Y, sm.Logit), (X3, Y3, sm.MNLogit)], ids=["two classes", "three"])
def test_effects_and_tests_match_statsmodels(X, y, model):
    table, theirs = jl.infer(X + 5, y), model(y, sm.add_constant(X + 5)).fit(disp=0, tol=1e-12)
    effects, expected = table.marginal_effects(), theirs.get_margeff()
    assert_allclose([effects.estimate, effects.std_err], [expected.margeff, expected.margeff_se], rtol=1e-6)
    assert_allclose(table.covariance, theirs.cov_params(), rtol=1e-6)
    assert_allclose([table.mcfadden_r2, table.lr_test().p_value], [theirs.prsquared, theirs.llr_pvalue], rtol=1e-5)
    rows = np.eye(table.estimate.size)[np.isin(np.arange(table.estimate.size) % 5, (1, 3))]
    assert_allclose(table.wald_test(["x0", "x2"]).statistic, theirs.wald_test(rows, scalar=True).statistic)
    assert table.wald_test(contrasts=rows, value=rows @ table.estimate.T.ravel()).p_value == 1
    robust = model(y, sm.add_constant(X + 5)).fit(disp=0, tol=1e-12, cov_type="HC0")
    assert_allclose(jl.infer(X + 5, y, covariance="HC0").std_err, robust.bse, rtol=1e-6)


def test_multinomial_hc3_is_the_sum_of_squared_influences():
    moves = jl.influence(X3, Y3).coef
    tables = [jl.infer(X3, Y3, covariance=kind).std_err for kind in ("HC0", "HC2", "HC3")]
    assert_allclose(tables[2][1:], np.linalg.norm(moves[..., 1:] - moves[..., :1], axis=0), rtol=1e-7)
    assert_allclose(tables[1], np.sqrt(tables[0] * tables[2]), rtol=2e-3)


def test_errors_survive_collinear_raw_units_and_float32():
    year = np.linspace(1990, 2020, 150)
    raw, centred = (jl.infer(np.column_stack([t, t**2, t**3, X[:, 0]]), Y) for t in (year, year - 2005))
    assert_allclose([raw.estimate[3:], raw.std_err[3:]], [centred.estimate[3:], centred.std_err[3:]], rtol=1e-6)
    big, y = simulate(40_000, 30)
    narrow = big.astype(np.float32)
    table, theirs = jl.infer(narrow, y), sm.Logit(y, sm.add_constant(narrow.astype(float))).fit(disp=0)
    assert_allclose([table.estimate, table.std_err], [theirs.params, theirs.bse], rtol=1e-7)


def test_intervals_cover():
    rng, hits = np.random.default_rng(0), []
    X = np.column_stack([rng.normal(size=300), rng.integers(2, size=(300, 3))])
    truth = np.array([-0.5, 0.8, 0.5, 0, -0.4])
    for _ in range(300):
        table = jl.infer(X, rng.random(300) < expit(truth[0] + X @ truth[1:]))
        hits.append([(lower < truth) & (truth < upper) for lower, upper in map(table.interval, ("wald", "profile"))])
    assert_allclose(np.mean(hits, axis=(0, 2)), 0.95, atol=0.015)


def test_a_table_is_its_own_and_shows_names_as_text():
    frame = pd.DataFrame(np.column_stack([X, X[:, 0] + X[:, 1]]), columns=["<b>a</b>", "b", "c", "d", "sum"])
    values = frame.to_numpy().copy()
    table, unnamed = jl.infer(frame, Y), jl.infer(values, Y)
    values[:] = 0
    assert unnamed.lr_test("x2") == pickle.loads(pickle.dumps(table)).lr_test("c")
    assert_allclose(table.std_err, [*jl.infer(X, Y).std_err, np.nan])
    assert table.fit.aliased == ("sum",) and "aliased" in str(table) and table.lr_test().df == 4
    assert "&lt;b&gt;a" in table._repr_html_() and "<b>" not in table._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.0}, "jl.bootstrap"),
        ({"bounds": (0, None)}, "jl.bootstrap"),
        ({"sample_weight": np.ones(150)}, "weight_kind"),
        ({"sample_weight": np.ones(150), "weight_kind": "sampling", "covariance": "classical"}, "Classical errors"),
        ({"cluster": np.arange(150) % 9, "covariance": "HC3"}, "not implemented"),
        ({"covariance": "HC1", "firth": True}, "not implemented"),
        ({"covariance": "HC1", "interval": "profile"}, "trust the likelihood"),
        ({"covariance": "HC4"}, "must be one of"),
        ({"reference": 1}, "classes="),
        ({"X": scipy.sparse.eye_array(150, 7000)}, "the limit is 6,000"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jl.infer(**{"X": X, "y": Y, **options})
