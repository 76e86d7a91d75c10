"""An option is followed, refused with its limit, or said to be ignored."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import bayesnn as bnn
from bayesnn.pipeline.run import Run


def write_factory(middle):
    Path("nets.py").write_text(
        "from torch import nn\nimport bayesnn\n"
        f"def build():\n    return nn.Sequential(nn.Linear(3, 40), {middle}, nn.Linear(40, 1))\n"
    )


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--hidden 30000 30000", 2**28),
        ("--hidden 5000 5000 --method=ensemble --members=20", 2**28),
        (f"--hidden={10**30}", 2**20),
        ("--hidden" + " 1" * 1001, 1000),
        ("--method=ensemble --members=100000000", 1000),
        ("--beta-grid" + " 1" * 101, 100),
        ("--train-samples=1000000000", 10**4),
        ("--val-samples=1000000000", 10**4),
        ("--epochs=1000000000", 10**6),
        ("--epochs=1000000000 --patience=1000000000", 10**6),
        (f"--epochs={10**400} --patience=1", 2**63),
        ("--threads=100000", 1024),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_size_beyond_reason_is_refused_with_its_limit(train, flags, limit):
    train(*flags.split(), fails_with=f"over the limit of {limit:,}")
    assert not Path("run").exists()


def test_the_other_commands_have_limits_too(train, cli):
    train("--beta=1")
    for command in (
        "predict run t.csv --out=out.csv --num-samples=1000000000",
        "evaluate run --num-samples=1000000000",
        "train --resume --out=run --epochs=1000000000",
        "train --data=mnist-sample --channels=60000 --pool-sizes=20",
        f"certify --num-priors={10**400}",
        "certify --prior-epochs=1000000000",
    ):
        cli(*command.split(), fails_with="over the limit")
    for count in 10**5 + 1, 10**9:
        cli("certify", f"--num-passes={count}", fails_with="over the limit of 100,000")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_one_line(train, monkeypatch, allocate):
    monkeypatch.setattr("bayesnn.runs.train.fit_run", lambda *_: allocate(2**58))
    train(fails_with="out of memory")


def test_more_draws_predict_fewer_rows_at_once_with_the_same_result(train, cli, monkeypatch):
    train("--beta=1")
    cli("predict", "run", "t.csv", "--out=whole.csv", "--num-samples=100")
    sizes, predict = [], Run.predict
    monkeypatch.setattr("bayesnn.pipeline.run.VALUES_AT_ONCE", 2500)
    monkeypatch.setattr(
        Run, "predict", lambda m, x, n, **k: sizes.append(len(x)) or predict(m, x, n, **k)
    )
    cli("predict", "run", "t.csv", "--out=cut.csv", "--num-samples=100")
    assert sizes == [25, 25, 10]
    pd.testing.assert_frame_equal(pd.read_csv("cut.csv"), pd.read_csv("whole.csv"), rtol=1e-4)


def test_dropout_stays_on_in_the_users_model(train):
    write_factory("nn.Dropout(0.2)")
    train("--model=nets.py:build", "--method=dropout")
    run, x = bnn.open_run("run", trust_code=True), torch.ones(1, 3)
    first, _, last = run.model.network
    terms = (first(x) * last.weight).detach() * run.schema.targets[0].std
    # Each term is kept with probability 0.8 and then divided by that, so its variance is t² / 4.
    expected = terms.square().sum().item() / 4
    actual = run.predict(x.expand(500, 3), 32).means.var().item()
    assert actual == pytest.approx(expected, rel=5 * (2 / 16_000) ** 0.5)


@pytest.mark.parametrize(
    ("middle", "method", "message"),
    [
        ("nn.ReLU()", "dropout", "has none"),
        ("nn.Dropout(0.0)", "dropout", "has none"),
        ("bayesnn.BayesianLinear(40, 40)", "plain", "without their KL"),
    ],
)
def test_a_model_that_does_not_suit_the_method_is_refused(train, middle, method, message):
    write_factory(middle)
    train("--model=nets.py:build", f"--method={method}", fails_with=message)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("", None),
        ("--prior=gaussian --prior-std=0.5 --hidden=4", None),
        ("--members=3", "members"),
        ("--dropout=0.1", "dropout"),
        ("--prior-std=0.5", "prior_std"),
        ("--method=plain --init-std=0.1 --beta=0.5", "beta, init_std"),
        ("--norm=batch", "norm"),
        ("--image-size=8", "image_size"),
        ("--beta=0.5 --beta-grid=0.1", "beta"),
        ("--model=nets.py:build --prior=gaussian --init-std=0.1", "init_std"),
    ],
)
def test_an_option_with_no_effect_is_named(train, flags, ignored):
    write_factory("bayesnn.BayesianLinear(40, 40)")
    lines = [line for line in train(*flags.split()).splitlines() if "Ignoring" in line]
    assert [line.split(":")[0] for line in lines] == ([f"Ignoring {ignored}"] if ignored else [])


def test_resuming_cannot_clear_an_option(train):
    train("--beta=1", "--patience=5")
    train("--resume", "--patience=null", fails_with="was started with patience: 5")


def test_a_run_that_a_flag_swallowed_is_explained(cli):
    cli("fit-posterior", "--include", "*", "run", fails_with="RUN (before the flags")
    cli("predict", "run", "--keep", "id", "new.csv", "--out=p.csv", fails_with="INPUT (before the")
