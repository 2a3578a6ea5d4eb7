import _thread
import sys
import threading

import numpy as np
import optax
import pytest
from oracle import simulate

import jaxlogit as jl
from jaxlogit.execution import jobs, progress

X, Y = simulate(150, 4)
SGD = optax.sgd(0.01)
RUNS = {
    "optimizer": lambda **options: jl.fit(X, Y, optimizer=SGD, history=True, **options),
    "default": lambda **options: jl.fit(*simulate(3000, 400), alpha=1.0, history=True, **options),
}


@pytest.mark.parametrize("name", RUNS)
def test_pauses_change_nothing(name, monkeypatch, capsys):
    whole = RUNS[name]()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(jobs, "TURN", 0)
    paused = RUNS[name](progress=True)
    np.testing.assert_array_equal(paused.history, whole.history)
    np.testing.assert_array_equal(paused.coef, whole.coef)
    assert f"cost {whole.cost:.5g}"[:-1] in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize("place", ["log", "terminal", "notebook"])
def test_only_people_see_long_fits(place, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    for delay, option, is_shown in (1e6, None, False), (-1, False, False), (-1, None, place != "log"):
        monkeypatch.setattr(progress, "_DELAY", delay)
        jl.fit(X, Y, alpha=1.0, l1_ratio=1.0, progress=option)
        assert ("jl.fit" in capsys.readouterr().err) == is_shown


def test_ctrl_c_ends_a_fit_that_would_take_hours():
    jl.fit(X, Y, optimizer=SGD)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jl.fit(X, Y, optimizer=SGD, tol=0, max_steps=2**31 - 1)
    assert jl.fit(X, Y).converged
