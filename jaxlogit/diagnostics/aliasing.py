"""Columns that are, or nearly are, linear combinations of earlier ones. Examined only when a fit gives cause."""

from typing import NamedTuple

import numpy as np

from jaxlogit.estimation.terms import MOST_COEFFICIENTS, read_terms
from jaxlogit.inputs.data import Data
from jaxlogit.linalg import inverse_factor, is_aliased
from jaxlogit.preparation.scaling import Scaling, spread_rows

_ALIASED = 1e-10  # the part of a column that earlier ones do not explain; below this, float64 cannot fit it
_NEARLY = 1e-4  # the same, below which a float64 Hessian has too few digits to spare
COLLINEAR = 0.05  # the same, below which the columns' own gradients say little of their sum's
_COARSE = 0.01  # of its spread: a column that its dtype rounds by more than this is taken as it stands
_ROW_MARGIN = 30  # times its entries' rounding, which is what a few operations in float32 can leave in a row
_LARGEST_EXACT = 2**23  # from here on, every float32 is whole
_MOST_EXAMINED = 1000  # columns, before a fit that has not yet given cause
_PANEL = 64  # columns at a time, so that most of the work is matrix products


class Aliasing(NamedTuple):
    """An Aliasing lists the terms that are linear combinations of earlier ones, and those combinations.

    Indices are those of theta: 0 is the intercept.
    """

    aliased: np.ndarray
    kept: np.ndarray
    combinations: np.ndarray  # (kept, aliased): the aliased terms, as sums of the kept ones

    def null(self, n_terms: int, part: slice = slice(None)) -> np.ndarray:
        """For each of those aliased terms, give the theta that changes no score and has −1 for it."""
        null = np.zeros((n_terms, len(self.aliased[part])))
        null[self.aliased[part], np.arange(null.shape[1])], null[self.kept] = -1, self.combinations[:, part]
        return null

    def fold(self, theta: np.ndarray) -> np.ndarray:
        """Return a theta that gives the same scores from the kept terms alone."""
        theta = theta.copy()
        theta[self.kept] += self.combinations @ theta[self.aliased]
        theta[self.aliased] = 0
        return theta

    def sparsest(self, direction: np.ndarray) -> np.ndarray:
        """Return a direction that makes the same change in scores with fewer terms.

        It may use a factor's last dummy, say, in place of all its others.
        """
        direction = direction.copy()
        direction[self.aliased] = 0
        for term, combination in zip(self.aliased, self.combinations.T, strict=True):
            used = np.abs(combination) > 1e-8 * np.abs(combination).max(initial=0)
            terms, null = np.append(self.kept[used], term), np.append(combination[used], -1)
            shares = (direction[terms].T / null).T
            direction[terms] -= np.multiply.outer(null, np.median(shares, axis=0))
        return direction


def find_aliasing(data: Data, scaling: Scaling) -> Aliasing | None:
    """Find the terms that earlier ones explain, among those that no penalty pins down.

    Return None if a sparse X has too many to examine.
    """
    n = data.X.shape[0]
    free = np.flatnonzero(scaling.ridge(data) <= 1e-14 * data.n_rows)
    rows = spread_rows(data, 2 * len(free) + 256)
    columns = free[free > 0] - 1
    part, units = data.of(columns), scaling.of(columns)
    while data.X.can_write(len(rows), len(free)):
        terms = data.peers.concatenate(_terms(part, units, rows))[:, 1 + len(columns) - len(free) :]
        errors, by_entry = _rounding(data, terms, scaling, free)
        is_kept, combinations = _independent_columns(terms, errors, by_entry)
        noise = (_ALIASED * _norms(terms) + errors)[~is_kept] + errors[is_kept] @ np.abs(combinations)
        found = Aliasing(free[~is_kept], free[is_kept], combinations)
        # A rare column looks aliased in a sample. Add the rows that prove otherwise, until none is left.
        violating = np.setdiff1d(_violating_rows(data, scaling, found, noise) if len(rows) < n else [], rows)
        if not data.peers.sum(len(violating)):
            return found
        rows = np.concatenate([rows, violating]).astype(np.intp)
    if len(free) > MOST_COEFFICIENTS:
        return None
    return aliasing_in_gram(read_terms(part, np.arange(part.X.shape[1]), units).gram(part.weights()), free)


