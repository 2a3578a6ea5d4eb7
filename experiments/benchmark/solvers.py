"""Each solver as a function from a problem, its X and a tolerance to the weights and intercept at each alpha."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from experiments.benchmark.problems import Problem


class Result(NamedTuple):
    answers: list[tuple[Any, Any]]
    seconds: float | None = None  # from a solver that runs in a process of its own
    at: slice = slice(None)  # the alphas that it has answered


Solver = Callable[[Problem, Any, float], Result]


def jaxlogit(problem: Problem, X: Any, _: float) -> Result:
    """Always with its defaults."""
    import jaxlogit as jl

    if len(problem.alphas) == 1:
        fit = jl.fit(X, problem.y, alpha=problem.alphas[0], l1_ratio=problem.l1_ratio)
        return Result([(np.asarray(fit.coef), np.asarray(fit.intercept))])
    options = {"alphas": problem.alphas, "l1_ratio": problem.l1_ratio, "progress": False}
    if problem.folds is None:
        path = jl.fit_path(X, problem.y, **options)
    else:
        path = jl.cross_validate(X, problem.y, folds=problem.folds, **options).path
    return Result(list(zip(np.asarray(path.coef), np.asarray(path.intercept), strict=True)))


def scikit_learn(method: str, problem: Problem, X: Any, tol: float) -> Result:
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
    from sklearn.model_selection import PredefinedSplit

    def answer(model: Any) -> tuple[np.ndarray, np.ndarray]:
        return model.coef_.T.squeeze().copy(), model.intercept_.squeeze().copy()

    options = {"solver": method, "tol": tol, "max_iter": 10_000}
    if problem.folds is None:
        model = LogisticRegression(l1_ratio=problem.l1_ratio, warm_start=True, **options)
        return Result(
            [answer(model.set_params(C=1 / alpha if alpha else np.inf).fit(X, problem.y)) for alpha in problem.alphas]
        )
    options |= {"cv": PredefinedSplit(problem.folds), "scoring": "neg_log_loss", "l1_ratios": [problem.l1_ratio]}
    model = LogisticRegressionCV(Cs=1 / problem.alphas, **options).fit(X, problem.y)
    best = np.abs(problem.alphas * np.ravel(model.C_)[0] - 1).argmin()
    return Result([answer(model)], at=slice(best, best + 1))


def liblinear(problem: Problem, X: Any, tol: float) -> Result:
    """The authors' own package, since only it can leave the intercept unpenalised."""
    from liblinear.liblinearutil import train

    model = train(problem.y, X, f"-s {6 if problem.l1_ratio else 0} -c {1 / problem.alphas[0]} -e {tol} -B 1 -R -q")
    return Result([model.get_decfun(model.get_labels().index(1))])


def glmnet(problem: Problem, X: Any, tol: float) -> Result:
    """Timed inside R."""
    arrays = {"y": problem.y, "alphas": problem.alphas} | ({} if problem.folds is None else {"folds": problem.folds})
    if scipy.sparse.issparse(X):
        X = X.tocsc()
        arrays |= {"rows": X.indices, "starts": X.indptr, "values": X.data}
    else:
        arrays["dense"] = X.T
    with tempfile.TemporaryDirectory() as folder:
        for name, array in arrays.items():
            array.astype(np.float64).tofile(Path(folder, name))
        arguments = Path(__file__).with_name("glmnet.R"), folder, X.shape[0], problem.l1_ratio, tol / 1000
        subprocess.run(["Rscript", *map(str, arguments)], check=True, capture_output=True)
        output = np.fromfile(Path(folder, "answer"))
    tables = output[1:].reshape(-1, len(problem.alphas), 1 + X.shape[1]).transpose(1, 2, 0)
    return Result([(table[1:].squeeze(), table[0].squeeze()) for table in tables], output[0])


SOLVERS: dict[str, Solver] = {
    "jaxlogit": jaxlogit,
    "glmnet": glmnet,
    "liblinear": liblinear,
    **{
        method: partial(scikit_learn, method)
        for method in ("lbfgs", "newton-cg", "newton-cholesky", "newton-cd", "newton-cd-gram")
    },
}
