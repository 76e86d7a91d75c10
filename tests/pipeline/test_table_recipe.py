import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.pipeline.candidates import candidates
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.held_out import Rows
from bayesnn.runs.rows import read_splits

pytestmark = pytest.mark.slow
SMALL = "--data=t.csv --out=run --no-progress --device=cpu --model=table --components=5 --hidden=8"


@pytest.fixture(autouse=True)
def table():
    generator = np.random.default_rng(0)
    area, place = generator.uniform(0, 4, 400), generator.choice(["town", "farm"], 400)
    frame = pd.DataFrame({"area": area, "place": place, "street": np.arange(400) % 40})
    frame["price"] = np.exp(area + (place == "town") + generator.normal(0, 0.2, 400))
    frame.to_csv("t.csv", index=False)
    return frame


def resolved(**values):
    return resolve(RunConfig.parse({"data": "t.csv", "target": "price"} | values))


@pytest.mark.parametrize(
    ("values", "model"),
    [
        ({}, "table"),
        ({"epochs": 3, "lr": 0.1}, "table"),
        ({"hidden": 9, "beta": 1, "optimizer": "adam"}, "table"),
        ({"method": "plain"}, "mlp"),
        ({"model": "mlp"}, "mlp"),
    ],
)
def test_a_table_takes_the_recipe_unless_a_model_or_another_method_is_named(values, model):
    assert resolved(**values)[0].config.model == model


@pytest.mark.parametrize(("target", "is_log"), [("price", True), ("area", False)])
def test_the_designs_share_a_scale_and_only_some_have_bins(target, is_log):
    every = candidates(*resolved(target=target, task="regression"))
    assert {each.design.is_log for each in every} == {is_log}
    assert [bool(each.design.edges) for each in every] == ["binned" in each.name for each in every]


def test_a_test_target_does_not_decide_the_model_and_a_negative_one_is_reported(cli, table):
    table.loc[np.random.RandomState(0).permutation(400)[1:3], "price"] = [-1, 0]
    table.to_csv("t.csv", index=False)
    flags = "--target=price", "--epochs=1", "--beta=0.1"
    assert "learn its logarithm" in cli("train", *SMALL.split(), *flags)
    assert "A test target is negative" in cli("evaluate", "run", "--num-samples=5")
    x = bnn.open_run("run").schema.encode(table)
    assert (bnn.predict(bnn.load("run"), x).interval(0.999)[0] > 0).all()


def test_it_needs_no_validation_rows_and_resumes_with_the_flags_that_began_it(cli):
    flags = "--target=price --split-by=street --val-fraction=0 --noise=auto --epochs=1 --resume"
    for _ in range(2):
        cli("train", *SMALL.split(), *flags.split())
    assert bnn.open_run("run").info.noise == "input"
    predict = "predict", "run", "t.csv", "--out=out.csv", "--conformal"
    cli(*predict)
    cli(*predict, "--level=0.99", fails_with="needs 99 held-out groups, and there are 40")


def test_a_skewed_target_from_training_to_conformal_bounds(cli, table):
    flags = "--target=price", "--drop=street", "--epochs=25", "--lr=0.05", "--beta=0.1"
    assert "learn its logarithm" in cli("train", *SMALL.split(), *flags)
    cli("evaluate", "run", "--num-samples=10")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["nll"] < metrics["rivals"]["boosted trees"]["nll"]
    # These few epochs are rightly called too few.
    assert [text for text in metrics["warnings"] if "raise epochs" not in text] == []

    cli("predict", "run", "t.csv", "--out=out.csv", "--level=0.999")
    out, median = pd.read_csv("out.csv"), np.exp(table.area + (table.place == "town"))
    assert (out.lower > 0).all()
    assert np.log(out.prediction / median).abs().mean() < 0.1
    # The test rows set the width, so exactly the conformal share of them is inside.
    cli("predict", "run", "t.csv", "--out=out.csv", "--level=0.8", "--conformal")
    out, run = pd.read_csv("out.csv"), bnn.open_run("run")
    test = run.in_user_units(read_splits(Path("run"), run.config, run.info).test[1])[:, 0]
    rows = np.abs(table.price.to_numpy() - test.numpy()[:, None]).argmin(1)
    inside = (out.lower * 0.9999 <= table.price) & (table.price <= out.upper * 1.0001)
    assert inside[rows].sum() == np.ceil(0.8 * 61)


def test_classes_get_sets_and_out_of_fold_predictions_keep_their_order(cli):
    cli("train", *SMALL.split(), "--target=place", "--epochs=2", "--designs=binned:0.1")
    cli("evaluate", "run", "--num-samples=5")
    assert json.loads(Path("run/metrics.json").read_text())["abstention"]["val_tuned_model"]
    for _ in range(2):  # It knows its own result, and replaces it.
        cli("predict", "run", "t.csv", "--out=out.csv", "--conformal", "--level=0.95")
    sets = pd.read_csv("out.csv").prediction_set
    assert "farm; town" in set(sets) <= {"farm", "town", "farm; town"}

    run = bnn.open_run("run")
    rows = Rows.in_folds(run.spec, read_splits(Path("run"), run.config, run.info))
    with bnn.posterior_mean(run.model):
        each = torch.stack([network(rows.x) for network in run.model])
        held_out = each[rows.folds, torch.arange(len(rows.x))]
        assert_close(rows.outputs(run.predictor, 1)[0], held_out)
        calibrated = held_out / run.predictor.calibration.temperature
        assert_close(rows.predictions(run.predictor, 1, "draws").probs, calibrated.softmax(1))
    assert not rows.weights(5)[torch.arange(len(rows.x)), rows.folds].any()
    assert (rows.weights(5).sum(1) == 4).all()


def test_no_fold_divides_a_group_and_later_rows_never_train():
    spec, splits = resolved(split_by="street")
    rows = Rows.in_folds(spec, splits)
    assert len(rows.y) == len(splits.train[1]) + len(splits.val[1])
    assert (
        pd.Series(rows.folds).groupby(rows.groups.numpy()).nunique().max()
        == 1
        < rows.groups.max()
        < 100
    )
    spec, splits = resolved(split_by="area", numeric="area")
    assert_close(Rows.in_folds(spec, splits).x, splits.train[0])


@pytest.mark.parametrize(
    "more", [[], ["--split-by=street", "--estimator=local", "--prior=mixture"]]
)
def test_an_interrupted_run_resumes_to_the_same_bits(cli, monkeypatch, more):
    flags = *SMALL.split(), "--target=price", "--epochs=3", "--beta=0.1", *more
    cli("train", *flags, "--out=whole")
    save, calls = bnn.training.checkpoint.TrainingState.save, iter(range(100))

    def save_then_stop(*arguments, **options):
        save(*arguments, **options)
        if next(calls) == 4:
            raise RuntimeError("stopped")

    monkeypatch.setattr(bnn.training.checkpoint.TrainingState, "save", save_then_stop)
    with pytest.raises(RuntimeError, match="stopped"):
        cli("train", *flags)
    cli("train", "--out=run", "--resume")
    whole, resumed = bnn.open_run("whole"), bnn.open_run("run")
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.predictor.calibration == whole.predictor.calibration


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--components=1", "at least 2 components"),
        ("--method=plain", "needs method: bayesian"),
        ("--estimator=flipout", "takes no estimator"),
    ],
)
def test_what_the_recipe_cannot_do_is_refused(cli, flag, message):
    cli("train", *SMALL.split(), "--target=price", flag, fails_with=message)
