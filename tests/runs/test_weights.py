"""Training by the command on a column of weights, and on a rare class."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesnn as bnn
from tests.helpers import Z

FLAGS = "--data=t.csv", "--target=sold", "--hidden=4", "--lr=0.05", "--batch-size=64", "--out=run"
RECIPE = "--components=2", "--beta=0.1"


def write(count, share):
    """Rows whose area says nothing. Their weights make the two classes equally common."""
    sold, area = np.arange(count) < share * count, np.random.default_rng(0).normal(size=count)
    frame = pd.DataFrame({"area": area, "sold": np.where(sold, "yes", "no")})
    frame.assign(w=np.where(sold, 1000 / share, 1000 / (1 - share))).to_csv("t.csv", index=False)
    frame[["area"]].to_csv("new.csv", index=False)


@pytest.mark.parametrize(
    "flags",
    [
        RECIPE,
        (*RECIPE, "--no-calibrate"),
        ("--model=mlp", "--beta=0.1"),
        ("--model=mlp", *RECIPE, "--optimizer=natural"),
        ("--method=ensemble", "--members=2", "--no-calibrate"),
    ],
    ids=" ".join,
)
def test_weights_set_the_probabilities_and_a_resumed_run_keeps_them(cli, flags):
    write(400, 0.2)
    cli("train", *FLAGS, *flags, "--sample-weight=w", "--epochs=4")
    cli("train", "--resume", "--out=run", "--epochs=10")
    cli("predict", "run", "new.csv", "--out=out.csv")
    # The split is stratified, so the error is that of half a batch's worth of rows at the most.
    assert pd.read_csv("out.csv")["prob_yes"].mean() == pytest.approx(0.5, abs=0.5 / 32**0.5)


def test_what_takes_no_weights_refuses_them(cli):
    write(60, 0.2)
    flags = *FLAGS, "--sample-weight=w", "--epochs=1"
    cli("train", *flags, "--method=laplace", fails_with="takes no sample_weight")
    cli("certify", *flags, fails_with="rows that count alike")
    assert not Path("run").exists()
    cli("train", *flags, "--method=plain")
    cli("fit-posterior", "run", "--out=other", fails_with="trained with weights")


def test_a_class_with_few_test_rows_is_covered_by_its_out_of_fold_scores(cli):
    write(800, 0.05)
    cli("train", *FLAGS, *RECIPE, "--drop=w", "--epochs=3")
    assert bnn.open_run("run").predictor.conformal.state()["labels"].bincount().tolist() == [
        114,
        40,
    ]
    cli("predict", "run", "new.csv", "--conformal", "--level=0.8", "--out=out.csv")
    has_yes = pd.read_csv("out.csv")["prediction_set"].str.contains("yes", na=False)
    assert has_yes[:40].mean() == pytest.approx(0.8, abs=Z * (0.8 * 0.2 / 40) ** 0.5)
