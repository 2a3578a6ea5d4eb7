"""Four CPU devices, in one process or in two on loopback. The checks themselves are in sharded.py."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest


def run(checks, n_processes):
    """Each process's exit status and output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command, processes = [sys.executable, Path(__file__).with_name("sharded.py"), *checks.split()], []
    with ExitStack() as stack:
        for index in range(n_processes):
            joining = ["--process", str(index), str(port)] * (n_processes > 1)
            process = subprocess.Popen(
                [*command, *joining], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [(process.communicate(timeout=500)[0], process.returncode) for process in processes]


@pytest.mark.parametrize(
    ("checks", "n_processes"),
    [
        ("tall ordinary", 1),
        ("small errors table models", 2),
        ("small errors table path hard shapes own_mesh lanes", 1),
        ("path tall hard shapes", 2),
    ],
)
def test_sharded_rows_give_the_same_answers(checks, n_processes):
    for output, status in run(checks, n_processes):
        assert status == 0 and output.count("passed ") == len(checks.split()), output


def test_a_process_ends_with_an_error_if_the_other_dies():
    (output, status), _ = run("death", 2)
    assert "fitting" in output and status != 0
