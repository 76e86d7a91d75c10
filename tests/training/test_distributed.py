import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesnn as bnn
from tests.helpers import ROOT, Z


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_ddp_and_fsdp_on_two_ranks():
    torchrun("tests.training.two_ranks")


@pytest.mark.slow
def test_torchrun_makes_one_run():
    flags = "--data=mnist-sample", "--model=mlp", "--epochs=1", "--device=cpu"
    assert torchrun("bayesnn", "train", *flags).split() == ["runs/mnist-sample"]
    assert [path.name for path in Path("runs").iterdir()] == ["mnist-sample"]
    assert bnn.open_run("runs/mnist-sample").info.beta == 1


@pytest.mark.slow
def test_torchrun_trains_the_recipe_for_tables():
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    pd.DataFrame({"x": x, "y": 3 * x + noise}).to_csv("t.csv", index=False)
    torchrun("bayesnn", "train", "--data=t.csv", "--target=y", "--epochs=60", "--device=cpu")
    run = bnn.open_run("runs/t")
    prediction = run.predict(run.schema.encode(pd.DataFrame({"x": [1.0]})))
    assert run.config.model == "table"
    assert prediction.mean.item() == pytest.approx(3, abs=Z * (2 / 340) ** 0.5)
    assert prediction.std.item() == pytest.approx(1, abs=Z / (2 * 340) ** 0.5)
