"""Which methods to try on a problem of a given shape, cheapest first."""

from enum import Enum
from typing import NamedTuple

SMALL = 2**20  # entries of X times classes, up to which a fit runs in float64 until rounding stops it
MOST_PATIENCE = 1500  # steps for a cheap method, so that most of the usual budget is left for the next
JOINT_STEPS = 200  # with the whole Hessian, more steps than this mean that rounding is in the way
_SHORT_STEP_TIME = 1e6  # nanoseconds
# Both are assumed, not measured: how much quicker a GPU's pass is than two cores', and the nanoseconds to launch one
# and wait for it. A fit of brief passes should take few steps, and compile no program that only saves work.
_ACCELERATION, _LAUNCH_TIME = 100, 3e5
_MOST_JOINT_WIDTH = 4100  # its float32 factor takes 67 MB, and half a second
_MOST_FACTOR_ENTRIES = 2**24  # in all the classes' blocks together
_MOST_ROW_SPACE_ENTRIES = 2**24  # that form holds a float64 copy of X
_MOST_IMPORTANCES = 2**24  # sampling rows for each class takes two numbers a row and class


class Form(Enum):
    """A Form says how much of the Hessian the solver keeps."""

    JOINT = "all of it"
    PER_CLASS = "a block for each class"
    SHARED = "a diagonal for each class, along principal axes that they share"
    ROW_SPACE = "what PER_CLASS keeps, as matrices with a side of n, for X wider than tall"
    DIAGONAL = "its diagonal"


class Shape(NamedTuple):
    """A Shape holds the sizes of a problem, by which its method is chosen."""

    rows: int
    terms: int  # columns, and the intercept
    scores: int  # 1 for two classes, else K
    entries: int | None = None  # of a sparse X
    is_sharded: bool = False
    is_coupled: bool = False  # whether the loss needs all rows at once, so that none can be sampled
    is_accelerated: bool = False  # whether the passes run on a GPU

    @property
    def size(self) -> int:
        return self.terms * self.scores

    @property
    def pass_time(self) -> float:
        """A pass for the cost and gradient takes about this many nanoseconds.

        The model is fitted to timings on two cores. Only ratios of such times are used.
        """
        if self.entries is not None:
            return self.entries * (1 + 0.3 * self.scores) + 10 * (self.rows + self.terms) * self.scores
        return self.rows * (self.terms * (0.2 + 0.04 * self.scores) + 10 * self.scores)


class Method(NamedTuple):
    """A Method holds a form of curvature, and how dear it is to measure."""

    form: Form
    sample: int | None  # rows for each block of the Hessian; None for all
    price: int  # of measuring the curvature, in passes over X

    @property
    def is_full(self) -> bool:
        """A method is full if it keeps the curvature between all columns, and so can work in an orthogonal basis."""
        return self.form in (Form.JOINT, Form.PER_CLASS)

    @property
    def is_newton(self) -> bool:
        """A method is Newton's if the exact Hessian is cheap enough to measure at every step."""
        return self.form is Form.JOINT and self.sample is None and self.price == 0


NEWTON = Method(Form.JOINT, None, 0)
BY_DIAGONAL = Method(Form.DIAGONAL, None, 3)


class Stage(NamedTuple):
    method: Method
    most_steps: int | None = None  # before the next stage takes over


def stages(shape: Shape) -> tuple[Stage, ...]:
    """Choose the methods to run in turn, each from where the one before stopped, until one converges.

    A cheap method gets about as many passes as the next would spend on its curvature, so neither can waste much.
    """
    methods = [method for form in Form if (method := _method(form, shape))]
    best = min(methods, key=lambda method: _expected_passes(method, shape))
    richest = min(methods, key=lambda method: (_RANK[method.form], method.price))
    ladder = [Stage(best)]
    if _RANK[best.form] > _RANK[richest.form]:
        ladder = [Stage(best, min(60 + 2 * richest.price, MOST_PATIENCE)), Stage(richest)]
    if best.price > (150 if best.form is Form.SHARED else 40) or best.form is Form.ROW_SPACE:
        # A step in the row space reads X eight times, in float64.
        patience = 3 * best.price + 150 * (best.form is Form.ROW_SPACE)
        ladder.insert(0, Stage(BY_DIAGONAL, min(patience, MOST_PATIENCE)))
    return tuple(ladder)


