"""One small result of each kind, and all that can be seen of it from outside.

`python tests/stored_results.py FOLDER` stores them as the installed version does, with what it sees. Each folder in
`stored/` was made so by the version of the format that it names, and is never made again. Version 0 had no `jl.save`:
its one `.npz` holds the two arrays of `Params`.
"""

import decimal
import json
import pickle
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxlogit as jl
from jaxlogit.formula import logit, logit_cv
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

STORED = Path(__file__).with_name("stored")
FRAME = pd.read_csv(STORED / "simulated.csv", parse_dates=["day"])
FRAME["grade"] = pd.Categorical(FRAME.grade, ["low", "unused", "mid", "high"], ordered=True)
FRAME["band"] = pd.cut(FRAME.dose, [-9, 0, 9])
FRAME["gaps"] = FRAME.pulse.mask(FRAME.index % 4 == 1)
FRAME["price"] = FRAME["count"].map(decimal.Decimal)
X, Y, THREE = FRAME[["age", "dose", "pulse"]], FRAME.cured, FRAME.town
CONTEXT = {"softened": np.tanh, "cut": 40}
WEIGHTED = {"sample_weight": FRAME["count"], "weight_kind": "frequency"}
AWKWARD = X.assign(twice=2 * X.dose, tell=1.0 * (FRAME.firm == 3) * (Y == "yes"))


def sharded_table():
    rows, labels, weight = jl.shard_rows(X.to_numpy(), 1 * (Y == "yes").to_numpy())
    return jl.infer(rows, labels, sample_weight=weight, weight_kind="frequency")


MAKERS = {
    "params": lambda: jl.fit(X, THREE).params,
    "fit": lambda: jl.fit(X, Y, alpha=1.0, history=True),
    "fit_three": lambda: jl.fit(X, THREE, alpha=2.0, l1_ratio=1.0),
    "fit_separated": lambda: jl.fit(AWKWARD, Y),
    "fit_on_device": lambda: jl.fit(jnp.asarray(X.to_numpy()), Y),
    "fit_batch": lambda: jax.vmap(lambda alpha: jl.fit(X + 1000, Y, alpha=alpha))(jnp.array([1.0, 9.0])),
    "path": lambda: jl.fit_path(X, Y, l1_ratio=1.0, n_alphas=4),
    "search": lambda: jl.cross_validate(X, Y, l1_ratio=[0.5, 1.0], n_alphas=3, folds=3),
    "perceptron": lambda: jl.fit_perceptron(X, X.dose > 0),
    "minimum": lambda: jl.minimize(
        lambda p: 1 + jnp.sum((p["w"] - 2) ** 2), {"w": jnp.zeros(2)}, optax.sgd(0.25), history=True
    ),
    "report": lambda: jl.check_gradient(lambda w: jnp.sum(w**2), jnp.ones(2), reference=lambda w: 3 * w),
    "bootstrap": lambda: jl.bootstrap(X, Y, n_resamples=40, interval="bca"),
    "bootstrap_clusters": lambda: jl.bootstrap(X, Y, n_resamples=40, cluster=FRAME.firm, **WEIGHTED),
    "permutations": lambda: jl.permutation_test(X, Y, n_permutations=19),
    "influence": lambda: jl.influence(X, Y),
    "table": lambda: jl.infer(X, Y, interval="profile", level=0.9, **WEIGHTED),
    "table_three": lambda: jl.infer(X, THREE, reference="b", cluster=FRAME.firm),
    "table_separated": lambda: jl.infer(AWKWARD, Y),
    "table_sparse": lambda: jl.infer(scipy.sparse.csr_array(X.to_numpy()), Y, covariance="HC3"),
    "table_collinear": lambda: jl.infer(X.assign(pulse=X.dose + 1e-5 * X.pulse), Y),
    "table_firth": lambda: jl.infer(AWKWARD, Y, firth=True, interval="profile"),
    "table_sharded": sharded_table,
    "effects": lambda: jl.infer(X, THREE).marginal_effects(),
    "test": lambda: jl.infer(X, Y).lr_test(),
    "prediction": lambda: jl.infer(X, Y).predict_interval(X[:3]),
    "formula": lambda: logit(
        "cured ~ bs(age, df=4) + center(dose) * town + C(grade, contr.sum) + poly(pulse, 2) + band + I(day.dt.year)",
        FRAME.assign(pulse=FRAME.pulse.mask(FRAME.index == 70)),
        offset="shift",
    ),
    "formula_penalised": lambda: logit(
        "town ~ cr(age, df=3) + softened(dose) + I(age > cut) + C(firm) + scale(`heart rate`) + smokes",
        FRAME,
        context=CONTEXT,
        alpha=2.0,
    ),
    "formula_flags": lambda: logit("cured ~ I(smokes + drinks) + dose", FRAME),
    "formula_gaps": lambda: logit("cured ~ I(gaps.fillna(0)) + price + dose", FRAME),
    "ordinal": lambda: jl.fit(X, FRAME.grade.cat.codes, ordinal=True),
    "probit": lambda: jl.fit(X, Y, loss=jl.losses.probit),
    "paths_by_label": lambda: jl.fit_path(X, FRAME[["smokes", "drinks"]], multilabel=True, n_alphas=2),
    "posterior": lambda: jl.laplace(X, Y, alpha=1.0),
    "comparison": lambda: logit("cured ~ dose + town", FRAME).compare("town", "ratio"),
    "anova": lambda: logit("cured ~ dose + town", FRAME).anova(),
    "odds_ratios": lambda: logit("cured ~ dose + town", FRAME).odds_ratios(),
    "formula_search": lambda: logit_cv("cured ~ dose + town", FRAME, n_alphas=2, folds=2),
    "estimator": lambda: LogisticRegression(C=2.0, class_weight={"no": 2.0}).fit(X, Y),
    "estimator_search": lambda: LogisticRegressionCV(alphas=3, cv=3, scoring="neg_log_loss").fit(X, THREE),
    "pipeline": lambda: make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y),
}

