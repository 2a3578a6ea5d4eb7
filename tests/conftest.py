import gc
import os
import signal

import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
# Each test process would otherwise claim most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the test processes, whose idle threads would spin
os.environ.setdefault("MPLBACKEND", "agg")
# Most of the suite's time goes on compiling. Its processes keep the cores busy already, and tiling gains little here.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true",
)
gc.set_threshold(50_000, 50, 100)  # tracing makes millions of short-lived objects


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run test_gpu.py on a CPU, by the routes that a GPU takes")


# LLVM's optimiser doubles the time to compile, which is most of the suite's. These keep it, as they test the accuracy
# of the code that users run, or read many rows.
OPTIMISED = """columns convergence experiments firth fit glmnet hard_cases large_fits leave_one_out limits paths
    perceptron progress random_problems separation sparse stream"""


@pytest.fixture(autouse=True, scope="module")
def _optimisation(request):
    is_optimised = request.module.__name__.removeprefix("test_") in OPTIMISED.split() or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["x64 off", "x64 on"])
def either_precision(request):
    with jax.enable_x64(request.param):
        yield request.param
        assert jax.config.jax_enable_x64 == request.param


@pytest.fixture
def compilations():
    """A list that grows by the name of each function that is compiled."""
    seen = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts a background job with Ctrl-C ignored, and the tests of it would then run for hours."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
