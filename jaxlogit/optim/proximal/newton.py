"""The proximal Newton method."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.design import dot
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.optim.proximal.penalty import Penalty
from jaxlogit.optim.proximal.quadratic import ACCURACY, minimize_quadratic
from jaxlogit.optim.proximal.stepping import Proposal, StepRule, public_steps
from jaxlogit.tracing import namespace, select

_UNSEEN = 1e3  # how much more there may be to gain where damping held the step back


def proximal_newton(
    penalty: Penalty,
    hessian: Callable[[Array], Array],
    *,
    price: int = 0,
    negligible: ArrayLike = 0.0,
    balance: Callable[[Array], Array] = lambda w: w,
) -> optax.GradientTransformationExtraArgs:
    """Step towards the minimum of the cost's quadratic model plus the penalty (Lee, Sun and Saunders, 2014).

    The parameters are one vector. `update` takes the gradient, `value=` and `value_fn=` of the smooth cost, without
    the penalty. If `hessian(w)` takes as long as `price` steps, it is called that much less often, with BFGS updates
    in between. The model is minimised no further than to a `negligible` share of the cost. If the cost ignores
    some directions, `balance(w)` should move along them to lower the penalty: Newton steps do that slowly.

    >>> cost = lambda w: jnp.sum((w - jnp.array([3.0, 0.5])) ** 2) / 2
    >>> optimizer, w = jl.optim.proximal_newton(jl.optim.Penalty(l1=1.0), jax.hessian(cost)), jnp.ones(2)
    >>> step, state = optimizer.update(jax.grad(cost)(w), optimizer.init(w), w, value=cost(w), value_fn=cost)
    >>> round(float((w + step)[0]), 3), float((w + step)[1])
    (2.0, 0.0)
    """
    method = newton_method(penalty, hessian, price, negligible, balance)
    return public_steps(method, penalty)


def newton_method(
    penalty: AnyPenalty,
    hessian: Callable[[Array], Array],
    price: int,
    negligible: ArrayLike,
    balance: Callable[[Array], Array],
) -> StepRule:
    def blank(w: Array) -> Array:
        return (
            np.zeros((len(w),) * 2) if isinstance(w, np.ndarray) else jax.numpy.zeros_like(jax.eval_shape(hessian, w))
        )

    def measure(_: Array, w: Array, cost: Array) -> Array:
        matrix = hessian(w)
        floor = (1e-15 * cost + 1e-30).astype(matrix.dtype)
        return matrix + namespace(matrix).diag(relative_damping(matrix) * matrix.diagonal() + floor)

    def propose(matrix: Array, w: Array, grad: Array, cost: Array) -> Proposal:
        found = minimize_quadratic(
            matrix, w, grad, penalty, cost, (np.finfo(w.dtype).eps ** 2 + negligible) * cost, balance
        )
        step = found.w - w
        damped = relative_damping(matrix) * (matrix.diagonal() * step**2).sum()
        distance = abs(found.gain) + found.left / ACCURACY + _UNSEEN * damped
        return Proposal(step, penalty.lower, penalty.upper, distance, found.w)

    def learn(matrix: Array, move: Array, change: Array, _: Array) -> Array:
        return _bfgs_update(matrix, move, change) if price else matrix

    return StepRule(blank, measure, propose, learn, price, rate=0.01)


def relative_damping(matrix: Array) -> float:
    """Return the damping, as a share of the diagonal that outweighs the Hessian's rounding."""
    return 1e-5 if matrix.dtype == np.float32 else min(2e-15 * len(matrix), 1e-12)


def _bfgs_update(matrix: Array, move: Array, change: Array) -> Array:
    move, change = move.astype(matrix.dtype), change.astype(matrix.dtype)
    expected = dot(matrix, move)
    thought, found = dot(move, expected), dot(move, change)
    usable = (found > 1e-3 * thought) & (found < 1e3 * thought)  # anything else is rounding, or no move at all
    gained, lost = select(usable, (change / found**0.5, expected / thought**0.5), (0 * move, 0 * move))
    return matrix + gained[:, None] * gained[None] - lost[:, None] * lost[None]
