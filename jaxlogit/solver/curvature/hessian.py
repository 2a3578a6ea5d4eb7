"""Dense blocks of the Hessian, in the dtype of the products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import Shared, Sparse, from_pairs, matmul, pair_products, pairs
from jaxlogit.model import scores
from jaxlogit.solver.curvature.gram import by_class, by_weight, gram, jointly, pooled
from jaxlogit.solver.passes import compiled_on_device, penalised, summed
from jaxlogit.solver.plan import Shape, has_short_rows
from jaxlogit.solver.problem import Problem, Rows, Sample, centred
from jaxlogit.tracing import namespace

MOST_PAIRED_TERMS = 128  # past this, writing out the pairs takes longer than it saves


@compiled_on_device
def joint_hessian(problem: Problem, theta: Array, basis: Array | None) -> Array:
    """Form the whole Hessian. With K classes the terms are in order of class."""
    return with_penalty(problem, joint_gram(problem, theta, basis), theta, basis)


def joint_gram(problem: Problem, theta: Array, basis: Array | None) -> Array:
    """Form the part of the Hessian that is a sum over the rows."""
    X = problem.rows.X
    if isinstance(X, Shared) and len(theta) <= MOST_PAIRED_TERMS:
        return _from_pairs(problem, theta)
    if isinstance(X, Sparse) and problem.sample is None and basis is None:
        least_entries = X.by_row.values.size // 4  # the rest may be padding
        if has_short_rows(Shape(problem.capacity, len(theta), theta.size // len(theta), least_entries)):
            return _from_entries(problem, theta)
    return gram(problem, jointly, (theta.size,), theta, basis)


def with_penalty(problem: Problem, by_rows: Array, theta: Array, basis: Array | None = None) -> Array:
    """Make the Hessian from `joint_gram`."""
    penalty = _penalty(problem, basis)
    return by_rows + penalty if theta.ndim == 1 else _couple(by_rows, penalty, theta.shape[1])


@summed
def _from_entries(problem: Problem, theta: Array) -> Array:
    """Form `joint_gram` from the pairs of entries in each row of a sparse X.

    A sample of rows would miss the levels of a large factor, and writing out all rows would take far longer.
    """
    X: Any = problem.rows.X
    mass = problem.curvature(theta, problem.rows._replace(weight=problem.weights())).diagonal.astype(theta.dtype)
    edge, corner = problem.constant * X.transposed_times(mass), problem.constant * jnp.sum(mass, keepdims=True)
    return jnp.block([[corner, edge.T], [edge, X.gram(mass[:, 0])]]).astype(problem.dtype)


def _from_pairs(problem: Problem, theta: Array) -> Array:
    """Form `joint_gram` from the products of each row's pairs of terms.

    All lanes of a `vmap` share those: X is never weighted.
    """
    one, other, by_classes = pairs(theta.size // len(theta), 1)

    def sums(rows: Rows) -> Array:
        masses, p = problem.curvature(theta, rows)
        masses = masses.T if p is None else rows.weights(p.dtype)[None] * p.T[one] * p.T[other]
        return matmul(masses, pair_products(problem.terms(rows)))

    n_pairs = len(theta) * (len(theta) + 1) // 2
    like: Any = jax.ShapeDtypeStruct((max(len(one), 1), n_pairs), problem.dtype)
    blocks = problem.in_blocks_of(min(problem.block, max(2**18 // n_pairs, 256)))
    return from_pairs(blocks.total(sums, like), by_classes, len(theta))


def class_blocks(
    problem: Problem, theta: Array, samples: Sample | None, basis: Array | None, one_block: Array | bool
) -> Callable[[Array], Array]:
    """Return a function that gives each class's block of the Hessian, by its index.

    The factors of `samples`, one for each class, include the curvatures.
    """
    if samples is None:
        blocks = gram(problem, by_class, theta.shape[::-1], theta, basis)
        return lambda index: blocks[index] + _penalty(problem, basis)

    def sampled(index: Array) -> Array:
        part = problem.unweighted().on(Sample(samples.rows[index], samples.factor[index]))
        # A sample drawn without leverages misses rare columns. Give each a little of a row's curvature instead.
        heaviest = problem.across(samples.factor[index].max(), jax.lax.pmax)
        prior = (one_block * 0.1 * heaviest).astype(problem.dtype) * namespace(theta).eye(
            len(theta), dtype=problem.dtype
        )
        return weighted_gram(part, basis) + prior

    return sampled


def pooled_block(problem: Problem, theta: Array) -> Array:
    """Add up the classes' blocks, with the penalty once."""
    return gram(problem, pooled, theta.shape[:1], theta) + _penalty(problem, None)


def hessian_product(problem: Problem, theta: Array) -> Callable[[Array], Array]:
    """Return the loss's exact Hessian as a linear map.

    For the cross-entropy the rows' curvatures are kept, so each use reads X only once.
    """

    def by_autodiff(step: Array, rows: Rows) -> Array:
        return jax.jvp(jax.grad(partial(problem.misfit, rows=rows)), (theta,), (step,))[1]

    if not problem.loss.is_logistic:
        return lambda step: problem.total(partial(by_autodiff, step), step)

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
    return gram(problem, by_weight, problem.ridge.shape, basis) + _penalty(problem, basis)


def _penalty(problem: Problem, basis: Array | None) -> Array:
    penalty = (
        namespace(problem.ridge).diag(problem.ridge) if basis is None else matmul(basis.T * problem.ridge[None], basis)
    )
    return penalty.astype(problem.rows.X.scale.dtype)


def softmax_hessian(links: Array, n_classes: int) -> Array:
    """Turn the blocks Σ pₖ pₗ x xᵀ into the cross-entropy's Hessian, as (classes, terms, classes, terms)."""
    xp = namespace(links)
    same = xp.eye(n_classes, dtype=bool)[:, None, :, None]
    links = xp.where(same, 0, links.reshape(n_classes, -1, n_classes, len(links) // n_classes))
    # Summing a class's links to the others, unlike p − p², does not cancel where p is near 1.
    return xp.where(same, xp.sum(links, axis=2, keepdims=True), -links)


def _couple(links: Array, penalty: Array, n_classes: int) -> Array:
    """Form the Hessian of the whole cost, whose penalty is on the weights less their mean over the classes."""
    n_terms, xp = len(penalty), namespace(links)
    with_ridge = links.reshape(n_classes, n_terms, n_classes, n_terms) + penalty[None, :, None] / n_classes
    hessian = softmax_hessian(with_ridge.reshape(links.shape), n_classes).reshape(links.shape)
    # The cost ignores a shift across classes. For each term, hold still the class that is best determined.
    diagonal = xp.diagonal(hessian).reshape(n_classes, n_terms)
    held = xp.arange(n_classes)[:, None] == xp.argmax(diagonal, axis=0)[None]
    return hessian + xp.diag(xp.where(held, diagonal, 0).ravel())
