"""Solvers that hold the whole Fisher information: Firth's fit and profile-likelihood intervals. All is float64."""
