"""L-BFGS that starts from a given inverse Hessian, for which `optax.scale_by_lbfgs` has no place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.optim.line_search import with_line_search
from jaxlogit.optim.secants import Secants


class LBFGSState(NamedTuple):
    params: Array  # flat, as of the previous update; so is `grad`
    grad: Array
    secants: Secants


def preconditioned_lbfgs(
    precondition: Callable[[Any], Any] = lambda grad: grad, *, memory: int = 10, memory_dtype: Any = None
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS whose first guess at H⁻¹ is the linear map `precondition`, with steps from `with_line_search`.

    The last `memory` steps correct the guess, and are kept in `memory_dtype`, by default that of the parameters.
    `update` needs `value=` and `value_fn=`.

    >>> curvature = jnp.array([1.0, 1e4])
    >>> optimizer = jl.optim.preconditioned_lbfgs(lambda grad: grad / curvature)
    >>> jl.minimize(lambda w: 1 + jnp.sum(curvature * (w - 2) ** 2) / 2, jnp.zeros(2), optimizer).steps
    1
    """

    def init(params: Any) -> LBFGSState:
        flat = ravel_pytree(params)[0]
        return LBFGSState(flat, jnp.zeros_like(flat), Secants.blank(memory, flat, memory_dtype))

    def update(updates: Any, state: LBFGSState, params: Any) -> tuple[Any, LBFGSState]:
        (grad, unravel), flat = ravel_pytree(updates), ravel_pytree(params)[0]
        secants = state.secants.remember(flat - state.params, grad - state.grad)
        uphill = secants.solve(grad, lambda vector: ravel_pytree(precondition(unravel(vector)))[0])
        return unravel(uphill), LBFGSState(flat, grad, secants)

    return with_line_search(optax.GradientTransformation(init, update))
