"""Student's t, counts, and the folders of `Trainer` and `save_pretrained` must open for ever."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from tests.recipes import saved_likelihoods as saved
from tests.recipes.saved_objects import LABELS, X, predictions, run_outputs

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
EXPECTED = torch.load(saved.FOLDER / "expected.pt")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("name", saved.LIKELIHOODS)
def test_each_saved_form_predicts_as_it_did(name):
    shutil.copytree(saved.FOLDER / name, "run")
    shutil.copytree(saved.FOLDER / f"{name}_trainer", "trainer")
    results = {
        "pickle": predictions(torch.load(saved.FOLDER / f"{name}.pt", weights_only=False)),
        "trainer": saved.seeded_prediction(bnn.load("trainer", model=saved.plain()), X),
        "run": run_outputs(bnn.open_run("run")),
    }
    assert_close(results, EXPECTED[name], **CLOSE)
    history = saved.trainer(name, 4, "trainer").fit((X, saved.COUNTS), resume=True)
    assert history[-1]["lr"] == pytest.approx(1e-4)  # The scheduler kept its count of steps.


@pytest.mark.parametrize("name", saved.PRETRAINED)
def test_a_pretrained_folder_predicts_as_it_did(name):
    pytest.importorskip("peft")
    kind = pytest.importorskip("transformers").BertForSequenceClassification
    model = bnn.load(saved.FOLDER / name, model=kind.from_pretrained(saved.FOLDER / "base"))
    assert_close(saved.seeded_prediction(model, LABELS.view(8, 3)), EXPECTED[name], **CLOSE)
