import contextlib
import os

import pytest
import torch

os.environ["BAYESNN_OFFLINE"] = "1"
# Test processes run side by side, and tiny tensors gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

with contextlib.suppress(ModuleNotFoundError):  # `make gpu-check` runs what it can without it.
    from hypothesis import settings

    quick = {"max_examples": 30, "deadline": None, "derandomize": True, "database": None}
    settings.register_profile("quick", **quick)
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """A fixed seed, an empty working folder, and none of the user's data."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BAYESNN_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its output. A failure must be one line."""
    from bayesnn.cli import main

    def run(*arguments, fails_with=None):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        if fails_with is None:
            assert status == 0, err
        else:
            assert status != 0
            assert "error:" in err.splitlines()[-1]
            assert fails_with in err.splitlines()[-1]
        return out + err

    return run
