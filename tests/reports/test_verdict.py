"""The verdict, on runs that are good, and on runs that are made bad."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from bayesnn.predicting.calibration import Calibration
from bayesnn.reports import evaluate
from bayesnn.reports.verdict import verdict
from tests.helpers import write_photos
from tests.reports.reading import TRAIN

pytestmark = pytest.mark.slow
BASELINE, FACE_VALUE, UNFAMILIAR, CHECK, NEXT = range(5)
HOSTILE = "<img src=x onerror=alert(1)>" + "W" * 90


def classes(count=3000, strength=3):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(count, 2)), columns=["a", "b"])
    is_yes = strength * table.a * table.b + generator.logistic(size=count) > 0
    return table.assign(y=np.where(is_yes, "yes", "no"))


def numbers(count=2000):
    a, noise = np.random.default_rng(0).normal(size=(2, count))
    return pd.DataFrame({"a": a, "y": 3 * a + np.exp(a / 2) * noise})


def temperature(factor):
    def spoil(run):
        run.predictor.calibration = Calibration(factor * run.predictor.calibration.temperature)

    return spoil


def noise(scale):
    def spoil(run):
        floor = run.predictor.calibration.noise_floor or [0.0]
        run.predictor.calibration = Calibration(noise_scale=[scale], noise_floor=floor)

    return spoil


def test_a_classifier_and_its_spoilt_confidence(judge):
    good = judge(classes(), "--no-calibrate", "--beta=1")
    assert good[BASELINE].startswith("Yes")
    assert good[FACE_VALUE].startswith("Yes")
    assert good[CHECK].startswith("Those whose top probability is below 0.")
    sharp = judge(spoil=temperature(0.1))
    assert sharp[BASELINE].startswith("No, it is worse")
    assert sharp[FACE_VALUE].startswith("No, it is overconfident")
    assert "--calibrate" in sharp[NEXT]
    assert judge(spoil=temperature(50))[FACE_VALUE].startswith("No, it is underconfident")


def test_labels_that_mean_nothing(judge):
    findings = judge(classes(strength=0), "--epochs=10")
    assert findings[BASELINE].startswith("No")
    assert findings[CHECK].startswith("Its confidence does not pick out")


def test_only_novelty_shows_a_plain_line_what_is_far_from_its_data(judge):
    table = classes(600).assign(y=lambda rows: rows.a + rows.b.to_numpy()[::-1] > 0)
    finding = judge(table, "--method=plain", "--model=linear")[UNFAMILIAR]
    assert finding.startswith("Partly. By novelty")
    assert json.loads(Path("run/metrics.json").read_text())["ood"]["auroc_entropy"] < 0.6


def test_a_regression_and_its_spoilt_noise(judge):
    good = judge(numbers(), "--noise=input")
    assert good[FACE_VALUE].startswith("Yes")
    assert good[CHECK].startswith("Those whose std is above")
    assert "too narrow" in judge(spoil=noise(0.3))[FACE_VALUE]
    assert "too wide" in judge(spoil=noise(3))[FACE_VALUE]
    metrics = json.loads(Path("run/metrics.json").read_text())
    metrics["by_target"]["y"]["intervals"] |= {
        "coverage.90": [0.73, 0.88],
        "coverage.50": [0.4, 0.6],
    }
    assert verdict(metrics)[FACE_VALUE]["answer"].startswith("The 90% ones are narrow")


def test_targets_that_err_in_opposite_ways_do_not_cancel(judge):
    def spoil(run):
        run.predictor.likelihood.log_noise_std.data += torch.tensor([-0.3, 0.4])

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 3)), columns=[*"ayz"])
    findings = judge(table, "--target=z", "--noise=constant", "--epochs=20", spoil=spoil)
    assert re.match("For “y”: No, .* too narrow", findings[FACE_VALUE])


def test_a_rare_class_gets_no_answer(judge):
    findings = judge(classes(500).assign(y=np.arange(500) < 6), "--epochs=1")
    assert "outside the commonest class" in findings[BASELINE]
    assert "constant guess: " in findings[BASELINE]


def test_few_rows_get_no_answer_and_are_shown_as_they_were_typed(judge, cli):
    table = numbers(40).round(2).assign(town=["ely", "rye"] * 20, size=[0, 1250.5, None, 7] * 10)
    table["day"] = pd.date_range("2021-01-01", periods=40, freq="11D").strftime("%Y-%m-%d")
    findings = judge(table, "--epochs=1", "--noise=constant")
    assert all(answer.startswith("Too few test rows") for answer in findings[:NEXT])
    cli("evaluate", "run", "--num-samples=2", "--show-data")
    typed = pd.read_csv("t.csv", dtype=str, keep_default_na=False).drop(columns="y")
    for entry in json.loads(Path("run/metrics.json").read_text())["galleries"]["mistakes"]:
        row = typed.iloc[int(entry["name"]) - 2]
        assert entry["cells"] == {name: cell.removesuffix(".0") for name, cell in row.items()}


def test_the_rule_for_checking_gives_its_stated_error(judge, cli):
    judge(classes(800), "--epochs=10", "--method=plain")
    rule = json.loads(Path("run/metrics.json").read_text())["check"]
    lines = evaluate.read_splits(Path("run"), *evaluate.read_header(Path("run"))).test_names
    cli("predict", "run", "t.csv", "--out=new.csv")
    rows = pd.read_csv("new.csv").assign(y=classes(800).y).iloc[[int(n) - 2 for n in lines]]
    left = rows[rows.filter(like="prob_").max(axis=1) >= rule["threshold"] - 1e-6]
    assert (left.prediction != left.y).mean() == pytest.approx(rule["error"])


_PROBE = """<iframe src="run/report.html" width="%d" onload="const page = this.contentDocument;
document.title = JSON.stringify({
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  clipped: [...page.querySelectorAll('.scroll')].filter(e => e.scrollWidth > e.clientWidth).length,
  shrunk: [...page.querySelectorAll('.panel')].filter(e => e.width < e.naturalWidth / 2.1).length,
  broken: [...page.images].filter(image => !image.naturalWidth).length,
  first: page.querySelector('h2').innerText,
  has_text: page.body.innerText.includes('onerror=alert(1)')})"></iframe>"""


@pytest.mark.parametrize("data", ["t.csv", "photos"])
def test_the_page_fits_a_browser_and_keeps_text_as_text(cli, data, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    classes(100).replace("yes", HOSTILE).rename(columns={"a": HOSTILE}).to_csv("t.csv", index=False)
    write_photos("photos")
    Path("photos/red").rename(f"photos/{HOSTILE}")
    cli(*TRAIN.split(), f"--data={data}", "--epochs=1", "--method=plain")
    cli("evaluate", "run")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    for width in 340, 390, 1400:
        Path("probe.html").write_text(_PROBE % width)
        command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "probe.html"]
        page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        layout = json.loads(re.search("<title>(.*)</title>", page)[1])
        faults = dict.fromkeys(("overflow", "clipped", "shrunk", "broken"), 0)
        assert layout == faults | {"first": "Verdict", "has_text": True}
