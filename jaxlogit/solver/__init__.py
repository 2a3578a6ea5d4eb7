"""The default solver, as pure JAX functions of checked input."""
