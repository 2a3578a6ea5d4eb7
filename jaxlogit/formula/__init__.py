"""Logistic regression from a formula and a dataframe. It needs the `formula` extra."""

try:
    import formulaic  # noqa: F401
except ImportError as error:
    raise ImportError('jaxlogit.formula needs formulaic. Install it with: pip install "formulaic>=1.1"') from error

from jaxlogit.formula.logit import logit

__all__ = ["logit"]
