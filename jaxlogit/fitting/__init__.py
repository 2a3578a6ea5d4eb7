"""Single fits: by the default solvers, by Firth's, by an optimizer of the caller's, and the perceptron."""
