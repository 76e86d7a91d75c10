"""A run that was trained with weights is judged on the weighted population."""

import numpy as np
import pandas as pd
import pytest
import torch

from bayesnn.reports.weighting import drawn_rows
from tests.helpers import Z
from tests.reports.reading import TRAIN, body, metrics

FLAGS = "--method=plain", "--model=linear", "--epochs=30", "--lr=0.05", "--sample-weight=w"


def weighted_classes(count):
    """One row in five is a yes, but four fifths of the weight is on those rows."""
    generator = np.random.default_rng(0)
    is_yes = generator.random(count) < 0.2
    a = generator.normal(size=count) + is_yes / 2
    return pd.DataFrame({"a": a, "w": np.where(is_yes, 16, 1), "y": np.where(is_yes, "yes", "no")})


@pytest.mark.parametrize("may_repeat", [False, True])
def test_rows_are_drawn_in_proportion_to_their_weights(may_repeat):
    rows = drawn_rows(torch.tensor([0.5, 1.5]).repeat(5000), may_repeat)
    assert (rows % 2).mean() == pytest.approx(0.75, abs=Z * (0.75 * 0.25 / len(rows)) ** 0.5)
    assert (len(set(rows)) < len(rows)) == may_repeat
    assert drawn_rows(torch.ones(7), may_repeat).tolist() == list(range(7))


def test_a_model_that_is_calibrated_for_the_weighted_population_is_not_overconfident(judge):
    findings, result = judge(table := weighted_classes(8000), *FLAGS), metrics()
    assert not findings[1].startswith("No")
    assert result["ece"] < 0.05
    # Counting each row once, it would be right one time in five.
    for model in result, result["constant"], *result["rivals"].values():
        assert model["accuracy"] == pytest.approx(0.8, abs=Z * (0.16 / result["num_test"]) ** 0.5)
        assert model["ece"] < 0.08
    assert f"which left {result['num_test']:,} of 4,800" in body()
    for entry in result["galleries"]["mistakes"]:
        assert table.y[int(entry["name"]) - 2] != entry["prediction"]


def test_totals_are_of_the_weighted_population(judge):
    a, noise = np.random.default_rng(0).normal(size=(2, 3000))
    table = pd.DataFrame({"a": a, "w": np.where(noise > 0, 4, 1), "y": a + noise})
    assert "Its total is too" not in judge(table, *FLAGS, "--noise=constant")[0]
    result, mean = metrics(), np.average(table.y, weights=table.w)
    for model in result, result["constant"], *result["rivals"].values():
        predicted = model["by_target"]["y"]["total"]["predicted"] / result["num_test"]
        assert predicted == pytest.approx(mean, abs=0.15)  # The plain mean is 0.48 lower.


def test_one_row_with_nearly_all_the_weight_gets_no_answer(judge):
    table = weighted_classes(100).assign(w=10.0 ** (np.arange(100) / 4))
    assert "once they are drawn by weight" in judge(table, *FLAGS)[1]


def test_runs_with_different_weights_are_not_compared(judge, cli):
    judge(weighted_classes(200), *FLAGS)
    cli(*TRAIN.split(), *FLAGS[:-1], "--drop=w", "--test-fraction=0.6", "--out=even")
    cli("evaluate", "run", "--compare", "even", fails_with="weight their rows differently")
