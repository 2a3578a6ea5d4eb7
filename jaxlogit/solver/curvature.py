"""Factored approximations of the Hessian, which precondition the steps and measure the distance to the optimum."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import dot, gram, matmul
from jaxlogit.solver.plan import Form
from jaxlogit.solver.problem import Problem, Rows
from jaxlogit.solver.sampling import Sample

_GRAM_BLOCK_ENTRIES = 2**23
_triangular_solve = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)


class Curvature(NamedTuple):
    """A linear map W on arrays shaped like theta, with W Wᵀ ≈ H⁻¹."""

    unwhiten: Callable[[Array], Array]  # W
    whiten: Callable[[Array], Array]  # Wᵀ
    hidden: Callable[[Array], Array]  # from white noise, the largest share that damping has of any direction's curvature

    def solve(self, grad: Array) -> Array:
        return self.unwhiten(self.whiten(grad))

    def decrement(self, grad: Array) -> Array:
        """gᵀ H⁻¹ g / 2: what a Newton step would gain. It does not depend on the columns' units."""
        return jnp.sum(self.whiten(grad) ** 2) / 2


def measure(
    problem: Problem, theta: Array, form: Form, sample: Sample | None = None, basis: Array | None = None
) -> Curvature:
    """The curvature at theta, from all rows or a sample.

    A `basis` (1 + p, 1 + p) that makes the columns orthogonal lets JOINT and PER_CLASS resolve nearly collinear ones.
    """
    if form is Form.DIAGONAL:
        scale = _inverse_root(_diagonal(problem, theta) + problem.ridge[:, None]).reshape(theta.shape)
        return Curvature(lambda white: scale * white, lambda grad: scale * grad, _nothing_hidden)
    if form is Form.ROW_SPACE:
        return _row_space(problem, theta)
    return _from_grams(problem, theta, form, sample, basis)


def _diagonal(problem: Problem, theta: Array) -> Array:
    def part(rows: Rows) -> Array:
        squares, curvatures = problem.terms(rows) ** 2, problem.moments(theta, rows)[1]
        return jnp.sum(squares * curvatures, axis=0)[:, None] if theta.ndim == 1 else matmul(curvatures.T, squares).T

    return problem.total(part, theta.reshape(len(theta), -1))


