"""Checking a gradient against independent ways of computing it."""

from jaxlogit.verify.check import assert_gradient, check_gradient
from jaxlogit.verify.report import GradientReport

__all__ = ["GradientReport", "assert_gradient", "check_gradient"]
