"""What `jl.infer` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.estimation.reference import Likelihood
from jaxlogit.extras import require
from jaxlogit.inputs.arrays import read_floats
from jaxlogit.inputs.labels import read_labels
from jaxlogit.inputs.reading import require_same_row_order
from jaxlogit.stats.inference import checks, effects
from jaxlogit.stats.inference.checks import Performance, RowIndex
from jaxlogit.stats.inference.covariance import Covariance
from jaxlogit.stats.inference.delta import Columns, Means, of_estimates
from jaxlogit.stats.inference.estimates import Estimates, restored, rows_of
from jaxlogit.stats.inference.hypotheses import Hypothesis, containing, dropping, wald_statistic
from jaxlogit.stats.inference.likelihood_ratio import Profiles, cost_without, finite_end
from jaxlogit.stats.inference.measures import Measures, measure_fit
from jaxlogit.stats.inference.optimum import Optimum
from jaxlogit.stats.inference.predictor import Predictor
from jaxlogit.stats.inference.results import Anova, Derived, Effects, Normal, Prediction, Test, wald_interval
from jaxlogit.stats.intervals import read_level


def read_method(interval: Any, covariance: str) -> str:
    if interval not in ("wald", "profile"):
        raise ValueError(f"interval must be 'wald' or 'profile', but is {interval!r}.")
    if interval == "profile":
        require_likelihood(covariance, "Profile intervals", "interval='wald'")
    return interval


def require_likelihood(covariance: str, what: str, instead: str) -> None:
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
    _row_index: RowIndex
    _observed: Likelihood | None  # of an ordinal model's rows as the caller gave them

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
        plain, estimate, positions = (
            self._optimum.likelihood._replace(data=self._plain.data),
            self.estimate[rows],
            self._positions[rows],
        )
        for at in map(tuple, np.argwhere(np.isinf(estimate))):
            end = finite_end(
                plain, self._optimum.phi, self._cost, self._contrasts([positions[at]]), np.sign(estimate[at]), level
            )
            ends[:, *at] = (end, np.inf) if estimate[at] > 0 else (-np.inf, end)
        ends += 0 if self._optimum.origin is None else self._optimum.origin[positions]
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
        require_likelihood(self._covariance.kind, "Likelihood-ratio tests", "wald_test")
        self._require_rows("lr_test")
        if (self._asked(terms) < self.n_intercepts).any():
            raise ValueError("lr_test drops columns, and not the intercept. Use wald_test.")
        joint, within, df = self._type_two(terms)
        return Test.of(2 * (self._extra_cost(joint) - self._extra_cost(within)), df)

    def marginal_effects(self, terms: Any = None) -> Effects:
        """Return the mean change in the probabilities with each column, or with each variable of a formula.

        It is a difference for a factor and for a number that is only ever 0 or 1, and a derivative for the others.
        """
        self._require_rows("marginal_effects")
        if self._encoder:
            found = effects.by_variable(self._predictor, self._encoder.changes(terms))
        else:
            first = self.n_intercepts
            rows = np.arange(first, len(self.terms)) if terms is None else np.setdiff1d(self._rows(terms), range(first))
            found = effects.by_column(self._predictor, rows - first, tuple(self.terms[row] for row in rows))
        names, values, gradients, is_derivative = found
        errors = np.where(np.isnan(values), np.nan, self._covariance.std_err(self._predictor.in_phi(gradients)))
        classes = self.fit.classes
        if len(classes) == 2:
            values, errors, classes = values[:, 1], errors[:, 1], classes[1:]
        ends = wald_interval(values, errors, self.level)
        return Effects(names, classes, values, errors, *ends, self.level, is_derivative)

    def predict_interval(
        self, X: Any, *, offset: Any = None, level: float | None = None, unseen: str = "error"
    ) -> Prediction:
        """Predict probabilities with Wald intervals, formed on the log-odds so that the ends lie within 0 and 1."""
        from scipy.special import expit

        predictor, (X, offset, complete, _) = self._predictor, self._encode(X, offset, unseen)
        probability = np.asarray(self.fit.predict_proba(X, offset=offset))
        odds, errors = effects.log_odds(predictor, self._covariance, *self.fit.read_rows(X, offset))
        ends = wald_interval(odds, errors, self.level if level is None else read_level(level))
        return Prediction(
            *(restored(part, complete) for part in (probability, *expit(ends).reshape(2, *probability.shape)))
        )

    def anova(self) -> Anova:
        """Test each term in turn, as `lr_test` does, or with sandwich errors as `wald_test` does."""
        is_classical = self._covariance.kind == "classical"
        names, tests = [*self.groups] or self.terms[self.n_intercepts :], []
        for name in names:
            is_empty = not self._type_two([name], must_test=False)[2]
            tests.append(
                Test(np.nan, 0, np.nan) if is_empty else (self.lr_test if is_classical else self.wald_test)([name])
            )
        return Anova.of(names, tests, f"Type II {'likelihood-ratio' if is_classical else 'Wald'} tests")

    def delta(self, fn: Callable[[Any], Any], *, level: float | None = None) -> Derived:
        """Give any JAX function of `estimate` an error and an interval. It returns an array, or a dict of numbers."""
        contrasts = self._contrasts(self._positions.T.ravel())

        def std_err(gradients: np.ndarray) -> np.ndarray:
            table = gradients.reshape(-1, gradients.shape[-1])
            return self._covariance.std_err(table @ contrasts).reshape(gradients.shape[:-1])

        return of_estimates(fn, self.estimate, std_err, self.level if level is None else read_level(level))

    def predictions(self, at: Any = None, by: Any = None, *, level: float | None = None) -> Derived:
        """Average the predicted probabilities over the fit's rows, with the variables in `at` set to each value.

        `at` is such as `{"age": [40, 60]}`. `by` names one or more variables, whose groups are averaged separately.
        """
        return self._means("predictions", level).predictions(at, by)

    def compare(
        self, variable: Any, scale: str = "difference", at: Any = None, by: Any = None, *, level: float | None = None
    ) -> Derived:
        """Compare the mean `predictions` at two values of a variable, as a "difference", "ratio" or "odds_ratio".

        A factor's levels are each set against its first, and a number is raised by 1. `{"age": (50, 60)}` gives the
        two values. A ratio's interval is formed on its logarithm.
        """
        return self._means("compare", level).compare(variable, scale, at, by)

    @property
    def fitted(self) -> Any:
        """These are the fit's own rows' probabilities, by the index of a pandas frame."""
        p = self._own_probabilities("fitted")
        return self._row_index.label(p[:, 1] if p.shape[1] == 2 else p, self.all_classes)

    def residuals(self, kind: str = "deviance") -> Any:
        """Return the "deviance", "pearson" or "response" residuals, laid out as `fitted` is."""
        p, data = self._own_probabilities("residuals"), self._predictor.likelihood.data
        found = checks.residuals(kind, p, data.labels.shares(slice(None)), data.weights())
        return self._row_index.label(found, self.all_classes)

    def influence(self) -> Any:
        """Return a pandas dataframe of each row's `leverage` and Cook's `distance`, as `jl.influence` defines them."""
        self._require_rows("influence")
        if self._observed or self._plain.data.loss.couples_rows or self._optimum.cone is not None or self.firth:
            raise ValueError("influence is for finite estimates by maximum likelihood, without ordinal or strata.")
        found = checks.influence(self._optimum.likelihood, self._optimum.phi, self.weight_kind)
        index = self._row_index.positions if self._row_index.index is None else self._row_index.index
        return require("pandas", "influence").DataFrame(found, index)

    def vif(self) -> Any:
        """Return a pandas series of variance inflation factors. A term of several columns has the generalised one."""
        names, term = (
            [*self.groups] or self.terms[self.n_intercepts :],
            np.resize(np.arange(len(self.terms)), self.estimate.size),
        )
        used = np.flatnonzero(np.isfinite(self.estimate.T.ravel()) & (term >= self.n_intercepts))
        groups = [np.flatnonzero(np.isin(term[used], self._rows([name]))) for name in names]
        return require("pandas", "vif").Series(
            checks.inflation(self.covariance[np.ix_(used, used)], groups), list(names), name="vif"
        )

    def performance(
        self, X: Any = None, y: Any = None, *, offset: Any = None, sample_weight: Any = None
    ) -> Performance:
        """Measure the AUC, Brier score, log loss and calibration: on the fit's own rows, or on new X and labels y."""
        if X is None and y is None and sample_weight is None:
            p, data = self._own_probabilities("performance"), self._predictor.likelihood.data
            return checks.performance(p, data.labels.shares(slice(None)), data.weights())
        if X is None or y is None:
            raise ValueError("performance takes both the new rows and their labels, or neither.")
        require_same_row_order(X, y=y, sample_weight=sample_weight)
        p = np.asarray(self.predict_proba(X, offset=offset))
        p = np.column_stack([1 - p, p]) if p.ndim == 1 else p
        shares, known = (
            read_labels(y, len(p), None, self.all_classes, None, is_part=True).shares(slice(None)),
            ~np.isnan(p[:, 0]),
        )
        weight = read_floats(
            1 if sample_weight is None else sample_weight, "sample_weight", (len(p),), non_negative=True
        )
        return checks.performance(p[known], shares[known], weight[known])

    @cached_property
    def _predictor(self) -> Predictor:
        if self._plain.data.loss.couples_rows:
            raise ValueError("A conditional model leaves each stratum's level of risk unknown. Use its odds_ratios().")
        return Predictor.of(self._optimum, self._plain, self._observed)

    def _own_probabilities(self, method: str) -> np.ndarray:
        self._require_rows(method)
        self._plain.data.peers.refuse(method)
        return self._predictor.expand(self._predictor.own_indices())[0].T

    def _means(self, method: str, level: float | None) -> Means:
        self._require_rows(method)
        self._plain.data.peers.refuse(method)
        variables: Any = self._encoder or Columns(self._predictor.columns(), self.terms[self.n_intercepts :])
        level = self.level if level is None else read_level(level)
        return Means(self._predictor, variables, self.all_classes, self._covariance.std_err, level)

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
        return self._optimum.likelihood.cost(self._optimum.phi, self._optimum.logs)

    @cached_property
    def _measures(self) -> Measures:
        data = (self._observed or self._plain).data
        if not data.loss.is_likelihood:
            null_cost = np.nan
        elif data.offset is None and data.fit_intercept:
            totals = data.labels.totals[data.labels.totals > 0]
            null_cost = float(-totals @ np.log(totals / totals.sum()))
        else:
            null_cost = cost_without(
                self._plain, np.arange(self.n_intercepts, len(self.terms)) - self._plain.data.fit_intercept, None
            )
        return measure_fit(
            data, self.weight_kind, self._cost if data.loss.is_likelihood else np.nan, null_cost, self._optimum.phi.size
        )

    def _contrasts(self, positions: Any) -> Any:
        return self._optimum.contrasts()[positions]

    def _rows(self, terms: Any) -> np.ndarray:
        return rows_of(terms, self.terms, self.groups)

    def _asked(self, terms: Any) -> np.ndarray:
        return np.arange(self.n_intercepts, len(self.terms)) if terms is None else self._rows(terms)

    def _type_two(self, terms: Any, must_test: bool = True) -> tuple[Hypothesis, Hypothesis, int]:
        """Return two hypotheses whose difference is the type II test of those terms, which no base level affects.

        The first drops the terms and the interactions that contain them, and the second those interactions alone. The
        last result is the difference in their degrees of freedom.
        """
        asked, factors = self._asked(terms), self._encoder.factors if self._encoder else {}
        above = np.setdiff1d(containing(self, () if terms is None else terms, factors), asked)
        joint, within = self._dropping(np.concatenate([asked, above])), self._dropping(above)
        if not (df := len(joint.contrasts) - len(within.contrasts)) and must_test:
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
        names = "estimate", "std_err", "z", "p_value", "lower", "upper"
        return {name: getattr(self, name) for name in names} | self._ratio_columns("estimate", "lower", "upper")

    def _heading(self) -> list[str]:
        kind, n_clusters = self._covariance.kind, self._covariance.n_clusters
        errors = f"{kind} errors" + (f" for {n_clusters:,} clusters" if n_clusters else "")
        parts = ["Firth's fit"] * self.firth + [f"{self.weight_kind} weights"] * bool(self.weight_kind)
        parts += ["fitted by a loss of its own"] * (not self._plain.data.loss.is_likelihood)
        method = "Wald" if self.method == "wald" else "profile-likelihood"
        tests = ["likelihood-ratio p-values"] * (self._ratio_p_values is not None)
        totals, classes = (self._observed or self._plain).data.labels.totals, self.all_classes.tolist()
        counts = ", ".join(f"{total:,.7g} of {label!r}" for label, total in zip(classes[:10], totals, strict=False))
        counts = f"{totals[1]:,.7g} events" if len(totals) == 2 else counts + ", ..." * (len(classes) > 10)
        total = [f"{counts} in a {'weighted ' * bool(self.weight_kind)}total of {totals.sum():,.10g}"] * bool(
            len(totals)
        )
        return [
            *super()._heading(),
            *total,
            ", ".join([*parts, errors, f"{100 * self.level:g}% {method} intervals", *tests]),
        ]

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
