"""Second-order Optax transformations, and the loop that drives any optimizer."""

from jaxlogit.optim.lbfgs import preconditioned_lbfgs
from jaxlogit.optim.line_search import with_line_search
from jaxlogit.optim.newton import newton

__all__ = ["newton", "preconditioned_lbfgs", "with_line_search"]
