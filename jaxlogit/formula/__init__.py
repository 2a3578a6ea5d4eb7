"""Logistic regression from a formula and a dataframe. It needs the `formula` extra."""

from jaxlogit.extras import require

require("formulaic", __name__)

from jaxlogit.formula.logit import logit  # noqa: E402

__all__ = ["logit"]
