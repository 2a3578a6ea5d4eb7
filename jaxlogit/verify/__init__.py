"""Checking a gradient against independent ways of computing it."""

from jaxlogit.verify.check import check_gradient
from jaxlogit.verify.report import GradientReport

__all__ = ["GradientReport", "check_gradient"]
