import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.cli import main
from bayesnn.data.mnist import read_idx
from bayesnn.data.options import DataOptions
from bayesnn.pac_bayes import risk_bound
from bayesnn.runs.rows import read_splits
from bayesnn.training.trainer import Trainer
from tests.helpers import Z, write_digits, write_idx

SMALL = ("--data-dir=data", "--model=mlp", "--epochs=2", "--num-passes=2", "--no-progress")


def test_the_certificate_can_be_recomputed_and_its_prior_never_sees_its_data(cli):
    raw = write_digits("data", sizes=(1000, 100))
    flags = *SMALL, "--prior-fraction=0.6", "--prior-epochs=5", "--augment=0.5", "--num-priors=3"
    assert "true error is at most" in cli("certify", *flags, "--out=first")
    saved = json.loads(Path("first/certificate.json").read_text())
    names = "empirical_risk", "kl", "num_data", "num_draws", "delta", "delta_mc", "num_priors"
    assert saved["risk_bound"] == risk_bound(**{name: saved[name] for name in names})
    assert (saved["num_data"], saved["num_draws"], saved["num_priors"]) == (400, 800, 3)
    assert saved["test_error"] < saved["risk_bound"] < 0.9
    assert saved["kl"] == pytest.approx(bnn.kl_divergence(bnn.load("first")).item(), abs=0.01)

    path = raw / "train-images-idx3-ubyte.gz"
    images = read_idx(path, 3)
    images[np.random.RandomState(DataOptions().split_seed).permutation(1000)[600:]] //= 2
    write_idx(path, images)
    cli("certify", *flags, "--out=second")
    first, second = (dict(bnn.load(run).model.named_buffers()) for run in ("first", "second"))
    assert_close(first, second, rtol=0, atol=0)
    cli("train", "--resume", "--out=first", fails_with="bayesnn certify")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prior=learned", "LearnedPrior"),
        ("--calibrate", "leave out"),
        ("--augment=1", "prior's training only"),
        ("--delta=0.999", "delta + delta_mc"),
    ],
)
def test_an_unsound_recipe_is_refused_before_training(cli, flag, message):
    write_digits("data")
    cli("certify", *SMALL, flag, fails_with=message)
    assert not Path("runs").exists()


BINARISING = """
from torch import nn

class Binarise(nn.Module):
    def forward(self, x):
        return x.flatten(1).round()

def build():
    return nn.Sequential(Binarise(), nn.Linear(64, 2))
"""


@pytest.mark.parametrize("model", ["mlp", "binarising.py:build"])
def test_copies_of_the_priors_rows_are_found_before_training(cli, model):
    Path("binarising.py").write_text(BINARISING)
    random = np.random.default_rng(0)
    x, y = 200 * random.integers(0, 2, (150, 8, 8), dtype=np.uint8), random.integers(0, 2, 150)
    copies = [x + (0 if model == "mlp" else shade) for shade in range(4)]
    np.savez("coins.npz", x=np.concatenate(copies), y=np.tile(y, 4))
    options = f"--model={model}", "--prior-fraction=0.5", "--prior-epochs=30", "--prior-lr=0.03"
    output = cli("certify", "--data=coins.npz", *options, "--num-passes=2", "--out=run")
    assert output.index("are copies of the prior's rows") < output.index("Training the prior")
    assert "counts in num_priors" in output[: output.index("Training the prior")]
    saved = json.loads(Path("run/certificate.json").read_text())
    assert saved["num_data"] + saved["num_prior_data"] / 4 + saved["num_held_out"] == 150
    assert saved["risk_bound"] > 0.5


def certificate(run="run"):
    return json.loads(Path(run, "certificate.json").read_text())


def test_the_kl_on_principal_axes_is_that_of_a_correlated_posterior_on_the_features(cli):
    write_digits("data", sizes=(600, 100))
    flags = "--backbone=wavelets", "--data-dir=data", "--epochs=8", "--num-passes=1", "--out=run"
    assert "100 held-out rows" in cli("certify", *flags)
    saved, model = certificate(), bnn.load("run").model.double()
    weights, bias = (q for _, q in bnn.named_posteriors(model))
    axes, std = model.rotation.axes, saved["config"]["prior_std"]
    assert (axes - torch.eye(800)).abs().max() > 0.5
    prior = MultivariateNormal(0 * axes[0], scale_tril=std * torch.eye(800).double())
    kl = bias.kl()
    for mean, stds in zip(weights.mean, weights.std, strict=True):
        kl = kl + kl_divergence(MultivariateNormal(axes @ mean, axes * stds**2 @ axes.T), prior)
    assert saved["kl"] == pytest.approx(kl.item(), abs=0.01)
    assert saved["test_error"] < saved["risk_bound"] < 0.8
    assert saved["num_priors"] == 10**8
    cli("certify", *flags, "--overwrite", "--num-priors=10", fails_with="chose the design")
    assert not any("not fitted" in line or "backbone" in line for line in saved["assumptions"])
    for bound, error in (
        ("held_out_bound", "test_error"),
        ("held_out_bound_of_means", "test_error_of_means"),
    ):
        assert stats.binom.cdf(round(100 * saved[error]), 100, saved[bound]) == pytest.approx(0.035)


