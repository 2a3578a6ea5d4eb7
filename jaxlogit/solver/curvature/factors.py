"""What every form of the curvature offers, and the forms that are Cholesky factors of dense blocks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit.design import Buffer
from jaxlogit.linalg import LARGEST_ON_HOST, Triangle, cholesky, placed_for_products, product, scaled_cholesky
from jaxlogit.solver.passes import compiled_on_device, to_host
from jaxlogit.tracing import is_tracing, namespace, while_loop

_POWER_ITERATIONS = 6  # the noise may have little of a hidden direction


class Curvature(NamedTuple):
    """A Curvature approximates the Hessian H by linear maps on arrays shaped like theta, with W Wᵀ ≈ H⁻¹.

    `hidden` takes a stack of noise to the largest share that numerical damping has in any direction's curvature.
    """

    unwhiten: Callable[[Array], Array]  # W, on a stack of such arrays
    whiten: Callable[[Array], Array]  # Wᵀ
    hidden: Callable[[Array], Array] = lambda noise: noise.dtype.type(0)
    precondition: Callable[[Array], Array] | None = None  # where something other than W Wᵀ makes better steps
    is_lower_bound: Buffer = np.False_  # whether no direction can have less curvature than this, at any theta
    most_gain: Callable[[Array], Array] | None = None  # from the gradient, along directions that it is blind to

    def solve(self, grad: Array) -> Array:
        return self.precondition(grad) if self.precondition else self.unwhiten(self.whiten(grad)[None])[0]

    def decrement(self, grad: Array) -> Array:
        """Return gᵀ H⁻¹ g / 2: what a Newton step would gain. It does not depend on the columns' units."""
        return (self.whiten(grad) ** 2).sum() / 2

    def via(self, basis: Buffer | None) -> "Curvature":
        """Give the curvature for theta, from this one for the coordinates u with theta = basis u."""
        if basis is None:
            return self
        matrix = placed_for_products(basis)

        def times(stack: Buffer, transpose: bool) -> Buffer:
            columns = stack.swapaxes(0, 1)
            result = product(matrix, columns.reshape(len(columns), -1).astype(matrix.dtype), transpose)
            return result.reshape(columns.shape).swapaxes(0, 1).astype(stack.dtype)

        return Curvature(
            lambda white: times(self.unwhiten(white), transpose=False),
            lambda grad: self.whiten(times(grad[None], transpose=True)[0]),
            self.hidden,
        )


def least_damping(dtype: np.dtype) -> float:
    """Return a bound on what rounding can do to the eigenvalues of a Gram matrix with a unit diagonal."""
    return 1e-6 if dtype == np.float32 else 1e-14


class Factors(NamedTuple):
    """Factors hold L with L Lᵀ = scale H scale + damping I, where `scale` gives H a unit diagonal.

    A first axis may stack several.
    """

    scale: Buffer  # (width, 1)
    damping: Buffer
    triangle: Triangle

    def inverted(self) -> "Factors":
        """Return the factors with the triangle inverted, which pays where they serve for many steps."""
        return self._replace(triangle=self.triangle.inverted())


def factorize(hessian: Buffer, cost: Buffer) -> Factors:
    """Find the Hessian's Cholesky factors, with the least damping that rounding allows."""
    return _factorize(to_host(hessian) if len(hessian) <= LARGEST_ON_HOST else hessian, cost)


@compiled_on_device
def _factorize(hessian: Buffer, cost: Buffer) -> Factors:
    def has_failed(last: Factors) -> Buffer:
        return namespace(hessian).isnan(last.triangle.pivots[-1]) & (last.damping < 1)

    least = hessian.dtype.type(least_damping(hessian.dtype))
    if is_tracing():  # so that the factorisation is compiled once
        first = Factors(0 * hessian[:, :1], least / 10, Triangle(hessian * np.nan))
    else:
        first = factorize_once(hessian, cost, least)
    factors = while_loop(has_failed, lambda last: factorize_once(hessian, cost, 10 * last.damping), first)
    return factors.inverted() if len(hessian) > LARGEST_ON_HOST else factors


def factorize_once(
    hessian: Buffer, cost: Buffer, damping: Buffer, cholesky: Callable[[Buffer], Triangle] = cholesky
) -> Factors:
    """Find the Hessian's Cholesky factors with that damping. A factorisation that fails gives NaN."""
    # A term whose curvature has all but vanished must not be scaled up without bound: so would its rounding errors be.
    scale, triangle = scaled_cholesky(hessian, 1e-9 * cost.astype(hessian.dtype), damping, cholesky)
    return Factors(scale, damping, triangle)


def factorize_blocks(block: Callable[[Buffer], Buffer], count: int, cost: Buffer, one_block: Buffer | bool) -> Factors:
    """Factorise `block(i)`, the Hessian's block for each class i. With `one_block`, the first stands for all."""
    if not is_tracing():
        blocks = [block(at) for at in range(1 if one_block else count)]  # first, while no thread of BLAS is spinning
        each = [factorize(blocks.pop(0), cost) for _ in range(len(blocks))]
        return jax.tree.map(lambda *parts: np.stack(parts), *(each * count if one_block else each))

    def step(last: Factors, index: Buffer) -> tuple[Factors, Factors]:
        return (factors := jax.lax.cond(one_block & (index > 0), lambda: last, lambda: factorize_block(index))), factors

    factorize_block = jax.jit(lambda index: factorize(block(index), cost).inverted())
    blank = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(factorize_block, np.int32(0)))
    return jax.lax.scan(step, blank, np.arange(count, dtype=np.int32))[1]


def from_factors(factors: Factors) -> Curvature:
    """Build a `Curvature` from the factors of the whole Hessian, or of each class's block."""
    scale, damping = to_host(factors.scale), to_host(factors.damping)
    triangle = Triangle(*map(placed_for_products, factors.triangle))

    def to_blocks(stack: Buffer) -> Buffer:
        """Turn each array of the stack into a column. The Hessian has the terms in order of class."""
        return stack.T.reshape(*scale.shape[:-1], len(stack)).astype(scale.dtype, copy=False)

    def from_blocks(blocks: Buffer, like: Buffer) -> Buffer:
        return blocks.reshape(like.shape[::-1]).T.astype(like.dtype, copy=False)

    def hidden(noise: Buffer) -> Buffer:
        """Estimate damping's largest share of any direction, by a power iteration on damping · (H + damping)⁻¹."""

        def iterate(last: tuple[Buffer, Buffer, Buffer]) -> tuple[Buffer, Buffer, Buffer]:
            vector = damping[..., None, None] * triangle.divide(last[0] / last[1])
            return vector, (vector * vector).sum() ** 0.5, last[2] + 1

        first = to_blocks(noise), scale.dtype.type(noise.size**0.5), np.int32(0)
        return while_loop(lambda last: last[2] < _POWER_ITERATIONS, iterate, first)[1].astype(noise.dtype)

    return Curvature(
        unwhiten=lambda white: from_blocks(scale * triangle.solve_transposed(to_blocks(white)), white),
        whiten=lambda grad: from_blocks(triangle.solve(scale * to_blocks(grad[None])), grad),
        hidden=hidden,
    )