def is_short(shape: Shape) -> bool:
    """Tell whether Newton's steps in a compiled loop take less time than Python needs for any other method's."""
    return shape.entries is None and shape.size**2 * (0.03 * shape.rows + 0.5 * shape.size) < _SHORT_STEP_TIME


def most_exact(shape: Shape) -> Method:
    """Return the method that keeps the most of the Hessian."""
    return _method(Form.JOINT, shape) or stages(shape)[-1].method


def has_short_rows(shape: Shape) -> bool:
    """Tell whether the Hessian of a sparse X is best summed from the pairs of entries in each row."""
    few = shape.entries is not None and shape.entries <= shape.rows * min(shape.terms / 50, 16)
    return few and shape.scores == 1


def pilot_rows(shape: Shape) -> int | None:
    """Choose how many rows a first, rough fit should use, or None where it would not save passes over them all."""
    rows = _next_power_of_two(max(100 * shape.size, 8192))
    rows = max(rows, min(_next_power_of_two(shape.rows / 64), 4 * rows))
    is_brief = shape.is_accelerated and shape.pass_time / _ACCELERATION < 3 * _LAUNCH_TIME
    return rows if shape.rows >= 8 * rows and shape.entries is None and not (shape.is_coupled or is_brief) else None


_RANK = {Form.JOINT: 0, Form.PER_CLASS: 1, Form.ROW_SPACE: 1, Form.SHARED: 2, Form.DIAGONAL: 3}


def _expected_passes(method: Method, shape: Shape) -> float:
    """Estimate a fit's passes: its steps, and about four measurements of the curvature.

    The diagonal can take thousands of steps.
    """
    exact = method.form is Form.JOINT or shape.scores == 1
    steps = {Form.SHARED: 150, Form.DIAGONAL: 1e7}.get(method.form, 10 if exact else 45)
    return steps + 4 * method.price


def _method(form: Form, shape: Shape) -> Method | None:
    """Return the method of that form, or None if it does not suit the shape or fit in memory."""
    n, terms, scores, entries, is_sharded, is_coupled, is_accelerated = shape
    if form is Form.DIAGONAL:
        return BY_DIAGONAL
    if form is Form.ROW_SPACE:
        most_entries = _MOST_ROW_SPACE_ENTRIES if entries is None else min(max(SMALL, 4 * entries), 2**24)
        if terms <= n or is_sharded or n * terms > most_entries or scores * n * n > _MOST_FACTOR_ENTRIES:
            return None
        return Method(form, None, _price(0.015 * n * n * (terms + scores * n / 2) + 5 * n * terms, shape))
    width = shape.size if form is Form.JOINT else terms
    blocks = scores if form is Form.PER_CLASS else 1
    if width > _MOST_JOINT_WIDTH or (form is not Form.JOINT and scores == 1):
        return None
    if blocks > 1 and blocks * width**2 > _MOST_FACTOR_ENTRIES:
        return None
    row_time = blocks * (width * (0.008 * width + 2) + 10)
    factor_time = 0.005 * blocks * width**3
    if form is Form.JOINT and entries is not None and has_short_rows(shape):
        return Method(form, None, _price(2 * n * (entries / n + 4) ** 2 + 10 * width**2 + factor_time, shape))
    if form is Form.JOINT and is_accelerated and row_time * n / _ACCELERATION + factor_time < 3 * _LAUNCH_TIME:
        return NEWTON
    # A sample of m rows lets each step cut the excess cost by about width / m. Spend two passes' time on it.
    sample = int(min(max(6 * width, 2 * shape.pass_time / row_time), 512 * width, 2**25 / width))
    if form is Form.SHARED:
        row_time = 4 * row_time + 2 * shape.pass_time / n
        factor_time, sample = 0.15 * width**3, max(6 * width, 200 * scores)
    survey_time = 2.5 * shape.pass_time + 15 * blocks * n
    can_sample = not is_coupled and (blocks == 1 or n * blocks <= _MOST_IMPORTANCES)
    if row_time * n <= 1.5 * (row_time * sample + survey_time) or not can_sample:
        return Method(form, None, _price(row_time * n + factor_time, shape))
    return Method(form, sample, _price(row_time * sample + factor_time + survey_time, shape))


def _price(time: float, shape: Shape) -> int:
    """Convert nanoseconds to passes. Under a quarter of a millisecond counts as free."""
    return 0 if time < 2.5e5 else 1 + int(time / shape.pass_time)


def _next_power_of_two(at_least: float) -> int:
    return 1 << max(int(at_least) - 1, 0).bit_length()
