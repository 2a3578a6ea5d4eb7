import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from oracle import simulate
from scipy.special import expit, softmax

import jaxlogit as jl
from jaxlogit.preparation.evaluation import to_probabilities

ARRAY, Y = simulate(150, 4)
X = pd.DataFrame(ARRAY, columns=["age", "dose", "pulse", "weight"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: jl.fit(X, Y),
        lambda: jl.fit_path(X, Y, l1_ratio=1.0),
        lambda: jl.cross_validate(X, Y),
        lambda: jl.infer(X, Y),
        lambda: jl.infer(X, Y).marginal_effects(),
        lambda: jl.formula.logit("y ~ np.exp(age) + center(dose) + C(pulse > 0)", X.assign(y=Y)),
        lambda: jl.bootstrap(X, Y, n_resamples=300),
    ],
)
def test_results_print_their_names_and_survive_pickling(make):
    result = make()
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result) and "dose" in repr(result) and len(repr(result).splitlines()) < 20
    if hasattr(result, "predict_proba"):
        np.testing.assert_array_equal(copy.predict_proba(X[X.columns[::-1]]), result.predict_proba(X))


def test_extras_are_not_imported_and_say_how_to_install_them():
    program = """
import sys
import jaxlogit as jl
from jaxlogit.preparation.evaluation import to_probabilities
print(sorted({"sklearn", "formulaic", "matplotlib", "pandas"} & set(sys.modules)))
sys.modules.update(sklearn=None, formulaic=None, matplotlib=None)
for name in "sklearn", "formula", "plot":
    try:
        getattr(jl, name)
    except ImportError as error:
        print(str(error).split(": ")[1].split(">")[0])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["[]", *(f'pip install "{x}' for x in ("scikit-learn", "formulaic", "matplotlib"))]


@pytest.mark.parametrize("classes", [2, 3, 40])
def test_probabilities_of_many_rows_and_of_none(classes):
    rng, shape = np.random.default_rng(0), (classes,) * (classes > 2)
    scores = rng.standard_normal((1_200_000 // classes, *shape)) * 300
    expected = softmax(scores, axis=1) if shape else expit(scores)
    np.testing.assert_allclose(to_probabilities(scores), expected, rtol=1e-12, atol=1e-300)
    assert to_probabilities(scores[:0]).shape == (0, *shape)
