"""The terms that are allowed to move, and the cost and its curvature as functions of those alone."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.design import gram_strips, symmetric, take
from jaxlogit.optim import Penalty
from jaxlogit.optim.proximal.orthant import Preconditioner
from jaxlogit.solver.curvature.base import inverse_root
from jaxlogit.solver.curvature.diagonal import centred_diagonal, column_sums, moments_from_sums
from jaxlogit.solver.curvature.hessian import in_gram_blocks
from jaxlogit.solver.problem import Problem, Rows, centred


def entry_alphas(unit: Penalty, grad: Array) -> Array:
    """The alpha under which each term would leave 0. `unit` is the penalty at an alpha of 1."""
    pull = jnp.maximum(jnp.where(unit.upper > 0, -grad, 0), jnp.where(unit.lower < 0, grad, 0))
    return jnp.where(pull > 0, pull / unit.l1, 0)


class Diagonal(NamedTuple):
    """For each term: its column's mean under the curvature, and its curvature about that mean."""

    spread: Array
    mean: Array


class WorkingSet(NamedTuple):
    """A term is an entry of theta, flattened: an intercept, or one column's weight in one class."""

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
        """The terms that are not 0, and those nearest to leaving it. With a `block`, their columns are copied out."""
        n_scores = theta.size // len(theta)
        # float32 has the fast kernel.
        priority = jnp.where(theta.ravel() != 0, jnp.inf, jnp.minimum(priority, 1e38)).astype(jnp.float32)
        picked = jax.lax.top_k(priority[n_scores:], size - n_scores)[1]
        intercepts = jnp.arange(n_scores, dtype=jnp.int32)
        terms = jnp.concatenate([intercepts, n_scores + picked])
        if block is None:
            return WorkingSet(problem, theta.shape, terms, problem, theta.shape, terms)
        rows = problem.rows._replace(X=problem.rows.X.columns(picked // n_scores))
        part = replace(problem, rows=rows, ridge=jnp.zeros(1 + len(picked), theta.dtype), block=block)
        places = jnp.concatenate([intercepts, n_scores * jnp.arange(1, len(picked) + 1) + picked % n_scores])
        shape = (len(part.ridge), *theta.shape[1:])
        return WorkingSet(problem, theta.shape, terms, part, shape, None if n_scores == 1 else places)

    def select(self, whole: Array) -> Array:
        """The terms' entries of an array over all terms."""
        return _gather(whole, self.terms)

    def expand(self, w: Array) -> Array:
        return _scatter(w, self.terms, self.whole_shape)

    def misfit(self, w: Array) -> Array:
        # Centring changes nothing, except that rounding then leaves no gradient along a shift across classes.
        return self.part.total_misfit(centred(self._theta(w)))

    def whole_gradient(self, w: Array) -> Array:
        """Of the misfit, for every term. The scores come from the part, so only one product reads all of X."""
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
        """Of the misfit, in the dtype of the products."""
        theta = self._theta(w)
        column, kind = jnp.divmod(jnp.arange(len(w)) if self.places is None else self.places, theta.size // len(theta))

        def grams(rows: Rows) -> list[list[Array]]:
            terms, (p, curvatures) = self.part.terms(rows), self.part.moments(theta, rows)
            if theta.ndim == 1:
                return [gram_strips(jnp.sqrt(curvatures) * terms)]
            links = jnp.sqrt(rows.weights(p.dtype))[:, None] * p
            factors = [links] if self.places is None else [jnp.sqrt(curvatures), links]
            return [gram_strips(terms[:, column] * factor[:, kind]) for factor in factors]

        like = jax.eval_shape(gram_strips, jax.ShapeDtypeStruct((1, len(w)), self.part.rows.X.scale.dtype))
        count, same = 1 if self.places is None else theta.ndim, kind[:, None] == kind[None]
        found = [symmetric(strips) for strips in in_gram_blocks(self.part, len(w)).total(grams, [like] * count)]
        if theta.ndim == 2 and self.places is None:  # a class's own block is the sum of its links to the others
            sums = jnp.where(same, 0, found[0]).reshape(len(w), *theta.shape).sum(axis=2)
            found.insert(0, sums[:, column])
        return jnp.where(same, found[0], -found[1]) if theta.ndim == 2 else found[0]

    def hessian_diagonal(self, w: Array) -> Array:
        theta = self._theta(w)

        def sums(rows: Rows) -> Array:
            curvatures = self.part.moments(theta, rows)[1]
            return jnp.concatenate([jnp.sum(curvatures, axis=0, keepdims=True), rows.X.power_sums(curvatures)[1]])

        return _gather(self.part.total(sums, theta.reshape(len(theta), -1)).ravel(), self.places)

    def balance(self, w: Array, penalty: Penalty) -> Array:
        """Shift a column's weights across the classes until a middle one is 0, where that lowers the penalty."""
        if len(self.shape) == 1 or self.part is not self.whole:  # a set with its own columns seldom has all classes
            return w
        theta, by_term = self._theta(w), Penalty(*map(self._theta, penalty))
        middle = jnp.sort(theta, axis=1)[:, (self.shape[1] - 1) // 2 : self.shape[1] // 2 + 1]
        shifted = theta - jnp.where(middle[:, :1] > 0, middle[:, :1], middle[:, -1:])
        allowed = jnp.all((theta != 0) & (by_term.lower <= shifted) & (shifted <= by_term.upper), axis=1)
        better = allowed & (jnp.sum(by_term.changes(theta, shifted), axis=1) < 0)
        return _gather(jnp.where(better[:, None], shifted, theta).ravel(), self.places)

    def preconditioner(self, ridge: Array, sums: list[Array] | None = None) -> Preconditioner:
        """The Hessian's diagonal, for columns centred on their curvature. It may come from given `column_sums`."""

        def measure(w: Array) -> Diagonal:
            mass, mean, spread = moments_from_sums(self.part.constant, *sums or column_sums(self.part, self._theta(w)))
            parts = jnp.concatenate([mass, spread]), jnp.concatenate([jnp.zeros_like(mass), mean])
            spread, mean = (_gather(part.ravel(), self.places) for part in parts)
            return Diagonal(spread, mean)

        def apply(diagonal: Diagonal, free: Array, vector: Array) -> Array:
            scale, mean = free * inverse_root(diagonal.spread + ridge), self._theta(diagonal.mean)
            return _gather(centred_diagonal(self._theta(scale), mean).solve(self._theta(vector)).ravel(), self.places)

        return Preconditioner(measure, apply)

    def _theta(self, w: Array) -> Array:
        return _scatter(w, self.places, self.shape)


def _gather(flat: Array, index: Array | None) -> Array:
    return flat if index is None else take(flat, index)


def _scatter(values: Array, index: Array | None, shape: tuple[int, ...]) -> Array:
    if index is None:
        return values.reshape(shape)
    blank = jnp.zeros(shape, values.dtype).ravel().at[index]
    return blank.set(values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False).reshape(shape)
