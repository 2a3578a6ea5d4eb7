"""What a table's methods return."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.stats.inference.report import Report


class Test(NamedTuple):
    """A Test holds the result of a χ² test."""

    statistic: float
    df: int
    p_value: float

    @staticmethod
    def of(statistic: float, df: int) -> "Test":
        from scipy.special import chdtrc

        return Test(max(float(statistic), 0.0), df, float(chdtrc(df, max(statistic, 0))))


class Prediction(NamedTuple):
    """A Prediction holds probabilities and the ends of their intervals: (n,) each, or (n, K)."""

    probability: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Normal:
    """This mixin gives z-values and p-values for estimates whose errors are about normal."""

    estimate: np.ndarray
    std_err: np.ndarray

    @property
    def z(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.estimate / self.std_err

    @property
    def p_value(self) -> np.ndarray:
        from scipy.special import ndtr

        return 2 * ndtr(-np.abs(self.z))


def wald_interval(estimate: np.ndarray, std_err: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import ndtri

    margin = ndtri((1 + level) / 2) * std_err
    return estimate - margin, estimate + margin


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Normal, Report):
    """An Effects holds average marginal effects on the event's probability, (terms,), or each class's, (terms, K).

    `is_derivative` (terms,) tells the mean derivatives from the mean differences, between levels or from 0 to 1.
    """

    terms: tuple[Hashable, ...]
    classes: Any
    estimate: np.ndarray
    std_err: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    level: float
    is_derivative: np.ndarray

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("estimate", "std_err", "z", "p_value", "lower", "upper")}

    def _heading(self) -> list[str]:
        whose = "each class" if len(self.classes) > 1 else repr(self.classes.tolist()[0])
        return [f"Average marginal effects on the probability of {whose}, with {100 * self.level:g}% intervals"]

    def _label(self, term: int) -> str:
        return f"{self.terms[term]} ({'derivative' if self.is_derivative[term] else 'difference'})"

    def _remark(self, term: int, column: int) -> str:
        return "not identified"
