"""Thousands of fits to one X, a chunk at a time."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.design import Buffer, aligned_zeros, padded
from jaxlogit.execution.jobs import N_THREADS, Count, compiled, run_in_threads
from jaxlogit.fitting.dispatch import fit_cached
from jaxlogit.fitting.traced.fit import fit_arrays
from jaxlogit.fitting.traced.posing import Inputs, Setting, prepare
from jaxlogit.inputs.arrays import read_count
from jaxlogit.inputs.data import Data
from jaxlogit.model import Params
from jaxlogit.preparation.answers import NO_PARAMS, Answer
from jaxlogit.preparation.placement import DesignCache, is_small, rounded_up
from jaxlogit.solver.traced.batching import batch_plan
from jaxlogit.status import Status
from jaxlogit.tracing import in_float64

_CHUNK_ENTRIES = 2**22  # of the weights or labels in one chunk
LEAST_LANES = 8  # fewer fits take less time in turn than their batch takes to compile
_LANES_IN_TURN = 64  # enough to outweigh a call from Python, and few enough to show progress


class Variants(NamedTuple):
    """A Variants holds the arrays in which refits differ from the data, each with a row for each fit."""

    y: np.ndarray | None = None
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    alpha: Any = None
    init: Params | None = None


Review = Callable[[Data, Answer], Params]


class Refitter:
    """A Refitter runs many fits to one X, batched under `vmap` where that is quicker.

    Any fit that the batch leaves in doubt is repeated with the full solver of `jl.fit`. If the fits differ in
    their `alphas`, those have a row for each fit.
    """

    def __init__(
        self,
        data: Data,
        start: Params | None,
        tol: float | None,
        max_steps: int,
        chunk_size: Any,
        alphas: np.ndarray | None = None,
    ) -> None:
        data = data if alphas is None else data.at(alphas.max())
        self.data, self.start, self.tol, self.max_steps = replace(data, weight=data.weights()), start, tol, max_steps
        self.cache, n = DesignCache(self.data), data.X.shape[0]
        most, usual = _CHUNK_ENTRIES // (n * math.prod(data.labels.score_shape)), 1
        self.batch: tuple[Inputs, Setting] | None = None
        if most >= 4 and (alphas is None or len(alphas) >= LEAST_LANES):
            with in_float64():
                batch = _batch_inputs(self.data, start, tol, max_steps, alphas is not None and not alphas.all())
            # A small fit takes less time than a call from Python, so those are compiled in a batch in any case.
            if (in_step := batch_plan(batch[1].layout, shares_X=True)) or is_small(data):
                self.batch, usual = batch, min(most, in_step.lanes if in_step else _LANES_IN_TURN)
        if alphas is not None:  # so that no chunk is mostly padding, and each thread has one
            usual = -(-len(alphas) // (N_THREADS * -(-len(alphas) // (N_THREADS * usual))))
        self.chunk_size = usual if chunk_size is None else min(read_count(chunk_size, "chunk_size", 1), max(most, 1))

    def run(self, draw: Callable[[int], Variants], total: int, count: Count, review: Review | None = None) -> Answer:
        """Run `total` fits, taking the next `size` variants from `draw(size)`.

        `review` gives the parameters of a fit that no batch has settled. Without it, no parameters are kept at all.
        """
        shape = self.data.theta_shape
        params = NO_PARAMS
        if review:
            params = Params(np.empty((total, shape[0] - 1, *shape[1:])), np.empty((total, *shape[1:])))
        results, lock = Answer(params, np.empty(total), *np.empty((2, total), int)), threading.Lock()

        def chunks() -> Iterator[tuple[slice, Variants]]:
            for first in range(0, total, self.chunk_size):
                size = min(self.chunk_size, total - first)
                yield slice(first, first + size), draw(size)

        def work(queue: Iterator[tuple[slice, Variants]], count: Count) -> None:
            while True:
                with lock:  # drawn in order, whichever thread asks
                    at, variants = next(queue, (None, Variants()))
                if at is None:
                    return
                with in_float64():
                    self._fit_chunk(variants, _part(results, at), review, count)

        with self.cache:
            run_in_threads([partial(work, chunks())] * N_THREADS, count)
        return results

    def _fit_chunk(self, variants: Variants, results: Answer, review: Review | None, count: Count) -> None:
        size, doubtful = len(results.cost), np.ones(len(results.cost), bool)
        if self.batch:
            given, setting = self.batch
            by_row = jax.tree.map(partial(_filled, max(self.chunk_size, 2), setting.layout.shape.rows), variants[:3])
            filled = Variants(*by_row, *jax.tree.map(partial(_filled, max(self.chunk_size, 2), None), variants[3:]))
            found = jax.device_get(compiled(_fit_lanes, self.data, "setting")(given, filled, setting))
            _store(results, slice(None), _part(found, slice(size)))
            doubtful = (results.status != Status.CONVERGED) | found.aliased[:size].any(axis=1)
            count(size - int(doubtful.sum()))
        for lane in np.flatnonzero(doubtful):
            data = _varied(self.data, own := jax.tree.map(lambda array, lane=lane: array[lane], variants))
            answer = fit_cached(data, self.cache, own.init or self.start, self.tol, self.max_steps)
            _store(results, lane, answer._replace(params=review(data, answer)) if review else answer)
            count(1)


def _batch_inputs(
    data: Data, start: Params | None, tol: float | None, max_steps: int, may_be_free: bool
) -> tuple[Inputs, Setting]:
    """Prepare the inputs of a batch in float64, where the rounding that depends on a chunk's size is negligible."""
    n = data.X.shape[0]
    rows = n if data.X.accelerated is not None else rounded_up(n, 32)
    given, setting = prepare(data, start, {}, tol, max_steps, rows)
    weight = np.pad(data.weights(), (0, rows - n))
    given = jax.device_put(given._replace(weight=weight, usual_weight=weight / weight.mean()), data.device)
    polish = setting.polish and batch_plan(setting.layout, shares_X=True) is None  # in step, it takes a quarter longer
    layout = setting.layout._replace(thorough=False, may_be_free=may_be_free or setting.layout.may_be_free)
    return given, setting._replace(layout=layout, polish=polish)


