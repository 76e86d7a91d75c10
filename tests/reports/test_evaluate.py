import json
import math
import re
from pathlib import Path

import pytest
import torch
from sklearn.metrics import log_loss

import bayesnn as bnn
from bayesnn.data.datasets import load_splits
from bayesnn.data.mnist import load_images
from bayesnn.posteriors.priors import RelevancePrior
from bayesnn.reports import diagnostics
from bayesnn.reports.diagnostics import posterior_diagnostics
from tests.helpers import mlp, set_posterior, write_digits

SMALL = ("--model=mlp", "--hidden=16", "--epochs=2", "--lr=0.01", "--no-progress")


def read(folder):
    return json.loads(Path(folder, "metrics.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_the_default_job_falls_back_to_the_sample_and_says_so(cli):
    assert "Using the small packaged sample" in cli(
        "train", "--epochs=1", "--channels=4", "--kernel-sizes=5", "--pool-sizes=4"
    )
    output = cli("evaluate", "--num-samples=2")
    metrics, page = read("runs/mnist-sample"), Path("runs/mnist-sample/report.html").read_text()
    assert (metrics["dataset"], metrics["ood"]["dataset"]) == (
        "mnist-sample",
        "fashion-mnist-sample",
    )
    assert (
        metrics["intervals"]["accuracy"][0]
        < metrics["accuracy"]
        < metrics["intervals"]["accuracy"][1]
    )
    assert metrics["rotation"][0]["accuracy"] > 0.6 > metrics["rotation"][5]["accuracy"]
    assert metrics["pruning"][0]["accuracy"] > metrics["pruning"][-1]["accuracy"]
    assert metrics["evidence"]["num_data"] == 5700
    assert metrics["by_num_samples"][-1]["nll"] == metrics["nll"]
    assert f"{metrics['accuracy']:.2%}" in output
    assert str(Path("runs/mnist-sample/report.html").resolve()) in output
    assert "mnist-sample" in page
    assert set(re.findall(r'(?:src|href)="(#|data:|.)', page)) == {"#", "data:"}
    figures = {path.stem for path in Path("runs/mnist-sample/figures").iterdir()}
    assert len(figures) == 12
    assert set(re.findall(r'<h2 id="(\w+)"', page)) >= figures | {"verdict", "least_sure"}


@pytest.mark.slow
def test_baselines_stand_side_by_side(cli):
    write_digits("data")
    methods = ["ensemble", "plain", "dropout"]
    for method in methods:
        cli(
            "train",
            *SMALL,
            "--data-dir=data",
            f"--method={method}",
            "--members=2",
            f"--out={method}",
        )
    output = cli(
        "evaluate", "ensemble", "--compare", *methods[1:], "--num-samples=3", "--ood=noise"
    )
    assert re.search("ensemble of 2 +plain network +MC dropout", output)
    assert [read(method)["epistemic"] > 1e-4 for method in methods] == [True, False, True]

    x, y = load_images("mnist", "test", "data")
    ensemble = bnn.load("ensemble")
    probs = ensemble.model(x).softmax(-1).mean(0).detach()
    assert read("ensemble")["nll"] == pytest.approx(log_loss(y, probs), rel=1e-4)

    cli("train", *SMALL, "--data=mnist-sample", "--out=other")
    cli(
        "evaluate",
        "plain",
        "--compare",
        "other",
        "--num-samples=3",
        "--ood=noise",
        fails_with="different test sets",
    )
    cli("evaluate", "plain", "--ood=nowhere", fails_with="--ood nowhere")
    cli("evaluate", "data", fails_with="not a run")


def test_warnings_for_a_stuck_and_a_collapsed_posterior():
    model = mlp(3, 3, 3, 3)
    set_posterior(model[2].weight_posterior, 0.0, 1.0)
    set_posterior(model[4].weight_posterior, 0.6, 0.2)
    result = posterior_diagnostics(model)
    stuck, collapsed = result["warnings"]
    assert "initial value in 0.weight," in stuck
    assert "prior in 2.weight." in collapsed
    assert result["layers"][4]["signal_to_noise"] == pytest.approx([3] * 5)
    assert posterior_diagnostics(model, may_collapse=True)["warnings"] == [stuck]


def test_a_relevance_prior_may_switch_a_layer_off(monkeypatch):
    monkeypatch.setattr(diagnostics, "_COLLAPSED_KL_PER_WEIGHT", math.inf)
    model = mlp(3, 3, 3)
    model[0].weight_posterior.prior = RelevancePrior()
    assert "to the prior in 2.weight. " in posterior_diagnostics(model)["warnings"][-1]


def test_calibration_minimises_the_validation_nll(cli):
    cli("train", *SMALL, "--data=mnist-sample", "--method=plain", "--calibrate", "--out=run")
    run = bnn.open_run("run")
    x, y = load_splits(run.config).val
    nll = [
        torch.nn.functional.cross_entropy(run.predict(x).log_probs * math.exp(step), y)
        for step in (-0.02, 0, 0.02)
    ]
    assert nll[1] == min(nll)
