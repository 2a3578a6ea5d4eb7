"""A forked child inherits JAX's locks without its threads, so any computation there would hang."""

import os

_is_unsafe = _has_started = False


def _before_fork() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # asking in any public way would start them

    global _has_started
    _has_started = backends_are_initialized()


def _in_child() -> None:
    global _is_unsafe
    _is_unsafe = _has_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_unforked() -> None:
    if _is_unsafe:
        raise RuntimeError(
            "This process was forked from one that had used JAX, so a fit would hang. Start workers with "
            "multiprocessing.get_context('spawn'), or run the fits under jax.vmap."
        )
