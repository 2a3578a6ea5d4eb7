"""Running a solver on every device at once, each on its own rows.

`Problem.total` adds up across the devices. All else is computed from such totals, and so is the same on each.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlogit.design import Dense
from jaxlogit.solver.problem import Rows
from jaxlogit.solver.sampling import Sample


def on_each_device(function: Callable[..., Any], static: tuple[str, ...], rows: NamedSharding) -> Callable[..., Any]:
    """Of its arguments and results, `Rows` and `Sample`s are sharded, and the rest replicated."""

    def specs(node: Any) -> Any:
        if isinstance(node, Rows):
            return Rows(Dense(rows.spec, PartitionSpec(), PartitionSpec()), rows.spec, rows.spec, rows.spec)
        return rows.spec if isinstance(node, Sample) else PartitionSpec()

    @wraps(function)
    def mapped(*args: Any, **keywords: Any) -> Any:
        arrays = inspect.signature(function).bind(*args, **keywords).arguments
        fixed, layout = {name: arrays.pop(name) for name in static if name in arrays}, list[Any]()

        def run(arrays: dict[str, Any]) -> tuple[list[Any], list[Any]]:
            nodes, structure = jax.tree.flatten(function(**arrays, **fixed), _is_by_row)
            layout.append(structure)
            return [None if _is_by_row(n) else n for n in nodes], [n if _is_by_row(n) else None for n in nodes]

        given, returned = jax.tree.map(specs, arrays, is_leaf=_is_by_row), (PartitionSpec(), rows.spec)
        shared, own = jax.shard_map(run, mesh=rows.mesh, in_specs=(given,), out_specs=returned, check_vma=False)(arrays)
        return layout[0].unflatten([a if b is None else b for a, b in zip(shared, own, strict=True)])

    return mapped


def _is_by_row(node: Any) -> bool:
    return isinstance(node, Rows | Sample)
