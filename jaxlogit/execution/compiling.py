"""Compiling a whole loop of steps, for the devices that a fit runs on."""

from collections.abc import Callable
from typing import Any

from jaxlogit.inputs.data import Data
from jaxlogit.preparation.placement import padded_shape
from jaxlogit.solver import passes


def compiled(function: Callable[..., Any], data: Data, *static: str) -> Callable[..., Any]:
    sharding = data.X.spread.sharding if data.X.spread and data.axes else None
    return passes.compiled(function, static, sharding, padded_shape(data).size)
