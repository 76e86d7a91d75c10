"""Correlated posteriors and mixtures that a release saved must open for ever."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from tests.recipes import saved_posteriors as saved
from tests.recipes.saved_objects import X, outputs, predictions, run_outputs

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
EXPECTED = torch.load(saved.FOLDER / "expected.pt")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("name", saved.MODELS)
def test_a_pickle_and_a_state_dict_give_the_same_outputs_and_go_on_training(name):
    pickled, predictor = torch.load(saved.FOLDER / f"{name}.pt", weights_only=False)
    rebuilt = saved.build(name)
    rebuilt.load_state_dict(torch.load(saved.FOLDER / f"{name}_state.pt"))
    for model in pickled, rebuilt:
        assert_close((outputs(model, X), predictions(predictor)), EXPECTED[name], **CLOSE)


@pytest.mark.parametrize("suffix", ["", "_linearized"])
def test_kronecker_factors_load_into_a_fit_that_now_has_a_full_covariance(suffix):
    model = saved.build(f"full{suffix}")
    model.load_state_dict(torch.load(saved.FOLDER / f"kronecker{suffix}_state.pt"))
    assert_close(outputs(model, X), EXPECTED[f"kronecker{suffix}"][0], **CLOSE)


@pytest.mark.parametrize("name", saved.RUNS)
def test_a_run_predicts_as_it_did_and_resumes(name, cli):
    shutil.copytree(saved.FOLDER / name, "run")
    assert_close(run_outputs(bnn.open_run("run")), EXPECTED[f"{name} run"], **CLOSE)
    cli("train", "--out=run", "--resume", "--epochs=3")
    history = Path("run/history.csv").read_text().splitlines()
    assert history[:-1] == (saved.FOLDER / name / "history.csv").read_text().splitlines()
