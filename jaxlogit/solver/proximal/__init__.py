"""The solver for L1, bounds and paths: proximal steps on a working set of terms."""
