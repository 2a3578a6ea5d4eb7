"""Running the default solvers on a stream, with a start, and perhaps a curvature, from its sample."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.diagnostics.aliasing import Aliasing, aliasing_in_gram, near_combinations
from jaxlogit.execution.progress import listening
from jaxlogit.fitting import default, proximal
from jaxlogit.fitting.dispatch import fit_any
from jaxlogit.fitting.proximal import ProximalSource
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.features import SparseFeatures
from jaxlogit.linalg import inverse_factor
from jaxlogit.model import Params
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.evaluation import exact_cost, null_model
from jaxlogit.preparation.placement import DesignCache
from jaxlogit.preparation.scaling import Scaling, power_of_two, robust_scaling
from jaxlogit.solver.convergence import Goal
from jaxlogit.solver.curvature.hessian import joint_hessian, weighted_gram
from jaxlogit.solver.driver import Attempt, Driver
from jaxlogit.solver.passes import to_host
from jaxlogit.solver.plan import BY_DIAGONAL, NEWTON, Form, Method, Stage
from jaxlogit.solver.problem import Problem
from jaxlogit.solver.proximal import plan as proximal_plan
from jaxlogit.solver.solution import Solution
from jaxlogit.status import Status
from jaxlogit.streaming.passes import Stream

MOST_HESSIAN_SIZE = 4200  # parameters, whose Hessian takes 140 MB
_MOST_CLASS_HESSIAN_SIZE = 1500  # with K classes a larger one takes as long as all the steps on its diagonal
_ROWS_PER_TERM = 20  # with fewer, a step on the sample's Hessian leaves over a twentieth of the excess cost
_LEAST_SHARE = 0.15  # of any direction's curvature, in each half of the sample
# Each step should gain tenfold. Measuring it again would only cost L-BFGS what it has learnt, so the price is high.
_ON_SAMPLE = Stage(Method(Form.JOINT, None, price=10), most_steps=12)
_NOTHING = 1e-6  # of one row's weight, where a single row that opposed separation would leave far more to gain


def _is_large(data: Data) -> bool:
    """Tell whether the fit should do without a Hessian."""
    is_optional = bool(data.labels.score_shape) and not data.can_separate
    return math.prod(data.theta_shape) > (_MOST_CLASS_HESSIAN_SIZE if is_optional else MOST_HESSIAN_SIZE)


class StreamSolver:
    """A StreamSolver runs the default solvers on a stream. Use it with 64-bit types enabled.

    `data` is the sample, with the totals of the whole. `keep` is given the best fit so far, after each step.
    """

    def __init__(self, stream: Stream, data: Data, tol: float, keep: Callable[[Answer], None]) -> None:
        self.is_large, size = _is_large(data), np.prod(data.theta_shape)
        if self.is_large and data.can_separate:
            raise ValueError(
                f"A stream with {size:,} parameters needs a penalty on every column, and rows of every class, as past "
                f"{MOST_HESSIAN_SIZE:,} it cannot detect separation. Set alpha."
            )
        unit = float(power_of_two(data.labels.totals.sum() / stream.n_counted_rows))
        self.stream, self.data, self.tol, self.keep = stream, data, tol, keep
        self.scaling = robust_scaling(stream.sample)._replace(unit=unit)
        self.dtype = np.float32 if data.tolerance > 1e-8 and tol >= 1e-9 else np.float64

    def solve(self, init: Params | None, max_steps: int) -> Answer:
        data, pilot = self.data, fit_any(self.stream.sample, None, None, default.MAX_STEPS)
        is_steady = not self.is_large and self._is_steady(pilot)
        start = self._start(pilot.params if is_steady else self._cautious_fit(), init)
        if data.penalty.is_smooth:
            return self._solve_smooth(data, self.scaling, start, max_steps, is_steady, pilot.has_aliased, self.keep)
        return self._solve_nonsmooth(start, max_steps, is_steady)

    def _solve_nonsmooth(self, start: Params, max_steps: int, is_steady: bool) -> Answer:
        """Fit the stream with L1 or bounds.

        The fits that diagnose the unpenalised columns take passes too, so their steps come out of the budget.
        """
        data, checks = self.data, list[Answer]()

        def spent() -> int:
            return sum(check.steps for check in checks)

        def fit_columns(data: Data, columns: np.ndarray, taken: int = 0) -> Answer:
            checks.append(self._fit_columns(data, columns, max_steps - spent() - taken))
            return checks[-1]

        def diagnose(data: Data, unbounded: np.ndarray) -> Answer:
            return proximal.diagnose(data, unbounded, partial(fit_columns, taken=source.steps))

        diagnosis = proximal.diagnose(data, fit_columns=fit_columns)
        source = _ProximalSource(self, proximal.without_aliased(data, diagnosis), start, max_steps - spent(), is_steady)

        def keep(*_: object) -> None:
            self.keep(source.latest(data.penalty.alpha))

        keep()
        with listening(keep):
            (segment,) = proximal.segments(source, np.array([data.penalty.alpha]), diagnosis, diagnose)
        answer, is_unchecked = segment.at(0, data.X.shape[1]), any(c.status is Status.MAX_STEPS for c in checks)
        return answer._replace(steps=answer.steps + spent(), status=Status.MAX_STEPS if is_unchecked else answer.status)

    def _solve_smooth(
        self,
        data: Data,
        scaling: Scaling,
        start: Params,
        max_steps: int,
        is_steady: bool,
        may_be_aliased: bool,
        keep: Callable[[Answer], None],
    ) -> Answer:
        """Fit a smooth cost by the sample's Hessian while that serves.

        Then, as passes are dear, go on with every remedy at once.
        """
        cache, taken = _StreamCache(self.stream, data, scaling), 0

        def report(steps: Buffer, theta: Buffer, cost: Buffer) -> None:
            nonlocal taken
            taken += int(steps)
            keep(Answer(scaling.to_params(theta), scaling.unit * float(cost), taken, Status.MAX_STEPS))

        stage, in_float32 = Stage(BY_DIAGONAL if self.is_large else NEWTON), self.dtype is np.float32
        last = Attempt((stage,), not self.is_large, is_last=True, drops_aliased=may_be_aliased, is_orthogonal=True)
        attempts = [Attempt((_ON_SAMPLE,), is_fallback=False), last] if is_steady else [last]
        source = _StreamSource(data, cache, in_float32, self.tol, max_steps, *null_model(data))
        is_dense = not isinstance(data.X, SparseFeatures)
        driver = Driver(source, attempts, source.null, report, in_float32, is_well_conditioned=is_dense)
        return source.answer(driver.solve(Solution.unstarted(scaling.to_theta(start))))

    def _fit_columns(self, data: Data, columns: np.ndarray, max_steps: int) -> Answer:
        """Fit those columns alone, on the sample, and on the stream if that leaves a doubt.

        If the sample's fit to those columns has an optimum and no aliased column, so has the whole's.
        """
        found = proximal.fit_columns(data, columns)
        if found.status is Status.CONVERGED and not found.has_aliased:
            return found._replace(steps=0)
        scaling = self.scaling.without(~np.isin(np.arange(data.X.shape[1]), columns))
        start = scaling.to_params(null_model(data)[0])
        return self._solve_smooth(data, scaling, start, max_steps, False, found.has_aliased, lambda _: None)

    def _is_steady(self, pilot: Answer) -> bool:
        """Tell whether the sample's Hessian stands for the whole's. If a direction rests on few rows, halves differ."""
        sample, theta = self.stream.sample, self.scaling.to_theta(pilot.params)
        if pilot.status is not Status.CONVERGED or pilot.has_aliased or sample.X.shape[0] < _ROWS_PER_TERM * theta.size:
            return False
        cache = DesignCache(sample, self.scaling, pad_columns=False)
        in_first = np.random.default_rng(0).random(sample.X.shape[0]) < 0.5

        def hessian(rows: np.ndarray) -> np.ndarray:
            half = cache.problem(sample.reweighted(sample.weights() * rows).at(0), np.float64)
            return to_host(joint_hessian(half, theta, None))

        first, second = hessian(in_first), hessian(~in_first)
        root, pivot = inverse_factor(first + second)
        return pivot > 1e-9 and bool(
            np.all(np.abs(np.linalg.eigvalsh(root.T @ first @ root) - 0.5) < 0.5 - _LEAST_SHARE)
        )

    def _cautious_fit(self) -> Params:
        """Fit the sample with an added ridge, so that a column with few rows in it stays near 0.

        The ridge is worth a fraction of a sampled row.
        """
        sample, scaling = self.stream.sample, self.scaling
        if sample.X.shape[0] < np.prod(sample.theta_shape):
            return scaling.to_params(null_model(sample)[0])
        factors = sample.penalty.ridge + 0.25 * sample.weights().mean() / scaling.scale**2
        penalty = sample.penalty.without_bounds()._replace(alpha=1.0, l1_ratio=0.0, factors=factors, deviations=None)
        return fit_any(replace(sample, penalty=penalty), None, 1e-6, default.MAX_STEPS).params

    def _start(self, own: Params, init: Params | None) -> Params:
        """Return `init` if it costs little more on the sample than the sample's own fit, and else that fit.

        The sample's fit has fitted its noise too, by about half a row's weight for each term.
        """
        sample = self.stream.sample
        leeway = 3 * np.prod(sample.theta_shape) * sample.weights().mean()
        return init if init is not None and exact_cost(sample, init) <= exact_cost(sample, own) + leeway else own


class _StreamCache(DesignCache):
    """A _StreamCache holds the sample, and poses problems on the whole stream."""

    def __init__(self, stream: Stream, data: Data, scaling: Scaling, trusts_sample: bool = False) -> None:
        super().__init__(data, scaling, pad_columns=False)
        self.stream, self.trusts_sample = stream, trusts_sample

    def problem(self, data: Data, dtype: type) -> Problem:
        return self.stream.problem(super().problem(data, dtype), self.scaling, self.trusts_sample)


class _StreamSource(default.HostSource):
    """A _StreamSource gives the driver a stream's problems.

    Its `data` is the sample, which cannot tell by itself whether a column is aliased.
    """

    cache: _StreamCache

    @property
    def n_rows(self) -> int:
        return self.cache.stream.n_counted_rows

    def problem(self, attempt: Attempt, form: Form | None) -> Problem:
        self.cache.trusts_sample = not attempt.is_last
        return super().problem(attempt, form)

    def goal(self, attempt: Attempt) -> Goal:
        data, highest = self.data, np.float64(self.ceiling / self.cache.scaling.unit)
        goal = Goal.of(self.tol, data.tolerance, np.float64, False, self.max_steps, data.can_separate, np.float64)
        return goal._replace(limit=np.clip(_NOTHING / highest, 1e-13, self.tol / 4), ceiling=highest)

    def find_aliasing(self, so_far: Solution) -> Aliasing:
        """Find the aliased columns, in one pass: a column that is rare in the stream looks aliased in the sample."""
        self.cache.trusts_sample, basis = False, self._basis
        free = np.flatnonzero(self.cache.scaling.ridge(self.data) == 0)
        gram: Buffer = weighted_gram(self.cache.problem(self.data, np.float64), basis)
        found = aliasing_in_gram(gram[np.ix_(free, free)], free)
        if basis is None:
            return found
        return found._replace(combinations=basis[np.ix_(found.kept, found.kept)] @ found.combinations)

    def find_basis(self, so_far: Solution) -> Buffer | None:
        return self._basis

    @cached_property
    def _basis(self) -> Buffer | None:
        """The basis swaps each nearly collinear column for its residual, so that the Hessian keeps its digits."""
        sample = self.cache.stream.sample
        if _is_large(self.data) or isinstance(sample.X, SparseFeatures):
            return None
        terms, rests = near_combinations(sample, self.cache.scaling, sample.X.shape[0])  # a few would miss a rare code
        matrix = np.eye(sample.theta_shape[0])
        matrix[:, terms] = rests
        return matrix if len(terms) else None


class _ProximalSource(ProximalSource):
    """A _ProximalSource chooses the attempts of a fit to a stream with L1 or bounds.

    No working set could be held in memory, so all terms take part, and Python takes one step in each turn.
    """

    def __init__(self, solver: StreamSolver, data: Data, start: Params, max_steps: int, is_steady: bool) -> None:
        self.is_large = solver.is_large
        dtype = solver.dtype if is_steady or solver.is_large else np.float64
        cache = _StreamCache(solver.stream, solver.data, solver.scaling, is_steady)
        super().__init__(data, cache, start, solver.tol, max_steps, polish=False, dtype=dtype)

    def choose_plan(self, alpha: float, n_alphas: int) -> proximal_plan.Plan:
        method = proximal_plan.Method(not self.is_large, None, None, BY_DIAGONAL.price)
        return proximal_plan.Plan(method, np.inf, np.inf, in_python=True)
