"""What the report promises, and what it says when it can promise nothing."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

SMALL = (
    "--model=mlp",
    "--hidden=8",
    "--epochs=10",
    "--lr=0.03",
    "--beta=1",
    "--no-progress",
    "--out=run",
)


def read_metrics():
    return json.loads(Path("run/metrics.json").read_text())


@pytest.mark.slow
def test_the_threshold_comes_with_its_guarantee_or_the_data_are_called_too_few(cli):
    x = np.random.default_rng(0).normal(size=1500)
    pd.DataFrame({"x": x, "y": np.where(x > 0, "up", "down")}).to_csv("rows.csv", index=False)
    cli("train", "--data=rows.csv", "--target=y", *SMALL)

    output = cli("evaluate", "run", "--num-samples=2")
    assert "with 95% confidence, at most 3% of the answers" in output
    assert not [note for note in read_metrics()["warnings"] if "abstention" in note]

    output = cli("evaluate", "run", "--num-samples=2", "--target-error=0.001")
    assert "too few for an abstention threshold" in output
    assert "takes 3,689" in output
    assert "with 95% confidence, at most" not in output
    assert [read_metrics()["abstention"][key] for key in ("threshold", "coverage")] == [None, 0]

    output, metrics = (
        cli("evaluate", "run", "--num-samples=2", "--target-error=0.1"),
        read_metrics(),
    )
    for text in output, Path("run/report.html").read_text(encoding="utf-8"):
        assert "with 95% confidence, at most 10% of the answers" in text
        assert "also tuned the model" in text
    answered = round(metrics["abstention"]["coverage"] * metrics["num_test"])
    wrong = round(metrics["abstention"]["error"] * answered)
    exact = stats.binomtest(wrong, answered).proportion_ci()
    assert metrics["intervals"]["abstention.error"] == pytest.approx(exact)

    # Figures that were saved without a format must not be reused.
    older = read_metrics() | {"intervals": {}}
    del older["settings"]["format"]
    Path("run/metrics.json").write_text(json.dumps(older))
    cli("evaluate", "run", "--num-samples=2", "--target-error=0.1", "--overwrite")
    assert read_metrics() == metrics


@pytest.mark.slow
def test_a_tiny_regression_claims_no_interval_and_has_a_short_curve(cli):
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    pd.DataFrame({"x": x, "y": x + noise}).to_csv("rows.csv", index=False)
    cli("train", "--data=rows.csv", "--target=y", "--test-fraction=0.1", *SMALL)
    output, metrics = cli("evaluate", "run", "--num-samples=300"), read_metrics()
    for score in "RMSE", "CRPS", "NLL":  # Of it and its three baselines.
        (line,) = (line for line in output.splitlines() if line.startswith(f"{score}  "))
        assert line.count("[too few examples]") == 4
    assert "[{:.1%}, {:.1%}]".format(*metrics["intervals"]["coverage.90"]) in output
    assert [row["num_samples"] for row in metrics["by_num_samples"]] == [
        1,
        2,
        4,
        8,
        16,
        32,
        64,
        300,
    ]
    assert (
        metrics["by_num_samples"][-1]["crps"]
        == metrics["by_target"]["y"]["crps"]
        == metrics["crps"]
    )
