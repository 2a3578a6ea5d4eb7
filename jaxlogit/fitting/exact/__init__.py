"""The unpenalised likelihood in float64, with its whole Hessian: for exact separation, Firth's fit and inference."""
