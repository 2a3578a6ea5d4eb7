"""The boundary: input is checked and placed on a device here, solvers are run, and their results are explained."""
