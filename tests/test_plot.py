import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from oracle import simulate
from scipy.special import expit
from sklearn.calibration import calibration_curve
from statsmodels.stats.proportion import proportion_confint

import jaxlogit as jl

NAMES = ["_private", r"$\broken{$", "a very long name " * 5 + "[T.level]", "plain"]
ARRAY, Y = simulate(150, 4)
X = pd.DataFrame(ARRAY, columns=NAMES)


@pytest.fixture
def ax():
    """Drawn afterwards, which fails if a name is taken for a formula."""
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_convergence(ax):
    fits = {NAMES[1]: jl.fit(X, Y, history=True), NAMES[0]: jl.fit(X, Y, optimizer=optax.sgd(0.01), history=True)}
    assert jl.plot.convergence(fits, optimum=50.0, ax=ax) is ax and legend(ax) == list(fits)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), fits[NAMES[0]].history.cost - 50)
    with pytest.raises(ValueError, match="history=True"):
        jl.plot.convergence(jl.fit(X, Y), ax=ax)


def test_path_and_cross_validation(ax):
    cv = jl.cross_validate(X, Y, alphas=[1.0, 100.0, 0.0, 10.0])
    jl.plot.path(cv, scale=pd.Series([2.0] * 4, NAMES[::-1]), ax=ax)
    assert {NAMES[0], NAMES[1], "alpha_1se"} < set(legend(ax)) and max(map(len, legend(ax))) <= 40
    curve = ax.lines[1 + legend(ax).index("plain")]
    np.testing.assert_array_equal(curve.get_xydata().T, [[100, 10, 1, 0], 2 * cv.path.coef[[1, 3, 0, 2], 3]])
    ax.clear()
    jl.plot.cross_validation(cv, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), cv.scores[[1, 3, 0, 2]])
    assert [line.get_xdata()[0] for line in ax.lines[1:]] == [cv.alpha, cv.alpha_1se]


def test_odds_ratios(ax):
    table = jl.infer(X, Y)
    jl.plot.odds_ratios(table, most=3, ax=ax)
    shown = 1 + np.sort(np.argsort(table.p_value[1:])[:3])
    np.testing.assert_allclose(ax.lines[1].get_xdata(), table.odds_ratio[shown])
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends.T, np.exp([table.lower[shown], table.upper[shown]]))
    assert ax.get_title() == "The 3 clearest of 4 estimates"


def test_odds_ratios_that_are_no_numbers(ax):
    with pytest.warns(jl.SeparationWarning):
        table = jl.infer(X.assign(plain=Y * (np.arange(150) < 9), _private=0), Y)
    jl.plot.odds_ratios(table, ax=ax)
    assert [text.get_text() for text in ax.texts] == ["not identified", "separates the classes"]
    assert np.isfinite(ax.get_xlim()).all()


def test_calibration(ax):
    fit = jl.fit(X, Y)
    jl.plot.calibration(fit, X, Y, bins=5, ax=ax)
    observed, predicted = calibration_curve(Y, fit.predict_proba(X), n_bins=5, strategy="quantile")
    np.testing.assert_allclose(ax.lines[1].get_xydata().T, [predicted, observed])
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(ends.T, proportion_confint(30 * observed, 30, method="wilson"))


def test_decision_boundary(ax):
    fit = jl.fit(pair := X[NAMES[:2]], Y)
    jl.plot.decision_boundary(fit, pair[NAMES[1::-1]], Y, ax=ax)
    line = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(expit(line[:, ::-1] @ fit.coef + fit.intercept), 0.5, atol=1e-6)
    assert len(line) > 10 and (ax.get_xlabel(), ax.get_ylabel()) == (NAMES[1], NAMES[0])
    with pytest.raises(ValueError, match="two columns"):
        jl.plot.decision_boundary(fit, X, Y, ax=ax)


def test_a_new_figure_holds_long_names():
    figure = jl.plot.odds_ratios(jl.infer(X, Y)).figure
    figure.draw_without_rendering()
    assert figure.get_tightbbox().xmin >= 0
    pyplot.close(figure)
