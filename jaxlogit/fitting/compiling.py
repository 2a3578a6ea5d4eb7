"""Compiling the solvers for the devices that a fit runs on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from jaxlogit.fitting.data import Data
from jaxlogit.fitting.devices.mapping import on_each_device
from jaxlogit.fitting.placement import platform


def compiled(function: Callable[..., Any], data: Data, *static: str) -> Callable[..., Any]:
    return _jit(function, static, platform(data), data.X.spread.sharding if data.X.spread and data.axes else None)


@cache
def _jit(function: Callable[..., Any], static: tuple[str, ...], platform: str, sharding: Any) -> Callable[..., Any]:
    # Tuning a Triton kernel for each product makes the first call ten times slower, and later calls no faster.
    options = {"xla_gpu_enable_triton_gemm": False} if platform in ("gpu", "cuda") else None
    function = function if sharding is None else on_each_device(function, static, sharding)
    return jax.jit(function, static_argnames=static, compiler_options=options)
