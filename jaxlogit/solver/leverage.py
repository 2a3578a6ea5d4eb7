"""Which rows the curvature rests on: the ones to sample, and the ones whose change would make it wrong.

A probe is a random step with covariance H⁻¹. The mean square of what the probes do to a row's score estimates
xᵀH⁻¹x, the row's looseness; that times the row's curvature is its leverage, its share of H. Leverages add up to the
number of parameters, and rows that alone determine some direction have at least 1 between them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.model import scores
from jaxlogit.solver.curvature import Curvature
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.sampling import Sample, draw

_FADED = 0.4  # of a row's curvature; one Newton step along a separating direction leaves 1 / e
_MOST_SLACK = 100  # how much further it may fall, if the distance is that far under what is asked
_UNSETTLED = 0.05  # the square of how far a row's score could still move
_OUTLYING = 1e-5  # the same, if the row were scaled so that its largest value is 1
_UNHEARD = 1e11  # a looseness, at that scale: float64 sums of a million rows err by about a tenth of its inverse
_MANY_CLASSES = 5  # with fewer, a product for each probe is the slower way


def white_noise(theta: Array) -> Array:
    """Random signs, the same on every call: eight arrays shaped like theta, or fewer with many classes."""
    count = 8 if theta.ndim == 1 or theta.size < 1024 else 4 if theta.size < 2**16 else 2
    return jnp.asarray(
        np.random.default_rng(0).integers(2, size=(count, *theta.shape), dtype=np.int8) * 2 - 1, theta.dtype
    )


def make_probes(curvature: Curvature, theta: Array) -> Array:
    return jax.vmap(curvature.unwhiten)(white_noise(theta))


class Survey(NamedTuple):
    """What the last measurement of the curvature leaves behind to guide the next."""

    probes: Array
    theta: Array  # where it was made
    may_fade: Array | bool  # whether some direction's curvature could have vanished since


def sample_rows(problem: Problem, theta: Array, survey: Survey, size: int) -> Sample:
    """The rows that matter most to the whole Hessian."""

    def importance(rows: Rows) -> Array:
        return jnp.sum(_importance(problem, theta, survey, rows, per_class=False)[0], axis=1)

    return draw(problem.tabulate(importance, ()), problem.share(size))


def sample_for_each_class(problem: Problem, theta: Array, survey: Survey, size: int, blind: Array | bool) -> Sample:
    """The rows that matter most to each class's block, (K, size), with their curvatures folded into the factors.

    If `blind`, rows go by their weight alone and have the curvature of equal odds, which saves reading X.
    """
    n_classes, size = theta.shape[1], problem.share(size)

    def draw_weighted(table: Array) -> Sample:
        index, factor = draw(table[0], size)
        return Sample(index, factor * table[1, index])

    def by_leverage() -> Sample:
        def both(rows: Rows) -> Array:
            return jnp.stack([part.T for part in _importance(problem, theta, survey, rows, per_class=True)], axis=1)

        return jax.lax.map(draw_weighted, problem.tabulate(both, (n_classes, 2)))

    def by_weight() -> Sample:
        curvatures = (problem.weights() * (1 - 1 / n_classes) / n_classes).astype(problem.rows.X.scale.dtype)
        sample = draw_weighted(jnp.stack([curvatures, curvatures]))
        return jax.tree.map(lambda array: jnp.broadcast_to(array, (n_classes, size)), sample)

    return by_leverage() if blind is False else jax.lax.cond(blind, by_weight, by_leverage)


def _importance(problem: Problem, theta: Array, survey: Survey, rows: Rows, per_class: bool) -> tuple[Array, Array]:
    """The rows' leverages, steadied, and their curvatures."""
    p, curvatures = problem.moments(theta, rows)
    looseness = _looseness(problem, survey.probes, rows, p, per_class)
    # The estimates are noisy, so no row is taken to be much less loose than the typical one in its block.
    typical = jnp.sum(jnp.minimum(curvatures * looseness, 0.1), axis=0) / (jnp.sum(curvatures, axis=0) + 1e-30)
    # A row that carried a direction by itself still does, however little curvature it has left.
    before = looseness * jax.lax.cond(
        survey.may_fade, lambda: problem.moments(survey.theta, rows)[1], lambda: curvatures
    )
    importance = jnp.maximum(curvatures * (looseness + typical[None] / 2), jnp.where(before > 0.1, before, 0))
    return jnp.minimum(importance, 1), curvatures


class Doubt(NamedTuple):
    """The total leverage of the rows that make a small Newton decrement no proof of a small distance."""

    faded: Array  # their curvature has fallen since it was measured
    unsettled: Array  # the optimum could be so far off, in their scores, that it would fall
    outlying: Array  # unsettled by a huge value in the row, and not by coefficients that are free to run away
    unproven: Array  # faded or unsettled, if the curvature is allowed to have fallen further by the slack


def audit(
    problem: Problem, measured_at: Array, theta: Array, probes: Array, distance: Array, slack: Array, per_class: bool
) -> Doubt:
    """If the other rows determine every direction, a finite optimum exists and the decrement is the distance to it.

    A distance that is `slack` times smaller than it has to be leaves room for the curvature to have fallen as much.
    """
    slack = jnp.clip(slack, 1, _MOST_SLACK).astype(problem.rows.X.scale.dtype)

    def part(rows: Rows) -> Doubt:
        (p, then), (_, now) = problem.moments(measured_at, rows), problem.moments(theta, rows)
        looseness = _looseness(problem, probes, rows, p, per_class)
        reach = looseness * (2 * distance).astype(then.dtype)
        largest = rows.X.largest_squares()[:, None]
        outlying = (reach > _UNSETTLED) & (reach < _OUTLYING * largest)
        # Such a row's pull is lost in the rounding of the others' sum, so a small gradient says nothing of it.
        unheard = looseness > _UNHEARD * jnp.maximum(largest, 1)
        unsettled = (reach > _UNSETTLED) | unheard
        unproven = (slack * now < _FADED * then) | (slack**2 * reach > _UNSETTLED) | unheard
        leverage, kinds = jnp.where(then > 0, then * looseness, 0), (now < _FADED * then, unsettled, outlying, unproven)
        return Doubt(*(jnp.sum(jnp.where(kind, leverage, 0)) for kind in kinds))

    return problem.total(part, Doubt(distance, distance, distance, distance))


def _looseness(problem: Problem, probes: Array, rows: Rows, p: Array, per_class: bool) -> Array:
    def squares(probes: Array) -> Array:
        stacked = jnp.moveaxis(probes, 0, 1).reshape(probes.shape[1], -1)
        moves = scores(problem.params(stacked), rows.X).T.reshape(len(probes), -1, len(p))
        if p.shape[1] > 1 and not per_class:
            moves = moves - jnp.sum(p.T[None] * moves, axis=1, keepdims=True)  # only scores relative to others count
        return sum((move**2 for move in moves[1:]), moves[0] ** 2)  # XLA sums so short an axis slowly

    if p.shape[1] < _MANY_CLASSES or probes.shape[1] > len(probes) * p.shape[1]:
        total = squares(probes)
    else:  # the scores of all probes at once would outgrow the block of X, and the cache
        total = jax.lax.scan(lambda total, one: (total + squares(one[None]), None), jnp.zeros_like(p.T), probes)[0]
    return jnp.minimum(total / len(probes), 1e30).T
