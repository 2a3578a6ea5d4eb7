import numpy as np
import pytest
from oracle import simulate
from sklearn.datasets import load_iris

import jaxlogit as jl

CORNERS = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize("units", [1, np.array([1e6, 1, 1e-6, 1])])
def test_separable_data_in_any_units(units, either_precision):
    X, y = load_iris(return_X_y=True)
    labels = np.where(y == 0, "setosa", "other")
    perceptron = jl.fit_perceptron(X * units + 100, labels)
    assert perceptron.converged and perceptron.separable and perceptron.mistakes == 0
    assert (perceptron.predict(X * units + 100) == labels).all()


@pytest.mark.parametrize("y", [[0, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 0], [0, 1, 2, 3]])
def test_logic_gates_and_many_classes(y):
    assert jl.fit_perceptron(CORNERS, y).predict(CORNERS).tolist() == y


def test_xor_is_not_separable():
    with pytest.warns(jl.ConvergenceWarning, match="not linearly separable"):
        perceptron = jl.fit_perceptron(CORNERS, [0, 1, 1, 0])
    assert perceptron.status == jl.Status.NOT_SEPARABLE and not perceptron.separable
    assert perceptron.mistakes == np.sum(perceptron.predict(CORNERS) != [0, 1, 1, 0]) > 0


def test_a_thin_margin_is_told_apart_from_overlap():
    X = simulate(2500, 4)[0]
    y = X @ [1, 2, 3, 4] > 0.5
    with pytest.warns(jl.ConvergenceWarning, match="are separable, but"):
        short = jl.fit_perceptron(X, y, max_steps=2)
    assert short.status == jl.Status.MAX_STEPS and short.separable
    assert (jl.fit_perceptron(X, y).predict(X) == y).all()


def test_fractions_are_refused():
    with pytest.raises(ValueError, match="class labels"):
        jl.fit_perceptron(CORNERS, [0.1, 0.5, 0.5, 0.9])
