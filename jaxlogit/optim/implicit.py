"""Derivatives of the minimum of any cost, by the implicit function theorem: H · dw = −d(gradient)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.optim.conjugate import Progress, conjugate_gradients
from jaxlogit.optim.converge import Minimum
from jaxlogit.optim.proximal.penalty import Composite
from jaxlogit.status import Status

_MOST_ITERATIONS = 5000


def differentiably(run: Callable[[], Minimum], whole: Composite) -> Minimum:
    """Call `run`, and make its parameters and cost differentiable in whatever the cost closes over.

    No step is differentiated. The derivatives are NaN if it has not converged, or if H is too near to singular for the
    dtype.
    """
    traced, shapes = jax.make_jaxpr(run, return_shape=True)()
    leaves = jax.core.eval_jaxpr(traced.jaxpr, jax.lax.stop_gradient(traced.consts))
    end: Minimum = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    (point, unravel), converged = ravel_pytree(end.params), end.status == Status.CONVERGED
    face = whole.on_face(end.params, optax.tree.zeros_like(end.params))

    def conditions(w: Array) -> Array:
        """Return what is 0 at the minimum: the free weights' gradient, and how far the others are from their rest."""
        return jax.grad(lambda w: face.cost(unravel(w)))(w) + (w - ravel_pytree(face.project(unravel(w)))[0])

    def solve(times: Callable[[Array], Array], right: Array) -> Array:
        step = _solve(times, jnp.where(converged, right, 0))
        return jnp.where(converged | jnp.all(right == 0), step, jnp.nan)

    def tangent_solve(times: Callable[[Array], Array], right: Array) -> Array:
        return jax.lax.custom_linear_solve(times, right, solve, symmetric=True)

    params = unravel(jax.lax.custom_root(conditions, point, lambda _, point: point, tangent_solve))
    return end._replace(params=params, cost=_with_derivatives_of(end.cost, face.cost(params)))


@jax.custom_jvp
def _with_derivatives_of(value: Array, other: Array) -> Array:
    return value


_with_derivatives_of.defjvp(lambda primals, tangents: (_with_derivatives_of(*primals), tangents[1]))


def _solve(times: Callable[[Array], Array], right: Array) -> Array:
    eps, size = float(jnp.finfo(right.dtype).eps), jnp.max(jnp.abs(right), initial=0)
    unit = right / jnp.where(size > 0, size, 1)  # its square could leave the dtype's range

    def going(at: Progress) -> Array:
        return (at.left > eps**1.6 * at.first_left) & (at.iterations < min(20 + 20 * right.size, _MOST_ITERATIONS))

    end = conjugate_gradients(times, unit, going)
    is_solved = jnp.sum((times(end.solution) - unit) ** 2) <= 10 * eps * end.first_left
    return jnp.where(is_solved, size * end.solution, jnp.nan)
