"""`jl.fit` under `jit`, `vmap` and `grad`, where values are unknown and trouble can only be reported in the status."""
