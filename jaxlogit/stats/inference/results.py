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
        return self.p_values(self.estimate, self.std_err)

    @staticmethod
    def p_values(estimate: np.ndarray, std_err: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * ndtr(-np.abs(estimate / std_err))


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


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Report):
    """A Derived holds functions of a table's estimates, with errors by the delta method.

    The p-values test that each is 0, or for a ratio 1. `grid` has the values and groups that each line is for.
    """

    terms: tuple[Hashable, ...]
    classes: Any
    estimate: np.ndarray
    std_err: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_value: np.ndarray
    level: float
    title: str
    grid: dict[str, list[Any]]

    def to_frame(self) -> Any:
        frame = super().to_frame()
        for at, (name, values) in enumerate(self.grid.items()):
            frame.insert(at, name, values * (len(frame) // len(values)), allow_duplicates=True)
        return frame

    def _columns(self) -> dict[str, np.ndarray]:
        shape = (len(self.terms), -1) if len(self.classes) > 1 else (-1,)
        names = "estimate", "std_err", "p_value", "lower", "upper"
        return {name: np.reshape(getattr(self, name), shape) for name in names}

    def _heading(self) -> list[str]:
        return [f"{self.title}, with {100 * self.level:g}% intervals"]

    def _remark(self, term: int, column: int) -> str:
        return "not identified"


@dataclass(frozen=True, eq=False, repr=False)
class Anova(Report):
    """An Anova holds a χ² test for each of `terms`, which are a model's terms or nested models."""

    terms: tuple[Hashable, ...]
    statistic: np.ndarray
    df: np.ndarray
    p_value: np.ndarray
    title: str

    @staticmethod
    def of(terms: Any, tests: list[Test], title: str) -> "Anova":
        statistic, df, p_value = (np.array([test[at] for test in tests]) for at in range(3))
        return Anova(tuple(terms), statistic, df, p_value, title)

    def _columns(self) -> dict[str, np.ndarray]:
        return {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}

    def _heading(self) -> list[str]:
        return [self.title]


@dataclass(frozen=True, eq=False, repr=False)
class OddsRatios(Report):
    """An OddsRatios holds odds ratios with their own intervals. A factor's reference level has 1, and no interval."""

    terms: tuple[Hashable, ...]
    classes: Any
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_value: np.ndarray
    is_reference: np.ndarray
    level: float | None  # None for a penalised fit

    def _columns(self) -> dict[str, np.ndarray]:
        return {
            name: getattr(self, name) for name in ("estimate", "lower", "upper", "p_value")[: 4 if self.level else 1]
        }

    def _heading(self) -> list[str]:
        return ["Odds ratios" + (f", with {100 * self.level:g}% intervals" if self.level else "")]

    def _label(self, term: int) -> str:
        return f"{self.terms[term]}{' (reference)' * bool(self.is_reference[term])}"

    def _remark(self, term: int, column: int) -> str:
        return "not identified"
