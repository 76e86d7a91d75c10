"""What a table's report adds: its rivals, its classes and its columns."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

import bayesnn as bnn
from bayesnn.data.schema import NumericColumn, Schema
from bayesnn.data.splits import Splits
from bayesnn.likelihoods.lognormal import OnLogScale
from bayesnn.reports.amounts import amount
from bayesnn.reports.rivals import on_log_scale
from bayesnn.runs.rows import read_splits
from tests.helpers import Z

FLAGS = "--data=t.csv --target=y --out=run --method=plain --noise=constant --epochs=40"


def evaluated(cli, table, *flags):
    table.to_csv("t.csv", index=False)
    cli("train", *FLAGS.split(), "--no-progress", *flags)
    return cli("evaluate", "run"), json.loads(Path("run/metrics.json").read_text())


def test_each_rival_reaches_what_it_can_in_the_targets_units(cli):
    a, b, idle, noise = np.random.default_rng(0).uniform(-1, 1, (4, 2000))
    y = 500 + 30 * a + 20 * (np.abs(b) > 0.5) + 3 * 3**0.5 * noise
    said, found = evaluated(cli, pd.DataFrame({"a": a, "<i>$b$": b, "idle": idle, "y": y}))
    linear, trees = found["rivals"].values()
    # A line cannot use b, whose step has a std of 10. The noise's is 3.
    assert linear["rmse"] == pytest.approx(np.hypot(10, 3), rel=Z / (2 * 300) ** 0.5)
    assert 3 * (1 - Z / (2 * 300) ** 0.5) < trees["rmse"] < 4
    gaussian = np.log(trees["rmse"] * (2 * np.pi * np.e) ** 0.5)
    assert trees["nll"] == pytest.approx(gaussian, abs=0.03)
    assert "(boosted trees)" in said
    assert [entry["column"] for entry in found["columns"]] == ["a", "<i>$b$", "idle"]
    assert abs(found["columns"][2]["nll_rise"]) < 0.01 * found["columns"][1]["nll_rise"]
    assert Path("run/figures/columns.png").exists()


def test_classes_have_scikit_learns_scores_and_stay_text(cli):
    generator = np.random.default_rng(0)
    x, word = generator.normal(size=600), generator.choice([*"pqr"], 600)
    y = np.where(x + generator.normal(size=600) / 2 > 0, "<b>up", np.where(word == "p", "p", "low"))
    y[0] = "once"
    _, found = evaluated(cli, pd.DataFrame({"x": x, "word": word, "y": y}))
    run = bnn.open_run("run")
    x_test, y_test = read_splits(Path("run"), run.config, run.info).test
    expected = precision_recall_fscore_support(
        y_test, run.predict(x_test).probs.argmax(1), labels=range(4), zero_division=np.nan
    )
    table = pd.DataFrame(found["by_class"]).astype({"precision": float, "recall": float})
    np.testing.assert_allclose(
        table[["precision", "recall", "count"]].T, np.delete(expected, 2, 0), 1e-6
    )
    assert (table.nll * table["count"]).sum() / len(y_test) == pytest.approx(found["nll"], rel=1e-4)
    for rival in found["rivals"].values():
        assert rival["intervals"]["accuracy"][1] > 1 - np.arctan(0.5) / np.pi  # The Bayes rate.
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;up" in page
    assert "(linear model)" in page


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.012345678, "0.01235"), (999.96, "1,000"), (-1_250_000.4, "-1,250,000"), (2e15, "2e+15")],
)
def test_an_amount_has_four_digits_or_all_its_whole_ones(value, text):
    assert amount(value) == text


def test_prices_are_written_in_full(cli):
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    said, found = evaluated(cli, pd.DataFrame({"x": x, "y": 5e6 + 1e6 * x + 1e5 * noise}))
    page = re.sub("base64,[^>]*", "", Path("run/report.html").read_text())
    worst = found["galleries"]["mistakes"][0]
    assert re.search(rf"RMSE +{found['rmse']:,.0f} \[", said)
    assert f"± {worst['std']:,.0f}" in page
    assert worst["prediction"].isdigit()
    assert "e+0" not in said + page


def test_rivals_are_left_out_with_the_reason(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    said, found = evaluated(cli, table, "--val-fraction=0")
    assert "not shown: the run has no validation rows" in said
    assert "rivals" not in found


def test_rivals_learn_the_logarithm_if_the_run_does():
    x = torch.randn(900, 1)
    y = (x + 0.3 * torch.randn(900, 1)).exp()
    target = NumericColumn(name="y", mean=y.mean().item(), std=y.std().item())
    schema = Schema(kind="table", task="regression", input_shape=[1], targets=[target])
    scaled, scale = (y - target.mean) / target.std, OnLogScale(bnn.GaussianLikelihood(), 1)
    scale.fit(scaled, torch.tensor([target.mean / target.std]))
    splits = Splits("t", schema, *zip(x.chunk(3), scaled.chunk(3), strict=True))
    found = on_log_scale(splits, False, scale)["linear model"]
    in_units = type(found)(found.means * target.std + target.mean, found.noise_stds * target.std)
    best = torch.distributions.LogNormal(x[600:], 0.3).log_prob(y[600:])
    assert (best - in_units.log_prob(y[600:])).mean().abs() < 0.03
