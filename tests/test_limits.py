"""Jobs that would hang or exhaust the memory, and numbers at the edge of their dtype."""

import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import assert_optimal, simulate

import jaxlogit as jl
from jaxlogit.formula import logit

X, Y = simulate(400, 4)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
TOO_LARGE = {
    "1,000,000 classes": lambda: jl.fit(X, Y, n_classes=10**6),
    "2,000,000,000 classes": lambda: jl.fit_stream([(X, Y)], n_classes=2 * 10**9),
    "copy of 10,000,000 x 10,000,000": lambda: jl.fit(np.broadcast_to(1.0, (10**7, 10**7)), np.tile(Y == 1, 25_000)),
    "10,000,000,000 rows": lambda: jl.fit(sp.coo_array((10**10, 5)), np.broadcast_to(0, 10**10)),
    "4e.19 observations": lambda: jl.bootstrap(X, Y, sample_weight=np.full(400, 1e17), weight_kind="frequency"),
    "400 x 400 x 400 columns": lambda: logit("y ~ C(a):C(b):C(c)", FRAME),
    "bs.* 3,000,000 columns": lambda: logit("y ~ bs(a, df=3000000)", FRAME),
    "poly.* 3,000,000 columns": lambda: logit("y ~ poly(a, 3000000)", FRAME),
    "900 x 900 columns": lambda: logit("y ~ bs(a, df=900):bs(b, df=900)", FRAME),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_job_that_is_too_large_is_refused(message):
    with pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()


FORKING = """
import multiprocessing, jaxlogit as jl

def slope(_):
    return round(float(jl.fit([[0], [1], [2], [3]], [0, 1, 0, 1]).coef[0]), 4)

def predict(_):
    return fit.predict([[9]]).tolist()

def in_child(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(pool.apply_async(job, [0]).get(60))
        except RuntimeError as error:
            print("spawn" in str(error))

in_child(slope)
fit = jl.fit([[0], [1], [2], [3]], [0, 1, 0, 1])
in_child(slope)
in_child(predict)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_child_that_is_forked_after_a_fit_predicts_but_refuses_to_fit():
    run = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert run.stdout.split() == ["0.9082", "True", "[1]"], run.stderr


OUTLIVING = """
import threading
import numpy as np
import jaxlogit as jl

def fit():
    threading.main_thread().join()
    X = np.random.default_rng(0).standard_normal((100_000, 50))
    print(jl.fit(X[:, 1:], X[:, 0] > X[:, 1]).converged)

threading.Thread(target=fit).start()
"""


def test_a_thread_that_outlives_the_main_one_can_fit():
    run = subprocess.run(
        [sys.executable, "-c", OUTLIVING], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    assert run.stdout.split() == ["True"], run.stderr


def test_a_coefficient_that_overflows_is_an_error():
    with pytest.raises(ValueError, match="column 0 are so small"):
        jl.fit(X * 1e-310, Y)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, jnp.asarray])
def test_rows_whose_scores_overflow_have_the_limits_of_their_probabilities(classes, convert):
    rows, labels = simulate(classes=classes)
    fit, directions = jl.fit(rows / 1000, labels), np.random.default_rng(0).choice([-1.0, 1.0], (20, 4))
    found = fit.predict_proba(convert(directions * (1e38 if convert is jnp.asarray else 1e308)))
    assert_allclose(found, fit.predict_proba(directions * 1e6), atol=1e-30)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_an_extreme_value_gives_the_optimum_or_an_error_and_never_separation(alpha):
    rows = X.copy()
    rows[0, 1] = 1e100
    try:  # rounding decides whether the steps get past it
        fit = jl.fit(rows, Y, alpha=alpha)
    except jl.ConvergenceError as error:
        assert "rescale extreme values" in str(error)
    else:  # that row is then fitted exactly, and has no pull
        assert_optimal(fit, X[1:], Y[1:], alpha=alpha)
        assert (fit.coef[1] > 0) == Y[0]
