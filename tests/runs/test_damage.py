"""A damaged run is refused in one line, whether or not it has checksums."""

import json
import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

import bayesnn as bnn
from bayesnn.files import read_tensors, write_tensors
from tests.helpers import assert_same_run

PREDICT = "predict run t.csv --out=out.csv"
RESUME = "train --resume --out=run --epochs=3"


def edit(name, change):
    path = Path("run", name)
    load, dump = (json.loads, json.dumps) if name == "run.json" else (yaml.safe_load, yaml.dump)
    content = load(path.read_text())
    change(content)
    path.write_text(dump(content))


@pytest.mark.parametrize(
    ("name", "command"), [("weights", PREDICT), ("checkpoint", RESUME), ("split", "evaluate run")]
)
def test_one_changed_bit_is_found(trained, train, cli, name, command):
    trained("--beta=1")
    path = Path(f"run/{name}.safetensors")
    content = bytearray(path.read_bytes())
    content[-44] ^= 1
    path.write_bytes(content)
    cli(*command.split(), fails_with=f"{path} is truncated or damaged")
    assert not Path("out.csv").exists()
    train("--overwrite", "--beta=1")


def test_resuming_rebuilds_damaged_weights(trained, cli):
    path = trained("--beta=1") / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    cli("train", "--resume", "--out=run")
    assert_same_run("run", trained("--beta=1", out="whole"))


def test_a_damaged_manifest_is_named_and_the_run_still_predicts(trained, cli):
    path = trained("--beta=1") / "manifest.json"
    path.write_bytes(path.read_bytes()[:100])
    cli(*PREDICT.split())
    cli(*RESUME.split(), fails_with=f"{path} is damaged")
    path.rename("moved")
    cli(*RESUME.split())


def test_any_tensor_comes_back():
    tensors = {
        "half": torch.ones(2, 1, dtype=torch.bfloat16).T,
        "mask": torch.tensor([-math.inf, math.nan]),
        "none": torch.empty(0, 3),
        "flag": torch.tensor(True),
    }
    write_tensors(Path("file"), tensors, {"a": 1})
    loaded, notes = read_tensors(Path("file"), "")
    torch.testing.assert_close(loaded, tensors, equal_nan=True)
    assert notes == {"a": 1}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("run.json", lambda info: info["data_schema"]["targets"][0].update(mean=1.0)),
        ("run.json", lambda info: info["data_schema"]["features"].reverse()),
        ("run.json", lambda info: info.update(num_prior_data=2)),
        ("model.json", lambda model: model["predictor"].update(is_stochastic=False)),
        ("config.yaml", lambda config: config.update(prior_std=2.0)),
    ],
)
def test_weights_are_tied_to_their_description(trained, cli, name, change):
    trained("--beta=1")
    edit(name, change)
    cli(*PREDICT.split(), fails_with=name)


def test_resuming_does_not_adopt_a_changed_schema(trained, cli):
    trained("--beta=1")
    edit("run.json", lambda info: info["data_schema"]["targets"][0].update(mean=1.0))
    cli(*RESUME.split(), fails_with="was not saved with this run.json")


def test_a_run_is_evaluated_on_the_named_set_that_it_trained_on(trained, cli):
    trained(digits=True)
    edit("config.yaml", lambda config: config.update(data="mnist-sample"))
    cli("evaluate", "run", fails_with="run trained on mnist;")


def test_a_file_of_another_run_is_refused_and_a_new_layout_is_not(trained, cli):
    trained("--beta=1"), trained("--beta=1", "--split-seed=1", out="other")
    edit("run.json", lambda _: None)
    edit("config.yaml", lambda config: config.update(device="auto", data_dir="moved"))
    cli(*PREDICT.split())
    for name, command in ("split", "evaluate run"), ("weights", PREDICT):
        shutil.copy(f"other/{name}.safetensors", "run")
        cli(*command.split(), fails_with="was not saved with")


@pytest.mark.parametrize(
    "change",
    [
        lambda info: info["data_schema"]["features"].pop(),
        lambda info: info["data_schema"]["features"][1]["categories"].pop(),
        lambda info: info["data_schema"]["features"][0].update(std=0),
        lambda info: info["data_schema"]["targets"][0].update(mean=math.nan),
        lambda info: info["data_schema"].update(targets=[]),
        lambda info: info["data_schema"].update(input_shape=[]),
        lambda info: info["data_schema"].update(task="classification"),
        lambda info: info.update(noise_scale=-1),
        lambda info: info.update(noise_scale=True),
        lambda info: info.update(noise="constant"),
        lambda info: info.update(format_version="1"),
        lambda info: info.pop("noise_floor"),
        lambda info: info.pop("data_schema"),
    ],
)
def test_a_released_run_json_must_make_sense(released, change):
    released("table")
    edit("run.json", change)
    with pytest.raises(bnn.InputError, match=r"run\.json"):
        bnn.open_run("run")


@pytest.mark.parametrize("kind", ["table", "images"])
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
@pytest.mark.parametrize(("name", "command"), [("weights", "evaluate run"), ("checkpoint", RESUME)])
def test_a_released_file_with_a_wiped_end_is_refused(released, cli, kind, byte, name, command):
    path = released(kind) / f"{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-100] + 100 * byte)
    cli(*command.split(), fails_with=f"{path} is truncated or damaged")


@pytest.mark.parametrize("kind", ["table", "images"])
@pytest.mark.slow
def test_a_released_run_is_evaluated_unless_its_data_does_not_fit(released, cli, kind):
    path = released(kind) / "data.safetensors"
    cli("evaluate", "run", "--num-samples=2")
    tensors, _ = read_tensors(path, "")
    tensors["test.y"] = tensors["test.y"][1:]
    safetensors.torch.save_file(tensors, path, {"format_version": "1", "notes": "null"})
    cli("evaluate", "run", fails_with=f"{path} is damaged")


@pytest.mark.slow
def test_changed_metrics_are_measured_again_with_overwrite(trained, cli):
    trained("--beta=1")
    path, first = Path("run/metrics.json"), cli("evaluate", "run", "--num-samples=2")
    saved = json.loads(path.read_text())
    assert "test set" in first
    assert "test set" not in cli("evaluate", "run", "--num-samples=2")
    path.write_text(json.dumps(saved | {"rmse": 0.0}))
    cli("evaluate", "run", "--num-samples=2", fails_with=f"{path} has changed")
    cli("evaluate", "run", "--num-samples=2", "--overwrite")
    assert json.loads(path.read_text()) == saved


def test_a_prediction_that_is_not_finite_is_never_written(train, cli):
    Path("nets.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + (9 - x[:, :1]).log()\n"
        "def build():\n    return Net(3, 1)\n"
    )
    train("--model=nets.py:build", "--method=plain")
    Path("t.csv").write_text("area,place\n1,town\n1000,town\n")
    cli(*PREDICT.split(), "--trust-code", fails_with="input 2 of t.csv is not finite")
    assert not Path("out.csv").exists()
