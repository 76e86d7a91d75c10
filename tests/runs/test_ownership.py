"""No command removes or replaces a file that bayesnn did not write."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bayesnn as bnn
from bayesnn.data import mnist
from bayesnn.files import replacing
from bayesnn.runs import folders
from tests.helpers import blobs, mlp, snapshot


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("out", ["run", "run/", "missing/../run"])
@pytest.mark.parametrize("info", ["{}", '{"format_version": 1}', "[1]", "mine", ""])
def test_a_folder_is_a_run_only_if_its_run_json_says_so(train, flag, out, info):
    put("run/run.json", info), put("run/metrics.json"), put("run/config.yaml", "epochs: 1")
    before = snapshot()
    train(flag, f"--out={out}", fails_with="is not a run")
    assert snapshot() == before


def test_the_latest_run_is_a_run(trained):
    trained("--beta=1", out="runs/ours")
    put("runs/other/run.json", "{}"), put("runs/other/config.yaml")
    assert folders.latest_run() == Path("runs/ours")


@pytest.mark.parametrize("flags", [["--overwrite", "--beta=1"], ["--resume", "--epochs=3"]])
@pytest.mark.slow
def test_the_users_files_in_a_run_stay_and_stale_results_go(trained, train, cli, flags):
    trained()
    cli("evaluate", "run", "--num-samples=2")
    shutil.copy("run/figures/history.png", "run/figures/kept.png")
    shutil.copytree("run/parts/beta-0.1", "run/parts/backup")
    mine = {*Path("run/parts/backup").iterdir(), Path("run/figures/kept.png")}
    names = "figures/examples.png", "parts/beta-0.1/notes.txt", "certificate.json"
    mine |= {put(Path("run", name)) for name in names}
    before = snapshot()
    train(*flags)
    after = snapshot()
    assert {path: after.get(path) for path in mine} == {path: before[path] for path in mine}
    assert not {Path("run/metrics.json"), Path("run/report.html")} & set(after)
    assert {path.name for path in Path("run/figures").iterdir()} == {"kept.png", "examples.png"}
    assert "Not writing" in cli("evaluate", "run", "--num-samples=2")
    assert Path("run/figures/examples.png").read_text() == "mine"


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize(
    "name", ["history.csv", "weights.safetensors", "parts/beta-0.1/history.csv", "config.yaml"]
)
def test_a_file_in_the_place_of_one_of_ours_stops_training(trained, train, name, is_link):
    trained()
    path = Path("run", name)
    path.rename("moved")
    if is_link:
        path.symlink_to(Path("moved").resolve())
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file({"w": torch.ones(1)}, path, {"notes": "mine"})
    else:
        put(path)
    before = snapshot()
    train("--overwrite", fails_with=f"{path} is")
    train("--resume", "--epochs=3", fails_with=str(path))
    assert snapshot() == before
    assert path.is_symlink() == is_link


@pytest.mark.parametrize("name", ["metrics.json", "report.html"])
def test_evaluate_keeps_a_file_of_the_users(trained, cli, name):
    trained("--beta=1")
    path = put(Path("run", name), json.dumps({"dataset": "mine"}))
    before = snapshot("run")
    for flags in [], ["--overwrite"]:
        cli("evaluate", "run", *flags, fails_with=f"{path} is not what bayesnn writes")
    assert snapshot("run") == before


@pytest.mark.slow
def test_nothing_goes_through_a_linked_folder(trained, train, cli):
    trained("--beta=1")
    cli("evaluate", "run", "--num-samples=2")
    Path("run/figures").rename("paper")
    Path("run/figures").symlink_to("../paper")
    before = snapshot("paper")
    cli("evaluate", "run", "--num-samples=3")
    train("--overwrite", "--beta=1")
    assert snapshot("paper") == before
    assert Path("run/figures").is_symlink()


def test_the_manifest_lists_each_file_with_its_checksum(trained):
    files = {path.relative_to("run").as_posix(): data for path, data in snapshot(trained()).items()}
    listed = json.loads(files.pop("manifest.json"))["written_by_bayesnn"]
    assert {name: entry["sha256"] for name, entry in listed.items()} == {
        name: [hashlib.sha256(data).hexdigest()] for name, data in files.items()
    }


@pytest.mark.parametrize("name", ["../mine.txt", "link/mine.txt", "{here}/mine.txt"])
def test_a_manifest_reaches_nothing_outside_its_run(trained, train, name):
    path, mine = trained("--beta=1") / "manifest.json", put("mine.txt")
    Path("run/link").symlink_to("..")
    manifest = json.loads(path.read_text())
    manifest["written_by_bayesnn"][name.format(here=Path.cwd())] = {"sha256": [], "start": ""}
    path.write_text(json.dumps(manifest))
    train("--overwrite", "--beta=1", fails_with="move it")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("flags", [["--overwrite"], ["--resume", "--epochs=3"]])
def test_a_config_with_the_users_comment_is_still_the_runs(trained, train, flags):
    path = trained("--beta=1") / "config.yaml"
    path.write_text(f"# For the paper.\n{path.read_text()}")
    train("--beta=1", *flags)


def test_two_writers_of_one_file_each_write_it_whole():
    with replacing(Path("out")) as first:
        first.write_text("first")
        with replacing(Path("out")) as second:
            second.write_text("second")
    assert snapshot() == {Path("out"): b"first"}


def test_a_trainer_refuses_the_users_history_before_it_trains():
    path, model = put("out/history.csv", "epoch,loss\n1,2\n"), mlp(4, 3)
    with pytest.raises(bnn.InputError, match=r"history\.csv is not what bayesnn writes"):
        bnn.Trainer(model, out="out", epochs=1, progress=False).fit(blobs())
    assert snapshot() == {path: b"epoch,loss\n1,2\n"}


def test_a_download_keeps_a_link_to_a_disk_that_is_away(monkeypatch):
    monkeypatch.delenv("BAYESNN_OFFLINE")
    monkeypatch.setattr("torchvision.datasets.utils.download_url", pytest.fail)
    Path("data/MNIST/raw").mkdir(parents=True)
    Path("data/MNIST/raw/t10k-images-idx3-ubyte.gz").symlink_to("away")
    with pytest.raises(bnn.InputError, match="broken link"):
        mnist.load_images("mnist", "test", "data")
