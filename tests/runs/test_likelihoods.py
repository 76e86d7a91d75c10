"""`train --likelihood`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesnn as bnn

pytestmark = pytest.mark.slow
TRAIN = "train", "--data=table.csv", "--target=y", "--out=run", "--epochs=30", "--hidden=4"


def write_table(name, count=600):
    x = np.random.default_rng(0).normal(size=count)
    truth = {
        "poisson": stats.poisson(np.exp(x / 3 - 1)),  # So few values would be taken for classes.
        "Negative_Binomial": stats.nbinom(3, 3 / (3 + np.exp(6 + x))),
        "student-t": stats.t(3, 1000 + 50 * x, 10),
    }[name]
    y = truth.rvs(random_state=1)
    pd.DataFrame({"x": x, "y": y}).to_csv("table.csv", index=False)
    return x, y, truth


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("poisson", "table"),
        ("Negative_Binomial", "table"),
        ("Negative_Binomial", "mlp"),
        ("student-t", "table"),
    ],
)
def test_a_run_comes_near_the_true_distribution(name, model, cli):
    x, y, truth = write_table(name)
    size = ["--components=2"] if model == "table" else ["--batch-size=64"]
    cli(*TRAIN, f"--likelihood={name}", f"--model={model}", "--beta=1", "--lr=0.05", *size)
    run = bnn.open_run("run")
    actual = run.predict(run.schema.encode(pd.DataFrame({"x": x}))).log_prob(y)[:, 0].numpy()
    best = truth.logpdf(y) if name == "student-t" else truth.logpmf(y)
    assert (best - actual).mean() < 0.08

    cli("predict", "run", "table.csv", "--out=new.csv", "--num-samples=4", "--conformal")
    table = pd.read_csv("new.csv")
    # The bounds rest on 90 test rows.
    assert ((table["lower"] <= y) & (y <= table["upper"])).mean() > 0.9 - 3 * (0.09 / 90) ** 0.5
    assert (table[["lower", "upper"]] % 1 == 0).all(axis=None) == (name != "student-t")


@pytest.mark.parametrize("name", ["Negative_Binomial", "student-t"])
def test_the_reports_baselines_get_the_same_kind_of_likelihood(name, cli, tmp_path):
    write_table(name)
    size = "--batch-size=64", "--model=mlp"
    cli(*TRAIN, f"--likelihood={name}", "--beta=1", "--lr=0.05", *size)
    cli("evaluate", "run", "--num-samples=4")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["rivals"]["linear model"]["nll"] == pytest.approx(metrics["nll"], abs=0.15)
    run, table = bnn.open_run("run"), pd.read_csv("table.csv")
    mean = bnn.predict(bnn.load("run"), table).mean.mean().item()
    assert mean == pytest.approx(table[run.schema.targets[0].name].mean(), rel=0.2)


@pytest.mark.parametrize("model", ["table", "mlp"])
def test_a_target_with_many_zeros_from_training_to_onnx(model, cli, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = rng.lognormal(7, 0.5, 600) * (3 * x + rng.logistic(size=600) > 1)
    pd.DataFrame({"x": x, "y": y}).to_csv("table.csv", index=False)
    size = ["--components=2", "--designs=sparse-binned:0.1"] if model == "table" else ["--beta=0.1"]
    assert "many zeros" in cli(*TRAIN, f"--model={model}", "--lr=0.05", "--batch-size=64", *size)
    cli("evaluate", "run", "--num-samples=4")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["crps"] < 0.8 * metrics["constant"]["crps"]
    cli("predict", "run", "table.csv", "--out=new.csv")
    table = pd.read_csv("new.csv")
    assert table["lower"].min() == table["upper"].min() == 0
    assert table["prob_zero"].mean() == pytest.approx((y == 0).mean(), abs=0.05)

    if model == "table":  # Its export differs only in taking longer.
        return
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("export", "run", "--out=model.onnx")
    inputs = bnn.open_run("run").schema.encode(pd.DataFrame({"x": x})).numpy()
    session = onnxruntime.InferenceSession("model.onnx")
    served = session.run(["mean", "lower", "upper"], {session.get_inputs()[0].name: inputs})
    expected = table[["prediction", "lower", "upper"]].to_numpy()
    assert np.hstack(served) == pytest.approx(expected, rel=2e-3, abs=1e-2)


def test_a_target_that_does_not_suit_is_named(cli):
    write_table("student-t")
    cli(*TRAIN, "--likelihood=poisson", fails_with="needs whole numbers from 0")
    pd.read_csv("table.csv").eval("y = y - 1000").to_csv("table.csv", index=False)
    cli(*TRAIN, "--likelihood=zero-inflated", fails_with="'y' holds a negative one")
    write_table("poisson")
    cli(*TRAIN, "--likelihood=poisson", "--task=classification", fails_with="for a numeric target")
    cli(*TRAIN, "--likelihood=poisson", "--noise=input", fails_with="leave noise out")
    cli(*TRAIN, "--likelihood=gamma", fails_with="'negative-binomial'")
