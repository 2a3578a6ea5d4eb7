"""Data, and the objective and its optimum in NumPy and SciPy alone."""

import numpy as np
from scipy.special import log_softmax


def simulate(n=300, p=4, classes=2, seed=0, signal=1.5):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    scores = X @ rng.standard_normal((p, classes)) * signal / np.sqrt(2 * p)
    return X, (scores + rng.gumbel(size=(n, classes))).argmax(axis=1)


def _log_probabilities(scores):
    return log_softmax(np.column_stack([np.zeros(len(scores)), scores]) if scores.ndim == 1 else scores, axis=1)


def _as_table(y, n_classes):
    y = np.asarray(y)
    return y if y.ndim == 2 else np.column_stack([1 - y, y]) if n_classes == 2 else np.eye(n_classes)[y]


def objective(fit, X, y, alpha=0.0, sample_weight=1.0, offset=0.0, penalty_factor=1.0, l1_ratio=0.0, **_):
    coef = np.asarray(fit.coef, np.float64)
    logs = _log_probabilities(np.asarray(X, np.float64) @ coef + np.asarray(fit.intercept, np.float64) + offset)
    misfit = -np.sum(sample_weight * np.sum(_as_table(y, logs.shape[1]) * logs, axis=1))
    return misfit + alpha * np.sum(penalty_factor * (l1_ratio * np.abs(coef.T) + (1 - l1_ratio) * coef.T**2 / 2))


def newton_step(fit, X, y, alpha=0.0, sample_weight=1.0, offset=0.0, penalty_factor=1.0, fit_intercept=True):
    """The exact Newton step from a fit, in standardised units, and the cost that it would save."""
    X = np.asarray(X, np.float64)
    (n, p), coef = X.shape, np.asarray(fit.coef, np.float64)
    P = np.exp(_log_probabilities(X @ coef + np.asarray(fit.intercept, np.float64) + offset))
    residual, weight = P - _as_table(y, P.shape[1]), np.broadcast_to(sample_weight, n)
    if coef.ndim == 1:
        P, residual, coef = P[:, 1:], residual[:, 1:], coef[:, None]
    centred = X - fit_intercept * X.mean(axis=0)
    spread = np.sqrt(np.mean(centred**2, axis=0) + alpha * penalty_factor / n) + (np.ptp(X, axis=0) == 0)
    Z = np.column_stack([np.full(n, float(fit_intercept)), centred / spread])
    ridge = np.r_[0, alpha * penalty_factor / spread**2]
    gradient = Z.T @ (weight[:, None] * residual) + ridge[:, None] * np.vstack([0 * coef[:1], coef * spread[:, None]])
    classes = range(P.shape[1])
    blocks = [
        [Z.T @ ((weight * P[:, a] * ((a == b) - P[:, b]))[:, None] * Z) + (a == b) * np.diag(ridge) for a in classes]
        for b in classes
    ]
    step = np.linalg.lstsq(np.block(blocks), gradient.T.ravel(), rcond=1e-14)[0]
    return step.reshape(-1, p + 1), step @ gradient.T.ravel() / 2


def kkt_residual(
    fit,
    X,
    y,
    alpha=0.0,
    l1_ratio=0.0,
    sample_weight=1.0,
    offset=0.0,
    penalty_factor=1.0,
    bounds=None,
    fit_intercept=True,
):
    """The largest distance of a partial derivative from the values that optimality allows, in standard errors."""
    X, coef = np.asarray(X, np.float64), np.asarray(fit.coef, np.float64)
    P = np.exp(_log_probabilities(X @ coef + np.asarray(fit.intercept, np.float64) + offset))
    weight = np.broadcast_to(sample_weight, len(X))
    errors = weight[:, None] * (P - _as_table(y, P.shape[1]))
    errors, coef = (errors[:, 1:].T, coef[None]) if coef.ndim == 1 else (errors.T, coef.T)
    centred, strength = X - fit_intercept * np.average(X, axis=0, weights=weight), alpha * penalty_factor
    lower, upper = (side * np.inf if b is None else b for side, b in zip((-1, 1), bounds or (None, None), strict=True))
    assert np.all((lower <= coef) & (coef <= upper))
    pull = -(errors @ centred + strength * (1 - l1_ratio) * coef)
    least = np.where(coef == lower, -np.inf, strength * l1_ratio * np.where(coef > 0, 1, -1))
    most = np.where(coef == upper, np.inf, strength * l1_ratio * np.where(coef < 0, -1, 1))
    units = np.sqrt(weight @ centred**2 + strength * (1 - l1_ratio) + 1e-12 * weight @ X**2 + 1e-300)
    by_intercept = fit_intercept * np.abs(errors.sum(axis=1)).max() / np.sqrt(weight.sum())
    return max(np.max(np.abs(pull - np.clip(pull, least, most)) / units), by_intercept)


def assert_optimal(fit, X, y, tolerance=1e-8, **problem):
    cost = objective(fit, X, y, **problem)
    assert fit.converged
    assert newton_step(fit, X, y, **problem)[1] <= tolerance * cost
    assert abs(fit.cost - cost) <= tolerance * cost


def assert_same_fit(left, right, tolerance=1e-9):
    np.testing.assert_allclose(left.coef, right.coef, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(left.intercept, right.intercept, rtol=tolerance, atol=tolerance)
