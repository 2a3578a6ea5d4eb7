"""The classes' probabilities as a function of a table's estimates, with their gradients for the delta method.

A row has an index for each class but the reference, or for each threshold, which is linear in the estimates. Autodiff
takes it from there to the probabilities.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import padded
from jaxlogit.diagnostics.cone import Cone
from jaxlogit.estimation.reference import Likelihood
from jaxlogit.inputs.arrays import require_memory
from jaxlogit.inputs.features import Features, SparseFeatures
from jaxlogit.losses import Loss
from jaxlogit.model import level_logs, log_sigmoids, log_softmax
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.threads import chunks
from jaxlogit.tracing import in_float64

_BLOCK_ENTRIES = 2**22  # 32 MB


class Response(NamedTuple):
    """A Response says how the indices give the probabilities."""

    reference: int
    is_ordinal: bool
    link: Loss | None
    is_likelihood: bool

    def logs(self, indices: Array) -> Array:
        """Return the log-probabilities, (K, n), from the indices, (m, n)."""
        if self.is_ordinal:
            return level_logs(indices)
        if len(indices) > 1:
            s = jnp.insert(indices, self.reference, 0, axis=0)
            return log_softmax(s) if self.link is None else jnp.log(self.link.probabilities(s.T).T + 1e-300)
        if self.link is None:
            return jnp.stack(log_sigmoids(indices[0])[::-1])
        if self.is_likelihood:
            return -jnp.stack([self.link(indices[0], jnp.full_like(indices[0], y)) for y in (0, 1)])
        return jnp.log(jnp.stack([1 - (p := self.link.probabilities(indices[0])), p]) + 1e-300)

    def probabilities(self, indices: Array) -> Array:
        return jnp.exp(self.logs(indices))

    def log_odds(self, indices: Array) -> Array:
        """Return the log-odds of each class against the rest."""
        logs = self.logs(indices)
        others = jnp.where(jnp.eye(len(logs), dtype=bool)[..., None], -jnp.inf, logs[None])
        return logs - jax.nn.logsumexp(others, axis=1)


@partial(jax.jit, static_argnums=(0, 1))
def _with_jacobian(outcome: Response, quantity: str, indices: Array, direction: Array | None) -> tuple[Array, Array]:
    def along(function: Any, move: Array, point: Array) -> Array:
        return jax.jvp(function, (point,), (jnp.broadcast_to(move[:, None], point.shape),))[1]

    function = getattr(outcome, quantity)
    function = function if direction is None else partial(along, function, direction)
    return function(indices), jax.vmap(lambda move: along(function, move, indices), out_axes=1)(jnp.eye(len(indices)))


@dataclass(frozen=True)
class Predictor:
    """A Predictor has a row of `weights` on the likelihood's terms for each index."""

    likelihood: Likelihood  # of the caller's rows, as they are
    weights: np.ndarray
    outcome: Response
    tying: np.ndarray | None  # takes flattened phi to the flattened weights, if they are not the same
    null: np.ndarray | None  # as in `Optimum`
    cone: Cone | None  # with its span among the flattened weights
    limiting_offset: np.ndarray | None  # which rules out what separation does

    @staticmethod
    def of(optimum: Optimum, plain: Likelihood, observed: Likelihood | None) -> "Predictor":
        """Build the predictor of an optimum. That of an ordinal model needs the `observed` rows."""
        data, likelihood = plain.data, optimum.likelihood
        outcome = Response(likelihood.reference, observed is not None, data.link, data.loss.is_likelihood)
        if observed is None:
            own = likelihood._replace(data=data)
            return Predictor(own, optimum.phi, outcome, None, optimum.null, optimum.cone, likelihood.data.offset)
        assert optimum.origin is not None
        m, from_raw = len(observed.others), observed.terms.from_raw

        def by_index(table: Any) -> np.ndarray:  # from thresholds and weights to each index's intercept and weights
            return np.stack([np.concatenate([-table[1 + k][None], table[1 + m :]]) for k in range(m)])

        contrasts = optimum.contrasts() @ np.eye(optimum.phi.size)
        tying = np.concatenate([from_raw @ own for own in by_index(contrasts)])
        weights = np.stack([from_raw @ own for own in by_index(contrasts @ optimum.phi[0] + optimum.origin)])
        null = None if optimum.null is None else by_index(optimum.uncentred(optimum.null))[0]
        cone = optimum.cone and optimum.cone._replace(span=tying @ optimum.cone.span)
        return Predictor(observed, weights, outcome, tying, null, cone, None)

    @property
    def shares(self) -> np.ndarray:
        """Each row has this share of the weight."""
        return self.likelihood.data.weights() / self.likelihood.data.labels.totals.sum()

    def expand(self, indices: np.ndarray, quantity: str = "probabilities", direction: Any = None) -> list[np.ndarray]:
        """Return a quantity of each class, (K, n), or its slope along `direction`, and its Jacobian, (K, m, n)."""
        (m, n), parts = indices.shape, []
        size = max(min(1 << (n - 1).bit_length(), 1 << (_BLOCK_ENTRIES // (m + 1) ** 3).bit_length(), 2**16), 64)
        with in_float64():
            for rows in chunks(0, n, size):
                found = _with_jacobian(self.outcome, quantity, padded(indices.T[rows], size).T, direction)
                parts.append([np.asarray(array)[..., : rows.stop - rows.start] for array in found])
        return [np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)]

    def indices(self, terms: Any, offset: np.ndarray | None) -> np.ndarray:
        indices = (terms @ self.weights.T).T
        if offset is None or offset.ndim == 1:
            return indices if offset is None else indices + offset
        return indices + (offset[:, self.likelihood.others] - offset[:, [self.outcome.reference]]).T

    def own_indices(self) -> np.ndarray:
        """Return the indices of the fit's own rows, at their limits under separation."""
        matrix, offset = self.likelihood.terms.matrix, self.likelihood.data.offset
        if self.limiting_offset is None and self.cone is not None:
            return np.where(self.moves(matrix[:]).any(axis=1), np.nan, self.indices(matrix, offset))
        return self.indices(matrix, offset if self.cone is None else self.limiting_offset)

    def in_phi(self, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to the flattened weights, along the last axis, into ones for phi."""
        return gradients if self.tying is None else gradients @ self.tying

    def moves(self, terms: Any) -> np.ndarray:
        """Return how each separating direction moves each index of those rows of terms."""
        assert self.cone is not None
        parts = np.split(self.cone.span, len(self.weights))
        return np.hstack([self.cone._replace(span=part).moves(terms) for part in parts])

    def blocks(self, X: Features) -> Iterator[tuple[slice, Any, np.ndarray]]:
        """Yield each block of the caller's X as its slice, its terms, and the rows that aliasing leaves unknown."""
        from scipy.sparse import csr_array, hstack

        for rows, block in X.blocks(max(_BLOCK_ENTRIES // ((1 + X.shape[1]) * len(self.weights) ** 2), 1)):
            ones, is_unknown = np.ones((block.shape[0], 1)), np.zeros(block.shape[0], bool)
            raw = hstack([csr_array(ones), block], "csr") if isinstance(X, SparseFeatures) else np.hstack([ones, block])
            if self.null is not None:
                is_unknown = np.any(np.abs(raw @ self.null) > 1e-8 * (abs(raw) @ np.abs(self.null)), axis=1)
            yield rows, raw @ self.likelihood.terms.to_raw, is_unknown

    def total(self, X: Features, rows: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Return for each class Σ factor · p followed by its gradient, (K, 1 + weights.size).

        X holds those rows of the fit, with other values in some columns. The sum is NaN if the data leave it open.
        """
        total, offset = np.zeros((len(self.weights) + 1, 1 + self.weights.size)), self.likelihood.data.offset
        for part, terms, is_unknown in self.blocks(X):
            indices = self.indices(terms, None if offset is None else offset[rows[part]])
            if self.cone is not None:  # a row is at its limit if the change leaves it separated as it was
                moves, before = self.moves(terms), self.moves(self.likelihood.terms.matrix[rows[part]])
                is_as_before = np.isclose(moves, before).all(axis=1) & (self.limiting_offset is not None)
                is_unknown |= moves.any(axis=1) & ~is_as_before
                if self.limiting_offset is not None:
                    indices = np.where(
                        moves.any(axis=1), self.indices(terms, self.limiting_offset[rows[part]]), indices
                    )
            p, by_index = self.expand(np.where(is_unknown, np.nan, indices))
            total[:, 0] += p @ factor[part]
            total[:, 1:] += ((by_index * factor[part]).reshape(-1, p.shape[1]) @ terms).reshape(len(p), -1)
        return total

    def columns(self) -> np.ndarray:
        """Recover the caller's X from the terms."""
        matrix, _, from_raw = self.likelihood.terms
        require_memory(32 * matrix.shape[0] * from_raw.shape[1], "Writing X out in full", "Use marginal_effects.")
        raw = matrix @ (from_raw @ np.eye(from_raw.shape[1]))
        raw[:, 0] = 1
        if self.null is not None:
            raw[:, 1 + np.flatnonzero(abs(self.likelihood.terms.to_raw[1:]).sum(axis=1) == 0)] = raw @ self.null
        rounding = 10.0 ** np.ceil(np.log10(np.abs(raw).max(axis=0) + 1e-280) - 13)
        return (np.rint(raw / rounding) / (1 / rounding))[:, 1:] + 0.0
