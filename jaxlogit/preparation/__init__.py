"""Between the caller's units and the solver's: scaling and placing X, and reading answers back."""
