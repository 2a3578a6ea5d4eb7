"""Newton's method as an Optax transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.design import matmul
from jaxlogit.optim.line_search import with_extra, with_line_search

MOST_PARAMETERS = 5000  # the Hessian and its eigenvectors then take about 600 MB


def newton(solve: Callable[[Any], Any] | None = None) -> optax.GradientTransformationExtraArgs:
    """Build an optimizer that takes Newton steps, w ← w − t · H⁻¹ ∇C, with t from `with_line_search`.

    `update` needs `value=` and `value_fn=`.

    `solve(gradient)` applies H⁻¹. By default H comes from autodiff of `value_fn`, and its eigenvalues are taken by
    their size, so that the step leads downhill where the cost is flat or not convex.

    >>> result = jl.minimize(lambda w: jnp.sum(jnp.cosh(w - 1)), jnp.zeros(2), jl.optim.newton())
    >>> [round(w, 3) for w in result.params.tolist()]
    [1.0, 1.0]
    """

    def update(
        updates: Any, state: optax.EmptyState, params: Any, *, value_fn: Callable[[Any], Array], **extra: Any
    ) -> tuple[Any, optax.EmptyState]:
        cost = with_extra(value_fn, extra)
        return (_solve_by_autodiff(cost, params, updates) if solve is None else solve(updates)), state

    return with_line_search(optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update))


def _solve_by_autodiff(value_fn: Callable[[Any], Array], params: Any, grad: Any) -> Any:
    flat, unravel = ravel_pytree(params)
    if flat.size > MOST_PARAMETERS:
        raise ValueError(
            f"Newton's method would form a {flat.size:,} x {flat.size:,} Hessian, and its limit is "
            f"{MOST_PARAMETERS:,} parameters. Use the default optimizer or optax.lbfgs()."
        )
    _, hessian_times = jax.linearize(jax.grad(lambda vector: value_fn(unravel(vector))), flat)
    hessian = jax.lax.map(hessian_times, jnp.eye(flat.size, dtype=flat.dtype), batch_size=16)
    # On a unit diagonal, the floor under the eigenvalues does not depend on the parameters' units.
    diagonal = jnp.abs(jnp.diagonal(hessian))
    scale = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    values, vectors = jnp.linalg.eigh(scale[:, None] * hessian * scale[None, :])
    sizes = jnp.maximum(jnp.abs(values), 100 * jnp.finfo(flat.dtype).eps)
    return unravel(scale * matmul(vectors, matmul(scale * ravel_pytree(grad)[0], vectors) / sizes))
