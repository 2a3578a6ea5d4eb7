"""The size of the working set and the method on it, by a model of the time that each takes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogit.linalg import LARGEST_ON_HOST
from jaxlogit.solver.plan import MOST_PATIENCE, Shape

FULL = 0.85  # of a working set: with more terms than this away from 0, it has too little room for newcomers
_SIZES = 64, 128, 256, 384, 640, 1024, 1600, 2600, 4200, 2**13, 2**14, 2**15, 2**16  # few, as each has to compile
_MOST_NEWTON_SIZE = 4200  # its Hessian takes 140 MB
_USUAL_SUPPORT, _AMPLE_SUPPORT = 500, 3500  # terms that are not 0
_EVENTS_PER_TERM = 10  # the usual rule for a fit that means something
_PYTHON_STEP_TIME = 1e6  # nanoseconds: twice what Python adds to a step
_ITERATIONS = 200  # of conjugate gradients, for one step
_FEW_ALPHAS = 3
_LARGEST_FOR_FEW = 1024  # the side of a Hessian that so few fits solve in NumPy sooner than a loop compiles
_OVERHEAD = 4e4  # nanoseconds that any step takes
_DENSE_STEPS, _SPARSE_STEPS = 80, 8  # of L-BFGS for one alpha: sparse columns are seldom much correlated


class Method(NamedTuple):
    """A Method holds a kind of step, and the size of the working set that it moves."""

    newton: bool  # or else L-BFGS
    size: int | None  # of the working set; None for all terms
    block: int | None  # rows in a block of the set's own copy of its columns; None if it has none
    price: int  # of a Hessian, in steps
    is_newton_cg: bool = False  # whether conjugate gradients find Newton's step, in the place of L-BFGS's


class Plan(NamedTuple):
    method: Method
    step_time: float  # nanoseconds
    alpha_time: float  # the same, for all the steps at one alpha
    patience: int | None = None  # steps at one alpha after which Newton's method should take over
    in_python: bool = False  # or else in a compiled loop


def plan(shape: Shape, wanted: int, block: Callable[[Shape], int], insist: bool) -> Plan:
    """Choose the method for a working set with room for `wanted` terms. `insist` asks for Newton's method."""
    # Each size takes seconds to compile, so pass over those that would serve only briefly or save little.
    wanted = max(wanted, 2 * shape.scores, min(shape.rows * min(shape.scores, 2) // 5, 100) * (shape.entries is None))
    sizes = [size for size in _SIZES if FULL * size >= wanted] or [shape.size]
    while sizes[1:] and sizes[0] < shape.size and _plans(shape, sizes[1], block)[0].alpha_time < shape.pass_time:
        sizes = sizes[1:]
    size = sizes[0]
    if shape.size <= max(1.6 * size, min(shape.rows // 8, 512)):
        size = shape.size
    *newton, orthant = _plans(shape, size, block)
    if not newton and insist:
        exact = orthant.method._replace(is_newton_cg=True)
        return Plan(exact, _ITERATIONS * orthant.step_time, _ITERATIONS * orthant.alpha_time)
    if not newton:
        return orthant._replace(patience=MOST_PATIENCE)
    if insist or newton[0].alpha_time <= orthant.alpha_time:
        return newton[0]
    return orthant._replace(patience=min(30 + int(3 * newton[0].alpha_time / orthant.step_time), MOST_PATIENCE))


def suits_python(plan: Plan, shape: Shape, n_alphas: int) -> bool:
    """Tell whether Python should take the steps. If they are many and quick, it pays to compile their loop."""
    side = plan.method.newton * (plan.method.size or shape.size)
    if n_alphas <= _FEW_ALPHAS:
        return side <= _LARGEST_FOR_FEW
    return side <= LARGEST_ON_HOST and plan.step_time > _PYTHON_STEP_TIME


def ladder(shape: Shape, has_l1: bool, block: Callable[[Shape], int]) -> tuple[Plan, ...]:
    """Choose a traced fit's plans beforehand, each for when the one before has run out of room or of patience."""
    first = plan(shape, min(shape.rows * shape.scores, _USUAL_SUPPORT) if has_l1 else shape.size, block, insist=False)
    last = plan(shape, shape.size, block, insist=True)
    if last.method.is_newton_cg:  # which needs float64, and as long again to compile
        last = plan(shape, shape.size, block, insist=False)
    if first.method == last.method:
        return (last,)
    roomy = plan(shape, min(shape.rows * shape.scores, _AMPLE_SUPPORT), block, insist=False)
    # One more method takes seconds to compile, so it has to save much over taking all terms.
    pays = has_l1 and roomy.method != first.method and not last.method.newton and 8 * roomy.step_time < last.step_time
    return (first, roomy._replace(patience=None), last) if pays else (first, last)


def head_rows(shape: Shape, n_rows: int, class_totals: np.ndarray) -> int | None:
    """Choose how many rows a first, rough fit should use, or None where it would not save time."""
    outside_largest = 1 - class_totals.max() / class_totals.sum()
    enough = int(max(_EVENTS_PER_TERM * shape.size / outside_largest, n_rows / 32, 4096))
    pays = shape.entries is None and not shape.is_coupled and n_rows >= enough and shape.pass_time > 10 * _OVERHEAD
    return min(enough, n_rows // 8) if pays else None


def _plans(shape: Shape, size: int, block: Callable[[Shape], int]) -> list[Plan]:
    """Return the plans for a working set of that size: Newton's method, if it fits, and L-BFGS."""
    size = min(size, shape.size)
    part = Shape(shape.rows, 1 + size - shape.scores, shape.scores)
    affordable = shape.entries is None or shape.rows * size <= max(4 * shape.entries, 2**22)
    copies = part.terms < shape.terms and affordable
    layout = (size if size < shape.size else None, block(part) if copies else None)
    pass_time = _OVERHEAD + (part if copies else shape).pass_time
    check_time = shape.pass_time / 2 if size < shape.size else 0
    if copies and shape.entries is not None:
        check_time += 6 * shape.rows * size  # to write the columns out, which most alphas do afresh
    steps = _DENSE_STEPS if shape.entries is None else _SPARSE_STEPS

    step_time = shape.pass_time + 2 * _OVERHEAD + 15 * shape.size
    orthant = Plan(Method(False, None, None, 0), step_time, steps * step_time)
    step_time = pass_time + _OVERHEAD + 15 * size
    if copies and shape.entries is None and steps * step_time + check_time < orthant.alpha_time:
        orthant = Plan(Method(False, *layout, 0), step_time, steps * step_time + check_time)
    if size > _MOST_NEWTON_SIZE or not (copies or shape.terms <= _MOST_NEWTON_SIZE):
        return [orthant]
    step_time = pass_time + size**2 * (2 + 0.003 * size)
    hessian_time = min(shape.scores, 1 + (size < shape.size)) * shape.rows * size * (0.008 * size + 1)
    price = int(hessian_time / step_time) if hessian_time > 2 * step_time else 0
    return [Plan(Method(True, *layout, price), step_time, 4 * step_time + hessian_time + check_time), orthant]
