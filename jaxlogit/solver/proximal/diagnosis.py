"""The rules by which a fit with L1 or bounds finds aliasing and separation, in a plain call and under a trace.

Only unpenalised columns that no bound holds back can be aliased or can separate the classes. So the smooth solver
tells both, from a fit to those columns alone. Each array here has an entry for each column.
"""

import numpy as np

from jaxlogit.design import Buffer
from jaxlogit.status import Status
from jaxlogit.tracing import namespace, select


def is_unbounded(lower: Buffer, upper: Buffer, coef: Buffer | None = None) -> Buffer:
    """Tell whether a column has no bound: at all or, given its weights, on the side that they have moved to."""
    open_below, open_above = lower == -np.inf, upper == np.inf
    if coef is None:
        return open_below & open_above
    if coef.ndim == 2:  # a shift across classes gets any weights inside a single bound
        return open_below | open_above
    return (open_above & (coef > lower)) | (open_below & (coef < upper))


def held_at_zero(aliased: Buffer, lower: Buffer, upper: Buffer) -> tuple[Buffer, Buffer]:
    """Give the bounds that leave out the aliased columns."""
    xp = namespace(aliased, lower)
    return xp.where(aliased, 0, lower), xp.where(aliased, 0, upper)


def has_empty_class(fit_intercept: Buffer, class_totals: Buffer) -> Buffer:
    """Tell whether an intercept separates the classes by itself."""
    return (class_totals == 0).any() & (fit_intercept > 0)


def diagnosed(status: Buffer, is_separated: Buffer) -> Buffer:
    """Give a fit's status in the light of the diagnosis. One that ran out of steps keeps its own."""
    has_stopped = (status == Status.CONVERGED) | (status == Status.STALLED) | (status == Status.ROUNDED)
    return select(has_stopped & is_separated, np.int32(Status.SEPARATED), status)
