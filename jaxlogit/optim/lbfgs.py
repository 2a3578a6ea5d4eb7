"""L-BFGS that starts from a given inverse Hessian, for which `optax.scale_by_lbfgs` has no place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxlogit.optim.line_search import with_line_search
from jaxlogit.optim.secants import Secants
from jaxlogit.tracing import namespace


class LBFGSState(NamedTuple):
    params: Array  # as of the previous update; so is `grad`
    grad: Array
    secants: Secants


def scale_by_lbfgs(
    precondition: Callable[[Array], Array], memory: int, memory_dtype: Any
) -> optax.GradientTransformation:
    """Turn the gradient of one array into H⁻¹ times it. If that array is NumPy's, the state is updated in place."""

    def init(params: Array) -> LBFGSState:
        return LBFGSState(params, namespace(params).zeros_like(params), Secants.blank(memory, params, memory_dtype))

    def update(updates: Array, state: LBFGSState, params: Array) -> tuple[Array, LBFGSState]:
        secants = state.secants.remember((params - state.params).ravel(), (updates - state.grad).ravel())
        uphill = secants.solve(updates.ravel(), lambda vector: precondition(vector.reshape(params.shape)).ravel())
        return uphill.reshape(params.shape), LBFGSState(params, updates, secants)

    return optax.GradientTransformation(init, update)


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
        return scale_by_lbfgs(precondition, memory, memory_dtype).init(ravel_pytree(params)[0])

    def update(updates: Any, state: LBFGSState, params: Any) -> tuple[Any, LBFGSState]:
        grad, unravel = ravel_pytree(updates)
        flat = scale_by_lbfgs(lambda vector: ravel_pytree(precondition(unravel(vector)))[0], memory, memory_dtype)
        uphill, state = flat.update(grad, state, ravel_pytree(params)[0])
        return unravel(uphill), state

    return with_line_search(optax.GradientTransformation(init, update))
