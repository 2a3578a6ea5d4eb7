"""Separation, exactly: the cone of directions along which no row's likelihood falls (Albert and Anderson, 1984)."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.inputs.data import Data
from jaxlogit.losses import ordinal_parts
from jaxlogit.preparation.evaluation import score_curvature

MOST_ENTRIES = 250_000  # of the linear program, after equal rows are merged
_MOST_WALL_ENTRIES = 2**25  # before that
_MOST_SIGN_WORK = 3e10  # multiplications, about twenty seconds' worth
MOST_SUSPECT = 0.2  # a probability; past it most rows would be suspects
_NEGLIGIBLE = 1e-8  # the root of float64's rounding, which is what a Gram matrix resolves


class Cone(NamedTuple):
    """A Cone holds the separating directions of phi. Flattened, they are `span @ z` with `walls @ z ≥ 0`."""

    impossible: np.ndarray  # (K, n): the classes that the limit rules out in each row
    span: np.ndarray
    walls: np.ndarray
    inside: np.ndarray  # a z that is on no wall

    def moves(self, contrasts: Any) -> np.ndarray:
        """Return how each entry of z changes each row of `contrasts`, with rounding errors cleared."""
        moves = contrasts @ self.span
        return np.where(
            np.abs(moves) > _NEGLIGIBLE * (abs(contrasts) @ np.abs(self.span)).max(axis=1, keepdims=True), moves, 0
        )

    def limits(self, contrasts: Any) -> np.ndarray:
        """Return each contrast's limit: ±infinity if all directions agree, NaN if they do not, 0 if none moves it."""
        from scipy.optimize import nnls

        moves, which = _distinct(self.moves(contrasts))
        sign = np.sign(np.where(np.abs(moves @ self.inside) > _NEGLIGIBLE, moves @ self.inside, 0))
        forced = np.array([(self.walls @ move).max() for move in sign[:, None] * moves]) > 1 - 1e-12  # by a single wall
        open_ended = np.flatnonzero((sign != 0) & ~forced)
        if len(open_ended) * self.walls.size * len(self.inside) > _MOST_SIGN_WORK:
            raise TooLarge
        for at in open_ended:  # by Farkas's lemma, the sign is forced if it is that of a positive sum of walls
            forced[at] = nnls(self.walls.T, sign[at] * moves[at], maxiter=100 * len(self.walls))[1] < _NEGLIGIBLE
        return np.where(forced, np.copysign(np.inf, sign), np.where(moves.any(axis=1), np.nan, 0))[which]


class TooLarge(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The fit diverges, as it does under separation, but is too large for the exact check that would tell "
            "which terms stay finite. Use firth=True, or jl.fit with alpha."
        )


def can_find_cone(data: Data) -> bool:
    """Tell whether each row gains from a wider margin, whatever the other rows do."""
    return data.loss.is_likelihood and not data.loss.couples_rows


def find_cone(likelihood: Likelihood, phi: np.ndarray, logs: np.ndarray) -> Cone | None:
    """Find the cone of separating directions, or return None if the classes are not separated.

    `phi` and its log-probabilities are a fit's, at the cost's infimum. Only a class that the fit has all but ruled out
    in a row can be separated from it. That keeps the program small.
    """
    from scipy.sparse import csr_array, eye_array, hstack

    weight, shares = likelihood.data.weights(), likelihood.data.labels.shares(slice(None)).T
    unseen = shares < 0.5 if likelihood.data.loss.function is ordinal_parts else shares == 0  # a gap can only gain
    limit = min(suspect_below(likelihood, logs), MOST_SUSPECT) * likelihood.data.mean_weight
    impossible = unseen & (np.exp(logs) * weight < limit)
    while likelihood.data.peers.max(impossible.any()):
        span = _null_space(likelihood, impossible)
        if not span.size:
            break
        walls, which = _walls(likelihood, impossible, span)
        # The fit has run off along some direction, which often proves the case by itself.
        if (walls @ (ran := np.linalg.lstsq(span, phi.ravel())[0])).min() > 1e-7 * np.linalg.norm(ran):
            return Cone(impossible, span, walls, ran / np.abs(ran).max())
        if np.count_nonzero(walls) > MOST_ENTRIES:
            raise TooLarge
        # As many walls as possible are left behind, each by a margin of up to 1.
        n_walls, width = walls.shape
        program = hstack([csr_array(-walls), eye_array(n_walls)])
        found = _solve(np.repeat([0, -1], [width, n_walls]), program, [(None, None)] * width + [(0, 1)] * n_walls)
        if (is_strict := found[width:] > 0.5).all():
            return Cone(impossible, span, walls, found[:width] / np.abs(found[:width]).max())
        impossible[impossible] = is_strict[which]
    return None


