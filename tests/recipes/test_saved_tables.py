"""A run of the recipe for tables, and estimators, that a release saved must open for ever."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bayesnn.files import read_tensors, under, write_tensors
from bayesnn.saving.legacy.runs import upgrade_checkpoint

SAVED = Path(__file__).with_name("format_1_tables")


def test_a_run_with_bins_and_a_log_scale_predicts_as_it_did_and_resumes(cli):
    shutil.copytree(SAVED / "run", "run")
    cli("predict", "run", SAVED / "table.csv", "--out=out.csv")
    expected = pd.read_csv(SAVED / "predictions.csv")
    assert np.allclose(pd.read_csv("out.csv")[list(expected)][:3], expected, rtol=1e-3)
    cli("train", "--out=run", "--resume", "--epochs=41")
    part = "run/parts/beta-0.01-binned/history.csv"
    assert Path(part).read_text().splitlines()[:-1] == (SAVED / part).read_text().splitlines()


def test_pickled_estimators_predict_as_they_did():
    regressor, classifier = pickle.loads((SAVED / "estimators.pickle").read_bytes())
    expected = json.loads((SAVED / "expected.json").read_text())
    rows = pd.read_csv(SAVED / "table.csv")[:3]
    intervals = regressor.predict_interval(rows[["area", "place"]], conformal=True)
    assert np.allclose(intervals, expected["intervals"], rtol=1e-4)
    probs = classifier.predict_proba(rows[["area", "price"]])
    assert np.allclose(probs, expected["probs"], rtol=1e-4)


def test_with_patience_a_log_scales_earlier_scores_are_converted_to_compete_fairly(cli):
    """The release scored the target, and the logarithm is scored now."""
    shutil.copytree(SAVED / "run", "run")
    part = Path("run/parts/beta-0.01-binned")
    tensors, notes = read_tensors(part / "checkpoint.safetensors", "")
    best = {f"best.{name}": t for name, t in under("objective.", tensors).items()}
    write_tensors(Path("patient.safetensors"), tensors | best, notes)
    upgrade_checkpoint(Path("patient.safetensors"))
    converted = read_tensors(Path("patient.safetensors"), "")[1]["history"][-1]["val_nll"]
    cli("train", "--out=run", "--resume", "--epochs=41")  # Its rate has decayed to almost nothing.
    *_, before, after = pd.read_csv(part / "history.csv").val_nll
    assert abs(converted - after) < 0.1 * abs(before - after)


def test_a_new_checkpoint_keeps_a_users_own_temperature():
    tensors = {"objective.model.network.temperature.temperature": torch.ones(())}
    write_tensors(Path("new.safetensors"), tensors, {})
    upgrade_checkpoint(Path("new.safetensors"))
    assert read_tensors(Path("new.safetensors"), "")[0] == tensors