def _from_grams(problem: Problem, theta: Array, form: Form, sample: Sample | None, basis: Array | None) -> Curvature:
    n_terms, n_scores = len(theta), theta.size // len(theta)
    dtype = problem.rows.X.scale.dtype
    coupled = form is Form.JOINT and n_scores > 1
    width = theta.size if coupled else n_terms

    def gram_of(rows: Rows, block: Array | int) -> Array:
        terms = problem.terms(rows) if basis is None else matmul(problem.terms(rows), basis)
        p, curvatures = problem.moments(theta, rows)
        if coupled:
            roots = jnp.sqrt(rows.weights(dtype))[:, None] * p
            return gram((roots[:, :, None] * terms[:, None, :]).reshape(len(p), -1))
        mass = jnp.mean(curvatures, axis=1) if form is Form.SHARED else curvatures[:, block]
        return gram(jnp.sqrt(mass)[:, None] * terms)

    def hessian(block: Array | int) -> Array:
        part = problem if sample is None else problem.subset(sample.index[block], sample.factor[block])
        part = part.in_blocks_of(min(max(problem.block, 8 * width), _GRAM_BLOCK_ENTRIES // width))
        total = part.total(lambda rows: gram_of(rows, block), jnp.zeros((width, width), dtype))
        penalty = jnp.diag(problem.ridge) if basis is None else matmul(basis.T * problem.ridge[None], basis)
        return _couple(total, penalty.astype(dtype), n_scores) if coupled else total + penalty.astype(dtype)

    if form is Form.PER_CLASS:
        factor, scale, damping = jax.lax.map(lambda block: _factorize(hessian(block)), jnp.arange(n_scores))
    else:
        factor, scale, damping = (array[None] for array in _factorize(hessian(0)))
    class_scale = _class_scales(problem, theta) if form is Form.SHARED else 1

    def to_blocks(array: Array) -> Array:
        return (array[None] if form is Form.SHARED else array.T.reshape(-1, width, 1)).astype(dtype)

    def from_blocks(blocks: Array) -> Array:
        array = blocks[0] if form is Form.SHARED else blocks.reshape(theta.shape[::-1]).T
        return array.astype(theta.dtype)

    def unwhiten(white: Array) -> Array:
        step = class_scale * from_blocks(scale * _triangular_solve(factor, to_blocks(white), transpose_a=True))
        return step if basis is None else matmul(basis, step)

    def whiten(grad: Array) -> Array:
        grad = grad if basis is None else matmul(basis.T, grad)
        return from_blocks(_triangular_solve(factor, scale * to_blocks(class_scale * grad)))

    def hidden(noise: Array) -> Array:
        # Power iteration on damping · (H + damping)⁻¹.
        def iterate(_: Array, vector: Array) -> Array:
            half = _triangular_solve(factor, vector * jax.lax.rsqrt(jnp.sum(vector**2)))
            return damping[:, None, None] * _triangular_solve(factor, half, transpose_a=True)

        return jnp.sqrt(jnp.sum(jax.lax.fori_loop(0, 4, iterate, to_blocks(noise)) ** 2)).astype(theta.dtype)

    return Curvature(unwhiten, whiten, hidden)


def _couple(outer: Array, penalty: Array, n_classes: int) -> Array:
    """The softmax's Hessian, class by class, from the blocks Σ pₖ pₗ x xᵀ."""
    n_terms = len(penalty)
    same = jnp.eye(n_classes, dtype=bool)[:, None, :, None]
    links = jnp.where(same, 0, outer.reshape(n_classes, n_terms, n_classes, n_terms) + penalty[None, :, None] / n_classes)
    # Summing a class's links to the others, unlike p − p², does not cancel where p is near 1.
    hessian = jnp.where(same, jnp.sum(links, axis=2, keepdims=True), -links).reshape(outer.shape)
    # The cost ignores a shift across classes. For each term, hold still the class that is best determined.
    diagonal = jnp.diagonal(hessian).reshape(n_classes, n_terms)
    held = jnp.arange(n_classes)[:, None] == jnp.argmax(diagonal, axis=0)[None]
    return hessian + jnp.diag(jnp.where(held, diagonal, 0).ravel())


def _class_scales(problem: Problem, theta: Array) -> Array:
    """Longer steps for the classes with less than the mean curvature, which SHARED measures."""
    masses = problem.total(lambda rows: jnp.sum(problem.moments(theta, rows)[1], axis=0), theta[0])
    return _inverse_root(masses / jnp.mean(masses))[None]


def _factorize(hessian: Array) -> tuple[Array, Array, Array]:
    """The Cholesky factor of `hessian` scaled to a unit diagonal and damped just enough, the scale and the damping."""
    scale = _inverse_root(jnp.diagonal(hessian))[:, None]
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)
    least = 1e-6 if hessian.dtype == jnp.float32 else 1e-14

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        damping = 10 * carry[1]
        return jax.lax.linalg.cholesky(scale * hessian * scale.T + damping * identity, symmetrize_input=False), damping

    failed = jnp.full_like(hessian, jnp.nan), jnp.asarray(least / 10, hessian.dtype)
    factor, damping = jax.lax.while_loop(lambda carry: jnp.isnan(carry[0][-1, -1]) & (carry[1] < 1), attempt, failed)
    return factor, scale, damping


def _row_space(problem: Problem, theta: Array) -> Curvature:
    """H = B + XᵀDX for a diagonal B. With Z = √D X B^-½ and L Lᵀ = I + Z Zᵀ, W = B^-½ (I − Zᵀ L⁻ᵀ (L + I)⁻¹ Z)."""
    rows = problem.rows.times((jnp.arange(problem.capacity) < problem.n_rows).astype(theta.dtype))
    terms, curvatures = problem.terms(rows).astype(theta.dtype), problem.moments(theta, rows)[1].astype(theta.dtype)
    # Unpenalised terms need some curvature of their own in B: as little as the Cholesky factor can bear.
    floor = jnp.finfo(theta.dtype).eps ** 0.7 * jnp.sum(terms**2 * jnp.max(curvatures, axis=1, keepdims=True), axis=0)
    scale = _inverse_root(problem.ridge + floor)[:, None]
    terms, roots = terms * scale.T, jnp.sqrt(curvatures.T)[:, :, None]
    identity = jnp.eye(len(terms), dtype=theta.dtype)[None]
    factor = jnp.linalg.cholesky(identity + roots * matmul(terms, terms.T)[None] * roots.mT)
    shifted = factor + identity

    def shrink(array: Array, solve: Callable[[Array], Array]) -> Array:
        scores = dot(terms, array[:, 0])[:, None] if theta.ndim == 1 else matmul(terms, array)
        back = (roots * solve(roots * scores.T[:, :, None]))[:, :, 0]
        return array - (jnp.sum(terms * back.T, axis=0)[:, None] if theta.ndim == 1 else matmul(back, terms).T)

    def unwhiten(white: Array) -> Array:
        def solve(scores: Array) -> Array:
            return _triangular_solve(factor, _triangular_solve(shifted, scores), transpose_a=True)

        return (scale * shrink(white.reshape(len(theta), -1), solve)).reshape(theta.shape)

    def whiten(grad: Array) -> Array:
        def solve(scores: Array) -> Array:
            return _triangular_solve(shifted, _triangular_solve(factor, scores), transpose_a=True)

        return shrink(scale * grad.reshape(len(theta), -1), solve).reshape(theta.shape)

    return Curvature(unwhiten, whiten, _nothing_hidden)


def _nothing_hidden(noise: Array) -> Array:
    return jnp.zeros((), noise.dtype)


def _inverse_root(curvature: Array) -> Array:
    return jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1))
