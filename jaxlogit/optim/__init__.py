"""Second-order and proximal Optax transformations, and the loop that drives any optimizer."""

from jaxlogit.optim.lbfgs import preconditioned_lbfgs
from jaxlogit.optim.line_search import with_line_search
from jaxlogit.optim.newton import newton
from jaxlogit.optim.proximal import Penalty, orthant_lbfgs, proximal_newton, within_orthant

__all__ = [
    "Penalty",
    "newton",
    "orthant_lbfgs",
    "preconditioned_lbfgs",
    "proximal_newton",
    "with_line_search",
    "within_orthant",
]
