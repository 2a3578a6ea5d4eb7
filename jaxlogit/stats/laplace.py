"""`jl.laplace`: the Gaussian approximation to the posterior of an L2 fit."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.costs import targets
from jaxlogit.design import class_strips, matmul, symmetric
from jaxlogit.estimation.terms import MOST_COEFFICIENTS, read_terms
from jaxlogit.fitting.custom import RunOptions
from jaxlogit.fitting.default import MAX_STEPS
from jaxlogit.fitting.result import Fit
from jaxlogit.fitting.traced.fit import fit_traced
from jaxlogit.fitting.traced.posing import coding, read_traced, traced_labels
from jaxlogit.inputs.arrays import as_key, read_count, read_seed, require_memory
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import listing
from jaxlogit.linalg import scaled_cholesky
from jaxlogit.model import Params
from jaxlogit.preparation.evaluation import host_scores, score_hessians
from jaxlogit.row_loss import exact_row_hessians
from jaxlogit.stats.inference.results import Prediction
from jaxlogit.stats.intervals import read_level
from jaxlogit.stats.study import read_study
from jaxlogit.threads import chunks
from jaxlogit.tracing import in_float64, is_traced, is_tracing, namespace

_OPTIONS = (
    "sample_weight",
    "offset",
    "fit_intercept",
    "penalty_factor",
    "prior_mean",
    "standardize",
    "classes",
    "n_classes",
    "loss",
    "tol",
)
_N_DRAWS = 2000  # for the intervals of K classes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A Posterior is a Gaussian around `fit`, from `jl.laplace`. It is a pytree.

    `covariance` has the intercept first, and with K classes the order of `jnp.vstack([intercept, coef]).ravel()`.

    >>> posterior = jl.laplace([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], alpha=1.0)
    >>> posterior.covariance.shape, posterior.sample(jax.random.key(0), 5).coef.shape
    ((2, 2), (5, 1))
    """

    fit: Fit
    log_evidence: Any
    root: Any  # root @ root.T is the covariance

    @property
    def covariance(self) -> Any:
        return matmul(self.root, self.root.mT)

    def sample(self, key: Any, n: int) -> Params:
        """Draw n sets of parameters, stacked along a first axis. `key` is a PRNG key or a number."""
        shape, xp = (read_count(n, "n", 1), self.root.shape[1]), namespace(self.root)
        if xp is np and not is_traced(key):
            require_memory(16 * shape[0] * len(self.root), "The sample", "Draw fewer.")
            noise: Any = np.random.default_rng(read_seed(key)).standard_normal(shape)
        else:
            noise = jax.random.normal(as_key(key), shape, jax.dtypes.canonicalize_dtype(self.root.dtype))
        moves = matmul(noise, self.root.T).reshape(shape[0], -1, *self.fit.coef.shape[1:])
        return Params(self.fit.coef[None] + moves[:, 1:], xp.asarray(self.fit.intercept)[None] + moves[:, 0])

    def predict_interval(self, X: Any, *, offset: Any = None, level: float = 0.95) -> Prediction:
        """Return the posterior mean of each row's probabilities, and the ends of their credible intervals.

        For two classes they come from the score's normal distribution, and for more from 2,000 seeded draws.
        """
        from scipy.special import ndtri

        level, fit = read_level(level), jax.device_get(self.fit)
        (features, offset), root = fit.read_rows(X, offset), np.asarray(self.root, np.float64)
        mean = np.asarray(fit.scores(features, offset=offset), np.float64)
        root, found = root.reshape(1 + features.shape[1], -1), np.empty((3, *mean.shape))
        nodes, masses = np.polynomial.hermite_e.hermegauss(100)
        half = np.random.default_rng(0).standard_normal((self.root.shape[1], _N_DRAWS // 2))
        if mean.ndim == 2:
            root = (root.reshape(-1, len(half)) @ np.hstack([half, -half])).reshape(len(root), -1)
        for rows in chunks(0, len(mean), max(2**21 // max(root.shape[1], len(nodes)), 1)):
            moves = features.product(root[1:], rows) + root[0]
            if mean.ndim == 1:
                ends = ndtri([(1 - level) / 2, (1 + level) / 2])
                s = mean[rows, None] + np.linalg.norm(moves, axis=1, keepdims=True) * np.r_[ends, nodes]
                p = fit.probabilities_of(s.ravel()).reshape(s.shape)
                found[:, rows] = p[:, 2:] @ masses / masses.sum(), *np.sort(p[:, :2]).T
            else:
                s = (mean[rows, :, None] + moves.reshape(len(moves), mean.shape[1], -1)).swapaxes(1, 2)
                p = fit.probabilities_of(s.reshape(-1, mean.shape[1])).reshape(s.shape)
                found[:, rows] = p.mean(axis=1), *np.quantile(p, [(1 - level) / 2, (1 + level) / 2], axis=1)
        return Prediction(*found)

    def __repr__(self) -> str:
        return f"Laplace approximation, log evidence {self.log_evidence}, around:\n{self.fit}"


def laplace(X: Any, y: Any, *, alpha: Any, **options: Any) -> Posterior:
    """Approximate the posterior under the prior wⱼ ~ N(prior_meanⱼ, 1 / (alpha · penalty_factorⱼ)) by a Gaussian.

    The intercept and any unpenalised weight have a flat prior, of density 1. With H the cost's Hessian at the fit,
    log_evidence = −cost + Σ log(precisionⱼ / 2π) / 2 − log det(H / 2π) / 2. It runs under `jit`, `vmap` and `grad`.

    `options` are those of `jl.fit` that describe the rows, the loss and an L2 penalty.

    >>> X, y = np.linspace(-2, 2, 40)[:, None], np.arange(40) > 19
    >>> bool(jl.laplace(X, y, alpha=0.1).log_evidence > jl.laplace(X, y, alpha=100.0).log_evidence)
    True
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"jl.laplace has no option {listing(unknown)}. It takes alpha, {', '.join(_OPTIONS)}.")
    if is_tracing():
        return _traced(X, y, options | {"alpha": alpha})
    study = read_study("jl.laplace", X, y, "sampling", options | {"alpha": alpha})
    data, columns = study.data, np.arange(study.data.X.shape[1])
    _require_small(data)
    answer, fit = study.fit()
    if not fit.converged or answer.has_aliased:
        cause = f"the columns {listing(fit.aliased or ())} are aliased" if fit.converged else fit.status.message
        raise ValueError(f"The posterior needs a single optimum, but {cause}.")
    terms, basis = read_terms(data, columns), _class_basis(data)
    by_score = score_hessians(data.loss, host_scores(data, answer.params), data.labels.targets)
    information = terms.gram(np.einsum("ka,lb,kln->abn", basis, basis, by_score, optimize=True) * data.weights())
    to_raw = terms.to_raw @ np.eye(terms.to_raw.shape[1])
    with in_float64():
        posterior = _posterior(fit, information, to_raw, data.penalty.ridge, data)
    if not np.isfinite(posterior.log_evidence):
        raise ValueError("The cost's Hessian is singular to within rounding. Raise alpha, or drop collinear columns.")
    return posterior


def _traced(X: Any, y: Any, options: dict[str, Any]) -> Posterior:
    if options.get("standardize"):
        raise ValueError("Under jit, vmap or grad, jl.laplace takes no standardize. Pass variances as penalty_factor.")
    run = RunOptions(None, options.pop("tol", None), MAX_STEPS)
    options = (
        dict.fromkeys(("sample_weight", "offset", "penalty_factor", "bounds", "prior_mean"))
        | {"l1_ratio": 0.0, "standardize": False}
        | options
    )
    fit, (data, _, traced) = fit_traced(X, y, options, None, run), read_traced(X, y, None, options)
    _require_small(data)
    real, (n, p), basis = fit.coef.dtype, data.X.shape, _class_basis(data)
    values = traced["X"] if "X" in traced else data.X.rows(slice(None)).astype(np.float64)
    centre = data.fit_intercept * (jax.lax.stop_gradient(values) if "X" in traced else values).mean(axis=0)
    terms = jnp.pad(jnp.asarray(values - centre[None], real), ((0, 0), (1, 0)), constant_values=1)
    to_raw = jnp.eye(1 + p, dtype=real).at[0, 1:].set(-jnp.asarray(centre, real))
    s = fit.scores(X, offset=options["offset"])
    labels = traced_labels(traced.get("y", data.labels.targets), coding(data, traced), len(fit.classes), None, real)
    by_score = exact_row_hessians(data.loss, s, targets(labels.targets, s, s.ndim == 1))
    weight = jnp.broadcast_to(jnp.ravel(traced.get("sample_weight", data.weights())), n).astype(real)
    masses = jnp.einsum("ka,lb,kln,n->abn", *[basis.astype(real)] * 2, by_score, weight, precision="highest")
    first = 1 - data.fit_intercept
    information = symmetric(class_strips([terms[:, first:]] * len(masses), masses))
    ridge = fit.alpha * jnp.broadcast_to(traced.get("penalty_factor", data.penalty.factors), p)
    return _posterior(fit, information, to_raw[:, first:], ridge.astype(real), data)


def _class_basis(data: Data) -> np.ndarray:
    """Return orthonormal axes for the scores that add up to 0 across the classes, (K, K − 1), or 1 for one score.

    The likelihood ignores a shift across classes, so along it the posterior is the prior, and adds nothing.
    """
    n_scores = math.prod(data.labels.score_shape)
    return np.ones((1, 1)) if n_scores == 1 else np.linalg.qr(np.eye(n_scores) - 1 / n_scores)[0][:, :-1]


def _posterior(fit: Fit, information: Any, to_raw: Any, ridge: Any, data: Data) -> Posterior:
    """Build the posterior from the loss's Hessian in weights that the triangle `to_raw` takes to the caller's."""
    xp, basis = namespace(information, ridge), _class_basis(data).astype(information.dtype)
    m, d, first = basis.shape[1], to_raw.shape[1], 1 - data.fit_intercept
    hessian = information + xp.kron(xp.eye(m, dtype=basis.dtype), matmul(to_raw[1:].T * ridge[None], to_raw[1:]))
    scale, factor = scaled_cholesky(hessian)
    white = (scale * factor.inverted().inverse).reshape(m, d, m * d)
    root = matmul(basis[None], matmul(to_raw[None], white).swapaxes(0, 1))
    half_log_det = xp.log(factor.pivots / scale[:, 0]).sum() - m * xp.log(xp.diagonal(to_raw[first:])).sum()
    precisions = xp.log(xp.where(ridge > 0, ridge, 2 * math.pi) / (2 * math.pi)).sum()
    log_evidence = -fit.cost + m * (precisions + d * math.log(2 * math.pi)) / 2 - half_log_det
    return Posterior(
        fit, log_evidence if xp is np else jnp.where(fit.converged, log_evidence, jnp.nan), root.reshape(-1, m * d)
    )


def _require_small(data: Data) -> None:
    if (size := math.prod(data.theta_shape)) > MOST_COEFFICIENTS:
        raise ValueError(f"The posterior would have {size:,} parameters, and the limit is {MOST_COEFFICIENTS:,}.")
