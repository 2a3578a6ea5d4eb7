"""`jl.fit_perceptron`: the hard classifier."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlogit.costs import perceptron_cost
from jaxlogit.execution.jobs import Turns, in_turns
from jaxlogit.execution.progress import step_counter
from jaxlogit.fitting import default
from jaxlogit.fitting.fit import require_concrete
from jaxlogit.fitting.result import Classifier, classifier_fields
from jaxlogit.inputs.arrays import read_count, read_seed
from jaxlogit.inputs.data import Data
from jaxlogit.inputs.reading import read_data
from jaxlogit.model import predict
from jaxlogit.optim.converge import Minimum
from jaxlogit.optim.loop import Iterate, Job, Loop
from jaxlogit.optim.minibatch import by_epoch
from jaxlogit.preparation.answers import Answer
from jaxlogit.preparation.placement import DesignCache, require_writable_rows
from jaxlogit.solver.problem import Problem, Rows, Sample
from jaxlogit.status import ConvergenceWarning, Status
from jaxlogit.tracing import in_float64

_UPDATES_PER_PASS = 1000  # on more rows they go in batches, as a compiled loop is slow row by row
_PASSES_BEFORE_ASKING = 50  # whether the data can be separated at all
_MAX_PASSES = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Perceptron(Classifier):
    """A Perceptron holds the result of `jl.fit_perceptron`. `mistakes` counts the training rows that it gets wrong.

    `coef` is (p,) and `intercept` a scalar for two classes; (p, K) and (K,) for more. `converged` means no mistakes.

    >>> perceptron = jl.fit_perceptron([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> perceptron.coef.shape, perceptron.mistakes
    ((1,), 0)
    """

    mistakes: int

    @property
    def separable(self) -> bool:
        """The data are separable if a linear classifier without mistakes exists, whether or not it was found."""
        return self.status is not Status.NOT_SEPARABLE

    def __repr__(self) -> str:
        headline = f"Perceptron: {self.status.name} after {self.steps:,} passes, {self.mistakes:,} mistakes"
        return self._summary(headline, *([] if self.converged else [self.status.message]))


def fit_perceptron(
    X: Any,
    y: Any,
    *,
    fit_intercept: bool = True,
    classes: Any = None,
    max_steps: int = _MAX_PASSES,
    seed: Any = 0,
    progress: bool | None = None,
) -> Perceptron:
    """Train the hard classifier on X (n, p) and labels y (n,) by Rosenblatt's rule, w ← w + (y − ŷ) x.

    A step is a shuffled pass over the standardised rows, one at a time, or in 1,000 batches where there are more. It
    ends at the first pass that leaves no mistake. Otherwise it warns and returns the weights with the fewest, and
    `status` tells data that are `NOT_SEPARABLE` from a budget that was too small.

    >>> perceptron = jl.fit_perceptron([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 0, 1])
    >>> perceptron.separable, perceptron.predict([[1, 1], [1, 0]]).tolist()
    (True, [1, 0])
    """
    require_concrete("jl.fit_perceptron")
    max_steps, seed = read_count(max_steps, "max_steps", 1), read_seed(seed)
    data = read_data(X, y, fit_intercept=fit_intercept, classes=classes)
    data.require_one_device("jl.fit_perceptron")
    if data.labels.targets.dtype.kind == "f":
        raise ValueError("y holds probabilities, and the perceptron needs class labels. Use jl.fit.")
    with in_float64(), step_counter(progress, "jl.fit_perceptron"):
        answer = _train(data, min(max_steps, _PASSES_BEFORE_ASKING), seed)
        if answer.cost and not _is_separable(data):
            answer = answer._replace(status=Status.NOT_SEPARABLE)
        elif answer.cost and answer.steps < max_steps:
            answer = _train(data, max_steps, seed)
    result = Perceptron(**classifier_fields(answer, data), mistakes=int(answer.cost))
    if not result.converged:
        cause = "the classes are separable, but " if result.separable else ""
        message = f"The perceptron still makes {result.mistakes:,} mistakes: {cause}{result.status.message}."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


def _is_separable(data: Data) -> bool:
    """Tell whether a linear classifier without mistakes exists, by a logistic fit.

    The cross-entropy of separable data can be brought to 0, while any mistake costs at least log 2.
    """
    return default.fit_default(data, DesignCache(data), None, None, default.MAX_STEPS, history=False).cost < 0.5


def _train(data: Data, max_passes: int, seed: int) -> Answer:
    if data.X.accelerated is not None:
        data.X.require_finite()
    cache, theta = DesignCache(data, pad_rows=False, pad_columns=False), np.zeros(data.theta_shape)
    # On whole numbers scores could tie exactly, and undoing the scaling would then break the tie either way.
    theta[0] = -data.fit_intercept * 1e-3 / np.pi * (np.arange(theta.shape[1]) if theta.ndim == 2 else 1)
    problem = cache.problem(data, np.float64)
    batch_size = -(-problem.capacity // _UPDATES_PER_PASS)
    require_writable_rows(data, batch_size, "Use jl.fit.")
    turns = Turns(10 * cache.shape.pass_time + 1e7)
    best = jax.device_get(
        _train_in_turns(data, turns, problem, theta, max_passes, np.uint64(seed % 2**64), batch_size=batch_size)
    )
    return Answer(cache.scaling.to_params(best.params), float(best.cost), int(best.steps), Status(best.status))


class _Pocket(NamedTuple):
    going: Array
    theta: Array
    mistakes: Array


def _job(problem: Problem, theta: Array, max_passes: Array, seed: Array, batch_size: int) -> Job:
    def mistakes(theta: Array) -> Array:
        def count(rows: Rows) -> Array:
            return jnp.sum(jnp.where(predict(problem.params(theta), rows.X) == rows.y, 0, rows.weights(theta.dtype)))

        return problem.total(count, jnp.zeros((), theta.dtype))

    def batch_cost(theta: Array, index: Array, real: Array) -> Array:
        rows = problem.rows.take(Sample(index, real))
        return perceptron_cost(problem.params(theta), rows.X, rows.y, sample_weight=rows.weight)

    def observe(pocket: _Pocket, iterate: Iterate) -> _Pocket:
        best = optax.tree.where(iterate.value < pocket.mistakes, (iterate.params, iterate.value), pocket[1:])
        return _Pocket((iterate.value > 0) & (iterate.step < max_passes), *best)

    def begin() -> tuple[Iterate, _Pocket]:
        start = loop.start(theta)
        return start, _Pocket(start.value > 0, theta, start.value)

    def result(carry: tuple[Iterate, _Pocket]) -> Minimum:
        end, (_, best, fewest) = carry
        return Minimum(best, fewest, end.step, jnp.where(fewest > 0, Status.MAX_STEPS, Status.CONVERGED), None)

    optimizer = by_epoch(optax.sgd(1.0), batch_cost, problem.capacity, batch_size, jax.random.key(seed))
    loop = Loop(lambda theta: mistakes(jax.lax.stop_gradient(theta)), optimizer)
    return Job(begin, lambda carry, pause_at: loop.run(carry[0], carry[1], observe, pause_at), result)


_train_in_turns = in_turns(_job)
