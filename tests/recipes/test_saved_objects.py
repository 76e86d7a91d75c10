"""Pickles, state dicts and checkpoints that a release saved must open for ever."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.files import under
from tests.recipes import saved_objects as saved

EXPECTED = torch.load(saved.FOLDER / "expected.pt")
# Another CPU may round differently.
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def opened(name):
    return torch.load(saved.FOLDER / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("form", ["pickle", "state dict"])
@pytest.mark.parametrize("name", saved.MODELS)
def test_a_model_gives_the_same_outputs_and_goes_on_training(name, form):
    build, inputs = saved.MODELS[name]
    model = opened(name) if form == "pickle" else build()
    if form == "state dict":
        model.load_state_dict(opened(f"{name}_state"))
    assert_close(saved.outputs(model, inputs), EXPECTED[name], **CLOSE)


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("elbo", saved.losses),
        ("pac_bayes", saved.losses),
        ("predictor_classes", saved.predictions),
        ("predictor_bits", saved.predictions),
        ("predictor_numbers", saved.predictions),
        ("prediction", list),
        ("run_table", saved.run_outputs),
        ("run_images", saved.run_outputs),
    ],
)
def test_a_pickle_gives_the_same_outputs_and_can_be_saved_again(name, measure):
    torch.save(opened(name), "again.pt")
    for value in opened(name), torch.load("again.pt", weights_only=False):
        assert_close(measure(value), EXPECTED[name], **CLOSE)


def test_a_predictors_state_dict_holds_its_draws():
    predictor = bnn.Predictor(saved.layers(), bnn.GaussianLikelihood(), num_samples=3)
    predictor.load_state_dict(opened("predictor_numbers_state"))
    assert_close(saved.predictions(predictor), EXPECTED["predictor_numbers"], **CLOSE)


def test_a_pickled_model_keeps_its_ties_and_converts_back():
    model = opened("converted")
    plain = bnn.to_deterministic(model)
    assert model[0].weight_posterior is model[2].weight_posterior
    assert not plain._forward_pre_hooks
    assert_close(plain(saved.TOKENS), EXPECTED["converted"][0][0], **CLOSE)


@pytest.mark.parametrize("resume", [True, False], ids=["from a checkpoint", "from the seed"])
def test_training_ends_where_the_releases_did(resume):
    out = shutil.copytree(saved.FOLDER / "half_trained", "run") if resume else None
    state, elbos = saved.fit(saved.trainer(out), resume=resume)
    weights = {name: value for name, value in state.items() if not name.endswith("likelihood_kind")}
    assert_close((weights, elbos), EXPECTED["trained"], **CLOSE)


@pytest.mark.parametrize("wrapped", [False, True], ids=["load(run)", "its Predictor"])
def test_the_state_dict_of_a_runs_network_loads_with_its_temperature(wrapped):
    """These were its keys: the run's own, without the member's prefix."""
    folder = shutil.copytree(saved.FOLDER.with_name("format_1") / "images", "run")
    state = under("0.model.", load_file(f"{folder}/weights.safetensors"))
    state["temperature.temperature"] *= 2
    predictor = bnn.load(folder)
    expected = copy.deepcopy(predictor.model.state_dict()), 2 * predictor.calibration.temperature
    if wrapped:
        predictor = bnn.Predictor(predictor, num_samples=2)
        state = {f"model.{key}": value for key, value in state.items()}
        state |= dict(predictor.named_buffers(recurse=False))
    for parameter in predictor.parameters():
        parameter.data += 1
    predictor.load_state_dict(state)
    assert_close((predictor.model.state_dict(), predictor.calibration.temperature), expected)
