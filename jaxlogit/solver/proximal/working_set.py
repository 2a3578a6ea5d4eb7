"""The terms that are allowed to move, and the cost and its curvature as functions of those alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.design import Dense, aligned_zeros, take
from jaxlogit.linalg import inverse_root
from jaxlogit.optim import Penalty
from jaxlogit.optim.line_search import WithGradient
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.optim.proximal.orthant import Preconditioner
from jaxlogit.solver.convergence import moves_a_score
from jaxlogit.solver.curvature.diagonal import centred_diagonal, column_moments, column_sums
from jaxlogit.solver.curvature.gram import by_term, gram, jointly
from jaxlogit.solver.curvature.hessian import misfit_hessian_times, softmax_hessian
from jaxlogit.solver.passes import compiled_on_device, misfit_and_gradient
from jaxlogit.solver.problem import Problem, Rows, centred
from jaxlogit.tracing import largest, namespace, put


def flat_misfit_and_gradient(problem: Problem, theta: Array) -> tuple[Array, Array]:
    # Centring theta too would round away a minute weight on a huge column, beside another class's ordinary one.
    misfit, grad = misfit_and_gradient(problem, theta, centre=False)
    return misfit, centred(grad).ravel()


class Diagonal(NamedTuple):
    """A Diagonal holds, for each term, its column's mean under the curvature, and its curvature about that mean."""

    spread: Array
    mean: Array


