"""Which rows the curvature rests on: the ones to sample, and the ones whose change would make it wrong.

A probe is a random step with covariance H⁻¹. The mean square of what the probes do to a row's score estimates
xᵀH⁻¹x, the variance of that score. That times the row's curvature is its leverage, its share of H. Leverages add up
to the number of parameters, and rows that alone determine some direction have at least 1 between them.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.model import scores
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.passes import RowStatistics, compiled_on_device
from jaxlogit.solver.problem import Problem, Rows, Sample, draw
from jaxlogit.tracing import clip, cond, is_tracing, map_stacked, namespace, select

_FADED = 0.4  # of a row's curvature; one Newton step along a separating direction leaves 1 / e
_REMEMBERED = 0.2  # of a row's earlier curvature: the least that counts towards its chance of being drawn
_MOST_SLACK = 100  # how much further it may fall, if the distance is that far under what is asked
_UNSETTLED = 0.05  # the square of how far a row's score could still move
_OUTLYING = 1e-5  # the same, if the row were scaled so that its largest value is 1
_EXTREME = 1e36  # the square of a standardised value
_BELOW_ROUNDING = 1e11  # a variance, at that scale: float64 sums of a million rows err by a tenth of its inverse
_FAINT = 2e5  # a variance times its row's largest curvature: float32 then moves the score by about 0.002
_MANY_CLASSES = 5  # with fewer, a product for each probe is the slower way


def white_noise(theta: Buffer) -> Buffer:
    """Give random signs, the same on every call: eight arrays shaped like theta, or fewer with many classes."""
    return namespace(theta).asarray(_signs(theta.shape), theta.dtype)


@lru_cache(4)
def _signs(shape: tuple[int, ...]) -> np.ndarray:
    count = 8 if len(shape) == 1 or math.prod(shape) < 1024 else 4 if math.prod(shape) < 2**16 else 2
    return np.random.default_rng(0).integers(2, size=(count, *shape), dtype=np.int8) * 2 - 1


def gaussian_noise(theta: Buffer) -> Buffer:
    """Give a stack of one array like theta. Signs are often orthogonal to a flat direction, such as (1, −2, 1)."""
    return namespace(theta).asarray(_normals(theta.shape), theta.dtype)


@lru_cache(4)
def _normals(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, *shape), np.float32)


def make_probes(curvature: Curvature, theta: Buffer) -> Buffer:
    return curvature.unwhiten(white_noise(theta))


class Survey(NamedTuple):
    """A Survey holds what the last measurement of the curvature leaves behind to guide the next."""

    probes: Array
    theta: Array  # where it was made
    may_fade: Buffer | bool  # whether some direction's curvature could have vanished since


@RowStatistics
def _statistics(
    problem: Problem, rows: Rows, theta: Array, other: Array, probes: Array, least_variance: Buffer, *, per_class: bool
) -> Array:
    """Stack the curvatures at theta and at another point, the scores' variance and the largest x².

    The shape is (4, scores, rows). The last is dear, so it is 0 in blocks that stay under `least_variance`.
    """
    (curvatures, p), (others, _) = problem.curvature(theta, rows), problem.curvature(other, rows)
    counts = rows.weights(curvatures.dtype)[:, None] > 0
    variance = jnp.where(counts, _score_variances(problem, probes, rows, p, per_class), 0)
    is_wanted = (variance > least_variance).any() if isinstance(least_variance, Array) else least_variance < np.inf
    largest = cond(is_wanted, rows.X.largest_squares, lambda: jnp.zeros(len(rows.y), curvatures.dtype))
    largest = jnp.broadcast_to(jnp.where(counts, largest[:, None], 0), curvatures.shape)
    return jnp.stack([part.T.astype(curvatures.dtype) for part in (curvatures, others, variance, largest)])


@compiled_on_device
def sample_rows(problem: Problem, theta: Buffer, survey: Survey, *, size: int) -> Sample:
    """Draw the rows that matter most to the whole Hessian."""

    def importance(statistics: Buffer) -> Buffer:
        return _importance(statistics, survey).sum(axis=0)

    table = _statistics.tabulate(
        importance, problem, theta, survey.theta, survey.probes, problem.dtype.type(np.inf), per_class=False
    )
    return draw(table, problem.share(size))


@compiled_on_device
def sample_for_each_class(
    problem: Problem, theta: Buffer, survey: Survey, one_block: Buffer | bool, *, size: int
) -> Sample:
    """Draw the rows that matter most to each class's block, (K, size), with their curvatures in the factors.

    If `one_block` stands for all classes, rows go by their weight alone and have the curvature of equal odds, which
    saves reading X.
    """
    n_classes, size, xp = theta.shape[1], problem.share(size), namespace(theta)

    def draw_weighted(table: Buffer) -> Sample:
        index, factor = draw(table[0], size)
        return Sample(index, factor * table[1][index])

    def with_curvatures(statistics: Buffer) -> Buffer:
        return xp.stack([_importance(statistics, survey), statistics[0]], axis=1)

    def by_leverage() -> Sample:
        tables = _statistics.tabulate(
            with_curvatures, problem, theta, survey.theta, survey.probes, problem.dtype.type(np.inf), per_class=True
        )
        return map_stacked(draw_weighted, tables)

    def by_weight() -> Sample:
        curvatures = problem.weights(problem.dtype) * ((1 - 1 / n_classes) / n_classes)
        return Sample(*(xp.broadcast_to(array, (n_classes, size)) for array in draw_weighted((curvatures, curvatures))))

    return cond(one_block, by_weight, by_leverage)


def _importance(statistics: Buffer, survey: Survey) -> Buffer:
    """Return each row's importance for sampling: its leverage, with floors against noise and faded curvature."""
    (curvatures, earlier, variance, _), xp = statistics, namespace(statistics)
    # A direction's rows share a leverage of 1 however their curvature fades, and one drawn by luck would overstate it.
    leverage = xp.maximum(curvatures, _REMEMBERED * earlier) * variance
    # The estimates are noisy, so no row is taken to be much less variable than the typical one near it.
    typical = xp.minimum(leverage, 0.1).sum(axis=1) / (curvatures.sum(axis=1) + 1e-30)
    # A row that carried a direction by itself still does, however little curvature it has left.
    before = select(survey.may_fade, earlier * variance, leverage)
    return xp.minimum(xp.maximum(leverage + curvatures * (typical[:, None] / 2), before * (before > 0.1)), 1)


