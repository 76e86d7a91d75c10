"""The user's own network gets `fit`'s settings, unless a flag says otherwise."""

from pathlib import Path

import pytest
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn import environment as env
from bayesnn.pipeline import layerwise
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.predicting.passes import Member
from bayesnn.training import recipe
from tests.helpers import write_table

FACTORY = """
from torch import nn
def build():
    return nn.Sequential(nn.Linear(3, 400), nn.ReLU(), nn.Linear(400, 1))
"""
FLAGS = "--data=t.csv", "--target=price", "--model=nets.py:build", "--no-progress", "--out=run"


@pytest.fixture(autouse=True)
def _files():
    write_table("t.csv")
    Path("nets.py").write_text(FACTORY)


def resolved(**values):
    """The spec, and a network as it is before and after conversion."""
    given = {"data": "t.csv", "target": "price", "model": "nets.py:build"} | values
    spec, splits = resolve(RunConfig.parse(given))
    with env.seeded(spec.seed):
        plain = spec.plain_member(splits.schema, "constant").model
    with env.seeded(spec.seed):
        return spec, splits, plain, spec.new_member(splits, "constant").model


def test_the_defaults_are_those_of_fit():
    spec, splits, expected, model = resolved()
    recipe.convert(expected, (), len(splits.train[1]))
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    rows, member = len(splits.train[1]), Member(model, bnn.GaussianLikelihood())
    options = recipe.trainer_options(expected, (), 1, {}, num_data=rows, has_classes=False)
    del options["check_every"]  # A run keeps more checkpoints.
    actual = spec.config.model_dump() | layerwise.rates(member, spec.training, rows)
    assert {name: actual[name] for name in options} == options
    assert spec.calibrate


@pytest.mark.parametrize("values", [{"prior_std": 0.7}, {"init_std": 0.03}, {"exclude": "2"}])
def test_a_flag_changes_its_own_setting_alone(values):
    first, default = (resolved(**each)[3].network[0].weight_posterior for each in (values, {}))
    assert first.prior.std.item() == pytest.approx(
        values.get("prior_std", default.prior.std.item())
    )
    assert first.std.mean().item() == pytest.approx(
        values.get("init_std", default.std.mean().item()), rel=1e-5
    )
    assert len(list(bnn.named_posteriors(resolved(**values)[3]))) == 2 - ("exclude" in values)


def test_flags_of_training_are_kept():
    values = {"beta": 1, "lr": 0.5, "epochs": 7, "batch_size": 9, "layerwise_lr": False}
    assert resolved(**values)[0].config.model_dump(include=set(values)) == values


def test_such_a_run_resumes_and_says_that_it_is_tempered(cli):
    output = cli("train", *FLAGS, "--epochs=2")
    assert "tempered at beta" in output
    assert "Ignoring" not in output
    cli("train", "--out=run", "--resume", "--trust-code", "--epochs=3")
    assert len(Path("run/history.csv").read_text().splitlines()) == 4
    assert bnn.open_run("run", trust_code=True).config.init_std is None


@pytest.mark.parametrize("flag", ["--prior=layerwise", "--layerwise-lr", "--init-std=null"])
def test_the_recipe_for_tables_refuses_them(cli, flag):
    cli("train", "--data=t.csv", "--target=price", flag, fails_with="the recipe for tables")