@pytest.mark.parametrize("flag", ["--prior-fraction=0.5", "--prior=centered"])
@pytest.mark.slow
def test_a_prior_with_a_mean_gets_no_axes_from_the_bounds_rows(cli, flag):
    raw, options = write_digits("data"), (*SMALL, "--model=linear", "--backbone=wavelets", flag)
    cli("certify", *options, "--prior-epochs=1", "--out=first")
    images = read_idx(path := raw / "train-images-idx3-ubyte.gz", 3)
    rows = np.random.RandomState(0).permutation(300)[150:]
    images[rows] = images[rows, ::-1]
    write_idx(path, images)
    cli("certify", *options, "--prior-epochs=1", "--out=second")
    first, second = (dict(bnn.load(run).model.named_buffers()) for run in ("first", "second"))
    assert_close(first, second, rtol=0, atol=0)


def customers(count, seed=0):
    generator = np.random.default_rng(seed)
    age, town = generator.normal(40, 10, count), generator.choice(["ely", "rye", "wye"], count)
    leaves = (age - 40) / 3 + 2 * (town == "rye") + generator.logistic(size=count) > 0
    return pd.DataFrame({"age": age, "town": town, "leaves": leaves.astype(int)})


TABLE = "certify", "--data=t.csv", "--target=leaves", "--num-passes=4", "--no-progress"
QUICK = "--prior-epochs=20", "--epochs=4"


def test_a_tables_bound_holds_and_its_encoding_never_sees_the_bounds_rows(cli):
    (table := customers(1000)).to_csv("t.csv", index=False)
    cli(*TABLE, *QUICK, "--out=first")
    saved, run, new = certificate("first"), bnn.open_run("first"), customers(20_000, seed=1)
    probs = run.predict(run.schema.encode(new), 1).probs  # One draw serves all the rows.
    error = (probs.argmax(1).numpy() != new.leaves).mean()
    assert error + Z * (0.25 / len(new)) ** 0.5 < min(saved["risk_bound"], 0.4)

    prior_rows = read_splits(Path("first"), run.config, run.info).holdout.train[:255]
    others = np.setdiff1d(np.arange(1000), prior_rows)
    table.loc[others, "age"] += 500
    table.loc[others, "town"] = "new"
    table.to_csv("t.csv", index=False)
    cli(*TABLE, *QUICK, "--out=second", "--init-std=0.001")
    second = bnn.open_run("second")
    assert (saved["num_prior_data"], second.schema) == (255, run.schema)
    assert_close(*(dict(each.model.named_buffers()) for each in (run, second)), rtol=0, atol=0)


def test_a_row_counter_is_no_input_and_a_useless_bound_says_so(cli):
    table = customers(400).assign(leaves=np.arange(400) < 200, row=np.arange(400))
    table.to_csv("t.csv", index=False)
    assert "None of these beats always answering" in cli(*TABLE, *QUICK, "--out=run")
    assert certificate()["risk_bound"] > 0.5


def test_a_table_is_certified_by_its_named_groups(cli):
    customers(600).assign(family=np.arange(600) // 3).to_csv("t.csv", index=False)
    cli(*TABLE, *QUICK, "--split-by=family", "--out=run")
    saved = certificate()
    assert (saved["num_prior_data"], saved["num_data"], saved["num_held_out"]) == (153, 119, 30)


def test_an_unsound_table_is_refused(cli):
    customers(100).to_csv("t.csv", index=False)
    cli(*TABLE, "--prior-fraction=0", fails_with="encoding needs rows of its own")
    cli(*TABLE, "--split-by=age", "--numeric=age", fails_with="independent rows")
    cli(*TABLE, "--target=age", fails_with="classifier's error")
    cli(*TABLE, "--model=table", fails_with="chooses among networks")


def test_copies_tighten_neither_bound_through_a_backbone(cli):
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 255, (70, 9, 9), dtype=np.uint8), generator.integers(0, 2, 70)
    np.savez("coins.npz", x=np.tile(x, (5, 1, 1)), y=np.tile(y, 5))
    cli("certify", "--data=coins.npz", "--backbone=wavelets", *QUICK, "--num-passes=1", "--out=run")
    saved = certificate()
    assert (saved["num_data"], saved["num_held_out"]) == (59, 11)
    assert min(saved["risk_bound"], saved["held_out_bound"]) > 0.5


@pytest.mark.parametrize("stop_at", [10, pytest.param(22, marks=pytest.mark.slow)])
def test_it_resumes_to_the_same_certificate(cli, monkeypatch, stop_at):
    customers(300).to_csv("t.csv", index=False)
    flags = *TABLE, *QUICK, "--num-priors=7"
    cli(*flags, "--out=whole")
    epochs = []

    def stop(record):
        epochs.append(record)
        if len(epochs) == stop_at:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("bayesnn.pipeline.fitting.Trainer", functools.partial(Trainer, callback=stop))
        assert main([*flags, "--out=run"]) == 130
        cli("certify", "--resume", "--out=run", "--num-priors=1", fails_with="num_priors: 7")
        cli("certify", "--resume", "--out=run", "--epochs=9", fails_with="epochs: 4")
        cli("certify", "--resume", "--out=run")
    assert len(epochs) <= 25
    for key in "risk_bound", "kl", "held_out_bound", "config":
        assert certificate()[key] == certificate("whole")[key]
