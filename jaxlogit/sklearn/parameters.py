"""What scikit-learn's parameters mean to a solver that always goes on to the optimum."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxlogit.fitting import default
from jaxlogit.fitting.custom import RunOptions
from jaxlogit.inputs.features import listing

UNSET = "deprecated"  # scikit-learn's default for a parameter that it has replaced

_SOLVERS = "auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga"
_USUAL_TOL = 1e-4  # scikit-learn's default
_LEAST_TOL = 1e-15  # of the cost: rounding allows no less


def is_set(value: Any) -> bool:
    return not (isinstance(value, str) and value == UNSET)


def require(model: Any, name: str, holds: Any, expected: str) -> None:
    if not holds:
        found = getattr(model, name)
        raise ValueError(f"The {name!r} parameter of {type(model).__name__} must be {expected}. Got {found!r} instead.")


def check_shared(model: Any) -> None:
    """Check the parameters that both estimators have."""
    require(model, "solver", model.solver in _SOLVERS, f"one of {listing(_SOLVERS)}, which all mean the same here")
    require(model, "tol", isinstance(model.tol, Real) and 0 <= float(model.tol) < np.inf, "a number, 0 or more")
    require(
        model,
        "max_iter",
        isinstance(model.max_iter, Integral) and int(model.max_iter) >= 0,
        "a whole number, 0 or more",
    )
    require(
        model, "penalty", model.penalty in (UNSET, "l1", "l2", "elasticnet", None), "'l1', 'l2', 'elasticnet' or None"
    )
    weights = model.class_weight
    is_weighting = isinstance(weights, dict | None) or (isinstance(weights, str) and weights == "balanced")
    require(model, "class_weight", is_weighting, "a dict, 'balanced' or None")
    require(model, "multi_class", model.multi_class in (UNSET, "auto", "multinomial", "ovr"), "left out")


def check_multi_class(model: Any, n_classes: int) -> None:
    if model.multi_class == "ovr" and n_classes > 2:
        raise ValueError(
            f"multi_class='ovr' is not supported. Write OneVsRestClassifier({type(model).__name__}(...)), "
            "or leave multi_class out for the softmax model."
        )


def l1_ratios_of(model: Any, name: str) -> Any:
    """Return the model's l1_ratio or l1_ratios. The older `penalty=` overrides them, as it does in scikit-learn."""
    ratios = getattr(model, name)
    require(model, name, ratios is not None or model.penalty != "elasticnet", "set, as penalty is 'elasticnet'")
    return 1.0 if model.penalty == "l1" else 0.0 if model.penalty in ("l2", None) or ratios is None else ratios


def read_run(model: Any) -> RunOptions:
    """Convert the model's `tol` and `max_iter` to the solver's settings. Looser values are ignored.

    scikit-learn's `tol` bounds the gradient, and the cost's excess goes by its square.
    """
    tol = None if model.tol >= _USUAL_TOL else max(float(model.tol) ** 2, _LEAST_TOL)
    return RunOptions(None, tol, min(max(int(model.max_iter), default.MAX_STEPS), 2**31 - 1))


def read_progress(model: Any) -> bool | None:
    return True if model.verbose else None
