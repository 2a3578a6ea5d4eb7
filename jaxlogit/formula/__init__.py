"""Logistic regression from a formula and a dataframe. It needs the `formula` extra."""

from jaxlogit.extras import require

require("formulaic", __name__)

from jaxlogit.formula.logit import logit  # noqa: E402
from jaxlogit.formula.stored import SCHEMA  # noqa: E402
from jaxlogit.storage.schemas import register  # noqa: E402

register(SCHEMA)

__all__ = ["logit"]
