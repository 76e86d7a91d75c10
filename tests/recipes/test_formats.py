"""Runs saved in a released format must open for ever. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import bayesnn as bnn
from bayesnn.runs.rows import read_splits

SAVED = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", ["table", "images"])
def test_a_format_1_run_predicts_as_it_did_and_resumes(name, cli):
    folder = shutil.copytree(SAVED / name, Path("run"))
    expected, run = json.loads((SAVED / "expected.json").read_text())[name], bnn.open_run(folder)
    with bnn.posterior_mean(run.model):
        prediction = run.predict(read_splits(folder, run.config, run.info).test[0])
    for field, values in zip(prediction[:2], expected["prediction"], strict=True):
        assert field.flatten()[:3].tolist() == pytest.approx(values, rel=1e-4)
    entropy = sum(q.entropy().item() for _, q in bnn.named_posteriors(run.model))
    assert entropy == pytest.approx(expected["entropy"])

    cli("train", "--out=run", "--resume", "--epochs=3")
    history = (folder / "history.csv").read_text().splitlines()
    assert history[:3] == (SAVED / name / "history.csv").read_text().splitlines()
    assert len(history) == 4


def test_a_run_with_checksums_resumes_to_where_its_own_release_took_it(cli):
    """That release had the KL in the loss, and torch's Adam."""
    folder = shutil.copytree(SAVED / "checksummed", Path("run"))
    cli("train", "--out=run", "--resume", "--epochs=3")
    last = (folder / "history.csv").read_text().splitlines()[-1].split(",")
    expected = [3, 6.112692667, 5.538001332, 49.42346688, -287.5575242]
    assert list(map(float, last[:5])) == pytest.approx(expected, rel=1e-5)
    means = [q.mean.flatten()[0].item() for _, q in bnn.named_posteriors(bnn.load(folder))]
    assert means == pytest.approx([0.069243677, 0.0369603, 0.196299866, -0.475221038], abs=1e-6)


def test_a_run_with_dates_reads_a_new_file_as_its_own_release_did(cli):
    content = "date;size;code\n02/03/2024;1,500;б\n02/03/2031;2;01\n"
    Path("new.csv").write_text(content, encoding="cp1251")
    cli("predict", shutil.copytree(SAVED / "dated", Path("run")), "new.csv", "--out=out.csv")
    written = pd.read_csv("out.csv").fillna("")
    assert written.prediction.tolist() == pytest.approx([1.174322, 1.738235], rel=1e-4)
    assert written.unusual.tolist() == ["", "date"]
