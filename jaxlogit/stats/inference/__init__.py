"""Standard errors, tests and intervals from the likelihood."""