def _fit_lanes(given: Inputs, variants: Variants, setting: Setting) -> Answer:
    def fit_lane(own: Variants) -> Answer:
        arrays = {name: array for name, array in own._asdict().items() if array is not None}
        lane = given._replace(penalty=given.penalty._replace(alpha=arrays.pop("alpha", given.penalty.alpha)), **arrays)
        if own.weight is not None:
            lane = lane._replace(weight=own.weight * (given.weight != 0))  # padding stays at 0
        return fit_arrays(lane, setting)[0]

    return jax.vmap(fit_lane)(variants)


def _filled(lanes: int, rows: int | None, array: np.ndarray) -> Buffer:
    """Pad the array to the compiled numbers of lanes and of any rows, by repeating the first of each."""
    if rows is None:
        return padded(array, lanes)
    full = aligned_zeros((lanes, rows, *array.shape[2:]), array.dtype)
    full[: len(array), : array.shape[1]], full[: len(array), array.shape[1] :] = array, array[:, :1]
    full[len(array) :] = full[0]
    return full


def _varied(data: Data, variant: Variants) -> Data:
    labels = data.labels if variant.y is None else data.labels._replace(targets=variant.y)
    data = replace(data, labels=labels, offset=data.offset if variant.offset is None else variant.offset)
    data = data if variant.alpha is None else data.at(variant.alpha)
    return data.reweighted(data.weights() if variant.weight is None else variant.weight.astype(np.float64))


def _part(fits: Answer, at: slice) -> Answer:
    """Return views of some of the fits."""
    return Answer(*jax.tree.map(lambda array: array[at], fits[:4]))


def _store(results: Answer, at: Any, found: Answer) -> None:
    results.cost[at], results.steps[at], results.status[at] = found.cost, found.steps, found.status
    if results.params.coef is not None:
        results.params.coef[at], results.params.intercept[at] = found.params
