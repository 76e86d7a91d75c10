"""Each name that an old pickle may hold leads to an object."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import bayesnn
from bayesnn.saving.legacy.modules import GONE, REDUCED

MODULES = GONE | REDUCED


@pytest.mark.parametrize("module", MODULES)
def test_a_pickle_finds_each_name(module):
    for entry in " ".join(MODULES[module].values()).split():
        old, _, new = entry.partition("=")
        assert pickle.loads(f"cbayesnn.{module}\n{old}\n.".encode()).__name__ == (new or old)


def test_no_stand_in_hides_a_real_module():
    paths = [Path(bayesnn.__file__).parent.joinpath(*module.split(".")) for module in GONE]
    assert [p for p in paths if p.with_suffix(".py").exists() or (p / "__init__.py").exists()] == []


def test_they_are_found_before_bayesnn_is_imported():
    code = """
import pickle, sys
pickle.loads(b"cbayesnn.prediction.predictor\\nPredictor\\n.")
assert "pydantic" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
