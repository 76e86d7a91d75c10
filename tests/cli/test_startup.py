"""A command imports no more than it needs. benchmarks/startup.py has the times."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def modules_after(code):
    script = f"import contextlib, sys\nfrom bayesnn.cli import main\n{code}\nprint(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return set(output.splitlines()[-1].split())


def test_help_needs_neither_torch_nor_pandas():
    code = (
        "for command in ['', *'train evaluate predict certify fit-posterior export'.split()]:\n"
        "    with contextlib.suppress(SystemExit): main([*command.split(), '--help'])"
    )
    assert not modules_after(code) & {"torch", "pandas", "numpy"}


@pytest.mark.slow
def test_predicting_a_table_leaves_out_the_slow_libraries(trained):
    trained("--model=table")
    modules = modules_after("assert not main('predict run t.csv --out p.csv'.split())")
    assert not modules & {"torch._dynamo", "sympy", "scipy", "sklearn", "matplotlib", "torchvision"}
