"""Other losses, ordered classes, strata, groups, many labels and few-shot heads, each against its usual peer.

python -m experiments.benchmark.models [NAME...]
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogit as jl
from experiments.benchmark.batches import timed
from experiments.benchmark.problems import clusters, simulated

_LABEL_STRIDE = 20  # the peer fits one label in so many, and its time is multiplied by that
Race = tuple[str, Callable[[], Any], str, Callable[[], Any]]  # both give the coefficients, or a gradient


def own_loss() -> Iterator[Race]:
    for n, p, k in (500, 10, 2), (1_000_000, 50, 2), (20_000, 1000, 2), (50_000, 100, 10):
        data = simulated(n, p, k)
        loss = optax.sigmoid_binary_cross_entropy if k == 2 else optax.softmax_cross_entropy

        def fit(loss: Any = None, data: Any = data) -> Any:
            return jl.fit(data.X, data.y, alpha=1.0, loss=loss).coef

        yield f"Optax's cross-entropy, {n:,} x {p:,}, {k} classes", lambda loss=loss: fit(loss), "the default", fit  # type: ignore[misc]


def probit() -> Iterator[Race]:
    from statsmodels.api import Probit, add_constant

    for n, p in (500, 10), (1_000_000, 50):
        data = simulated(n, p)
        yield (
            f"probit, {n:,} x {p}",
            lambda: jl.fit(data.X, data.y, loss=jl.losses.probit).coef,  # noqa: B023
            "statsmodels",
            lambda: Probit(data.y, add_constant(data.X)).fit(disp=0).params[1:],  # noqa: B023
        )


def ordinal() -> Iterator[Race]:
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    X, random = simulated(100_000, 30).X, np.random.default_rng(1)
    y = np.digitize(X @ random.normal(size=30) / 5 + random.logistic(size=len(X)), [-2, -0.5, 0.5, 2])
    yield (
        "5 ordered classes, 100,000 x 30",
        lambda: jl.fit(X, y, ordinal=True).coef,
        "statsmodels",
        lambda: OrderedModel(y, X, distr="logit").fit(method="bfgs", disp=0, skip_hessian=True).params[:30],
    )


def conditional() -> Iterator[Race]:
    from statsmodels.discrete.conditional_models import ConditionalLogit

    data, strata = simulated(50_000, 10), np.arange(50_000) // 5
    yield (
        "10,000 strata of 5 rows x 10",
        lambda: jl.fit(data.X, data.y, strata=strata).coef,
        "statsmodels",
        lambda: ConditionalLogit(data.y, data.X, groups=strata).fit(disp=0).params,
    )


def groups() -> Iterator[Race]:
    from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers
    from skglm.utils.data import grp_converter

    for n, p, share in (5000, 500, 0.02), (300, 2000, 0.3):
        X, y = (data := simulated(n, p)).X, data.y
        alpha = share * np.linalg.norm((X.T @ (y - y.mean())).reshape(-1, 5), axis=1).max() / 5**0.5

        def theirs(X: Any = X, y: Any = y, alpha: float = alpha) -> Any:
            columns, starts = grp_converter(5, X.shape[1])
            penalty = penalties.WeightedGroupL2(alpha / len(X), np.full(X.shape[1] // 5, 5**0.5), starts, columns)
            solver = solvers.GroupProxNewton(tol=1e-7, fit_intercept=True)
            return GeneralizedLinearEstimator(datafits.LogisticGroup(starts, columns), penalty, solver).fit(X, y).coef_

        def ours(X: Any = X, y: Any = y, alpha: float = alpha) -> Any:
            return jl.fit(X, y, alpha=alpha, l1_ratio=1.0, penalty_groups=np.arange(X.shape[1]) // 5).coef

        yield f"group lasso, {n:,} x {p:,} in fives", ours, "skglm", theirs


def multilabel() -> Iterator[Race]:
    from sklearn.linear_model import LogisticRegression

    X, random = clusters(10_000, 768, 50).X, np.random.default_rng(1)
    scores = (X - X.mean(axis=0)) @ random.normal(size=(768, 200)) / 8
    Y, peer = scores + random.logistic(size=scores.shape) > 2, LogisticRegression(tol=1e-6, max_iter=5000)
    yield (
        "200 labels, 10,000 x 768",
        lambda: jl.fit(X, Y, multilabel=True, alpha=1.0).coef[::_LABEL_STRIDE],
        "scikit-learn",
        lambda: np.vstack([peer.fit(X, y).coef_ for y in Y.T[::_LABEL_STRIDE]]),
    )


def few_shot() -> Iterator[Race]:
    random, y, queried = np.random.default_rng(0), np.arange(10) % 5, np.arange(25) % 5
    support, queries, layer = (random.normal(size=size) for size in ((8, 10, 32), (8, 25, 32), (32, 64)))
    loss = optax.softmax_cross_entropy_with_integer_labels

    def by_hand(X: Any) -> Any:
        def cost(flat: Any) -> Any:
            shares = flat[:50].reshape(10, 5)
            return loss(X @ X.T @ shares + flat[50:], y).sum() + 0.05 * jnp.sum(shares * (X @ X.T @ shares))

        def newton(flat: Any, _: None) -> tuple[Any, None]:
            return flat - jnp.linalg.solve(jax.hessian(cost)(flat) + 1e-5 * jnp.eye(55), jax.grad(cost)(flat)), None

        flat = jax.lax.scan(newton, jnp.zeros(55), length=10)[0]
        return jl.Params(X.T @ flat[:50].reshape(10, 5), flat[50:])

    def training_step(fit: Callable[[Any], Any]) -> Callable[[], Any]:
        def of_head(layer: Any, rows: Any, query: Any) -> Any:
            return loss(jl.scores(fit(jnp.tanh(rows @ layer)), jnp.tanh(query @ layer)), queried).mean()

        step = jax.jit(jax.grad(lambda layer: jax.vmap(partial(of_head, layer))(support, queries).mean()))
        return partial(step, layer / 6)

    ours = training_step(lambda X: jl.fit(X, y, alpha=0.1).params)
    yield "a gradient through eight heads, 10 x 64, 5 classes", ours, "ten Newton steps", training_step(by_hand)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (own_loss, probit, ordinal, conditional, groups, multilabel, few_shot)}
    print(
        "| | First call | Later | Peer's first call | Peer, later | Gain, first and later | Largest gap in a weight |"
    )
    for name in sys.argv[1:] or cases:
        for title, ours, peer, theirs in cases[name]():
            later, first, found = timed(ours, 2)
            their_later, their_first, expected = timed(
                theirs, int(name in ("own_loss", "probit", "groups", "few_shot")) * 2
            )
            their_later, their_first = np.multiply([their_later, their_first], _LABEL_STRIDE ** (name == "multilabel"))
            gains, gap = f"{their_first / first:.2g}x, {their_later / later:.2g}x", np.abs(found - expected).max()
            times = f"{first:.2g} s | {later:.2g} s | {peer} {their_first:.2g} s | {their_later:.2g} s"
            print(f"| {title} | {times} | {gains} | {gap:.0e} |", flush=True)
