"""Fits, paths and cross-validation agree with R's glmnet."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import objective

import jaxlogit as jl

R = json.loads(Path(__file__).with_name("glmnet_values.json").read_text())
CASES = ["lasso", "elastic_net", "ridge_with_extras", "lasso_with_extras", "elastic_net_with_extras"]
OPTIONS = ["l1_ratio", "sample_weight", "offset", "penalty_factor", "bounds"]


@pytest.fixture(params=R)
def data_set(request):
    return R[request.param]


@pytest.mark.parametrize("name", CASES)
def test_cost_probabilities_coefficients_and_support(data_set, name):
    X, y, case = np.array(data_set["X"]), np.array(data_set["y"]), data_set[name]
    options = {key: np.array(case[key]) for key in OPTIONS} | {"bounds": case["bounds"]}
    path = jl.fit_path(X, y, alphas=case["alphas"], **options)
    for at, alpha in enumerate(case["alphas"]):
        coef, ratio, factors = np.array(case["coef"][at]), case["l1_ratio"], options["penalty_factor"]
        cost = case["cross_entropy"][at] + alpha * np.sum(factors * (ratio * abs(coef.T) + (1 - ratio) * coef.T**2 / 2))
        if coef.ndim == 2:  # an unpenalised column's shift across classes is not unique
            coef -= (factors == 0)[:, None] * coef.mean(axis=1, keepdims=True)
        for fit in path[at], jl.fit(X, y, alpha=alpha, **options):
            assert fit.converged
            assert_allclose([fit.cost, objective(fit, X, y, alpha=alpha, **options)], cost, rtol=1e-9)
            assert_allclose(fit.predict_proba(X[:5], offset=case["offset"][:5]), case["probabilities"][at], atol=1e-6)
            assert_allclose(fit.coef, coef, atol=1e-6)
            assert_array_equal(fit.coef == 0, coef == 0)


def test_the_first_alpha(data_set):
    path = jl.fit_path(data_set["X"], data_set["y"], l1_ratio=1.0, n_alphas=2, min_ratio=0.5)
    assert_allclose(path.alphas[0], data_set["first_alpha"], rtol=1e-9)


def test_cross_validation(data_set):
    case = data_set["cv"]
    cv = jl.cross_validate(data_set["X"], data_set["y"], folds=case["folds"], alphas=case["alphas"], l1_ratio=1.0)
    assert_allclose(cv.scores, case["scores"], rtol=1e-6)
    assert_allclose(cv.std_err, case["std_err"], rtol=1e-5)
    assert_allclose([cv.alpha, cv.alpha_1se], case["chosen"])
