"""Each experiment's quick run gives the finding that docs/experiments.md reports."""

import importlib
import json

import numpy as np
import pytest

from experiments.report import main


@pytest.fixture
def results(request, tmp_path, capsys):
    """Of the experiment that the test is named for."""
    name = request.node.name.removeprefix("test_")
    main(getattr(importlib.import_module(f"experiments.{name}"), name), ["--quick", "--out", str(tmp_path)])
    record, printed = json.loads((tmp_path / f"{name}.json").read_text()), capsys.readouterr()
    assert record["settings"]["quick"] and "jax" in record["versions"] and list(tmp_path.glob(f"{name}*.png"))
    assert all(title in printed.out for title in record["results"]) and printed.err
    return {title: {k: np.array(v) for k, v in table.items()} for title, table in record["results"].items()}


def test_ising(results):
    sampler, symmetry, critical = results["sampler"], results["symmetry"], results["critical temperature"]
    cold = sampler["T"] < 2
    np.testing.assert_allclose(sampler["energy"], sampler["exact energy"], atol=0.025)
    np.testing.assert_allclose(sampler["|m|"][cold], sampler["exact |m|"][cold], atol=0.005)
    assert sampler["least |m|"][cold].min() > 0.85 and np.abs(sampler["share with m > 0"] - 0.5).max() < 0.15
    assert symmetry["test"][0] < 0.73 and symmetry["largest weight"][1] < 1e-6 and symmetry["test"][2] == 1
    assert 2.2 < critical["lower"] < 2.269 < critical["upper"] < 2.4 and abs(critical["estimate"] - 2.269) < 0.03


def test_gradients(results):
    errors, broken = results["error against the analytic gradient"], results["scores at which a form is off by over 1%"]
    assert np.all(errors["autodiff"] < np.where(errors["dtype"] == "float32", 1e-6, 1e-14))
    assert np.all(
        (10 * errors["autodiff"] < errors["best central"]) & (errors["best central"] < errors["best forward"])
    )
    is_sound = np.all([broken[quantity] == "none" for quantity in ("cost", "gradient", "curvature")], axis=0)
    assert np.array_equal(is_sound, broken["form"] == "jl.cross_entropy")


def test_optimizers(results):
    tame, raw, rates = results["standardised"], results["raw units"], results["learning rates"]
    assert raw["method"][raw["within 1e-06"]].tolist() == ["Newton", "default"] and raw["passes"][-1] < 30
    assert tame["within 1e-06"][-3:].all() and tame["passes"][-3:].max() < tame["passes"][:-3].min() / 10
    assert results["starting points"]["farthest end"] < 1e-5 < 10 < results["starting points"]["farthest start"]
    assert 0.5 < rates["largest that converges"] / rates["limit of stability"] < 1
    shares = results["margin"]["share of the widest"]
    assert np.all(np.diff(shares) > 0) and 0.9 < shares[-1] <= 1


def test_perceptron(results):
    found = results["by noise"]
    assert min(found["hard accuracy"][0], found["soft accuracy"][0]) > 0.98
    assert np.all(found["soft accuracy"][1:] > found["hard accuracy"][1:])
    assert np.all(found["soft calibration error"][4:] < found["hard calibration error"][4:] / 2)


def test_regularization(results):
    recovered, chosen = results["share of samples with exactly the true support"], results["choice of alpha"]
    assert recovered["somewhere on the path"][0] < 0.3 and recovered["somewhere on the path"][-1] == 1
    assert (
        abs(chosen["its estimate"][2] - chosen["its estimate"][1]) < 0.005 and np.ptp(chosen["loss on new rows"]) < 0.02
    )
    losses, penalties = results["loss on new rows"], results["median penalty"]
    assert losses["the true model"] < losses["one for each column"] < losses["one alpha"] - 0.02
    assert penalties["elsewhere"] > 10 * penalties["on the support"]


def test_label_noise(results):
    errors = results["error on clean labels"]
    assert errors["generalized"][1] < 0.8 * errors["cross-entropy"][1] and np.all(np.diff(errors["focal"]) > 0)
    assert all(share == 1 for share in results["share of tunings in which every fit converged"].values())


def test_last_layer(results):
    assert all(0 < spread < 0.1 for spread in results["its standard deviation"]["untrained"])
    probes = results["test accuracy of probes"]
    assert results["network"]["test accuracy"] > 0.96 and results["probes"]["converged"] == 24
    assert np.all(np.diff(probes["trained"]) > 0) and probes["untrained"][-1] < probes["untrained"][0]