ATTRIBUTES = """aic aliased alpha alpha_ alpha_1se alphas at_edge bic classes classes_ coef coef_ coefs_paths_ converged
    cost covariance deviance df distance entries errors estimate feature_names feature_names_in_ firth fit fit_1se
    fold_scores fold_status gradient_norm groups hint history intercept intercept_ l1_ratio l1_ratios level leverage
    log_likelihood loss lower mcfadden_r2 method missing_classes mistakes n_checked n_dropped n_iter_ n_nonzero
    n_observations n_rows n_separated null null_deviance odds_ratio ok p_value params path probability reference scores
    scores_ scoring separable separating skipped is_derivative notes n_directions
    thresholds log_evidence is_reference labels grid
    statistic status std_err terms test_rows upper weight_kind z"""


def make(name):
    with warnings.catch_warnings(action="ignore"):
        return MAKERS[name]()


def plain(value):
    """As JSON has it."""
    if isinstance(value, jl.Fit | jl.Path) or hasattr(value, "to_frame"):
        return attributes(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def attributes(result):
    found = {name: getattr(result, name) for name in ATTRIBUTES.split() if hasattr(result, name)}
    return {name: plain(value) for name, value in found.items() if not callable(value)}


def seen(name, result, rows):
    """Its attributes and what its methods give; with `rows`, also the methods that need those."""
    new = (FRAME if "formula" in name else AWKWARD if name.endswith(("separated", "firth")) else X)[:6]
    found = {"type": type(result).__name__}
    for method in "predict", "predict_proba", "predict_interval", "get_params":
        if hasattr(result, method) and (name, method) not in [("pipeline", "get_params"), ("fit_batch", "predict")]:
            found[method] = getattr(result, method)(*[new] * (method != "get_params"))
    if isinstance(result, jl.Bootstrap):
        found["interval"] = result.interval("percentile", level=0.5)
        found |= {"weights": result.weights(2)} if rows else {}
    if isinstance(result, jl.Table):
        term = "band" if name == "formula" else result.terms[1]
        found |= {"wald": result.wald_test(term), "interval": result.interval("wald", level=0.5)}
        if rows and name not in ("table_sharded", "table_three", "table_sparse"):
            found |= {"lr": result.lr_test(term), "profile": result.interval("profile", level=0.5, terms=term)}
        if rows and name not in ("table_sharded", "table_separated"):
            found["effects"] = attributes(result.marginal_effects("dose" if "formula" in name else term))
    return attributes(result) | plain(found)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir()
    for name in MAKERS:
        result = make(name)
        expected[name] = seen(name, result, rows=True)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(result))
        if name != "pipeline":
            jl.save(result, folder / f"{name}.npz", rows=True)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
