"""A head on a backbone that a release saved must open for ever, and still know that backbone."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.helpers import Z

pytest.importorskip("transformers")

SAVED, DRAWS = Path(__file__).with_name("format_1_photos"), 2000
BACKBONE = f"--backbone={SAVED / 'vit'}"


def test_a_run_with_a_backbone_predicts_as_it_did(cli):
    shutil.copytree(SAVED / "run", "run")
    cli("predict", "run", SAVED / "new", BACKBONE, f"--num-samples={DRAWS}", "--out=out.csv")
    # Each is a mean of probabilities, whose std is at most a half.
    tolerance = Z * 0.5 * (2 / DRAWS) ** 0.5
    written, expected = pd.read_csv("out.csv"), pd.read_csv(SAVED / "predictions.csv")
    pd.testing.assert_frame_equal(written[list(expected)], expected, atol=tolerance)


def test_it_resumes_and_reports_without_its_photos(cli):
    shutil.copytree(SAVED / "run", "run")
    cli("train", "--out=run", "--resume", "--epochs=41")
    *before, _ = Path("run/history.csv").read_text().splitlines()
    assert before == (SAVED / "run/history.csv").read_text().splitlines()
    cli("evaluate", "run", BACKBONE, "--num-samples=2", "--show-data")
    assert "<img alt=" in Path("run/report.html").read_text()
