"""Solvers that hold the whole Fisher information: Firth's fit, and the ends of profile-likelihood intervals."""
