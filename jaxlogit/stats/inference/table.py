"""What `jl.infer` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.stats.inference import effects
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.estimates import Estimates, restored, rows_of
from jaxlogit.stats.inference.hypotheses import Hypothesis, containing, dropping, wald_statistic
from jaxlogit.stats.inference.likelihood_ratio import Profiles, cost_without
from jaxlogit.stats.inference.measures import Measures, measure_fit
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.stats.inference.results import Effects, Normal, Prediction, Test, wald_interval
from jaxlogit.stats.intervals import read_level


def read_method(interval: Any, covariance: str) -> str:
    if interval not in ("wald", "profile"):
        raise ValueError(f"interval must be 'wald' or 'profile', but is {interval!r}.")
    if interval == "profile":
        _require_likelihood(covariance, "Profile intervals", "interval='wald'")
    return interval


def _require_likelihood(covariance: str, what: str, instead: str) -> None:
    if covariance != "classical":
        raise ValueError(f"{what} trust the likelihood, which sandwich errors do not. Use {instead}.")


def _measure(name: str) -> Any:
    return property(lambda table: getattr(table._measures, name))


@dataclass(frozen=True, eq=False, repr=False)
class Table(Normal, Estimates):
    """A Table holds the estimates, standard errors, tests and intervals from `jl.infer`.

    `estimate`, `std_err`, `z`, `p_value`, `lower`, `upper` and `odds_ratio` are (terms,), in the order of `terms`: the
    intercept first. With K classes they are (terms, K − 1), for `classes` against `reference`. Under separation an
    estimate is ±infinity, or NaN if not even its sign is identified; an aliased one is NaN. `deviance`,
    `null_deviance`, `log_likelihood`, `aic`, `bic`, `mcfadden_r2` and `n_observations` are single numbers.

    >>> table = jl.infer([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[30, 10, 20, 20], weight_kind="frequency")
    >>> table.odds_ratio.round(3).tolist(), round(table.lr_test().p_value, 3)
    ([0.333, 3.0], 0.02)
    """

    std_err: np.ndarray
    method: str
    level: float
    firth: bool
    weight_kind: str | None
    _optimum: Optimum
    _covariance: Covariance
    _plain: Likelihood  # before any change of basis or limit
    _positions: np.ndarray  # of the estimates among the optimum's contrasts

    n_observations, log_likelihood = _measure("n_observations"), _measure("log_likelihood")
    deviance, null_deviance = _measure("deviance"), _measure("null_deviance")
    aic, bic, mcfadden_r2 = _measure("aic"), _measure("bic"), _measure("mcfadden_r2")

    @property
    def lower(self) -> np.ndarray:
        return self._ends[0]

    @property
    def upper(self) -> np.ndarray:
        return self._ends[1]

    @property
    def p_value(self) -> np.ndarray:
        """The p-values come from Wald tests; or with Firth's profile intervals, penalised likelihood-ratio tests."""
        return super().p_value if self._ratio_p_values is None else self._ratio_p_values

    @property
    def covariance(self) -> np.ndarray:
        """The estimates' covariance matrix runs class by class, in the order of `to_frame()`."""
        known = np.where(np.isfinite(self.estimate.T.ravel()), 1, np.nan)
        return self._covariance.between(self._contrasts(self._positions.T.ravel())) * known * known[:, None]

    def interval(self, method: str | None = None, *, level: float | None = None, terms: Any = None) -> tuple[Any, Any]:
        """Return the lower and upper ends of the intervals.

        They can be by another method, "wald" or "profile", at another level, or of some terms alone.
        """
        level, rows = (
            self.level if level is None else read_level(level),
            slice(None) if terms is None else self._rows(terms),
        )
        if read_method(method or self.method, self._covariance.kind) == "wald":
            return wald_interval(self.estimate[rows], self.std_err[rows], level)
        if (self.method, self.level) == ("profile", level) and "_ends" in vars(self):
            return self.lower[rows].copy(), self.upper[rows].copy()
        self._require_rows("A profile-likelihood interval")
        known = np.isfinite(self.estimate[rows])
        ends = np.full((2, *known.shape), np.nan)
        contrasts = self._contrasts(self._positions[rows][known])
        ends[:, known] = Profiles(self._optimum, self.firth).intervals(contrasts, level)
        return ends[0], ends[1]

    def wald_test(self, terms: Any = None, *, contrasts: Any = None, value: Any = 0.0) -> Test:
        """Run a Wald test that those terms, by default all but the intercept, are 0 in every class.

        A formula's term is tested without the interactions that contain it: the type II test. With `contrasts` or a
        `value`, the test is that `contrasts @ estimate.T.ravel()`, or the terms' own coefficients, equal that value.
        """
        if contrasts is None and not np.any(value):
            joint, within, df = self._type_two(terms)
            return Test.of(self._wald(joint.contrasts, 0) - self._wald(within.contrasts, 0), df)
        size = self.estimate.size
        if contrasts is None:
            rows = self._dropping(self._asked(terms)).contrasts
        elif (rows := np.atleast_2d(np.asarray(contrasts, float))).shape[1:] != (size,) or terms is not None:
            raise ValueError(f"Give either terms, or contrasts with {size} columns: one for each estimate.")
        return Test.of(self._wald(rows, value), len(rows))

    def lr_test(self, terms: Any = None) -> Test:
        """Run a likelihood-ratio test that those terms, by default all but the intercept, are 0 in every class.

        A formula's term is tested without the interactions that contain it: the type II test.
        """
        _require_likelihood(self._covariance.kind, "Likelihood-ratio tests", "wald_test")
        self._require_rows("lr_test")
        if (self._asked(terms) < self._plain.data.fit_intercept).any():
            raise ValueError("lr_test drops columns, and not the intercept. Use wald_test.")
        joint, within, df = self._type_two(terms)
        return Test.of(2 * (self._extra_cost(joint) - self._extra_cost(within)), df)

    def marginal_effects(self, terms: Any = None) -> Effects:
        """Return the mean change in the probabilities with each column, or with each variable of a formula.

        It is a difference for a factor and for a number that is only ever 0 or 1, and a derivative for the others.
        """
        self._require_rows("marginal_effects")
        if self._optimum.cone is not None:
            raise ValueError("Marginal effects need finite estimates, and the classes are separated. Use firth=True.")
        if self._encoder:
            found = effects.by_variable(self._optimum, self._encoder.changes(terms))
        else:
            first = int(self._plain.data.fit_intercept)
            rows = np.arange(first, len(self.terms)) if terms is None else np.setdiff1d(self._rows(terms), range(first))
            found = effects.by_column(self._optimum, rows - first, tuple(self.terms[row] for row in rows))
        names, values, gradients, is_derivative = found
        errors = self._covariance.std_err(gradients.reshape(values.size, gradients.shape[2]))
        errors = np.where(np.isnan(values), np.nan, errors.reshape(values.shape))
        classes = self.fit.classes
        if len(classes) == 2:
            values, errors, classes = values[:, 1], errors[:, 1], classes[1:]
        ends = wald_interval(values, errors, self.level)
        return Effects(names, classes, values, errors, *ends, self.level, is_derivative)

    def predict_interval(self, X: Any, *, offset: Any = None, level: float | None = None) -> Prediction:
        """Predict probabilities with Wald intervals, formed on the log-odds so that the ends lie within 0 and 1."""
        from scipy.special import expit

        X, offset, complete = self._encode(X, offset)
        probability = np.asarray(self.fit.predict_proba(X, offset=offset))
        odds, errors = effects.log_odds(self._optimum, self._covariance, *self.fit.read_rows(X, offset))
        ends = wald_interval(odds, errors, self.level if level is None else read_level(level))
        return Prediction(
            *(restored(part, complete) for part in (probability, *expit(ends).reshape(2, *probability.shape)))
        )

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        return self.interval()

    @cached_property
    def _ratio_p_values(self) -> np.ndarray | None:
        if not (self.firth and self.method == "profile"):
            return None
        p_values, known = np.full(self.estimate.shape, np.nan), np.isfinite(self.estimate)
        rises = Profiles(self._optimum, firth=True).rises(self._contrasts(self._positions[known]))
        p_values[known] = [Test.of(2 * rise, 1).p_value for rise in rises]
        return p_values

    @cached_property
    def _cost(self) -> float:
        return self._optimum.likelihood.cost(self._optimum.logs)

    @cached_property
    def _measures(self) -> Measures:
        data = self._plain.data
        if data.offset is None and data.fit_intercept:
            totals = data.labels.totals[data.labels.totals > 0]
            null_cost = float(-totals @ np.log(totals / totals.sum()))
        else:
            null_cost = cost_without(self._plain, np.arange(data.X.shape[1]), None)
        return measure_fit(data, self.weight_kind, self._cost, null_cost, self._optimum.phi.size)

    def _contrasts(self, positions: np.ndarray) -> Any:
        return self._optimum.contrasts()[positions]

    def _rows(self, terms: Any) -> np.ndarray:
        return rows_of(terms, self.terms, self.groups)

    def _asked(self, terms: Any) -> np.ndarray:
        return np.arange(self._plain.data.fit_intercept, len(self.terms)) if terms is None else self._rows(terms)

    def _type_two(self, terms: Any) -> tuple[Hypothesis, Hypothesis, int]:
        """Return two hypotheses whose difference is the type II test of those terms, which no base level affects.

        The first drops the terms and the interactions that contain them, and the second those interactions alone. The
        last result is the difference in their degrees of freedom.
        """
        asked, factors = self._asked(terms), self._encoder.factors if self._encoder else {}
        above = np.setdiff1d(containing(self, () if terms is None else terms, factors), asked)
        joint, within = self._dropping(np.concatenate([asked, above])), self._dropping(above)
        if not (df := len(joint.contrasts) - len(within.contrasts)):
            raise ValueError("There is nothing to test: the other terms already hold all that these do.")
        return joint, within, df

    def _dropping(self, terms: np.ndarray) -> Hypothesis:
        null = None if self._optimum.null is None else self._optimum.null[1 - self._plain.data.fit_intercept :]
        return dropping(terms, self._is_aliased, null, len(self._optimum.phi))

    def _wald(self, contrasts: np.ndarray, value: Any) -> float:
        if not len(contrasts):
            return 0.0
        estimate, positions = self.estimate.T.ravel(), self._positions.T.ravel()
        if not np.isfinite(estimate[used := contrasts.any(axis=0)]).all():
            raise ValueError("A Wald test needs finite estimates. Under separation use lr_test, or firth=True.")
        gap = contrasts[:, used] @ estimate[used] - value
        return wald_statistic(gap, self._covariance.between(contrasts[:, used] @ self._contrasts(positions[used])))

    def _extra_cost(self, hypothesis: Hypothesis) -> float:
        """Return how far the least cost under the hypothesis lies above the optimum's."""
        if not len(hypothesis.contrasts):
            return 0.0
        if self.firth:
            return Profiles(self._optimum, firth=True).joint_rise(
                hypothesis.contrasts @ self._contrasts(self._positions.T.ravel())
            )
        columns = hypothesis.terms - self._plain.data.fit_intercept
        return cost_without(self._plain, columns, self._optimum.null) - self._cost

    def _require_rows(self, method: str) -> None:
        if self._plain.terms.matrix is None:
            raise ValueError(
                f"{method} needs the rows of the fit, which this table was stored without. "
                "Keep them with jl.save(table, path, rows=True)."
            )

    @cached_property
    def _is_aliased(self) -> np.ndarray:
        return abs(self._plain.terms.to_raw).sum(axis=1)[1 - self._plain.data.fit_intercept :] == 0

    def _columns(self) -> dict[str, np.ndarray]:
        names = "estimate", "std_err", "z", "p_value", "lower", "upper", "odds_ratio"
        return {name: getattr(self, name) for name in names}

    def _heading(self) -> list[str]:
        kind, n_clusters = self._covariance.kind, self._covariance.n_clusters
        errors = f"{kind} errors" + (f" for {n_clusters:,} clusters" if n_clusters else "")
        parts = ["Firth's fit"] * self.firth + [f"{self.weight_kind} weights"] * bool(self.weight_kind)
        method = "Wald" if self.method == "wald" else "profile-likelihood"
        tests = ["likelihood-ratio p-values"] * (self._ratio_p_values is not None)
        return [*super()._heading(), ", ".join([*parts, errors, f"{100 * self.level:g}% {method} intervals", *tests])]

    def _footing(self) -> list[str]:
        shown = {
            "deviance": "deviance",
            "null deviance": "null_deviance",
            "AIC": "aic",
            "BIC": "bic",
            "McFadden's R2": "mcfadden_r2",
        }
        numbers = {label: getattr(self, name) for label, name in shown.items()}
        separated = (
            "The classes are separated. Finite estimates are at their limits; firth=True makes all of them finite."
        )
        return [
            ", ".join(
                f"{label} {value:.{4 if value < 1 else 7}g}" for label, value in numbers.items() if not np.isnan(value)
            ),
            *[separated] * (self._optimum.cone is not None),
        ]

    def _remark(self, term: int, column: int) -> str:
        return "aliased" if self._is_aliased[term] else "not identified"
