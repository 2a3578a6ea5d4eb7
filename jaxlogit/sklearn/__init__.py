"""Estimators that take the place of scikit-learn's. They need the `sklearn` extra."""

from jaxlogit.extras import require

require("sklearn", __name__)

from jaxlogit.sklearn.cross_validated import LogisticRegressionCV  # noqa: E402
from jaxlogit.sklearn.estimator import LogisticRegression  # noqa: E402
from jaxlogit.sklearn.stored import register  # noqa: E402

register(LogisticRegression)
register(LogisticRegressionCV)

__all__ = ["LogisticRegression", "LogisticRegressionCV"]