class UnstableLeverage(NamedTuple):
    """An UnstableLeverage totals the leverage of rows that keep a small Newton decrement from proving convergence."""

    faded: Array  # their curvature has fallen since it was measured
    unsettled: Array  # the optimum could be so far off, in their scores, that it would fall
    outlying: Array  # unsettled by a huge value in the row, and not by coefficients that are free to run away
    unproven: Array  # faded or unsettled, if the curvature is allowed to have fallen further by the slack
    extreme: Array  # outlying so far that float64 cannot tell it from separation, as with a fill value of 1e30
    faint: Array  # of a class so unlikely that the other classes' rounding in float32 would swamp its pull


@compiled_on_device
def audit(
    problem: Problem, measured_at: Array, theta: Array, probes: Array, distance: Array, slack: Array, *, per_class: bool
) -> UnstableLeverage:
    """Add up the leverage of the rows whose curvature has faded, or could still fade.

    If the other rows determine every direction, a finite optimum exists and the decrement is the distance to it.

    A distance that is `slack` times smaller than it has to be leaves room for the curvature to have fallen as much.
    """
    slack, xp = clip(slack, 1, _MOST_SLACK).astype(problem.dtype), namespace(theta)

    def doubt(statistics: Buffer) -> UnstableLeverage:
        then, now, variance, largest = statistics
        reach = variance * (2 * distance).astype(then.dtype)
        outlying = (reach > _UNSETTLED) & (reach < _OUTLYING * largest)
        # Such a row's pull is lost in the rounding of the others' sum, so a small gradient says nothing of it.
        below_rounding = variance > _BELOW_ROUNDING * xp.maximum(largest, 1)
        unsettled = (reach > _UNSETTLED) | below_rounding
        unproven = (slack * now < _FADED * then) | (slack**2 * reach > _UNSETTLED) | below_rounding
        leverage, extreme = xp.where(then > 0, then * variance, 0), outlying & (largest > _EXTREME)
        faint = len(then) > 1 and variance * then.max(axis=0, keepdims=True) > _FAINT
        kinds = now < _FADED * then, unsettled, outlying, unproven, extreme, faint
        return UnstableLeverage(*(xp.where(kind, leverage, 0).sum().astype(distance.dtype) for kind in kinds))

    # A trace would spend longer on compiling this test than it saves.
    least_variance = 0 if is_tracing() else min(_UNSETTLED / (4 * distance), _BELOW_ROUNDING)
    return _statistics.total(
        doubt,
        UnstableLeverage(*[distance] * len(UnstableLeverage._fields)),
        problem,
        measured_at,
        theta,
        probes,
        problem.dtype.type(least_variance),
        per_class=per_class,
    )


def _score_variances(problem: Problem, probes: Array, rows: Rows, p: Array | None, per_class: bool) -> Array:
    n_scores = math.prod(probes.shape[2:])
    if p is not None and not problem.loss.is_logistic:
        p = p / (p.sum(axis=1, keepdims=True) + 1e-30)

    def squares(probes: Array) -> Array:
        stacked = jnp.moveaxis(probes, 0, 1).reshape(probes.shape[1], -1)
        moves = scores(problem.params(stacked), rows.X).T.reshape(len(probes), -1, len(rows.y))
        if p is not None and not per_class:
            moves = moves - jnp.sum(p.T[None] * moves, axis=1, keepdims=True)  # only scores relative to others count
        return sum((move**2 for move in moves[1:]), moves[0] ** 2)  # XLA sums so short an axis slowly

    if p is None or n_scores < _MANY_CLASSES or probes.shape[1] > len(probes) * n_scores:
        total = squares(probes)
    else:  # the scores of all probes at once would outgrow the block of X, and the cache
        total = jax.lax.scan(lambda total, one: (total + squares(one[None]), None), jnp.zeros_like(p.T), probes)[0]
    return jnp.minimum(total / len(probes), float(jnp.finfo(total.dtype).max) ** 0.8).T
