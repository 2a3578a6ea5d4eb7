"""Host work on many rows, in pieces that stay in a core's cache and on several threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CHUNK_ENTRIES = 2**17  # 1 MB in float64
_N_THREADS = min(os.cpu_count() or 1, 8)  # more would only wait for the memory


def chunks(first: int, stop: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, stop)) for start in range(first, stop, size)]


def map_chunks(function: Callable[[slice], Any], pieces: list[slice]) -> list[Any]:
    """`function` of each, in order, on several threads if there are many."""
    if len(pieces) < 4 * _N_THREADS:
        return [function(piece) for piece in pieces]
    shares = [pieces[share] for share in chunks(0, len(pieces), -(-len(pieces) // _N_THREADS))]
    with ThreadPoolExecutor(_N_THREADS) as pool:
        parts = pool.map(lambda share: [function(piece) for piece in share], shares)
        return [result for part in parts for result in part]
