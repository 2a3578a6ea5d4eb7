"""Each way into jaxlogit, and its peers, as functions from a tolerance to a result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn import linear_model

import jaxlogit as jl
from experiments.benchmark.cases import Case
from experiments.benchmark.families import Family
from experiments.benchmark.problems import Problem
from experiments.benchmark.solvers import SOLVERS, Result
from jaxlogit.formula import logit
from jaxlogit.sklearn import LogisticRegression

Attempt = Callable[[float], Result]
RESAMPLES = 500


def ours(case: Case, problem: Problem) -> Callable[[], tuple[list[tuple[Any, Any]], Any]]:
    """It gives the answers and their statuses."""
    X, y, options = given(case, problem), problem.y, {"alpha": problem.alphas[0], "l1_ratio": problem.l1_ratio}
    by_alpha = {"alphas": problem.alphas, "l1_ratio": problem.l1_ratio}
    if isinstance(problem, Family):
        return lambda: ([(found := problem.ours())[:2]], found[2])
    if case.way == "predict":
        fit = jl.fit(X[:2000], y[:2000], alpha=1.0)
        return lambda: (_no_answers(fit.predict_proba(X)), 0)
    if case.way == "estimator":
        model = LogisticRegression(**options)
        return lambda: ([(model.fit(X, y).coef_.T.squeeze(), model.intercept_.squeeze())], 0)
    if case.way == "jit":
        jax.config.update("jax_enable_x64", case.dtype == "float64")
    traced = jax.jit(partial(jl.fit, n_classes=case.classes, **options))
    run = {
        "jit": lambda: jax.device_get(traced(X, y)),
        "formula": lambda: logit("y ~ .", X).fit,
        "infer": lambda: jl.infer(X, y).fit,
        "path": lambda: jl.fit_path(X, y, **by_alpha),
        "search": lambda: jl.cross_validate(X, y, folds=problem.folds, **by_alpha).path,
        "bootstrap": lambda: jl.bootstrap(X, y, n_resamples=RESAMPLES, **options).fit,
        "stream": lambda: jl.fit_stream(
            lambda: ((X[at : at + 2**17], y[at : at + 2**17]) for at in range(0, len(y), 2**17)), **options
        ),
    }.get(case.way, lambda: jl.fit(X, y, **options))

    def answers() -> tuple[list[tuple[Any, Any]], Any]:
        found = run()
        pairs = zip(found.coef, found.intercept, strict=True) if isinstance(found, jl.Path) else [tuple(found.params)]
        return list(pairs), found.status

    return answers


def given(case: Case, problem: Problem) -> Any:
    """X as both sides get it."""
    if case.way not in ("dataframe", "formula"):
        return problem.X
    frame = pd.DataFrame(problem.X).add_prefix("x")
    return frame.assign(y=problem.y) if case.way == "formula" else frame


def peers(case: Case, problem: Problem) -> dict[str, Attempt]:
    """The likely fastest come first."""
    X, size = given(case, problem), case.columns * (case.classes if case.classes > 2 else 1)
    if isinstance(problem, Family):
        if problem.peer == "skglm":  # which compiles for a minute, and so does that before its process is forked
            replace(problem, X=X[:100, :30], y=np.arange(100) % 2, alphas=np.ones(1)).theirs(1e-2)
        return {problem.peer: problem.theirs}
    if case.way in ("formula", "infer"):
        return {"statsmodels": partial(_statsmodels, case, problem, X)}
    if case.way == "predict":
        model = linear_model.LogisticRegression()
        model.classes_ = np.arange(case.classes)
        model.coef_ = np.full((size // case.columns, case.columns), 1e-3, case.dtype)
        model.intercept_ = model.coef_[:, 0]
        return {"scikit-learn": lambda tol: Result(_no_answers(model.predict_proba(X)))}
    is_tall, is_single = size <= min(3000, case.rows), len(problem.alphas) == 1
    if problem.l1_ratio:
        names = ["glmnet", *["newton-cd-gram" if is_tall else "newton-cd"] * (problem.folds is None or is_tall)]
    else:
        names = [*["newton-cholesky"] * is_tall, "newton-cg", "lbfgs"]
    names += ["liblinear"] * bool(case.is_sparse and case.classes == 2 and is_single and problem.alphas[0])
    return {name: partial(SOLVERS[name], problem, problem.X if name == "glmnet" else X) for name in names}


def _no_answers(_: Any) -> list[tuple[Any, Any]]:
    """For work that is timed and not judged."""
    return []


def _statsmodels(case: Case, problem: Problem, X: Any, tol: float) -> Result:
    kind = sm.Logit if case.classes == 2 else sm.MNLogit
    if case.way == "formula":
        model = kind.from_formula("y ~ " + " + ".join(X.columns[:-1]), X)
    else:
        model = kind(
            problem.y, np.column_stack([np.ones(case.rows), X.toarray() if case.is_sparse else X]), check_rank=False
        )
    fitted = model.fit(disp=0, tol=tol)
    _no_answers(fitted.pvalues)
    params = np.asarray(fitted.params) if case.classes == 2 else np.pad(fitted.params, ((0, 0), (1, 0)))
    return Result([(params[1:], params[0])])