def near_combinations(
    data: Data, scaling: Scaling, n_rows: int, nearly: float = _NEARLY
) -> tuple[np.ndarray, np.ndarray]:
    """Find the terms that earlier ones all but explain, and the weights that give each one's residual at unit size."""
    terms = data.peers.concatenate(_terms(data, scaling, spread_rows(data, n_rows)))
    is_kept, combinations = _independent_columns(terms, nearly * _norms(terms))
    weights = np.eye(len(is_kept))[:, ~is_kept]
    weights[is_kept] = -combinations
    rests, is_real = _norms(terms @ weights), np.zeros(0, bool)
    if len(rests):
        is_real = _independent_columns(terms, *_rounding(data, terms, scaling, slice(None)))[0][~is_kept]
    return np.flatnonzero(~is_kept)[is_real], weights[:, is_real] * len(terms) ** 0.5 / rests[is_real]


def is_nearly_collinear(data: Data, scaling: Scaling) -> bool:
    """Tell whether float32 would hide some direction that the penalty, L1 included, is too weak to hold."""
    penalty, by_row = data.penalty, scaling.scale / data.labels.totals.sum()
    l1, l2 = penalty.alpha * penalty.l1_ratio * penalty.l1_factors * by_row, penalty.ridge * by_row * scaling.scale
    weak = np.flatnonzero((l1 < _NEARLY) & (l2 < _NEARLY**2))
    return can_examine(data, len(weak)) and flat_directions(data.of(weak), scaling.of(weak)).size > 0


def flat_directions(data: Data, scaling: Scaling, nearly: float = _NEARLY) -> np.ndarray:
    """Give the weights, (p, k), of nearly collinear columns whose sums have a spread of 1 in a sample of rows."""
    return near_combinations(data, scaling, 2 * data.X.shape[1] + 66, nearly)[1][1:] * scaling.scale[:, None]


def can_examine(data: Data, n_columns: int) -> bool:
    """Tell whether `flat_directions` suits that many columns. Ask before copying them."""
    return 0 < n_columns <= min(data.n_counted_rows / 2, _MOST_EXAMINED)


def _rounding(
    data: Data, terms: np.ndarray, scaling: Scaling, which: np.ndarray | slice
) -> tuple[np.ndarray, np.ndarray | None]:
    """Bound what X's dtype has rounded away in each of those terms and, if it is float32, in each entry."""
    scale, centre = np.concatenate([[1], scaling.scale])[which], np.concatenate([[0], scaling.centre])[which]
    sizes, in_float32 = np.abs(terms + centre * scale), data.X.dtype == np.float32 and not data.has_exact_values
    raw = sizes / np.where(scale > 0, scale, 1)
    is_whole = np.all((raw < _LARGEST_EXACT) & (raw == np.rint(raw)), axis=0)  # dummies, counts and years
    by_entry = (6e-8 * ~is_whole if in_float32 else 2.3e-16) * sizes
    return np.minimum(_norms(by_entry), _COARSE * _norms(terms)), by_entry if in_float32 else None


def _exceeds_rounding(terms: np.ndarray, rounding: np.ndarray, combination: np.ndarray) -> bool:
    """Tell whether the others leave more of the last column than the rounding of each row could.

    A missing-value code makes a column's rounding huge as a whole, but not in the rows that hold its values.
    """
    residual, floor = terms[:, -1] - terms[:, :-1] @ combination, _ALIASED * np.sqrt(np.mean(terms[:, -1] ** 2))
    if np.mean(residual**2) <= floor**2:
        return False
    # A coefficient that only fits noise brings no allowance: on two timestamps, it would cover any residual.
    std_errors = _norms(np.linalg.inv(np.linalg.qr(terms[:, :-1], "r")).T)
    is_needed = np.abs(combination) > np.linalg.norm(residual) * std_errors
    allowed = rounding @ np.abs(np.append(combination * is_needed, 1)) + floor / _ROW_MARGIN
    if np.mean((residual / allowed) ** 2) <= _ROW_MARGIN**2:
        return False
    weighted = terms / allowed[:, None]  # the rows with the most rounding may have spoilt the combination
    weighted[:, :-1] /= _norms(weighted[:, :-1])
    rest = weighted[:, -1] - weighted[:, :-1] @ np.linalg.lstsq(weighted[:, :-1], weighted[:, -1], rcond=1e-15)[0]
    return bool(np.mean(rest**2) > _ROW_MARGIN**2)


