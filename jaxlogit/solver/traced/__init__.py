"""The solvers as one JAX function, which takes no decision on the host and so can be batched and differentiated."""