class WorkingSet(NamedTuple):
    """A WorkingSet holds the terms that may move, and the problem on their columns.

    A term is an entry of theta, flattened: an intercept, or one column's weight in one class.
    """

    whole: Problem
    whole_shape: tuple[int, ...]  # of its theta
    terms: Array | None  # the intercepts come first; None for all
    part: Problem  # on the columns that the terms need
    shape: tuple[int, ...]
    places: Array | None  # of the terms in its theta, flattened; None if they are all of it

    @staticmethod
    def everything(problem: Problem, shape: tuple[int, ...]) -> "WorkingSet":
        return WorkingSet(problem, shape, None, problem, shape, None)

    @staticmethod
    def choose(problem: Problem, theta: Array, priority: Array, size: int, block: int | None) -> "WorkingSet":
        """Choose the terms that are not 0, and those nearest to leaving it.

        With a `block`, their columns are copied out.
        """
        n_scores, xp = theta.size // len(theta), namespace(theta)
        priority = xp.where(theta.ravel() != 0, np.inf, xp.minimum(priority, 1e38))
        picked, intercepts = largest(priority[n_scores:], size - n_scores), xp.arange(n_scores, dtype=np.int32)
        terms = xp.concatenate([intercepts, n_scores + picked])
        if block is None:
            return WorkingSet(problem, theta.shape, terms, problem, theta.shape, terms)
        rows, blank = problem.rows._replace(X=_columns(problem, picked // n_scores)), xp.zeros(size - n_scores + 1)
        part = replace(problem, rows=rows, ridge=blank.astype(theta.dtype), origin=None, block=block)  # type: ignore[arg-type]
        places = xp.concatenate([intercepts, n_scores * xp.arange(1, len(picked) + 1) + picked % n_scores])
        shape = (len(part.ridge), *theta.shape[1:])
        return WorkingSet(problem, theta.shape, terms, part, shape, None if n_scores == 1 else places)

    def select(self, whole: Array) -> Array:
        """Take this set's entries from an array over all terms."""
        return _gather(whole, self.terms)

    def expand(self, w: Array) -> Array:
        return _scatter(w, self.terms, self.whole_shape)

    @property
    def misfit(self) -> WithGradient:
        def value_and_grad(w: Array) -> tuple[Array, Array]:
            misfit, grad = flat_misfit_and_gradient(self.part, self._theta(w))
            return misfit, _gather(grad, self.places)

        return WithGradient(value_and_grad)

    def whole_gradient(self, w: Array) -> Array:
        """Give the misfit's gradient for every term. The scores come from the part, so only one product reads X."""
        if isinstance(w, np.ndarray):  # the pass that is compiled already is nearly as quick
            return flat_misfit_and_gradient(self.whole, self.expand(w))[1]
        theta, rows = self._theta(w), self.part.rows._replace(weight=self.part.weights())
        by_score = jax.grad(lambda offset: self.part.misfit(theta, rows._replace(offset=offset)))(
            jnp.zeros((len(rows.y), *theta.shape[1:]), rows.X.scale.dtype) if rows.offset is None else rows.offset
        )

        def pull_back(rows: Rows) -> Array:
            counted = rows.weights(by_score.dtype)[:, None] * jnp.asarray(rows.offset)
            by_intercept = self.whole.constant.astype(counted.dtype) * jnp.sum(counted, axis=0, keepdims=True)
            return jnp.concatenate([by_intercept, rows.X.transposed_times(counted)])

        # Riding in the place of the offsets, the gradient by score is cut into the same blocks as X.
        by_score = by_score.reshape(len(by_score), -1).astype(rows.X.scale.dtype)
        carrier = replace(self.whole, rows=self.whole.rows._replace(weight=None, offset=by_score))
        if getattr(carrier.rows.X, "values", by_score).dtype == by_score.dtype:
            carrier = replace(carrier, block=carrier.capacity)  # blocks would be copied, for one use each
        return carrier.total(pull_back, jnp.zeros((self.whole_shape[0], by_score.shape[1]), w.dtype)).ravel()

    def hessian(self, w: Array) -> Array:
        """Form the misfit's Hessian, in the dtype of the products."""
        theta, problem, xp = self._theta(w), self.part.for_curvature, namespace(w)
        if self.places is None:
            whole = gram(problem, jointly, (len(w),), theta, None)
            if theta.ndim == 1:
                return whole
            return softmax_hessian(whole, theta.shape[1]).transpose(1, 0, 3, 2).reshape(whole.shape)  # in theta's order
        column, kind = divmod(self.places, theta.size // len(theta))
        if theta.ndim == 1:
            return gram(problem, by_term, (len(w),), theta, column, kind)
        own, links = gram(problem, by_term, (2, len(w)), theta, column, kind)
        return xp.where(kind[:, None] == kind[None], own, -links)

    def hessian_times(self, w: Array, vector: Array) -> Array:
        """Multiply by the misfit's Hessian."""
        return _gather(misfit_hessian_times(self.part, self._theta(w), self._theta(vector)).ravel(), self.places)

    def hessian_diagonal(self, w: Array) -> Array:
        mass, _, squares = column_sums(self.part.for_curvature, self._theta(w))
        return _gather(namespace(w).concatenate([mass, squares]).ravel(), self.places)

    def moves_a_score(self, w: Array, step: Array) -> Array:
        return moves_a_score(self.part.for_curvature, self._theta(w), self._theta(step))

    def balance(self, w: Array, penalty: AnyPenalty) -> Array:
        """Shift a column's weights across the classes until a middle one is 0, where that lowers the penalty."""
        # A set with its own columns seldom has all classes.
        if len(self.shape) == 1 or self.part is not self.whole or not isinstance(penalty, Penalty):
            return w
        xp = namespace(w)
        theta, each = self._theta(w), penalty.of(self._theta)
        middle = xp.sort(theta, axis=1)[:, (self.shape[1] - 1) // 2 : self.shape[1] // 2 + 1]
        shifted = theta - xp.where(middle[:, :1] > 0, middle[:, :1], middle[:, -1:])
        allowed = xp.all((theta != 0) & (each.lower <= shifted) & (shifted <= each.upper), axis=1)
        better = allowed & (xp.sum(each.changes(theta, shifted), axis=1) < 0)
        return _gather(xp.where(better[:, None], shifted, theta).ravel(), self.places)

    def preconditioner(self, ridge: Array) -> Preconditioner:
        """Build a preconditioner from the Hessian's diagonal, for columns centred on their curvature.

        A function `divide` may stand in for dividing by that diagonal.
        """

        def measure(w: Array) -> Diagonal:
            mass, mean, spread = column_moments(self.part.for_curvature, self._theta(w))
            xp = namespace(w)
            parts = xp.concatenate([mass, spread]), xp.concatenate([xp.zeros_like(mass), mean])
            spread, mean = (_gather(part.ravel(), self.places) for part in parts)
            return Diagonal(spread, mean)

        def on_free(diagonal: Diagonal, free: Array, divide: Any = None) -> Callable[[Array], Array]:
            scale = free * (inverse_root(diagonal.spread + ridge) if divide is None else 1.0)
            curvature = centred_diagonal(self._theta(scale), self._theta(diagonal.mean))

            def solve(vector: Array) -> Array:
                white = curvature.whiten(self._theta(free * vector))
                white = white if divide is None else self._theta(divide(_gather(white.ravel(), self.places)))
                return _gather(curvature.unwhiten(white[None])[0].ravel(), self.places)

            return solve

        return Preconditioner(measure, on_free)

    def _theta(self, w: Array) -> Array:
        return _scatter(w, self.places, self.shape)


def _columns(problem: Problem, index: Array) -> Dense:
    X: Any = problem.rows.X
    if not (isinstance(index, np.ndarray) and isinstance(X, Dense)):
        return jax.tree.map(namespace(index).asarray, _written_columns(replace(problem, tile=None), index))
    values = aligned_zeros((len(X.values), len(index)), X.values.dtype)
    np.take(X.values[: problem.n_rows], index, axis=1, out=values[: problem.n_rows], mode="clip")
    return Dense(values, X.centre[index], X.scale[index])


@compiled_on_device
def _written_columns(problem: Problem, index: Array) -> Dense:
    return problem.rows.X.columns(index)


def _gather(flat: Array, index: Array | None) -> Array:
    return flat if index is None else take(flat, index)


def _scatter(values: Array, index: Array | None, shape: tuple[int, ...]) -> Array:
    if index is None:
        return values.reshape(shape)
    if isinstance(values, np.ndarray):
        return put(np.zeros(shape, values.dtype).ravel(), index, values).reshape(shape)
    blank = jnp.zeros(shape, values.dtype).ravel().at[index]
    return blank.set(values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False).reshape(shape)
