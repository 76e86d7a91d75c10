"""The code in the README, the docs and the examples runs as shown."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import bayesnn
from bayesnn.cli.main import _parser
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_commands_and_links(page, cli):
    if "runs/demo" in page.read_text():
        cli("train", "--data=mnist-sample", "--model=mlp", "--epochs=1", "--out=runs/demo")
    scope = {}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), scope)
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["bayesnn"] and "--version" not in words:
            assert _parser().parse_args(words[1:]).command
        shipped = [w for w in words if w.startswith(("configs/", "examples/", "benchmarks/"))]
        assert all((ROOT / word).exists() for word in shipped)
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("plain_loop.py", r"Accuracy on mnist-sample: (8[5-9]|9)"),
        (
            "continual_learning.py --data mnist-sample --epochs 1",
            r"Bayesian on mnist-sample: mean accuracy [3-9]\d",
        ),
        ("regression_1d.py --steps 200", r"every layer: in the gap, \d\d"),
        (
            "active_learning.py --data mnist-sample --rounds 2 --seeds 1",
            r"Random: [4-9]\d.* 60 labels",
        ),
        ("model_selection.py --steps 80", "ELBO picks degree 3, and the exact evidence degree 3"),
    ],
    ids=lambda value: value.split()[0],
)
@pytest.mark.slow
def test_examples_that_need_no_download(command, expected, monkeypatch, capsys):
    name, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)


def test_the_api_page_names_every_export():
    text = Path(ROOT, "docs/api.md").read_text()
    assert [name for name in bayesnn.__all__ if name not in text] == []
