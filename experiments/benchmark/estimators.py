"""The scikit-learn estimators: what they add to `jl.fit`, and their predictions and searches beside scikit-learn's."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import linear_model

import jaxlogit as jl
from experiments.benchmark.problems import simulated
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV


def best_times(*calls: Callable[[], Any]) -> np.ndarray:
    """In milliseconds, from alternating calls over about two seconds."""
    times, deadline = [], np.inf
    while len(times) < 6 or time.perf_counter() < deadline:
        times.append([])
        for call in calls:
            start = time.perf_counter()
            call()
            times[-1].append(1e3 * (time.perf_counter() - start))
        deadline = min(deadline, time.perf_counter() + 2)
    return np.min(times, axis=0)


def forms(X: np.ndarray) -> dict[str, Any]:
    return {"float64": X, "float32": X.astype(np.float32), "pandas": pd.DataFrame(X).add_prefix("x")}


def report() -> Iterator[str]:
    yield "| fit | jl.fit, ms | the estimator, ms |"
    for n, p in (500, 10), (20_000, 40), (1_000_000, 50):
        problem = simulated(n, p)
        for form, X in forms(problem.X).items():
            calls = partial(jl.fit, X, problem.y, alpha=1.0), lambda X=X, y=problem.y: LogisticRegression().fit(X, y)
            yield "| {:,} x {}, {} | {:.3g} | {:.3g} |".format(n, p, form, *best_times(*calls))
    yield "| prediction, 50 columns | scikit-learn's time over ours for 1, 1,000 and 1,000,000 rows |"
    for n_classes in 2, 10:
        problem = simulated(1_000_000, 50, n_classes)
        for form, X in forms(problem.X).items():
            models = [
                kind().fit(X[:5000], problem.y[:5000]) for kind in (linear_model.LogisticRegression, LogisticRegression)
            ]
            for method in "predict", "predict_proba":
                times = [
                    best_times(*(partial(getattr(model, method), X[:n]) for model in models)) for n in (1, 1000, None)
                ]
                yield f"| {method}, {n_classes} classes, {form} | {', '.join(f'{a / b:.1f}x' for a, b in times)} |"
    yield "| LogisticRegressionCV, defaults | scikit-learn, ms | ours, ms |"
    for n, p, n_classes in (500, 10, 2), (20_000, 40, 2), (2000, 64, 10):
        problem = simulated(n, p, n_classes)
        kinds = linear_model.LogisticRegressionCV, LogisticRegressionCV
        times = best_times(*(partial(kind().fit, problem.X, problem.y) for kind in kinds))
        yield "| {:,} x {}, {} classes | {:.3g} | {:.3g} |".format(n, p, n_classes, *times)
