"""Compiling the solvers for the devices that a fit runs on."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import jax

from jaxlogit.fitting.data import Data
from jaxlogit.fitting.devices.mapping import on_each_device
from jaxlogit.fitting.placement import platform

_MOST_KEPT = 96  # pairs of a function and a shape, each of up to about 10 MB


def compiled(function: Callable[..., Any], data: Data, *static: str) -> Callable[..., Any]:
    sharding = data.X.spread.sharding if data.X.spread and data.axes else None
    return _jit(function, static, platform(data), sharding, data.theta_shape)


@lru_cache(_MOST_KEPT)
def _jit(
    function: Callable[..., Any], static: tuple[str, ...], platform: str, sharding: Any, shape: tuple[int, ...]
) -> Callable[..., Any]:
    """JAX keeps compiled code for as long as its function lives, so each shape gets a function of its own."""
    # Tuning a Triton kernel for each product makes the first call ten times slower, and later calls no faster.
    options = {"xla_gpu_enable_triton_gemm": False} if platform in ("gpu", "cuda") else None
    own = wraps(function)(lambda *args, **keywords: function(*args, **keywords))
    return jax.jit(
        own if sharding is None else on_each_device(function, static, sharding),
        static_argnames=static,
        compiler_options=options,
    )
