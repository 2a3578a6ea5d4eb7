"""What follows a table, against R, `car` and `marginaleffects`."""

import json
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import log_expit
from sklearn import metrics

import jaxlogit as jl
from jaxlogit.formula import logit, logit_bootstrap, logit_cv

R = json.loads(Path(__file__).with_name("family_values.json").read_text())
FRAME = pd.DataFrame(R["infert"], index=np.arange(248) + 500).assign(treated=lambda frame: 1 * (frame.induced > 0))
CURVED = "case ~ treated * age + I(age ** 2) + education + spontaneous"
LARGE = "case ~ age + education + induced + spontaneous * parity"


@cache
def table(formula):
    return logit(formula, FRAME)


@pytest.mark.parametrize(
    ("name", "ask"),
    [
        ("at", lambda table: table.predictions(at={"age": [25, 40]})),
        ("by", lambda table: table.predictions(by="education")),
        ("difference", lambda table: table.compare("treated", by="education")),
        ("two_ages", lambda table: table.compare({"age": (25, 40)})),
        ("ratio", lambda table: table.compare("treated", "ratio")),
        ("odds_ratio", lambda table: table.compare("treated", "odds_ratio")),
        ("slope", lambda table: table.marginal_effects("age")),
    ],
)
def test_effects_match_marginaleffects(name, ask):
    found = ask(table(CURVED))
    values = (
        (np.log(found.estimate), found.std_err / found.estimate) if "ratio" in name else (found.estimate, found.std_err)
    )
    assert_allclose(values[0], R["effects"][name][0], rtol=1e-6)
    assert_allclose(values[1], R["effects"][name][1], rtol=1e-3)  # it takes finite differences


def test_delta_gives_the_textbook_error_of_a_ratio():
    own = table(LARGE)
    (a, b), covariance = own.estimate[4:6], own.covariance[4:6, 4:6]
    found, slope = own.delta(lambda w: {"ratio": w[4] / w[5], "odds": jnp.exp(w[4])}), np.array([1 / b, -a / b**2])
    assert_allclose(found.std_err, [np.sqrt(slope @ covariance @ slope), np.exp(a) * own.std_err[4]], rtol=1e-10)
    assert found.to_frame().index.tolist() == ["ratio", "odds"]
    with pytest.raises(IndexError):
        own.delta(lambda w: w[8])


def test_predictions_for_three_classes_are_the_shares_in_a_saturated_model():
    found = logit("education ~ C(case)", FRAME).predictions(by="case")
    counts = pd.crosstab(FRAME.case, FRAME.education).to_numpy()
    shares = counts / counts.sum(axis=1, keepdims=True)
    assert_allclose(found.estimate, shares, rtol=1e-8)
    assert_allclose(found.std_err, np.sqrt(shares * (1 - shares) / counts.sum(axis=1, keepdims=True)), rtol=1e-7)


def test_tests_and_checks_match_r():
    own, r = table(LARGE), R["report"]
    tests = own.anova()
    assert (list(tests.terms), tests.df.tolist()) == (r["terms"], r["df"])
    assert_allclose(tests.statistic, r["statistic"], rtol=1e-7)
    assert_allclose(jl.anova(table("case ~ age + spontaneous"), own).statistic, r["nested"], rtol=1e-8)
    assert_allclose(own.vif()[list(r["vif"])], list(r["vif"].values()), rtol=1e-7)
    assert_allclose(own.fitted.loc[500:508], r["fitted"], rtol=1e-8)
    assert_allclose(own.influence().loc[500:508], np.c_[r["leverage"], r["cook"]], rtol=1e-6)
    for kind, expected in r["residuals"].items():
        assert_allclose(own.residuals(kind).loc[500:508], expected, rtol=1e-7)
    expected = [score(FRAME.case, own.fitted) for score in (metrics.roc_auc_score, metrics.brier_score_loss)]
    assert_allclose(own.performance()[:2], expected, rtol=1e-4)  # equal rows may differ by rounding, and so not tie


def test_models_that_are_not_nested_are_refused():
    with pytest.raises(ValueError, match="different rows"):
        jl.anova(
            table("case ~ age"), logit("case ~ age + parity", FRAME.assign(parity=FRAME.parity.mask(FRAME.age > 40)))
        )
    with pytest.raises(ValueError, match="not nested"):
        jl.anova(table("case ~ age"), table("case ~ parity + induced"))


