"""A run of format 1 has no manifest, and is still resumed and overwritten safely."""

import base64
import io
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import ROOT, assert_same_run, snapshot

SAVED = ROOT / "tests/recipes"


def test_overwriting_removes_the_old_files_and_keeps_the_users(train, trained):
    shutil.copytree(SAVED / "format_1_tables/run", "run")
    Image.new("L", (2, 2)).save(png := io.BytesIO(), "png")
    shown = base64.b64encode(png.getvalue()).decode()
    page = f'<title>a: uncertainty report</title><h2 id="ood">b</h2><img src="x;base64,{shown}">'
    part = "parts/beta-0.01-smooth"
    ours = {
        "report.html": page.encode(),
        "figures/ood.png": png.getvalue(),
        f"{part}/.checkpoint.safetensors.partial": Path("run/weights.safetensors").read_bytes(),
        ".weights.safetensors.0123456789abcdef.partial": b"half",
    }
    mine = {"figures/copy.png": png.getvalue(), "metrics.json": b"1", ".run.json.partial": b"1"}
    Path("run/figures").mkdir()
    for name, content in (ours | mine).items():
        Path("run", name).write_bytes(content)
    train("--overwrite", "--beta=1")
    new = {path.name for path in snapshot(trained("--beta=1", out="new"))}
    assert set(snapshot("run")) == {Path("run", name) for name in (*new, *mine)}
    assert not Path("run/parts").exists()


@pytest.mark.parametrize("flags", [["--overwrite"], ["--resume", "--epochs=3"]])
def test_a_file_of_the_users_in_the_place_of_one_of_ours_stays(released, cli, flags):
    (released("table") / "history.csv").write_text("mine")
    before = snapshot()
    cli("train", "--out=run", *flags, fails_with="history.csv is not what bayesnn writes")
    assert snapshot() == before


def test_resuming_a_run_that_never_got_its_config_trains_nothing_else(released, cli):
    for path in released("table").iterdir():
        if path.name != "run.json":
            path.unlink()
    cli("train", "--resume", "--out=run", "--model=mlp", fails_with="including --data")


@pytest.mark.parametrize("mark", [".removing-old", ".moving-new"])
def test_a_swap_that_was_killed_is_finished(released, mark):
    folder, new = released("images"), SAVED / "format_1/table"
    staged = shutil.copytree(new, folder / ".bayesnn-replacement")
    (staged / mark).touch()
    if mark == ".moving-new":
        for path in folder.glob("[!.]*"):
            path.unlink()
        for name in "run.json", "config.yaml":
            (staged / name).rename(folder / name)
    assert_same_run(folder, new)
    assert not staged.exists()
