import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.pipeline.config import CertifyConfig, RunConfig
from bayesnn.pipeline.config_file import read_config
from bayesnn.runs import folders
from tests.helpers import DIGITS_FLAGS, ROOT, assert_same_run, write_digits


@pytest.fixture(autouse=True)
def _digits(_isolated):
    write_digits("data")


def test_flags_override_the_config_and_the_run_records_the_result(cli):
    Path("c.yaml").write_text("lr: 1e-3\nbeta: 0.5\nepochs: 9\nseed: 010\n")
    assert "tempered at beta 0.5" in cli("train", "--config=c.yaml", *DIGITS_FLAGS)
    config = yaml.safe_load(Path("runs/mnist/config.yaml").read_text())
    assert [config[key] for key in ("lr", "epochs", "data", "seed")] == [0.001, 2, "mnist", 10]
    assert json.loads(Path("runs/mnist/run.json").read_text())["format_version"] == 2
    cli("train", "--config=runs/mnist/config.yaml")
    assert_same_run("runs/mnist-2", "runs/mnist")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem
)
def test_shipped_configs_are_valid(path):
    kind = CertifyConfig if path.stem.startswith("certify") else RunConfig
    config = kind.parse(read_config(path))
    if path.stem == "mnist_cnn":
        assert config.model_dump() == RunConfig(data="mnist").model_dump()


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("epoks: 3", [], "unknown option 'epoks': did you mean 'epochs'?"),
        ("lr: 1\nlr: 2", [], "line 2: lr is given twice"),
        ("batch_size: 1\nbatch-size: 2", [], "line 2: batch-size is given twice"),
        ("lr: [", [], "line 1"),
        ("- 1", [], "key: value"),
        ("lr: !!python/object/apply:print [1]", [], "line 1"),
        ("", ["--init-std=0"], "init_std: should be greater than 0"),
        ("", ["--lr=nan"], "lr: should be a finite number"),
        ("", ["--epoch=1"], "unrecognized arguments"),
        ("", ["--data=MNIST", "--data-dir=elsewhere"], "in elsewhere/MNIST/raw"),
        ("", ["--data=cifar"], "neither a file"),
        ("", ["--model=cnn", "--kernel-sizes=20"], "too small"),
        ("", ["--calibrate", "--val-fraction=0"], "needs validation data"),
        ("", ["--resume"], "there is no run"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_folder(cli, config, flags, message):
    Path("c.yaml").write_text(config)
    assert (
        len(cli("train", "--config=c.yaml", *DIGITS_FLAGS, *flags, fails_with=message).splitlines())
        == 1
    )
    assert not Path("runs").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_one(cli):
    cli("train", "--device=cuda", fails_with="'cuda' is not available")


def test_a_run_is_never_overwritten_unasked(trained, cli):
    flags = "train", *DIGITS_FLAGS, "--out=run"
    trained(digits=True)
    Path("run/notes.txt").write_text("mine")
    weights = Path("run/weights.safetensors").read_bytes()
    cli(*flags, fails_with="already holds a run")
    cli(*flags, "--resume", "--lr=0.5", fails_with="was started with lr")
    cli(*flags, "--overwrite", "--data=nothing", fails_with="neither a file")
    with folders.locked(Path("run")):
        cli(*flags, "--overwrite", fails_with="another process")
    assert Path("run/weights.safetensors").read_bytes() == weights
    cli(*flags, "--overwrite", "--seed=1")
    assert Path("run/weights.safetensors").read_bytes() != weights
    assert Path("run/notes.txt").read_text() == "mine"
    cli("train", "--out=run", "--resume", "--epochs=3")
    assert len(Path("run/history.csv").read_text().splitlines()) == 4

    Path("config.yaml").write_text("epochs: 1")
    cli(
        "train", *DIGITS_FLAGS, "--out=.", "--overwrite", fails_with="would replace its config.yaml"
    )


@pytest.mark.parametrize(
    "name", ["checkpoint.safetensors", "weights.safetensors", "run.json", "config.yaml"]
)
def test_a_truncated_file_is_named(trained, cli, name):
    trained(digits=True)
    Path("run", name).write_bytes(Path("run", name).read_bytes()[:90])
    command = ("train", "--out=run", "--resume") if "checkpoint" in name else ("evaluate", "run")
    cli(*command, fails_with=name)


def test_a_newer_format_is_refused(trained, cli):
    trained(digits=True)
    Path("run/run.json").write_text('{"format_version": 99}')
    cli("evaluate", "run", fails_with="upgrade bayesnn")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_resuming_after_each_signal_gives_the_same_bits(cli):
    flags = [*DIGITS_FLAGS, "--epochs=45", "--batch-size=32", "--augment=1"]
    command = [sys.executable, ROOT / "scripts/train_mnist.py", *flags, "--out=broken", "--resume"]
    history = Path("broken/history.csv")

    def epochs_done():
        return len(history.read_text().splitlines()) if history.exists() else 0

    for stop, status in (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9):
        before = epochs_done()
        # A shell's background job ignores SIGINT, and its children would inherit that.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            signal.signal(signal.SIGINT, previous)
            while epochs_done() < before + 2 and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
    cli("train", "--out=broken", "--resume")
    cli("train", *flags, "--out=whole")
    assert_same_run("broken", "whole")


def test_the_users_own_model_runs_only_when_trusted(cli):
    Path("nets.py").write_text(
        "from pathlib import Path\nfrom torch import nn\nPath('imported').touch()\n"
        "def build(num_outputs):\n    return nn.Sequential(nn.Flatten(), nn.Linear(784, "
        "num_outputs))\n"
    )
    cli("train", *DIGITS_FLAGS, "--model=nets.py:build", "--out=run")
    Path("imported").unlink()
    cli("evaluate", "run", fails_with="--trust-code")
    cli("train", "--out=run", "--resume", fails_with="--trust-code")
    passed_in = bnn.load(
        "run", model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    )
    assert not Path("imported").exists()
    assert_close(bnn.load("run", trust_code=True).state_dict(), passed_in.state_dict())
    cli("train", *DIGITS_FLAGS, "--model=nets.py:missing", fails_with="no function 'missing'")


def test_version_names_the_active_path(cli):
    assert ("C kernel" if bnn.kernels.native.available else "pure torch") in cli("--version")


def test_an_abandoned_extension_loses_nothing(trained, cli, monkeypatch):
    trained(digits=True)
    weights = Path("run/weights.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(
            "bayesnn.training.step.Step.__call__", lambda *_, **__: torch.full((3,), torch.nan)
        )
        cli("train", "--out=run", "--resume", "--epochs=99", fails_with="not finite at step 7")
    assert Path("run/weights.safetensors").read_bytes() == weights
    cli("train", "--out=run", "--resume", "--epochs=2")
    assert len(Path("run/history.csv").read_text().splitlines()) == 3


def test_a_beta_flag_overrides_the_files_grid(cli):
    Path("c.yaml").write_text("beta_grid: [0.1, 0.2]")
    cli("train", "--config=c.yaml", *DIGITS_FLAGS, "--beta=1", "--out=run")
    assert bnn.open_run("run").info.beta == 1


def test_an_own_model_that_ends_in_a_softmax_is_refused(cli):
    Path("nets.py").write_text(
        "from torch import nn\ndef build():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Softmax(-1))\n"
    )
    for method in "bayesian", "plain":
        flags = "--model=nets.py:build", f"--method={method}", "--out=run"
        cli("train", *DIGITS_FLAGS, *flags, fails_with="would be applied twice")
    assert not Path("run").exists()


@pytest.mark.parametrize("is_finished", [True, False])
def test_resuming_cannot_relabel_a_tempered_run(cli, monkeypatch, is_finished):
    with monkeypatch.context() as patch:
        if not is_finished:
            patch.setattr("bayesnn.runs.train.write_run", lambda *_: None)
        cli("train", *DIGITS_FLAGS, "--beta=0.1", "--out=run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("beta: 0.1", "beta: 1.0"))
    cli("train", "--out=run", "--resume", fails_with="was trained with beta: 0.1")


def test_resuming_with_fewer_epochs_gives_every_member_as_many(cli):
    cli("train", *DIGITS_FLAGS, "--method=ensemble", "--members=2", "--out=run")
    whole = bnn.load("run").state_dict()
    shutil.rmtree("run/parts/member-2")
    assert "Using epochs: 2" in cli("train", "--out=run", "--resume", "--epochs=1")
    assert bnn.open_run("run").config.epochs == 2
    assert_close(bnn.load("run").state_dict(), whole, rtol=0, atol=0)