def test_a_separated_level_has_one_finite_end_and_blocks_no_other_effect():
    frame = FRAME.assign(sure=1 * ((FRAME.case == 1) & (FRAME.index % 9 == 0)))
    with pytest.warns(jl.SeparationWarning):
        own = logit("case ~ sure + spontaneous", frame, interval="profile")

    def deviance(sure):
        def cost(w):
            return -2 * log_expit((2 * frame.case - 1) * (w[0] + sure * frame.sure + w[1] * frame.spontaneous)).sum()

        return scipy.optimize.minimize(
            cost, np.zeros(2), method="Nelder-Mead", options={"fatol": 1e-10, "xatol": 1e-6}
        ).fun

    assert own.upper[1] == np.inf
    assert_allclose(deviance(own.lower[1]) - deviance(60.0), scipy.stats.chi2.ppf(0.95, 1), rtol=1e-5)
    found, rest = (
        own.marginal_effects("spontaneous"),
        logit("case ~ spontaneous", frame[frame.sure == 0]).marginal_effects(),
    )
    assert_allclose(
        [found.estimate, found.std_err], np.array([rest.estimate, rest.std_err]) * np.mean(frame.sure == 0), 1e-6
    )


def test_odds_ratios_have_their_own_intervals_reference_rows_and_no_splines():
    own = table("case ~ bs(age, df=4) + education")
    ratios = own.odds_ratios()
    assert ratios.terms == ("education[0-5yrs]", *own.terms[-2:]) and ratios.estimate[0] == 1
    assert_allclose([ratios.lower[1:], own.to_frame().or_lower[-2:]], [np.exp(own.lower[-2:])] * 2)
    assert "83 events in a total of 248" in repr(own)
    shown = [label.get_text() for label in jl.plot.odds_ratios(own).get_yticklabels()]
    assert shown == ["education[0-5yrs] (reference)", *own.terms[-2:]]


def test_the_effect_plot_draws_the_predictions():
    own = table(CURVED)
    ax = jl.plot.effect(own, "age", by="treated")
    ages, p = ax.lines[1].get_data()
    assert_allclose(
        p[[0, -1]], [own.predict_proba(FRAME[FRAME.treated == 1].assign(age=age)).mean() for age in (21, 44)]
    )
    assert ages[0] == 21 and [text.get_text() for text in ax.get_legend().get_texts()] == ["treated = 0", "treated = 1"]
    assert_allclose(
        jl.plot.effect(own, "education").lines[0].get_ydata()[1],
        own.predict_proba(FRAME.assign(education="12+ yrs")).mean(),
    )


def test_searches_and_resamples_by_formula():
    search = logit_cv("case ~ age + education + spontaneous", FRAME, l1_ratio=1.0, alphas=[20.0, 10.0], folds=2)
    rescaled = logit(
        "case ~ I(age / 100) + education + spontaneous", FRAME, alpha=search.alpha, l1_ratio=1.0, standardize=True
    )
    assert_allclose(search.fit.predict_proba(FRAME), rescaled.predict_proba(FRAME), atol=1e-7)
    names = [text.get_text() for text in jl.plot.path(search).get_legend().get_texts()]
    assert names[0] == "spontaneous" and "age" not in names
    new = FRAME[:2].assign(education=["12+ yrs", "none"])
    assert np.isnan(search.fit.predict_proba(new, unseen="nan")).tolist() == [False, True]
    with pytest.raises(ValueError, match="none"):
        search.fit.predict_proba(new)
    boot = logit_bootstrap("case ~ spontaneous", FRAME, n_resamples=40)
    assert_allclose(boot.std_err, jl.bootstrap(FRAME[["spontaneous"]], FRAME.case, n_resamples=40).std_err)


def test_a_frame_of_probabilities_names_its_classes():
    own = logit("education ~ age", FRAME, reference="6-11yrs")
    found = own.predict_proba(FRAME, as_frame=True)
    assert found.index.equals(FRAME.index)
    assert_allclose(found.mean(), FRAME.education.value_counts(normalize=True)[found.columns], rtol=1e-7)
