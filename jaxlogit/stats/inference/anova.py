"""`jl.anova`."""

from itertools import pairwise

import numpy as np

from jaxlogit.stats.inference.results import Anova, Test
from jaxlogit.stats.inference.table import Table, require_likelihood


def anova(*tables: Table) -> Anova:
    """Compare nested models by likelihood-ratio tests, each against the one before it. The smallest comes first.

    Raises:
        ValueError: If the models were fitted to different rows, as when they drop different ones for missing values,
            or if one does not contain the one before.

    >>> X, y = np.c_[np.arange(40) % 7, np.arange(40) % 5], np.arange(40) % 3 > 0
    >>> jl.anova(jl.infer(X[:, :1], y), jl.infer(X, y)).df.tolist()
    [1]
    """
    if len(tables) < 2 or not all(isinstance(table, Table) for table in tables):
        raise ValueError("jl.anova takes two or more tables from jl.infer or logit. For one, call table.anova().")
    tests = []
    for number, (small, large) in enumerate(pairwise(tables), 1):
        for table in small, large:
            require_likelihood(table._covariance.kind, "Likelihood-ratio tests", "the larger table's wald_test")
            table._require_rows("jl.anova")
            if table.firth:
                raise ValueError("Firth's penalty differs between models. Use the larger table's lr_test.")
        _require_nested(small, large, f"Models {number} and {number + 1}")
        tests.append(Test.of(2 * (small._cost - large._cost), large._optimum.phi.size - small._optimum.phi.size))
    names = [table._encoder.describe()[0] if table._encoder else f"model {at}" for at, table in enumerate(tables, 1)]
    return Anova.of(
        names[1:], tests, f"Likelihood-ratio tests, each against the model above it. The first is {names[0]}"
    )


def _require_nested(small: Table, large: Table, both: str) -> None:
    (inner, one), (outer, other) = ((table._plain.terms.matrix, table._plain.data) for table in (small, large))
    one.peers.refuse("jl.anova")
    if (one.loss.function, one.link) != (other.loss.function, other.link) and not (one.link and one.link == other.link):
        raise ValueError(f"{both} have different likelihoods, so neither contains the other.")
    pairs = (one.labels.targets, other.labels.targets), (one.weights(), other.weights())
    if not all(np.array_equal(*pair) for pair in (*pairs, (small._row_index.labels, large._row_index.labels))):
        raise ValueError(
            f"{both} were fitted to different rows or outcomes: {small.n_observations:,.0f} and "
            f"{large.n_observations:,.0f} observations. Drop the rows with missing values before fitting either."
        )
    if large._optimum.phi.size <= small._optimum.phi.size:
        raise ValueError(f"{both} are not in order: each must have more coefficients than the one before.")
    # What the smaller model's scores can be, the larger one's must be able to be too.
    random, terms = np.random.default_rng(0), large._optimum.likelihood.terms
    gaps = np.reshape(0.0 if one.offset is None else one.offset, (-1, 1 if one.offset is None else one.offset[0].size))
    gaps = gaps - (0 if other.offset is None else other.offset.reshape(inner.shape[0], -1))
    scores = (inner @ random.standard_normal((inner.shape[1], 1))) + gaps
    rest, gram = scores, terms.gram(np.ones(outer.shape[0]))
    for _ in range(2):
        rest = rest - terms.matrix @ np.linalg.lstsq(gram, (rest.T @ terms.matrix).T)[0]
    if np.abs(rest).max() > 1e-5 * np.abs(scores).max():
        raise ValueError(f"{both} are not nested: the first has a term or an offset that the second lacks.")
