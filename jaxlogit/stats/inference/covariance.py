"""Classical and sandwich covariances, with the small-sample factors of R's `sandwich`."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inputs.data import Data, observation_weights
from jaxlogit.stats.inference.optimum import Optimum

_KINDS = "classical", "HC0", "HC1", "HC2", "HC3"


def read_covariance(covariance: Any, clustered: bool, weight_kind: str | None, firth: bool, data: Data) -> str:
    needs_sandwich = clustered or weight_kind == "sampling" or not data.loss.is_likelihood
    kind = {name.lower(): name for name in _KINDS}.get(str(covariance).lower())
    if covariance is None or (clustered and covariance == "cluster"):
        kind = "HC0" if needs_sandwich else "classical"
    if kind is None:
        raise ValueError(
            f"covariance must be one of {', '.join(_KINDS)}, but is {covariance!r}. For clusters, pass cluster=."
        )
    if kind == "classical" and needs_sandwich:
        raise ValueError(
            "Classical errors are wrong with clusters or sampling weights, and for a loss that is not known to be a "
            "likelihood. Leave covariance out, or use 'HC1'."
        )
    if kind in ("HC2", "HC3") and clustered:
        raise ValueError(f"{kind} is not implemented for clusters. Use 'HC0' or 'HC1', or jl.bootstrap with cluster=.")
    if kind in ("HC2", "HC3"):
        data.refuse_recoding(kind)
    if kind != "classical" and firth:
        raise ValueError("Sandwich errors, as clusters and sampling weights need, are not implemented for firth=True.")
    return kind


class Covariance(NamedTuple):
    """A Covariance holds the covariance of flattened phi, as root · meat · rootᵀ."""

    kind: str
    root: np.ndarray
    meat: np.ndarray | None  # None for the identity
    n_clusters: int | None

    def between(self, contrasts: Any) -> np.ndarray:
        white = contrasts @ self.root
        return (white if self.meat is None else white @ self.meat) @ white.T

    def std_err(self, contrasts: Any) -> np.ndarray:
        white = contrasts @ self.root
        return np.sqrt(np.abs(np.einsum("...j,...j->...", white if self.meat is None else white @ self.meat, white)))


def estimate_covariance(
    optimum: Optimum, kind: str, weight_kind: str | None, clusters: np.ndarray | None, units: np.ndarray | None
) -> Covariance:
    """Estimate the covariance. If several rows make one observation or stratum, `units` numbers those in order."""
    if kind == "classical":
        return Covariance(kind, optimum.root, None, None)
    likelihood, root = optimum.likelihood, optimum.root
    terms, weight = likelihood.terms, likelihood.data.weights()
    each = observation_weights(likelihood.data, weight_kind if weight_kind == "frequency" else None)
    residuals, n, n_clusters = likelihood.residuals(optimum.phi), likelihood.data.peers.sum(np.sum(weight / each)), None
    if units is not None:
        n = np.sum((weight / each)[np.diff(units, prepend=-1) > 0])
    if kind == "HC1" and n <= len(root):
        raise ValueError(f"HC1 needs more observations than the {len(root):,} coefficients.")
    if clusters is None:
        if kind in ("HC2", "HC3"):
            with likelihood.data.peers.together():
                residuals = _inflated(optimum, residuals, each, 0.5 if kind == "HC2" else 1)
        if units is None:
            meat = terms.gram(residuals[:, None] * residuals * (each / weight))
        else:
            meat = _between_sums(terms.matrix, residuals * np.sqrt(each / weight), units)
        meat *= n / (n - len(root)) if kind == "HC1" else 1
    else:
        n_clusters, meat = int(clusters.max()) + 1, _between_sums(terms.matrix, residuals, clusters)
        meat *= n_clusters / (n_clusters - 1) * ((n - 1) / (n - len(root)) if kind == "HC1" else 1)
    return Covariance(kind, root, root.T @ meat @ root, n_clusters)


def _between_sums(matrix: Any, residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the Gram matrix of each group's part of the gradient."""
    from scipy.sparse import csr_array

    sums = [csr_array((own, (groups, np.arange(len(groups))))) @ matrix for own in residuals]
    blocks = [[left.T @ right for right in sums] for left in sums]
    return np.block([[block if isinstance(block, np.ndarray) else block.toarray() for block in row] for row in blocks])


def _inflated(optimum: Optimum, residuals: np.ndarray, each: np.ndarray, power: float) -> np.ndarray:
    """Divide each row's residuals by a power of one less its leverage, which with K classes is a matrix."""
    terms, m = optimum.likelihood.terms, len(residuals)
    curvature = np.moveaxis(optimum.likelihood.curvature(optimum.phi, optimum.logs, optimum.expects) * each, -1, 0)
    inflated, by_class = np.empty_like(residuals), np.split(np.ascontiguousarray(optimum.root), m)
    for rows in terms.blocks(m * m):
        white = np.stack([terms.matrix[rows] @ part for part in by_class], axis=1)
        rest = np.eye(m) - curvature[rows] @ np.einsum("nks,nls->nkl", white, white)
        values, vectors = (rest[:, 0], np.ones_like(rest)) if m == 1 else np.linalg.eig(rest)
        if values.real.min() < 1e-10:
            raise ValueError("HC2 and HC3 are undefined where one row alone determines a coefficient. Use 'HC1'.")
        own = residuals[:, rows].T[..., None]
        along = (own if m == 1 else np.linalg.solve(vectors, own)) / values[..., None] ** power
        inflated[:, rows] = (vectors @ along)[..., 0].real.T
    return inflated
