"""Mixtures, and Bayes after training, from the command line."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.runs.rows import read_splits
from bayesnn.training.step import Step

pytestmark = pytest.mark.slow
IMAGES = "--data=mnist-sample --epochs=1 --channels=4 --hidden=8 --no-progress --device=cpu"


def weights(folder):
    return bnn.load(folder).state_dict()


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("include", [[], ["--include=*"]], ids=["last layer", "every layer"])
@pytest.mark.parametrize("members", [1, 2])
def test_a_plain_run_becomes_the_run_that_the_method_gives(train, cli, include, members):
    train(*(["--method=plain"] if members == 1 else ["--method=ensemble", "--members=2"]))
    cli("fit-posterior", "run", "--out=after", *include)
    train("--method=laplace", f"--components={members}", "--out=direct", *include)
    assert_close(weights("after"), weights("direct"), rtol=0, atol=0)
    assert bnn.load("after").calibration == bnn.load("direct").calibration
    assert isinstance(bnn.load("after").model, bnn.Mixture) == (members > 1)
    assert "Laplace" in cli("evaluate", "after", "--compare", "run")
    assert np.isfinite(metrics("after")["evidence"]["elbo"])
    layers = [layer["name"] for layer in metrics("after")["posterior"]["layers"]]
    assert layers == (["dense1 + dense2"] if include else ["dense2"])
    cli("predict", "after", "t.csv", "--out=out.csv")
    assert len(pd.read_csv("out.csv")) == 60
    for folder in "after", "direct":
        cli("train", "--resume", f"--out={folder}", "--epochs=3")
    assert_close(weights("after"), weights("direct"), rtol=0, atol=0)


def test_images_get_a_report_with_a_kronecker_posterior(cli):
    cli("train", *IMAGES.split(), "--method=laplace", "--include", "dense1", "dense2", "--out=run")
    cli("evaluate", "run", "--num-samples=2")
    actual = metrics("run")
    assert [layer["name"] for layer in actual["posterior"]["layers"]] == ["dense1", "dense2"]
    assert actual["epistemic"] > 0


def test_mistakes_are_named_before_any_work(train, cli):
    train("--method=laplace", "--include=dense9", fails_with="named dense1, dense2")
    assert not Path("run").exists()
    assert "Ignoring include: no effect" in train("--include=dense1", "--beta=1")
    cli("fit-posterior", "run", fails_with="give a run with method: plain or ensemble")
    assert "Ignoring components" in train("--method=plain", "--components=2", "--overwrite")
    cli("fit-posterior", "run", "--out=run", "--overwrite", fails_with="another folder")
    cli("certify", "--data=mnist-sample", "--components=2", fails_with="one Bayesian network")


@pytest.mark.parametrize("is_small", [True, False])
def test_a_mixture_resumes_exactly(train, monkeypatch, is_small):
    if not is_small:
        monkeypatch.setattr("bayesnn.training.stack.MAX_BATCHED_WEIGHTS", 0)
    flags = "--components=3", "--beta=0.5", "--epochs=4", "--check-every=1"
    train(*flags, "--out=whole")
    assert not Path("whole/parts").exists()  # Batched or not, they train together.
    steps, step = iter(range(100)), Step.__call__

    def stopping(*arguments, **options):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return step(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "__call__", stopping)
        with pytest.raises(AssertionError, match="stopped"):
            train(*flags)
    train("--resume", *flags)
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_a_mixture_of_cnns_trains_each_alone_and_resumes_exactly(cli, monkeypatch):
    flags = "train", *IMAGES.split(), "--components=2", "--batch-size=2000"
    cli(*flags, "--out=whole")
    assert sorted(path.name for path in Path("whole/parts").iterdir()) == ["member-1", "member-2"]
    with monkeypatch.context() as patch:
        patch.setattr("bayesnn.pipeline.fitting.total_seconds", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(AssertionError, match="stopped"):
            cli(*flags, "--out=run")
    assert not Path("run/parts/member-2").exists()
    cli("train", "--resume", "--out=run")
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_a_mixtures_run_predicts_as_its_model_does(cli):
    cli("train", *IMAGES.split(), "--model=mlp", "--components=2", "--init-std=0.1", "--out=run")
    assert "Bayesian mixture of 2" in cli("evaluate", "run", "--num-samples=4")
    run = bnn.open_run("run")
    x = read_splits(Path("run"), run.config, run.info).test[0][:20]
    by_member, whole = run.predict(x, 400), bnn.predict(run.model, x, num_samples=400)
    # An entropy lies between 0 and ln 10, so its std is below 1.2.
    assert_close(by_member.aleatoric, whole.aleatoric, rtol=0, atol=5 * 1.2 * (2 / 400) ** 0.5)
    with bnn.posterior_mean(run.model):
        assert_close(run.predict(x), bnn.predict(run.model, x), rtol=0, atol=1e-5)
        assert (run.predict(x).epistemic < by_member.epistemic).all()


def test_one_config_serves_a_natural_gradient_and_its_baselines(train):
    Path("c.yaml").write_text("optimizer: natural\nplain_lr: 0.007\nschedule: constant\nbeta: 1")
    cases = {"": 0.05, "--method=plain": 0.007, "--method=plain --lr=0.002": 0.002}
    for flags, rate in cases.items():
        train("--config=c.yaml", "--overwrite", *flags.split())
        assert set(pd.read_csv("run/history.csv")["lr"]) == {rate}


def test_a_flat_fit_is_warned_of_once_and_in_the_report(cli):
    x = np.linspace(-3, 3, 20)
    pd.DataFrame({"x": x, "y": np.sin(3 * x)}).to_csv("sine.csv", index=False)
    flags = "--data=sine.csv --target=y --out=run --noise=constant --epochs=200"
    flags += " --designs linear:1 binned:2"
    assert cli("train", *flags.split(), "--lr=0.01").count("fallen back to its prior") == 1
    assert "fallen back to its prior" in cli("evaluate", "run")


def test_excluded_layers_stay_plain_in_a_run(train, cli):
    train("--exclude=dense9", "--beta=1", fails_with="dense9")
    train("--exclude=dense1", "--beta=1")
    owners = {name.split(".")[1] for name, _ in bnn.named_posteriors(bnn.load("run").model)}
    assert owners == {"dense2"}
    cli("evaluate", "run", "--num-samples=2")
    cli("certify", *IMAGES.split(), "--exclude=conv*", "--out=certified", fails_with="conv1")
