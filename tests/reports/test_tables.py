"""What a table's report adds: its baselines, its classes and its columns."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support

import bayesnn as bnn
from bayesnn.reports.measures import amount
from bayesnn.runs.rows import read_splits
from tests.helpers import Z

FLAGS = "--data=t.csv --target=y --out=run --method=plain --noise=constant --epochs=40"


def open_splits(folder):
    run = bnn.open_run(folder)
    return read_splits(Path(folder), run.config, run.info)


def evaluated(cli, table, *flags):
    table.to_csv("t.csv", index=False)
    cli("train", *FLAGS.split(), "--no-progress", *flags)
    return cli("evaluate", "run"), json.loads(Path("run/metrics.json").read_text())


def test_each_baseline_reaches_what_it_can_in_the_targets_units(cli):
    a, b, idle, noise = np.random.default_rng(0).uniform(-1, 1, (4, 2000))
    y = 500 + 30 * a + 20 * (np.abs(b) > 0.5) + 3 * 3**0.5 * noise
    output, metrics = evaluated(cli, pd.DataFrame({"a": a, "<i>$b$": b, "idle": idle, "y": y}))
    linear, trees = metrics["rivals"].values()
    # A line cannot use b, whose step has a std of 10. The noise's is 3.
    assert linear["rmse"] == pytest.approx(np.hypot(10, 3), rel=Z / (2 * 300) ** 0.5)
    assert 3 * (1 - Z / (2 * 300) ** 0.5) < trees["rmse"] < 4
    gaussian = np.log(trees["rmse"] * (2 * np.pi * np.e) ** 0.5)
    assert trees["nll"] == pytest.approx(gaussian, abs=0.03)
    assert "(boosted trees)" in output
    assert [entry["column"] for entry in metrics["columns"]] == ["a", "<i>$b$", "idle"]
    assert abs(metrics["columns"][2]["nll_rise"]) < 0.01 * metrics["columns"][1]["nll_rise"]
    assert Path("run/figures/columns.png").exists()


def test_classes_have_scikit_learns_scores_and_stay_text(cli):
    generator = np.random.default_rng(0)
    x, word = generator.normal(size=600), generator.choice([*"pqr"], 600)
    y = np.where(x + generator.normal(size=600) / 2 > 0, "<b>up", np.where(word == "p", "p", "low"))
    y[0] = "once"
    _, metrics = evaluated(cli, pd.DataFrame({"x": x, "word": word, "y": y}))
    run = bnn.open_run("run")
    x_test, y_test = open_splits("run").test
    expected = precision_recall_fscore_support(
        y_test, run.predict(x_test).probs.argmax(1), labels=range(4), zero_division=np.nan
    )
    table = pd.DataFrame(metrics["by_class"]).astype({"precision": float, "recall": float})
    np.testing.assert_allclose(
        table[["precision", "recall", "count"]].T, np.delete(expected, 2, 0), 1e-6
    )
    assert (table.nll * table["count"]).sum() / len(y_test) == pytest.approx(
        metrics["nll"], rel=1e-4
    )
    for baseline in metrics["rivals"].values():
        assert baseline["intervals"]["accuracy"][1] > 1 - np.arctan(0.5) / np.pi  # The Bayes rate.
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
    output, metrics = evaluated(cli, pd.DataFrame({"x": x, "y": 5e6 + 1e6 * x + 1e5 * noise}))
    page = re.sub("base64,[^>]*", "", Path("run/report.html").read_text())
    worst = metrics["galleries"]["mistakes"][0]
    assert re.search(rf"RMSE +{metrics['rmse']:,.0f} \[", output)
    assert f">{worst['std']:,.0f}<" in page
    assert f">{int(worst['prediction']):,}<" in page
    assert "e+0" not in output + page


def test_baselines_are_left_out_with_the_reason(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    output, metrics = evaluated(cli, table, "--val-fraction=0")
    assert "not shown: the run has no validation rows" in output
    assert "rivals" not in metrics


@pytest.mark.slow
def test_baselines_learn_the_logarithm_if_the_run_does(cli):
    x, noise = np.random.default_rng(0).normal(size=(2, 900))
    table = pd.DataFrame({"x": x, "y": np.exp(x + 0.3 * noise)})
    table.to_csv("t.csv", index=False)
    cli("train", "--data=t.csv", "--target=y", "--out=run", "--test-fraction=0.3", "--epochs=10")
    cli("evaluate", "run", "--num-samples=5")
    metrics = json.loads(Path("run/metrics.json").read_text())
    test = table.iloc[[int(line) - 2 for line in open_splits("run").test_names]]
    best = -stats.lognorm.logpdf(test.y, 0.3, scale=np.exp(test.x)).mean()
    assert metrics["rivals"]["linear model"]["nll"] == pytest.approx(best, abs=0.03)
