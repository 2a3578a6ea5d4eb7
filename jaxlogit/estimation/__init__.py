"""The unpenalised likelihood against a reference class, in float64: for tables, Firth's fit and profiles."""
