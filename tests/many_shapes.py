"""python tests/many_shapes.py prints the resident memory during 1,000 fits of changing shape. Linux only."""

import os
from pathlib import Path

import numpy as np
from oracle import assert_optimal, simulate

import jaxlogit as jl

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for count in range(1, 1001):
        X, y = simulate(rng.integers(100, 120), 2 + count // 4, seed=count)
        assert_optimal(jl.fit(X, y, alpha=1.0), X, y, alpha=1.0)
        if count % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"{count:,} fits: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:,.0f} MB", flush=True)