def suspect_below(likelihood: Likelihood, logs: np.ndarray) -> float:
    """Return a bound on the probability that a fit leaves to a ruled-out class, given its tolerance on the cost."""
    return max(1e-4, 4 * likelihood.data.tolerance * likelihood.cross_entropy(logs) / likelihood.data.mean_weight)


def _null_space(likelihood: Likelihood, impossible: np.ndarray) -> np.ndarray:
    """Find a basis, as sparse as pivoting makes it, of the directions that keep the odds among the possible classes."""
    from scipy.linalg import lapack, solve_triangular

    with np.errstate(divide="ignore"):
        even = np.log(~impossible / np.sum(~impossible, axis=0))
    gram = likelihood.terms.gram(score_curvature(even[likelihood.others]))
    # By the rows that count here, so that an outlier among the others hides no column; but rounding is not blown up.
    scale = np.maximum(np.diagonal(gram), 1e-5 * np.tile(likelihood.terms.squares(), len(likelihood.others))) ** -0.5
    rounding = 1e-14 * max(len(gram), 10)  # of a pivot, to which every column adds
    upper, order, rank, _ = lapack.dpstrf(scale[:, None] * gram * scale, tol=rounding)
    rank *= np.diagonal(gram).dot(scale**2) > rounding  # LAPACK always takes its first pivot
    span = np.empty((len(gram), len(gram) - rank))
    span[order - 1] = np.vstack([-solve_triangular(upper[:rank, :rank], upper[:rank, rank:]), np.eye(span.shape[1])])
    span = scale[:, None] * np.where(np.abs(span) > _NEGLIGIBLE, span, 0)
    return span / np.abs(span).max(axis=0)


def _walls(likelihood: Likelihood, impossible: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute how each z moves a row's own class ahead of an impossible one.

    Return the distinct constraints, and which of them each is.
    """
    (classes, rows), peers = np.nonzero(impossible), likelihood.data.peers
    if peers.sum(len(rows)) * span.shape[1] > _MOST_WALL_ENTRIES:
        raise TooLarge
    terms, own = likelihood.terms.matrix[rows], likelihood.data.labels.likeliest()[rows]
    walls, noise = np.zeros((len(rows), span.shape[1])), _NEGLIGIBLE * abs(terms).sum(axis=1)[:, None]
    for other, part in zip(likelihood.others, np.split(span, len(likelihood.others)), strict=True):
        walls += (1 * (own == other) - (classes == other))[:, None] * (terms @ part)
    parts = peers.gather(np.where(np.abs(walls) > noise, walls, 0))
    first = sum(map(len, parts[: peers.place]))
    distinct, which = _distinct(np.concatenate(parts))
    return distinct, which[first : first + len(rows)]


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the rows to a length of 1, and return the distinct ones and which of them each row is."""
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    fingerprint = np.einsum("nz,z->n", rows.round(12), np.random.default_rng(0).normal(size=rows.shape[1]))
    _, first, which = np.unique(fingerprint, return_index=True, return_inverse=True)
    return rows[first], which


def _solve(cost: np.ndarray, at_most_zero: Any, bounds: Any) -> np.ndarray:
    from scipy.optimize import linprog

    found = linprog(cost, at_most_zero, np.zeros(at_most_zero.shape[0]), bounds=bounds)
    if not found.success:
        raise TooLarge
    return found.x
