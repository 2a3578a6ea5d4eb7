"""Each solver as a function from a problem and a tolerance to its weights and intercept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from experiments.benchmark.problems import ALPHA

Solver = Callable[[Any, np.ndarray, float], tuple[np.ndarray, np.ndarray]]


def jaxlogit(X: Any, y: np.ndarray, _: float) -> tuple[np.ndarray, np.ndarray]:
    """Always with its defaults."""
    import jaxlogit as jl

    fit = jl.fit(X, y, alpha=ALPHA)
    return np.asarray(fit.coef), np.asarray(fit.intercept)


def scikit_learn(method: str, X: np.ndarray, y: np.ndarray, tol: float) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(solver=method, tol=tol, max_iter=10_000).fit(X, y)  # its default penalty is ALPHA
    return model.coef_.T.squeeze(), model.intercept_.squeeze()


def torch_lbfgs(X: Any, y: np.ndarray, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """For X already on a GPU."""
    import torch
    from torch.nn import functional

    shape = (int(y.max()) + 1,) if y.max() > 1 else ()
    labels = torch.as_tensor(y, device=X.device, dtype=torch.int64 if shape else X.dtype)
    loss = functional.cross_entropy if shape else functional.binary_cross_entropy_with_logits
    coef, intercept = (X.new_zeros(size, requires_grad=True) for size in ((X.shape[1], *shape), shape))
    optimizer = torch.optim.LBFGS(
        [coef, intercept],
        max_iter=3000,
        history_size=10,
        tolerance_grad=tol,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def mean_cost() -> Any:
        optimizer.zero_grad()
        cost = loss(X @ coef + intercept, labels) + ALPHA * coef.square().sum() / (2 * len(y))
        cost.backward()
        return cost

    optimizer.step(mean_cost)
    return coef.detach().cpu().numpy(), intercept.detach().cpu().numpy()


SOLVERS: dict[str, Solver] = {
    "jaxlogit": jaxlogit,
    "torch": torch_lbfgs,
    **{method: partial(scikit_learn, method) for method in ("lbfgs", "newton-cg", "newton-cholesky")},
}
