import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import DIGITS_FLAGS, ROOT, TABLE_FLAGS, write_digits, write_table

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


@pytest.fixture(scope="session")
def _runs_by_flags():
    return {}


@pytest.fixture
def trained(cli, _runs_by_flags, tmp_path_factory):
    """Copies a small run to `out`. Each set of flags is trained once in a session.

    The data is `write_table`'s t.csv, or with `digits=True`, `write_digits`' data/. The test gets
    a copy of it, but the run keeps the path of the session's own.
    """

    def copy(*flags, out="run", digits=False):
        if (key := (digits, *flags)) not in _runs_by_flags:
            home = tmp_path_factory.mktemp("trained")
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(home)
                write_digits("data") if digits else write_table("t.csv")
                cli("train", *(DIGITS_FLAGS if digits else TABLE_FLAGS), *flags, "--out=run")
            _runs_by_flags[key] = home
        home = _runs_by_flags[key]
        if digits:
            shutil.copytree(home / "data", "data", dirs_exist_ok=True)
        else:
            shutil.copy(home / "t.csv", "t.csv")
        return Path(shutil.copytree(home / "run", out))

    return copy


@pytest.fixture
def released():
    """Copies a run of format 1 to run/."""
    return lambda name: shutil.copytree(ROOT / "tests/recipes/format_1" / name, Path("run"))
