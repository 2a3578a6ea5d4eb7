"""Dense blocks of the Hessian, in the dtype of the products."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Shared, Sparse, gram_strips, matmul, symmetric
from jaxlogit.model import scores
from jaxlogit.solver.passes import compiled_on_device, penalised, summed
from jaxlogit.solver.plan import Shape, has_short_rows
from jaxlogit.solver.problem import LEAST_GRAM_ROWS, Problem, Rows, Sample, centred
from jaxlogit.tracing import namespace

MOST_PAIRED_TERMS = 128  # past this, writing out the pairs takes longer than it saves


@compiled_on_device
def joint_hessian(problem: Problem, theta: Array, basis: Array | None) -> Array:
    """Form all of it. With K classes the terms are in order of class."""
    if isinstance(problem.rows.X, Shared) and len(theta) <= MOST_PAIRED_TERMS:
        return _from_pairs(problem, theta)
    return with_penalty(problem, joint_gram(problem, theta, basis), theta, basis)


def joint_gram(problem: Problem, theta: Array, basis: Array | None) -> Array:
    """Form the Gram matrix of `joint_roots`, which is a sum over the rows."""
    X = problem.rows.X
    if isinstance(X, Sparse) and problem.sample is None and basis is None:
        least_entries = X.by_row.values.size // 4  # the rest may be padding
        if has_short_rows(Shape(problem.capacity, len(theta), theta.size // len(theta), least_entries)):
            return _from_entries(problem, theta)
    return symmetric(joint_strips(problem, theta, basis))


def with_penalty(problem: Problem, gram: Array, theta: Array, basis: Array | None = None) -> Array:
    """Make the Hessian from `joint_gram`."""
    penalty = _penalty(problem, basis)
    return gram + penalty if theta.ndim == 1 else _couple(gram, penalty, theta.shape[1])


@summed
def joint_strips(problem: Problem, theta: Array, basis: Array | None) -> list[Array]:
    return _gram_strips(problem, lambda rows: joint_roots(problem, theta, rows, basis), theta.size)


def joint_roots(problem: Problem, theta: Array, rows: Rows, basis: Array | None = None) -> Array:
    """Give rows whose Gram matrix is Σ p (1 − p) x xᵀ, or with K classes has the blocks Σ pₖ pₗ x xᵀ."""
    (curvatures, p), terms = problem.curvature(theta, rows), _terms(problem, rows, basis)
    if p is None:
        return jnp.sqrt(curvatures) * terms
    roots = jnp.sqrt(rows.weights(p.dtype))[:, None] * p
    return (roots[:, :, None] * terms[:, None, :]).reshape(len(p), -1)


@summed
def _from_entries(problem: Problem, theta: Array) -> Array:
    """A sample of rows would miss the levels of a large factor, and writing out all rows would take far longer."""
    X: Any = problem.rows.X
    mass = problem.curvature(theta, problem.rows._replace(weight=problem.weights())).diagonal.astype(theta.dtype)
    edge, corner = problem.constant * X.transposed_times(mass), problem.constant * jnp.sum(mass, keepdims=True)
    return jnp.block([[corner, edge.T], [edge, X.gram(mass[:, 0])]]).astype(problem.dtype)


def _from_pairs(problem: Problem, theta: Array) -> Array:
    """From the products of each row's pairs of terms, which all lanes of a `vmap` share: X is never weighted."""
    (left, right, by_terms), n_scores = pairs(len(theta), 0), theta.size // len(theta)
    one, other, by_classes = pairs(n_scores, 1)

    def sums(rows: Rows) -> Array:
        terms, (masses, p) = problem.terms(rows).T, problem.curvature(theta, rows)
        masses = masses.T if p is None else rows.weights(p.dtype)[None] * p.T[one] * p.T[other]
        return matmul(masses, (terms[left] * terms[right]).T)

    like: Any = jax.ShapeDtypeStruct((max(len(one), 1), len(left)), problem.rows.X.scale.dtype)
    blocks = problem.in_blocks_of(min(problem.block, max(2**18 // len(left), 256))).total(sums, like)[:, by_terms]
    if theta.ndim == 1:
        return blocks[0] + _penalty(problem, None)
    return _couple(blocks[by_classes].transpose(0, 2, 1, 3).reshape(theta.size, -1), _penalty(problem, None), n_scores)


def pairs(count: int, gap: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs i + gap ≤ j, and a symmetric table of their positions."""
    first, second = np.triu_indices(count, gap)
    table = np.zeros((count, count), np.int32)
    table[first, second] = table[second, first] = np.arange(len(first))
    return first, second, table


def class_blocks(
    problem: Problem, theta: Array, samples: Sample | None, basis: Array | None, blind: Array | bool
) -> Callable[[Array], Array]:
    """The block of each class, by its index. The factors of `samples`, one for each class, include the curvatures."""
    if samples is None:
        strips = _class_strips(problem, theta, basis)
        return lambda index: symmetric([strip[index] for strip in strips]) + _penalty(problem, basis)

    def sampled(index: Array) -> Array:
        part = problem.unweighted().on(Sample(samples.rows[index], samples.factor[index]))
        # A sample drawn without leverages misses rare columns. Give each a little of a row's curvature instead.
        heaviest = problem.across(samples.factor[index].max(), jax.lax.pmax)
        prior = (blind * 0.1 * heaviest).astype(problem.dtype) * namespace(theta).eye(len(theta), dtype=problem.dtype)
        return weighted_gram(part, basis) + prior

    return sampled


@summed
def _class_strips(problem: Problem, theta: Array, basis: Array | None) -> list[Array]:
    def grams(rows: Rows) -> list[Array]:
        terms, curvatures = _terms(problem, rows, basis), problem.curvature(theta, rows).diagonal
        return jax.lax.map(lambda root: gram_strips(root[:, None] * terms), jnp.sqrt(curvatures.T))

    like = jax.eval_shape(jax.vmap(gram_strips), jax.ShapeDtypeStruct((theta.shape[1], 1, len(theta)), problem.dtype))
    return problem.in_blocks_of(max(problem.block, LEAST_GRAM_ROWS)).total(grams, like)


def pooled_block(problem: Problem, theta: Array) -> Array:
    """Add up the classes' blocks, with the penalty once."""
    return symmetric(_weighted_strips(problem, None, theta)) + _penalty(problem, None)


def hessian_product(problem: Problem, theta: Array) -> Callable[[Array], Array]:
    """The cross-entropy's Hessian as a linear map. The rows' curvatures are kept, so each use reads X only once."""

    def masses(rows: Rows) -> Array:
        curvatures, p = problem.curvature(theta, rows)
        return curvatures[:, 0] if p is None else (rows.weights(p.dtype)[:, None] * p).T

    def quadratic(step: Array, rows: Rows) -> Array:
        moves, mass = scores(problem.params(step), rows.X).T, jnp.asarray(rows.offset).T
        if theta.ndim == 2:  # only scores relative to the others count
            # The likeliest class's move goes first: were its probability near 1, the mean would cancel it.
            is_top, total = jnp.arange(len(mass))[:, None] == jnp.argmax(mass, axis=0)[None], jnp.sum(mass, axis=0)
            moves -= jax.lax.stop_gradient(jnp.sum(jnp.where(is_top, moves, 0), axis=0))[None]
            moves -= jax.lax.stop_gradient(jnp.sum(mass * moves, axis=0) / jnp.where(total > 0, total, 1))[None]
        return jnp.sum(rows.weights(mass.dtype) * jnp.sum(jnp.atleast_2d(mass * moves**2), axis=0)) / 2

    # Riding in the place of the offsets, the masses are cut into the same blocks as X.
    carrier = replace(problem, rows=problem.rows._replace(weight=None, offset=problem.tabulate(masses).T))
    return lambda step: carrier.total(lambda rows: jax.grad(quadratic)(step, rows), step)


def hessian_times(problem: Problem, theta: Array, vector: Array) -> Array:
    """Multiply by the whole cost's Hessian, in one pass."""
    return penalised(problem, vector, 0, centred(misfit_hessian_times(problem, theta, vector)))[1]


@summed
def misfit_hessian_times(problem: Problem, theta: Array, vector: Array) -> Array:
    return hessian_product(problem, theta)(vector)


@summed
def random_gradient(problem: Problem, theta: Array) -> Array:
    """Give the gradient that random residuals would have. It has a part along every direction that moves a score."""

    def of_block(rows: Rows) -> Array:
        noise = jnp.sin(jnp.arange(len(rows.y) * theta[0].size, dtype=theta.dtype) ** 2).reshape(len(rows.y), -1)
        sizes = rows.weights(theta.dtype) / jnp.sqrt(
            1 + rows.X.largest_squares().astype(theta.dtype)
        )  # of outliers too
        residuals = (noise * sizes[:, None]).reshape(len(rows.y), *theta.shape[1:]).astype(problem.dtype)
        return jax.grad(lambda theta: jnp.sum(scores(problem.params(centred(theta)), rows.X) * residuals))(theta)

    return problem.total(of_block, theta)


def weighted_gram(problem: Problem, basis: Array | None = None) -> Array:
    """Form Σ weight · x xᵀ, plus the penalty."""
    return symmetric(_weighted_strips(problem, basis, None)) + _penalty(problem, basis)


@summed
def _weighted_strips(problem: Problem, basis: Array | None, theta: Array | None) -> list[Array]:
    """Each row counts by its weight or, given theta, by the sum of its curvatures there."""

    def expand(rows: Rows) -> Array:
        mass = (
            rows.weights(problem.dtype) if theta is None else jnp.sum(problem.curvature(theta, rows).diagonal, axis=1)
        )
        return jnp.sqrt(mass)[:, None] * _terms(problem, rows, basis)

    return _gram_strips(problem, expand, len(problem.ridge))


def in_gram_blocks(problem: Problem, width: int) -> Problem:
    """In blocks that suit a Gram matrix of that width."""
    least = min(LEAST_GRAM_ROWS, 8 * width)
    if width > len(problem.ridge) or problem.block < least or isinstance(problem.rows.X, Sparse):
        return problem.in_blocks_of(max(problem.block * len(problem.ridge) // max(width, len(problem.ridge)), least))
    return problem


def _gram_strips(problem: Problem, expand: Callable[[Rows], Array], width: int) -> list[Array]:
    problem = in_gram_blocks(problem, width)
    like = jax.eval_shape(gram_strips, jax.ShapeDtypeStruct((1, width), problem.rows.X.scale.dtype))
    return problem.total(lambda rows: gram_strips(expand(rows)), like)


def _terms(problem: Problem, rows: Rows, basis: Array | None) -> Array:
    return problem.terms(rows) if basis is None else matmul(problem.terms(rows), basis)


def _penalty(problem: Problem, basis: Array | None) -> Array:
    penalty = (
        namespace(problem.ridge).diag(problem.ridge) if basis is None else matmul(basis.T * problem.ridge[None], basis)
    )
    return penalty.astype(problem.rows.X.scale.dtype)


def _couple(outer: Array, penalty: Array, n_classes: int) -> Array:
    """The softmax's Hessian from the blocks Σ pₖ pₗ x xᵀ."""
    n_terms, xp = len(penalty), namespace(outer)
    same = xp.eye(n_classes, dtype=bool)[:, None, :, None]
    links = outer.reshape(n_classes, n_terms, n_classes, n_terms) + penalty[None, :, None] / n_classes
    links = xp.where(same, 0, links)
    # Summing a class's links to the others, unlike p − p², does not cancel where p is near 1.
    hessian = xp.where(same, xp.sum(links, axis=2, keepdims=True), -links).reshape(outer.shape)
    # The cost ignores a shift across classes. For each term, hold still the class that is best determined.
    diagonal = xp.diagonal(hessian).reshape(n_classes, n_terms)
    held = xp.arange(n_classes)[:, None] == xp.argmax(diagonal, axis=0)[None]
    return hessian + xp.diag(xp.where(held, diagonal, 0).ravel())
