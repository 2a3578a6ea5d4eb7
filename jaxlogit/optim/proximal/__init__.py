"""Optax transformations for a smooth cost plus an elastic net and bounds. They reach exact zeros."""

from jaxlogit.optim.proximal.newton import proximal_newton
from jaxlogit.optim.proximal.orthant import orthant_lbfgs, within_orthant
from jaxlogit.optim.proximal.penalty import Penalty

__all__ = ["Penalty", "orthant_lbfgs", "proximal_newton", "within_orthant"]