def aliasing_in_gram(gram: np.ndarray, free: np.ndarray) -> Aliasing:
    """Find the aliased terms from a Gram matrix, for `free` terms whose rows cannot be written out.

    It tells them apart only to 1e-6.
    """
    floor = 1e-6 * np.sqrt(np.diagonal(gram)) + 1e-100
    is_kept = ~is_aliased(inverse_factor(gram + np.diag(floor**2))[0], floor)
    root = inverse_factor(gram[np.ix_(is_kept, is_kept)])[0]
    return Aliasing(free[~is_kept], free[is_kept], root @ (root.T @ gram[np.ix_(is_kept, ~is_kept)]))


def _terms(data: Data, scaling: Scaling, rows: slice | np.ndarray) -> np.ndarray:
    return scaling.terms(data.X.rows(rows), data.fit_intercept)


def _norms(columns: np.ndarray) -> np.ndarray:
    return np.linalg.norm(columns, axis=0)


def _independent_columns(
    terms: np.ndarray, errors: np.ndarray, by_entry: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the columns that earlier ones do not explain, and express the others as combinations of them.

    It uses Gram–Schmidt in the given order, so that a column which is left out explains no later one. Unlike
    `linalg.is_aliased` it can then add up the errors of a long sum in full. `errors` bounds each column's rounding,
    and `by_entry` each entry's.
    """
    is_kept, basis, rank = np.zeros(terms.shape[1], bool), np.empty((min(terms.shape), len(terms))), 0
    upper, n_known, least_rest = np.zeros((len(basis),) * 2), 0, np.inf  # R of the kept columns, as far as it is known

    noise = (floor := _ALIASED * (norms := _norms(terms))) + errors
    least = noise if by_entry is None else floor

    def combine(columns: np.ndarray) -> np.ndarray:
        from scipy.linalg import solve_triangular

        nonlocal n_known
        upper[:rank, n_known:rank] = basis[:rank] @ terms[:, np.flatnonzero(is_kept)[n_known:]]
        n_known = rank
        return solve_triangular(upper[:rank, :rank], basis[:rank] @ columns)

    def is_new(column: int, rest: float) -> bool:
        # A sum of columns inherits their rounding, and a difference of two timestamps magnifies it. Working out how
        # much is dear, so it is done only in close cases.
        close = rank > 0 and rest < 100 * errors[is_kept].sum() * max(norms[column] / least_rest, 1)
        combination = combine(terms[:, column]) if close or (rank > 0 and rest <= noise[column]) else np.zeros(rank)
        if rest > noise[column] + errors[is_kept] @ np.abs(combination):
            return True
        used = np.append(np.flatnonzero(is_kept), column)
        return by_entry is not None and rank > 0 and _exceeds_rounding(terms[:, used], by_entry[:, used], combination)

    def without(columns: np.ndarray, directions: np.ndarray) -> np.ndarray:
        for _ in range(2):  # once is not enough in floating point
            columns = columns - directions.T @ (directions @ columns)
        return columns

    for start in range(0, terms.shape[1], _PANEL):
        if rank == len(basis):
            break
        panel, rank_before = without(terms[:, start : start + _PANEL], basis[:rank]), rank
        for at in np.flatnonzero(_norms(panel) > least[start : start + _PANEL]):
            rest = without(panel[:, at], basis[rank_before:rank])
            size = float(np.linalg.norm(rest))
            if rank < len(basis) and size > least[start + at] and is_new(int(start + at), size):
                is_kept[start + at], basis[rank], rank = True, rest / size, rank + 1
                least_rest = min(least_rest, size)
    return is_kept, np.zeros((rank, 0)) if is_kept.all() else combine(terms[:, ~is_kept])


def _violating_rows(data: Data, scaling: Scaling, found: Aliasing, noise: np.ndarray) -> np.ndarray:
    """Find, for each supposed combination that fails somewhere, the row where it fails most."""
    n, p = data.X.shape
    violating, batch = [], max(2**24 // max(n, p), 1)
    for start in range(0, len(found.aliased), batch):
        part = slice(start, start + batch)
        null = found.null(p + 1, part)
        coef = null[1:] * scaling.scale[:, None]
        errors = np.abs(data.X.product(coef) + (null[0] - scaling.centre @ coef))
        if data.weight is not None:
            errors[data.weight == 0] = 0
        violating.extend(errors.argmax(axis=0)[errors.max(axis=0) > noise[part]])
    return np.array(violating, np.intp)
