"""Logistic regression as a JAX function."""

import importlib
from types import ModuleType

from jaxlogit import analytic, losses, optim
from jaxlogit.costs import cost, cross_entropy, likelihood, log_likelihood
from jaxlogit.fitting.fit import fit
from jaxlogit.fitting.minimize import minimize
from jaxlogit.fitting.perceptron import Perceptron, fit_perceptron
from jaxlogit.fitting.result import Fit
from jaxlogit.inputs.devices.shard_rows import shard_rows
from jaxlogit.model import Params, predict, predict_proba, scores, sigmoid
from jaxlogit.optim.converge import Minimum
from jaxlogit.optim.loop import History
from jaxlogit.selection.cross_validation import cross_validate
from jaxlogit.selection.path import fit_path
from jaxlogit.selection.per_label import PerLabel
from jaxlogit.selection.results import CrossValidation, Path
from jaxlogit.stats.bootstrap import bootstrap
from jaxlogit.stats.bootstrap_result import Bootstrap
from jaxlogit.stats.inference.anova import anova
from jaxlogit.stats.inference.infer import infer
from jaxlogit.stats.inference.table import Table
from jaxlogit.stats.influence import Influence, influence
from jaxlogit.stats.laplace import Posterior, laplace
from jaxlogit.stats.permutation import PermutationTest, permutation_test
from jaxlogit.status import ConvergenceError, ConvergenceWarning, SeparationWarning, Status
from jaxlogit.storage import load, save
from jaxlogit.streaming.fit_stream import fit_stream
from jaxlogit.verify import GradientReport, assert_gradient, check_gradient

__version__ = "0.1.0"

__all__ = [
    "Bootstrap",
    "ConvergenceError",
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "GradientReport",
    "History",
    "Influence",
    "Minimum",
    "Params",
    "Path",
    "PerLabel",
    "Perceptron",
    "PermutationTest",
    "Posterior",
    "SeparationWarning",
    "Status",
    "Table",
    "analytic",
    "anova",
    "assert_gradient",
    "bootstrap",
    "check_gradient",
    "cost",
    "cross_entropy",
    "cross_validate",
    "fit",
    "fit_path",
    "fit_perceptron",
    "fit_stream",
    "infer",
    "influence",
    "laplace",
    "likelihood",
    "load",
    "log_likelihood",
    "losses",
    "minimize",
    "optim",
    "permutation_test",
    "predict",
    "predict_proba",
    "save",
    "scores",
    "shard_rows",
    "sigmoid",
]


def __getattr__(name: str) -> ModuleType:
    """The modules that need an extra are imported on first use."""
    if name not in ("formula", "plot", "sklearn"):
        raise AttributeError(f"module 'jaxlogit' has no attribute {name!r}")
    return importlib.import_module(f"jaxlogit.{name}")
