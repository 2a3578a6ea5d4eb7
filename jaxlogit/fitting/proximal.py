"""Fits and paths with L1 or bounds in a plain call, where the host chooses the driver's attempts as it goes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlogit.diagnostics.aliasing import COLLINEAR, can_examine, flat_directions, is_nearly_collinear
from jaxlogit.diagnostics.separation import confirm_separation
from jaxlogit.execution.jobs import TURN, compiled
from jaxlogit.execution.progress import announce
from jaxlogit.fitting import default
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.optim.loop import History, trimmed
from jaxlogit.optim.proximal.groups import AnyPenalty
from jaxlogit.preparation.answers import NO_PARAMS, Answer
from jaxlogit.preparation.evaluation import exact_cost, host_scores, null_model
from jaxlogit.preparation.placement import DesignCache, block_rows, float32_suffices, is_small
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.problem import Problem, Streamed
from jaxlogit.solver.proximal import plan
from jaxlogit.solver.proximal.diagnosis import diagnosed, has_empty_class, held_at_zero, is_unbounded
from jaxlogit.solver.proximal.driver import Attempt, ProximalDriver, Run, as_points, position_at
from jaxlogit.solver.proximal.follow import Halt, Points, Position
from jaxlogit.status import Status

_LEAST_TURN = 40  # steps: a working set is chosen afresh after each turn
_LARGE_WEIGHT = 10  # on a standardised column; under it, the rows that it moves still show in the cost
_FIRST_WIDE_GROUP_TERMS = 300  # few enough for a dense Hessian to be cheap
_MOST_REFITS = 5  # of the free columns, at one alpha
# Times the root of the rows. Where classes all but separate, a weaker penalty's pull is lost in float32's rounding.
_LEAST_NARROW_PENALTY = 1e-4
_NEWTON_STEPS_IN_FLOAT32 = 80  # more mean that rounding is in the way
_NEWTON_STEPS_IN_FLOAT64 = 200  # the same, where there is a remedy, or each step takes hundreds of passes
_HEAD_STEPS = 25  # on an eighth of the rows, they take as long as three on all
_MOST_POLISHED_PATH = 2**15  # entries of X times classes, up to which a path's extra steps cost next to nothing


class ProximalSource:
    """A ProximalSource chooses the driver's attempts on the host, and keeps the fit's place between alphas.

    Make it and call it with 64-bit types enabled. With a `head` it fits only that many rows, from the first, and
    compiles nothing new for them.
    """

    def __init__(
        self,
        data: Data,
        cache: DesignCache,
        init: Params | None,
        tol: float | None,
        max_steps: int,
        polish: bool,
        head: int | None = None,
        dtype: type | None = None,
    ) -> None:
        self.data, self.cache, self.max_steps, self.head = data, cache, max_steps, head
        self.tol = data.tolerance if tol is None else tol
        self.polish = polish and self.tol <= data.tolerance
        is_coarse = not dtype and float32_suffices(data, tol, polish) and not is_nearly_collinear(data, cache.scaling)
        self.dtype = dtype or (np.float32 if is_coarse else np.float64)
        self.problem, self.unit = self._pose(), _padded(cache.scaling.unit_penalty(data), cache.shape.size)
        self.wanted, self.insist, self.steps_before = 0, False, 0
        self.refits = 0  # at this alpha
        self.is_separated = False  # as a refit found, so that scores cannot settle
        self.steps = 0  # at the alphas that are done
        self.plan: plan.Plan | None = None
        self.position: Position
        null, ceiling = null_model(data)
        self._move_to(null if init is None else cache.scaling.to_theta(init))
        if init is not None and not self.position.misfit <= ceiling / cache.scaling.unit:
            self._move_to(null)
        if not np.isfinite(self.position.grad).all() and self.dtype is np.float32:
            self._use_float64()
        if not (np.isfinite(self.position.grad).all() and np.isfinite(self.position.misfit)):
            data.refuse_overflow()

    def record_history(self) -> None:
        self.position = self.position._replace(history=History(*np.full((2, self.max_steps + 2), np.nan)))

    def follow(self, alphas: np.ndarray) -> Iterator[Answer]:
        """Give the answers for the descending alphas, as many at a time as an attempt takes."""
        driver, run = ProximalDriver(self, self.unit, self.max_steps), Run.at(self.position)
        while len(alphas):
            run, points, status = driver.solve(run, alphas)
            if status != Status.CONVERGED:
                self.steps, self.refits, self.plan = self.steps + int(self.position.steps), 0, None
                run = Run.at(self.position._replace(steps=np.int32(0)))
                self.position = run.position
            yield self._segment(points, Status(int(status)))
            alphas = alphas[points.count :]

    def next_attempt(self, last: Run, alphas: np.ndarray) -> Attempt | None:
        if last.halt == Halt.CROWDED:
            self.wanted, self.plan = last.points.values.shape[1], None
        elif last.halt in (Halt.OUT_OF_STEPS, Halt.STUCK) and not self._try_harder():
            return None
        if self.dtype is np.float32:
            strengths = alphas * (self.unit.l1 + self.unit.l2).max()
            if len(strong := alphas[strengths >= _LEAST_NARROW_PENALTY * self.data.n_rows**0.5]):
                alphas = strong
            else:
                self._use_float64()
        resumes = self.plan is not None
        if self.plan is None:
            self.plan, self.steps_before = self.choose_plan(alphas[0], len(alphas)), int(self.position.steps)
        method, step_time, _, patience, in_python = self.plan
        least_turn = 1 if method.size is None else 4 if method.newton else _LEAST_TURN
        return Attempt(
            self.problem,
            method,
            self._goal(self.plan),
            alphas,
            self.position,
            resumes,
            allowance=np.int32(max(1e9 * TURN / step_time, least_turn)),
            is_rough=bool(patience) and self._may_be_flat,
            compile=lambda function: function if in_python else compiled(function, self.data, "method"),
        )

    def report(self, run: Run) -> None:
        before, self.position, points = int(self.position.steps), run.position, run.points
        self.steps += (finished := int(points.steps[: points.count].sum()))
        cost = self.cache.scaling.unit * float(points.cost[max(points.count - 1, 0)])
        announce(finished + int(self.position.steps) - before, cost)
        if points.count:
            self.steps_before = self.refits = 0

    @cached_property
    def _may_be_flat(self) -> bool:
        """Tell whether unpenalised columns may be nearly collinear, where L-BFGS could miss a gain."""
        free = np.flatnonzero(self.data.penalty.is_unpenalised)
        if self.head is not None or len(free) < 2:
            return False
        if not can_examine(self.data, len(free)):
            return True
        return flat_directions(self.data.of(free), self.cache.scaling.of(free), COLLINEAR).size > 0

    def latest(self, alpha: float) -> Answer:
        """Give the present iterate as an unfinished answer."""
        points = as_points(self.position, self.unit.times(alpha))
        return self._segment(points, Status.MAX_STEPS).at(0, self.data.X.shape[1])

    def _segment(self, points: Points, status: Status) -> Answer:
        """Put the points into the caller's units."""
        (terms, values, cost, steps), data = jax.tree.map(lambda rows: rows[: points.count], points[1:]), self.data
        n_scores = math.prod(data.labels.score_shape)
        if terms is None:
            columns = np.arange(data.X.shape[1])
            theta = values.reshape(len(values), -1, n_scores)[:, : 1 + len(columns)]
        else:
            used = (values != 0) | (terms < n_scores)
            rows, position = np.unique(terms[used] // n_scores, return_inverse=True)
            columns, theta = rows[1:] - 1, np.zeros((len(values), len(rows), n_scores))
            theta[np.nonzero(used)[0], position, terms[used] % n_scores] = values[used]
        penalty, scaling = data.penalty.of(columns), self.cache.scaling.of(columns)
        coef, intercept = scaling.unscaled(theta)
        is_rounded = scaling.blurs(coef, data.tolerance) & (status is Status.CONVERGED)
        if n_scores > 1:
            coef, intercept = penalty.centred(coef), intercept - intercept.mean(axis=1, keepdims=True)
        coef = np.clip(coef, penalty.lower[:, None], penalty.upper[:, None]) + 0.0  # adding 0 turns -0.0 into 0.0
        if n_scores == 1:
            coef, intercept = coef[..., 0], intercept[..., 0]
        endings = np.where(is_rounded, Status.ROUNDED, status)
        used = None if len(columns) == data.X.shape[1] else columns
        return Answer(Params(coef, intercept), scaling.unit * cost, steps, endings, columns=used)

    def _pose(self) -> Problem:
        problem = self.cache.problem(self.data, self.dtype)
        return problem if self.head is None else replace(problem, n_rows=np.int32(self.head))

    def _move_to(self, theta: np.ndarray, steps: Any = 0, history: History | None = None) -> None:
        self.position = position_at(self.problem, self.unit, self.cache.pad(theta), np.int32(steps), history)

    def choose_plan(self, alpha: float, n_alphas: int) -> plan.Plan:
        active = self.unit.in_use(w := self.position.theta.ravel())
        n_active, shape = int(active.sum()), self.cache.shape
        entering = int(np.sum(~active & (self.unit.entry_alphas(w, self.position.grad) > alpha)))
        # Correlated terms crowd each other out, and the lasso keeps fewer terms or groups than there are rows.
        sizes = self.data.penalty.group_sizes
        most = int(self.data.n_counted_rows / 2 * (1 if sizes is None else np.median(sizes)))
        most = most if self.data.penalty.l1_ratio == 1 else shape.size
        if sizes is not None and shape.size > shape.rows:
            # Conjugate gradients crawl on more weights than rows, so a set of groups grows only as it must.
            most = min(most, max(2 * n_active, _FIRST_WIDE_GROUP_TERMS))
        self.wanted = max(self.wanted, n_active + 1, min(n_active + entering // 2, most))
        if self.data.penalty.l1_ratio == 0 or alpha == 0:
            self.wanted = shape.size
        chosen = plan.plan(shape, self.wanted, lambda part: block_rows(part, self.data), self.insist)
        return chosen._replace(in_python=self.problem.tile is not None and plan.suits_python(chosen, shape, n_alphas))

    def _goal(self, current: plan.Plan) -> Goal:
        in_float32 = current.method.newton and self.dtype is np.float32
        patience = _NEWTON_STEPS_IN_FLOAT32 + current.method.price if in_float32 else current.patience
        if current.method.is_newton_cg or ((self._may_refit or self.polish) and not patience):
            patience = _NEWTON_STEPS_IN_FLOAT64
        steps, data = min(self.max_steps, self.steps_before + (patience or self.max_steps)), self.data
        goal = Goal.of(self.tol, data.tolerance, np.float64, self.polish, steps, data.can_separate, np.float64)
        return goal._replace(settles_scores=goal.settles_scores & (not self.is_separated))

    def _try_harder(self) -> bool:
        assert self.plan is not None
        if self.position.steps >= self.max_steps:
            return False
        if self.plan.patience:
            self.insist = True
            if self.dtype is np.float32 and self.choose_plan(np.inf, 1).method.is_newton_cg:
                self._use_float64()
        elif self.dtype is np.float32:
            self._use_float64()
        elif self._may_refit:
            self._refit_free_columns()
        elif self.polish:
            self.polish = False
        else:
            return False
        self.plan = None
        return True

    @property
    def _may_refit(self) -> bool:
        has_rows = self.head is None and not isinstance(self.problem, Streamed)
        return has_rows and self.refits < _MOST_REFITS and bool(self.data.penalty.is_unpenalised.any())

    def _refit_free_columns(self) -> None:
        """Move towards the smooth solver's fit to the columns that nothing holds, as far as their bounds allow.

        It has an orthogonal basis for columns that are nearly collinear and separate the classes. Damping hides those.
        """
        data, penalty = self.data, self.data.penalty
        now = self.latest(0.0).params
        table = now.coef.reshape(len(now.coef), -1)
        is_inside = (penalty.lower < table.min(axis=1)) & (table.max(axis=1) < penalty.upper)
        free = penalty.is_unpenalised & (is_inside | is_unbounded(penalty.lower, penalty.upper, now.coef))
        coef = (now.coef.T * ~free).T
        rest = replace(data, offset=host_scores(data, Params(coef, 0.0)), has_exact_values=True)
        found = fit_columns(rest, np.flatnonzero(free))
        coef[free], self.is_separated = found.params.coef, found.status is Status.SEPARATED
        coef = penalty.centred(coef) if coef.ndim == 2 else coef
        start, end = (self.cache.scaling.to_theta(params) for params in (now, Params(coef, found.params.intercept)))
        allowed = np.clip(coef.T, penalty.lower, penalty.upper).T - now.coef
        share = np.min(allowed / (coef - now.coef), where=coef != now.coef, initial=1)
        before = self.position
        self._move_to(start + share * (end - start), before.steps, before.history)
        if not self.position.misfit <= before.misfit:  # as when that fit has left out a column for aliased
            self.position = before
        self.refits, self.polish = self.refits + 1, False

    def _use_float64(self) -> None:
        self.dtype, self.plan = np.float64, None
        self.problem = self._pose()
        self._move_to(np.asarray(self.position.theta), self.position.steps, self.position.history)


def _padded(penalty: AnyPenalty, size: int) -> AnyPenalty:
    """Extend the penalty to `size` terms. The terms of padding are bounded at 0."""
    return type(penalty)(*(np.concatenate([side, np.zeros(size - len(side), side.dtype)]) for side in penalty))


def fit_proximal(
    data: Data, cache: DesignCache, init: Params | None, tol: float | None, max_steps: int, history: bool
) -> Answer:
    """Fit a cost with L1 or bounds, at the data's alpha. Call it with 64-bit types enabled."""
    diagnosis = diagnose(data)
    if init is None and max_steps and float32_suffices(data, tol):
        init = _head_start(data, cache)
    source = ProximalSource(without_aliased(data, diagnosis), cache, init, tol, max_steps, polish=is_small(data))
    if history:
        source.record_history()
    (segment,) = segments(source, np.array([data.penalty.alpha]), diagnosis)
    answer = segment.at(0, data.X.shape[1])
    record = trimmed(jax.device_get(source.position.history), answer.steps)
    answer = answer._replace(history=jax.tree.map(lambda series: cache.scaling.unit * series, record))
    if (start := _at_a_bound(data, answer, cache.scaling.scale)) is not None:
        return answer.continued(fit_proximal(data, cache, start, tol, max_steps - answer.steps, history))
    return answer


def _at_a_bound(data: Data, answer: Answer, scale: np.ndarray) -> Params | None:
    """Move a large unpenalised weight to a bound if that costs nothing, as the classes then part on the way there.

    The steps stop once such rows no longer show in the cost. And a missing-value flag can be far from its bound just
    to cancel the code.
    """
    (coef, intercept), penalty = answer.params, data.penalty
    is_free = penalty.is_unpenalised & penalty.is_bounded
    if coef.ndim == 2 or not is_free.any() or answer.status not in (Status.CONVERGED, Status.SEPARATED):
        return None
    ahead, behind = np.where(coef > 0, (penalty.upper, penalty.lower), (penalty.lower, penalty.upper))
    bound = np.where(np.isfinite(ahead) | (answer.status is Status.CONVERGED), ahead, behind)
    is_large = np.abs(coef) > _LARGE_WEIGHT * scale
    is_large[[] if answer.separating is None else answer.separating] = True
    is_inside = (penalty.lower < coef) & (coef < penalty.upper)
    if not len(columns := np.flatnonzero(is_free & is_large & is_inside & np.isfinite(bound))):
        return None
    most_cost = exact_cost(data, answer.params) * (1 + 1e-15)
    for column in columns:
        trial = Params(np.where(np.arange(len(coef)) == column, bound, coef), intercept)
        if exact_cost(data, trial) <= most_cost:
            return trial
    return None


def _head_start(data: Data, cache: DesignCache) -> Params | None:
    """Fit the first rows of a tall table roughly, which saves the first and most wasteful steps on them all.

    Return None where those rows could be separated, or have other shares of the classes, as in a sorted table.
    """
    totals, rows = data.labels.totals, plan.head_rows(cache.shape, data.n_rows, data.labels.totals)
    if rows is None or data.can_separate or data.X.spread:
        return None
    head = data.labels._replace(targets=data.labels.targets[:rows]).reweighted(data.weights()[:rows]).totals
    share = head.sum() / totals.sum()
    if np.any(head <= share * totals / 2):
        return None
    # Its optimum is itself off by about (parameters / rows) of the cost, so there is no use in getting much nearer.
    source = ProximalSource(data, cache, None, cache.shape.size / rows, _HEAD_STEPS, polish=False, head=rows)
    (segment,) = source.follow(np.array([share * data.penalty.alpha]))
    return segment.at(0, data.X.shape[1]).params


def follow_path(
    data: Data, cache: DesignCache, alphas: np.ndarray, init: Params | None, tol: float | None, max_steps: int
) -> Iterator[Answer]:
    """Yield the fits for descending, positive alphas. Each `next` needs 64-bit types enabled."""
    data = data.at(alphas[0])
    diagnosis, polish = diagnose(data), data.n_rows * np.prod(data.theta_shape) <= _MOST_POLISHED_PATH
    source = ProximalSource(without_aliased(data, diagnosis), cache, init, tol, max_steps, bool(polish))
    yield from segments(source, alphas, diagnosis)


def without_aliased(data: Data, diagnosis: Answer) -> Data:
    if diagnosis.aliased is None:
        return data
    aliased = np.isin(np.arange(data.X.shape[1]), diagnosis.aliased)
    lower, upper = held_at_zero(aliased, data.penalty.lower, data.penalty.upper)
    return replace(data, penalty=data.penalty._replace(lower=lower, upper=upper))


def fit_columns(data: Data, columns: np.ndarray) -> Answer:
    """Fit those columns alone, with no bounds. The columns that the answer names are numbered as in `data`."""
    part = data.of(columns)
    part = replace(part, penalty=part.penalty.without_bounds())
    found = default.fit_default(part, DesignCache(part), None, None, default.MAX_STEPS, history=False)
    found = confirm_separation(part, found) if found.status is Status.SEPARATED else found
    return found.renumbered(columns)


def diagnose(
    data: Data, unbounded: np.ndarray | None = None, fit_columns: Callable[[Data, np.ndarray], Answer] = fit_columns
) -> Answer:
    """Name the aliased and the separating columns, from a fit to those that no penalty or bound holds."""
    unbounded = ~data.penalty.is_bounded if unbounded is None else unbounded
    columns = np.flatnonzero(data.penalty.is_unpenalised & unbounded)
    if not len(columns):
        is_separated = has_empty_class(data.fit_intercept, data.labels.totals)
        return Answer(NO_PARAMS, separating=columns if is_separated else None)
    return fit_columns(data, columns)


def segments(
    source: ProximalSource, alphas: np.ndarray, diagnosis: Answer, diagnose: Callable[..., Answer] = diagnose
) -> Iterator[Answer]:
    data = source.data
    for segment in source.follow(alphas):
        separating = diagnosis.separating
        if separating is None and (data.penalty.is_unpenalised & data.penalty.is_bounded).any():
            # A column that is bounded only on the side that it has moved away from can separate the classes too.
            coef = segment.at(-1, data.X.shape[1]).params.coef
            separating = diagnose(data, is_unbounded(data.penalty.lower, data.penalty.upper, coef)).separating
        if separating is not None:
            segment = segment._replace(status=np.array([diagnosed(status, True) for status in segment.status]))
        yield segment._replace(aliased=diagnosis.aliased, separating=separating)
