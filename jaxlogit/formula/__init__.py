"""Logistic regression from a formula and a dataframe. It needs the `formula` extra."""

from jaxlogit.extras import require

require("formulaic", __name__)

from jaxlogit.formula.logit import FormulaSearch, logit, logit_bootstrap, logit_cv  # noqa: E402
from jaxlogit.formula.stored import SCHEMA  # noqa: E402
from jaxlogit.storage.schemas import as_declared, register  # noqa: E402

register(SCHEMA)
register(as_declared(FormulaSearch))

__all__ = ["logit", "logit_bootstrap", "logit_cv"]
