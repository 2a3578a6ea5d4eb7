"""Compiling the solvers for the device that a fit runs on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from jaxlogit.fitting.data import Data
from jaxlogit.fitting.placement import platform


def compiled(function: Callable[..., Any], data: Data, *static: str) -> Callable[..., Any]:
    return _jit(function, static, platform(data))


@cache
def _jit(function: Callable[..., Any], static: tuple[str, ...], platform: str) -> Callable[..., Any]:
    # Tuning a Triton kernel for each product makes the first call ten times slower, and later calls no faster.
    options = {"xla_gpu_enable_triton_gemm": False} if platform in ("gpu", "cuda") else None
    return jax.jit(function, static_argnames=static, compiler_options=options)
