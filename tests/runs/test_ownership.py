"""No command removes or replaces a file that bayesnn did not write."""

import base64
import io
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image

import bayesnn as bnn
from bayesnn.data import mnist
from bayesnn.files import replacing
from bayesnn.runs import contents, folders
from tests.helpers import blobs, mlp


def snapshot(folder="."):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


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


def test_the_latest_run_is_a_run(train):
    train("--out=runs/ours")
    put("runs/other/run.json", "{}"), put("runs/other/config.yaml")
    assert folders.latest_run() == Path("runs/ours")


@pytest.mark.parametrize("flags", [["--overwrite", "--beta=1"], ["--resume", "--epochs=3"]])
@pytest.mark.slow
def test_the_users_files_in_a_run_stay_and_stale_results_go(train, cli, flags):
    train()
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
    assert contents.own_files(Path("run"), contents.RESULTS) == []
    assert {path.name for path in Path("run/figures").iterdir()} == {"kept.png", "examples.png"}
    assert "Not writing" in cli("evaluate", "run", "--num-samples=2")
    assert Path("run/figures/examples.png").read_text() == "mine"


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize(
    "name", ["history.csv", "weights.safetensors", "parts/beta-0.1/history.csv", "config.yaml"]
)
def test_a_file_in_the_place_of_one_of_ours_stops_training(train, name, is_link):
    train()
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
def test_evaluate_keeps_a_file_of_the_users(train, cli, name):
    train("--beta=1")
    path = put(Path("run", name), json.dumps({"dataset": "mine"}))
    before = snapshot()
    cli("evaluate", "run", fails_with=f"{path} is not what bayesnn writes")
    assert snapshot() == before


@pytest.mark.slow
def test_nothing_goes_through_a_linked_folder(train, cli):
    train("--beta=1")
    cli("evaluate", "run", "--num-samples=2")
    Path("run/figures").rename("paper")
    Path("run/figures").symlink_to("../paper")
    before = snapshot("paper")
    cli("evaluate", "run", "--num-samples=3")
    train("--overwrite", "--beta=1")
    assert snapshot("paper") == before
    assert Path("run/figures").is_symlink()


def test_a_released_figure_is_known_by_the_report_that_shows_it(released):
    released("table")
    Image.new("L", (2, 2)).save(png := io.BytesIO(), "png")
    shown = base64.b64encode(png.getvalue()).decode()
    page = f'<title>a: uncertainty report</title><h2 id="ood">b</h2><img src="x;base64,{shown}">'
    put("run/report.html", page), Path("run/figures").mkdir()
    for name in "ood", "copy":
        Path(f"run/figures/{name}.png").write_bytes(png.getvalue())
    contents.clear(Path("run"))
    assert list(snapshot()) == [Path("run/figures/copy.png")]


def test_predict_replaces_only_predictions(train, cli):
    train("--beta=1")
    put("empty.csv", "")
    for _ in range(2):
        cli("predict", "run", "t.csv", "--out=empty.csv")
    lines = Path("empty.csv").read_text().splitlines()
    assert len(lines) == 61
    put("checked.csv", "\n".join(f"{line},checked" for line in lines))
    put("notes.csv"), Path("link.csv").symlink_to("empty.csv"), Path("lost.csv").symlink_to("none")
    Path("alias").symlink_to("run")
    before = snapshot()
    taken = "notes.csv checked.csv link.csv lost.csv missing/../t.csv missing/../notes.csv run"
    ours = "run/metrics.json alias/report.html run/figures/ood.png run/parts/../history.csv"
    for out in *taken.split(), *ours.split():
        cli("predict", "run", "t.csv", f"--out={out}", fails_with=Path(out).name)
    assert snapshot() == before


@pytest.mark.parametrize(
    "header",
    [
        'prediction,prob_a,"prob_b,""c""",aleatoric,epistemic,file',
        ",".join(
            f"{field}_{target}"
            for target in "ab"
            for field in ("prediction", "std", "lower", "upper", "aleatoric", "epistemic")
        ),
    ],
)
def test_predictions_of_any_task_are_known(train, cli, header):
    train("--beta=1")
    put("out.csv", f"{header}\n")
    assert "Wrote 60" in cli("predict", "run", "t.csv", "--out=out.csv")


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


def test_what_the_first_release_had_half_written_goes(train):
    train()
    half, mine = Path("run/parts/beta-0.1/.checkpoint.safetensors.partial"), "run/.run.json.partial"
    half.write_bytes(half.with_name("checkpoint.safetensors").read_bytes()[:500])
    put(mine)
    train("--overwrite", "--beta=1")
    assert not Path("run/parts").exists()
    assert Path(mine).read_text() == "mine"
